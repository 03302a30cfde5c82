"""The Labelling page's API."""

import functools
import time
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi import Path as InPath

from siftline_central.labelling import listing
from siftline_central.labelling.classes import offered_classes
from siftline_central.labelling.standing import labelling_status
from siftline_central.logbook import moment
from siftline_central.removal import INITIAL_NAME, site_number
from siftline_central.store import edits
from siftline_central.store.categories import category_names
from siftline_central.store.database import Store
from siftline_central.store.samples import INITIAL, LabelledBy
from siftline_central.web import labelling_messages as said
from siftline_central.web import labelling_views as views
from siftline_central.web.routing import API, Folder, Snapshot, Ticket, submit
from siftline_common.samples.labels import respelled
from siftline_common.schema import Array, Clips, Images, Sequences, Sparse, Table

router = APIRouter(prefix="/labelling", tags=["Labelling"])
_LAST = 2**63 - 1
# Columns, channels, points of a channel, and entries: in a list, and for one sample by itself.
_BRIEF, _WHOLE = (200, 8, 128, 24), (10_000, 64, 2000, 2000)
_PNG: dict[int | str, dict[str, Any]] = {200: {"content": {"image/png": {}}}}

Count = Annotated[int, Query(ge=1, le=200)]
Number = Annotated[int, InPath(ge=1, le=_LAST)]
Thumbnails = Annotated[bool, Query(description="With a small copy of each image or clip.")]
Before = Annotated[int, Query(ge=1, le=_LAST, description="`next` of the page before.")]


@router.get("")
def read_overview(store: Snapshot) -> said.Overview:
    """The classes, how much is labelled, what the gate lacks, and how the teacher does."""
    layout, history, rollout = store.identity.layout, store.history, store.history.rollout()
    counts, stored = dict.fromkeys(offered_classes(store), 0), store.samples.label_counts()
    for name, count in zip(respelled(stored, tuple(counts)), stored.values(), strict=True):
        if name is not None and name in counts:
            counts[name] += count
    learnt = set(history.newest().classes)
    guessing = history.release(rollout.candidate or rollout.current)
    return said.Overview.model_validate(
        labelling_status(store)
        | {
            "kind": type(layout).__name__.lower(),
            "shape": layout.shape,
            "classes": [
                {"name": k, "samples": n, "learnt": k in learnt} for k, n in counts.items()
            ],
            "sites": list(_site_names(store).values()),
            "guessing": None if guessing.blank else guessing.number,
            "training": history.training(),
            "new_labels": store.samples.labels_taken() - history.last_job().labels_taken,
        }
    )


@router.get("/queue")
def read_queue(
    store: Snapshot,
    count: Count = 50,
    labeller: Annotated[
        str, Query(max_length=64, description="Any name. Other names get other samples.")
    ] = "",
    thumbnails: Thumbnails = False,
) -> said.Samples:
    """Unlabelled samples: a fifth are audit samples, and the rest come most valuable first."""
    dealt = _desks(store.folder).deal(store, labeller, count, time.monotonic())
    return _samples(store, dealt, thumbnails)


@router.get("/labelled")
def read_labelled(
    store: Snapshot,
    label: str | None = None,
    site: str | None = None,
    by: LabelledBy | None = None,
    count: Count = 50,
    before: Before = _LAST,
    thumbnails: Thumbnails = False,
) -> said.Samples:
    """Labelled samples, the latest first."""
    number = None if site is None else site_number(store, site)
    found = listing.labelled(store, count + 1, before, label, number, by)
    return _page(store, found, count, thumbnails)


@router.get("/skipped")
def read_skipped(
    store: Snapshot, count: Count = 50, before: Before = _LAST, thumbnails: Thumbnails = False
) -> said.Samples:
    """Samples that someone could not label, the latest first."""
    return _page(store, listing.skipped(store, count + 1, before), count, thumbnails)


@router.get("/doubted")
def read_doubted(
    store: Snapshot, count: Count = 50, thumbnails: Thumbnails = False
) -> said.Samples:
    """Labels that are probably wrong, the likeliest first. Give one again to confirm it."""
    return _samples(store, store.guesses.doubted(count), thumbnails)


@router.get("/samples")
def read_samples(
    store: Snapshot,
    position: Annotated[list[int], Query(max_length=200, description="Repeat it for several.")],
    thumbnails: Thumbnails = False,
) -> said.Samples:
    """Those of the samples that exist."""
    return _samples(store, position, thumbnails)


