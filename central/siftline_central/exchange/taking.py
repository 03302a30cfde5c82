"""The coordinator's part of an import: one page of it goes into the store."""

import itertools

from siftline_central.store.categories import note_categories
from siftline_central.store.commands import Import
from siftline_central.store.database import Store
from siftline_central.store.edits import Edit
from siftline_central.store.samples import INITIAL, LabelledBy
from siftline_common.protocol.parcels import Sample


def take_import(store: Store, number: int, page: Import, wall: float) -> None:
    samples = store.samples
    samples.unlabel([position for position, label, _ in page.labels if label is None])
    for model, by in ((False, LabelledBy.OPERATOR), (True, LabelledBy.TEACHER)):
        samples.label(((at, label) for at, label, m in page.labels if label and m == model), by)
    numbered = enumerate(page.samples, page.first_id)
    for model, run in itertools.groupby(numbered, lambda pair: pair[1][2]):
        added = (Sample(id_, raw, label) for id_, (raw, label, _) in run)
        samples.add(INITIAL, 0, added, wall, LabelledBy.TEACHER if model else LabelledBy.OPERATOR)
    note_categories(store, page.categories)
    if lessons := sum(bool(label) and not m for _, label, m in (*page.labels, *page.samples)):
        store.edits.save(number, Edit(wall, [], []), lessons)
