"""The questions and answers of the Labelling page's API."""

from typing import Annotated, Literal

from pydantic import Field

from siftline_central.store.samples import LabelledBy
from siftline_central.web.routing import Answer, Question

MOST_CHANGES = 1000


class Class(Answer):
    name: str
    samples: int
    learnt: bool
    """Whether the newest release has it. One that is added needs three labelled samples."""


class Teacher(Answer):
    name: str
    model_labelled: int
    unsure: int
    waiting: int
    problems: list[str]
    summary: str


class Overview(Answer):
    kind: Literal["images", "clips", "sequences", "table", "sparse"]
    shape: list[int]
    classes: list[Class]
    sites: list[str]
    unlabelled: int
    labelled_by: dict[LabelledBy, int]
    gate_labels: int
    """Labelled audit samples of the latest week."""
    gate_lacks: int
    audit_waiting: int
    audit_passed_over: int
    """Audit samples that people skipped or deleted. The gate's figures leave them out."""
    gate: str
    teacher: Teacher | None
    guessing: int | None
    """The release that guesses: one on its way to the sites, or theirs. Null if it is untrained."""
    training: int | None
    """The release that is in training."""
    new_labels: int
    """Since the last retrain."""


class Sample(Answer):
    position: int
    """Its number in the store, by which edits name it."""
    site: str
    id: str
    """What the site's `predict` called it, unless the caller gave an id of its own."""
    received_at: str
    fidelity: str
    label: str | None
    labelled_by: LabelledBy | None
    mark: Literal["skipped", "checked", "deleted"] | None
    audit: bool
    """It measures releases, so it never comes with a guess."""
    audit_chance: float | None
    """With which its site drew it. The centre then draws uniformly among such samples."""
    guess: str | None
    """Null also while the release is untrained, or has not come to this sample yet."""
    confidence: float | None
    image: str | None = None
    """For an image or a clip: the path of a PNG file."""
    thumbnail: str | None = None
    """A small copy of that as a `data:` URL, if `thumbnails` was asked for."""
    cells: list[float | str | None] | None = None
    """For a table: one for each of `columns`."""
    series: list[list[float | None]] | None = None
    """For a sequence: its first channels. A long one is thinned to its lows and highs."""
    entries: list[tuple[int, float]] | None = None
    """For a sparse row: its largest entries, as index and value."""
    entry_count: int | None = None


class Samples(Answer):
    samples: list[Sample]
    columns: list[str]
    """The first columns of a table."""
    next: int | None = None
    """Give it as `before` for the next page."""


class Change(Question):
    position: Annotated[int, Field(ge=1, lt=2**63)]
    action: Literal["label", "skip", "delete"] = "label"
    label: str | None = None
    """One of the classes."""
    was: str | None = None
    """The label that you saw. If the sample has another by now, that one stands."""


class Changes(Question):
    changes: Annotated[list[Change], Field(min_length=1, max_length=MOST_CHANGES)]


class Edit(Answer):
    changed: list[int]
    """Positions. A change that was already made is neither here nor a conflict."""
    conflicts: list[int]
    """Samples that were left as they are, as someone else had changed or deleted them."""
    undone: bool


class ClassName(Question):
    name: str
