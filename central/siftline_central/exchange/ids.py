"""How an export names a sample, so that an import finds it again.

An id is `sl-PROJECT-POSITION-CHECK`. No spreadsheet takes that for a number or a date. The check
tells when a position has come to mean another sample, as after a restore from backup.

A *stamp* is an id and a hash of the label at the time, for files that have no room for more. So an
import can tell what a person has changed from what merely came back.
"""

import functools
import hashlib
import re
from typing import NamedTuple

MODEL_LABELLED = "model-labelled"
_STAMP = re.compile(
    rf"sl-([0-9a-z]+)-(\d{{1,18}})-([0-9a-f]{{4}})(?:\.([0-9a-f]{{6}})(\.{MODEL_LABELLED})?)?"
)


class SampleId(NamedTuple):
    project: str
    position: int
    check: str

    @classmethod
    def of(cls, project: str, position: int, site: int, site_id: int) -> "SampleId":
        return cls(project, position, _hash(f"{site} {site_id}")[:4])

    def __str__(self) -> str:
        return f"sl-{self.project}-{self.position}-{self.check}"


class Stamp(NamedTuple):
    id: SampleId
    label_hash: str | None
    model_labelled: bool

    @classmethod
    def of(cls, id_: SampleId, label: str | None, *, model_labelled: bool) -> "Stamp":
        return cls(id_, label_hash(label), model_labelled)

    @classmethod
    def find(cls, text: str) -> "Stamp | None":
        """The stamp or bare id in `text`, whatever a file manager has put around it.

        >>> Stamp.find("Copy of SL-3FA2C1-17-9c1f (2).png").id
        SampleId(project='3fa2c1', position=17, check='9c1f')
        """
        if not (found := _STAMP.search(text.lower())):
            return None
        return cls(SampleId(found[1], int(found[2]), found[3]), found[4], bool(found[5]))

    def __str__(self) -> str:
        return f"{self.id}.{self.label_hash}" + f".{MODEL_LABELLED}" * self.model_labelled


@functools.lru_cache(4096)
def label_hash(label: str | None) -> str:
    return _hash(label or "")[:6]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
