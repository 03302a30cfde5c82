"""A project of points whose samples wait for labels, and the page's commands without a page."""

import itertools
import random

import numpy as np

from siftline_central.labelling.background import Upkeep
from siftline_central.labelling.editing import carry_out
from siftline_central.labelling.listing import Desks, shown
from siftline_central.store.edits import Change, EditSamples, UndoEdit
from siftline_common.protocol.parcels import Sample
from siftline_common.release.runtime import Model

_numbers = itertools.count(10**6)


def send(store, inputs, labels=None, audit=None, site=1):
    """Store samples as if `site` had sent them, and return their positions."""
    labels, last = [None] * len(inputs) if labels is None else labels, store.samples.last_position()
    inputs = np.asarray(inputs, store.identity.layout.dtype)
    pairs = zip(inputs, labels, strict=True)
    with store.transaction:
        store.samples.add(
            site, 1, [Sample(next(_numbers), x.tobytes(), y, audit) for x, y in pairs], 0
        )
    return [each.position for each in store.samples.after(last)]


def catch_up(store, wall=0.0):
    upkeep = Upkeep(store, Model, random.Random(0), lambda: wall)
    for now in itertools.count():
        if upkeep.step(now) is None:
            return


def page(store, count=50):
    return shown(store, Desks().deal(store, "", count, 0))


def do(store, command, wall=0.0):
    with store.transaction:
        carry_out(store, number := next(_numbers), command, wall)
    return number


def edit(store, *changes, wall=0.0):
    return do(store, EditSamples([Change(*change) for change in changes]), wall)


def undo(store, number, wall=0.0):
    do(store, UndoEdit(number), wall)
    return store.edits.edit(number)


def labels(store, positions):
    return [each.label for each in shown(store, positions)]


def truth(store, positions):
    return ["right" if x > 0 else "left" for x in store.samples.inputs(positions)[:, 0]]
