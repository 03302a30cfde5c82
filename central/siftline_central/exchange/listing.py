"""The stored samples that an export takes.

They are read a page at a time. One long read would keep the write-ahead log from being emptied.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siftline_central.exchange.ids import MODEL_LABELLED, SampleId, Stamp
from siftline_central.labelling.classes import offered_classes
from siftline_central.removal import INITIAL_NAME, site_number
from siftline_central.store.database import Store
from siftline_central.store.edits import Mark
from siftline_central.store.samples import LabelledBy
from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.samples.labels import label_text, respelled
from siftline_common.schema import Array, from_bytes, sample_bytes

_PAGE_SAMPLES, _PAGE_BYTES = 2000, 4_000_000
_WORDS = {
    LabelledBy.INITIAL: "initial",
    LabelledBy.SITE: "site",
    LabelledBy.OPERATOR: "person",
    LabelledBy.TEACHER: MODEL_LABELLED,
}
_KINDS = {
    "unlabelled": "label IS NULL",
    "labelled": f"labelled_by != '{LabelledBy.TEACHER}'",
    MODEL_LABELLED: f"labelled_by = '{LabelledBy.TEACHER}'",
    "audit": "audit_level IS NOT NULL",
}


@dataclass(frozen=True)
class Filter:
    """A sample must be of all the `kinds`, from one of the `sites`, and have one of the `labels`.

    Of those, the `last` to arrive are taken.
    """

    kinds: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    last: int | None = None


class Listed(NamedTuple):
    id: SampleId
    site: str
    received_at: float
    label: str | None
    labelled_by: str  # empty without a label
    audit: bool
    fidelity: str
    sample: Array

    @property
    def stamp(self) -> Stamp:
        return Stamp.of(self.id, self.label, model_labelled=self.labelled_by == MODEL_LABELLED)


def known_labels(store: Store) -> tuple[str, ...]:
    """The classes, also those that people have added, and then labels that are no class yet."""
    classes = offered_classes(store) if store.history.numbers() else ()
    return tuple(dict.fromkeys([*classes, *store.samples.labels()]))


def _is_stored(store: Store, id_: SampleId) -> bool:
    query = "SELECT site, id FROM samples WHERE position = ?"
    found = store.transaction.execute(query, [id_.position]).fetchone()
    return bool(found) and id_ == SampleId.of(store.identity.project, id_.position, *found)


def stored_position(store: Store, text: str) -> int:
    """Of the sample that an id or a bare position names."""
    if stamp := Stamp.find(text):
        if stamp.id.project != store.identity.project:
            raise InputError(f"{text} is a sample of another project")
        position, found = stamp.id.position, _is_stored(store, stamp.id)
    elif re.fullmatch(r"[0-9]{1,18}", text):
        position, found = int(text), len(store.samples.present(np.array([int(text)]))) > 0
    else:
        raise InputError(f"{text!r} is not a sample's id, as `export` writes, or its number")
    if not found:
        raise InputError(f"the store has no sample {text}; nothing was deleted")
    return position


def pages(store: Store, wanted: Filter) -> Iterator[list[Listed]]:
    """In order of arrival, as far as the last sample that is there now."""
    identity, sites = store.identity, {site.number: site.name for site in store.sites.all()}
    size = min(_PAGE_SAMPLES, 1 + _PAGE_BYTES // sample_bytes(identity.layout))
    source, names = _source(store, wanted)
    if wanted.last:
        query = f"SELECT position FROM {source} ORDER BY position DESC LIMIT 1 OFFSET :last"
        before = store.transaction.execute(query, names | {"last": wanted.last}).fetchone()
        names["after"] = before[0] if before else 0
    query = (
        "SELECT position, site, id, received_at, label, labelled_by, audit_level IS NOT NULL, "
        f"fidelity, raw FROM {source} ORDER BY position LIMIT {size}"
    )
    while rows := store.transaction.execute(query, names).fetchall():
        names["after"] = rows[-1][0]
        inputs = from_bytes(identity.layout, b"".join(row[-1] for row in rows))
        yield [
            Listed(
                SampleId.of(identity.project, position, site, id_),
                sites.get(site, INITIAL_NAME),
                at,
                label,
                _WORDS.get(by, ""),
                bool(audit),
                fidelity,
                sample,
            )
            for (position, site, id_, at, label, by, audit, fidelity, _), sample in zip(
                rows, inputs, strict=True
            )
        ]


def _source(store: Store, wanted: Filter) -> tuple[str, dict[str, object]]:
    known = known_labels(store)
    labels = respelled(map(label_text, wanted.labels), known)
    for label in labels:
        if label not in known:
            raise InputError(f"--class: there is no class {label!r}; {suggest(label or '', known)}")
    terms = ["position > :after AND position <= :until", *(_KINDS[k] for k in wanted.kinds)]
    terms += [f"position NOT IN (SELECT position FROM marks WHERE mark = '{Mark.DELETED}')"]
    terms += ["site IN (SELECT value FROM json_each(:sites))"] * bool(wanted.sites)
    terms += ["label IN (SELECT value FROM json_each(:labels))"] * bool(labels)
    return f"samples NOT INDEXED WHERE {' AND '.join(terms)}", {
        "after": 0,
        "until": store.samples.last_position(),
        "sites": json.dumps([site_number(store, name) for name in wanted.sites]),
        "labels": json.dumps(labels),
    }