@router.get("/samples/{position}")
def read_sample(store: Snapshot, position: Number) -> said.Samples:
    """One sample, in more detail than a list gives."""
    _input(store, position)
    return _samples(store, [position], most=_WHOLE)


@router.get("/samples/{position}/image", response_class=Response, responses=_PNG)
def read_image(
    store: Snapshot,
    position: Number,
    side: Annotated[int, Query(ge=8, le=1024, description="The most pixels each way.")] = 1024,
    moving: Annotated[bool, Query(description="A clip as an animation.")] = False,
) -> Response:
    """An image, or up to six frames of a clip side by side."""
    layout = store.identity.layout
    if not isinstance(layout, Images | Clips):
        raise HTTPException(404, "this project's samples are not images or clips")
    sample, moving = _input(store, position), moving and isinstance(layout, Clips)
    content = views.animation(sample) if moving else views.still(layout, sample, side)
    return Response(content, media_type="image/png")


@router.post("/edits", status_code=202)
def edit_samples(folder: Folder, body: said.Changes) -> Ticket:
    """Label, relabel, skip or delete samples. The command's number is also the edit's."""
    changes = [
        edits.Change(c.position, edits.Action(c.action), c.label, c.was) for c in body.changes
    ]
    return submit(folder, edits.EditSamples(changes))


@router.get("/edits/{number}")
def read_edit(store: Snapshot, number: Number) -> said.Edit:
    """What an edit did, once its command is done. After an undo, what that did."""
    if (edit := store.edits.edit(number)) is None:
        raise HTTPException(404, f"there is no edit {number}, or its command is not done yet")
    changed = [step.position for step in edit.steps if step.position not in edit.conflicts]
    return said.Edit(changed=changed, conflicts=edit.conflicts, undone=edit.undone)


@router.post("/edits/{number}/undo", status_code=202)
def undo_edit(folder: Folder, number: Number) -> Ticket:
    """Take an edit back. A deletion can be undone for ten minutes."""
    return submit(folder, edits.UndoEdit(number))


@router.post("/classes", status_code=202)
def add_class(folder: Folder, body: said.ClassName) -> Ticket:
    """Offer another class."""
    return submit(folder, edits.NameClass(body.name))


@router.delete("/classes", status_code=202)
def remove_class(folder: Folder, name: Annotated[str, Query(max_length=1000)]) -> Ticket:
    """Take back a class that was added, while no sample has it and no release has learnt it."""
    return submit(folder, edits.NameClass(name, offered=False))


@functools.cache
def _desks(_: Path) -> listing.Desks:
    return listing.Desks()


def _site_names(store: Store) -> dict[int, str]:
    return {INITIAL: INITIAL_NAME} | {site.number: site.name for site in store.sites.all()}


def _input(store: Store, position: int) -> Array:
    if not listing.shown(store, [position]):
        raise HTTPException(404, f"there is no sample {position}")
    sample: Array = store.samples.inputs([position])[0]
    return sample


def _page(store: Store, positions: list[int], count: int, thumbnails: bool) -> said.Samples:
    page = _samples(store, positions[:count], thumbnails)
    page.next = positions[count - 1] if len(positions) > count else None
    return page


def _samples(
    store: Store, positions: list[int], thumbnails: bool = False, most: tuple[int, ...] = _BRIEF
) -> said.Samples:
    layout, names, samples = store.identity.layout, _site_names(store), []
    (columns, channels, points, entries), categories = most, category_names(store)
    for each in listing.shown(store, positions):
        drawn = each.audit_level is not None and each.site != INITIAL
        sample = said.Sample.model_validate(
            each._asdict()
            | {
                "site": names.get(each.site, str(each.site)),
                "id": f"{each.id:016x}",
                "received_at": moment(each.received_at),
                "mark": None if each.mark == edits.Mark.DRAWN else each.mark,
                "audit": each.audit_level is not None,
                "audit_chance": 0.5 ** (each.audit_level or 0) if drawn else None,
            }
        )
        samples.append(sample)
        if isinstance(layout, Images | Clips):
            sample.image = f"{API}{router.prefix}/samples/{each.position}/image"
            if not thumbnails:
                continue
        (values,) = store.samples.inputs([each.position])
        match layout:
            case Images() | Clips():
                sample.thumbnail = views.thumbnail(layout, values)
            case Table():
                sample.cells = views.cells(layout, values, columns, categories)
            case Sequences():
                sample.series = views.series(values, channels, points)
            case Sparse():
                sample.entries, sample.entry_count = views.entries(values, entries), len(values) - 1
    return said.Samples(samples=samples, columns=views.columns_of(layout, columns))
