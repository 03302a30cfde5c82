"""What a run needs of a fleet, be it virtual or live."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.store.commands import Command
from siftline_common.release.runtime import ModelLoader
from siftline_common.schema import Array
from siftline_edge.allowance import LIMIT_REACHED
from siftline_edge.predictor import Answer
from siftline_edge.settings import AgentSettings
from siftline_edge.shelf import Shelf
from siftline_edge.state import Counters, open_site


@dataclass(frozen=True)
class Deployment:
    """A project with its first release, and an enrolled folder for each site."""

    folder: Path
    settings: ProjectSettings
    site_folders: dict[str, Path]
    agent_settings: AgentSettings
    load_model: ModelLoader  # shared, so that a backbone sees each sample once in a run

    def served(self, site: int) -> bytes:
        """The ONNX file that a site serves, from its own disk."""
        folder = list(self.site_folders.values())[site]
        with closing(open_site(folder, None, durable=False)) as database:
            shelf = Shelf(database)
            return shelf.get(shelf.served()[0]) or b""


class SiteView(msgspec.Struct, frozen=True):
    release: int | None
    counters: Counters
    problems: list[str]

    def settled(self, release: int) -> bool:
        """The site serves `release`, or has a model and no bytes left to ask for another."""
        return self.release == release or (bool(self.release) and LIMIT_REACHED in self.problems)


class Answered(msgspec.Struct, frozen=True):
    ids: list[str]
    labels: list[str]
    release: int

    @classmethod
    def of(cls, answers: list[Answer]) -> "Answered":
        return cls([a.id for a in answers], [a.label for a in answers], answers[0].release)


class Fleet(Protocol):
    """Times are seconds into the stream, which begins when every site has its first release."""

    zero_s: float  # the coordinator's time then

    def advance(self, time_s: float) -> None: ...

    def settle(self) -> float:
        """Go on until no job runs and every site serves its release. Returns the time."""

    def predict(
        self, site: int, inputs: Array, labels: Sequence[str | None] | None
    ) -> Answered: ...

    def label(self, site: int, labels: list[tuple[str, str]]) -> None: ...

    def command(self, command: Command) -> None: ...

    def views(self) -> list[SiteView]: ...

    def close(self) -> None: ...
