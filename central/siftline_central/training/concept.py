"""Finding a change of concept in the stored samples, and the older samples that it contradicts.

Stored samples are selected, so a rise in mistakes among them proves nothing. The question here is
whether a *place* in the embedding has changed its label. A *split* divides the samples into earlier
and later ones. A later sample is *disputed* if its earlier neighbours vote for one class, its later
neighbours vote for another, and the earlier ones are about as near. Its own label settles the
dispute. Without a change, the later voters win about half of the disputes at most, whatever the
noise and wherever the selector looked. After one they win nearly all for some pair of classes,
which is a *move*.

docs/lessons.md lists the guards against wrong sites, shifted inputs and new classes.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from siftline_central.store.samples import INITIAL
from siftline_common.schema import Array
from siftline_common.summaries.points import product, project, squared_lengths

_PAGE = 512  # samples compared at a time
_FEWEST = 24  # samples on either side of a split
_GROWTH = 1.3  # of the later side, from one split to the next
_MOST_EARLIER, _MOST_LATER = 512, 256  # samples that stand for each side
_PLACING = 1000  # samples that place a change in time
_AROUND = 4  # gaps between those, over which a second look goes
_MOST_VOTERS = 512  # on the older samples of one class
_MOST_CHANGES = 3
_FAMILIAR = 1.5  # the squared distance to the earlier voters, over that to the later ones
_LEAD = 2  # of wins over losses; a narrower one is a matter for ordinary training
_PAIR_COST = 1.0  # of the evidence, or many classes would add up chance wins
_EVIDENCE = 7.0  # a log likelihood ratio: about seven disputes won each way, and none lost
_ONE_WAY_EVIDENCE = 12.0
_REACH = 4.0  # a squared distance, over the usual one between voters
_ID_GAP = 2**40  # ids count up from a new random point at each start of an agent
_NO_VOTE = -1

_Moves = list[tuple[int, int]]  # the class that a place had, and the one that it has


@dataclass(frozen=True)
class Change:
    row: int  # the first sample of the present concept; a spool may deliver older ones after it
    trusted: Array  # bool, N: False for older samples that the present concept contradicts


@dataclass(frozen=True)
class _Store:
    """A row for each sample, in the order seen. Elsewhere, samples are arrays of such rows."""

    points: Array
    labels: Array
    sites: Array
    one_site: bool
    rng: np.random.Generator

    def thinned(self, rows: Array, most: int) -> Array:
        return rows if len(rows) <= most else self.rng.choice(rows, most, replace=False)

    def vote(self, asking: Array, voters: Array, *, abroad: bool = False) -> tuple[Array, ...]:
        """For each of `asking`: the label that two of its three nearest voters share, the nearer
        of those two, and the squared distance to the second nearest voter.

        Nobody votes on itself, nor with `abroad` on its own site.
        """
        if len(asking) > _PAGE:
            pages = np.array_split(asking, math.ceil(len(asking) / _PAGE))
            parts = [self.vote(page, voters, abroad=abroad) for page in pages]
            return tuple(np.concatenate(part) for part in zip(*parts, strict=True))
        if len(voters) == 0:
            return np.full(len(asking), _NO_VOTE), asking, np.full(len(asking), np.inf)
        points, others = self.points[asking], self.points[voters]
        distances = product(-2 * points, np.ascontiguousarray(others.T))
        distances += squared_lengths(others)
        if abroad and not self.one_site:
            np.putmask(distances, self.sites[asking, None] == self.sites[voters], np.inf)
        else:
            np.putmask(distances, asking[:, None] == voters, np.inf)
        nearest, gaps = np.empty((3, len(asking)), np.int64), np.empty((3, len(asking)))
        for rank in range(3):
            nearest[rank] = distances.argmin(axis=1)
            taken = np.arange(len(asking)), nearest[rank]
            gaps[rank], distances[taken] = distances[taken], np.inf
        first, second, third = np.where(gaps < np.inf, self.labels[voters[nearest]], _NO_VOTE)
        leads = (first == second) | (first == third)
        lengths = squared_lengths(points)
        return (
            np.where(leads, first, np.where(second == third, second, _NO_VOTE)),
            voters[np.where(leads, nearest[0], nearest[1])],
            np.maximum(gaps[1] + lengths, 1e-5 * lengths),  # less than this is rounding
        )


def find_change(
    embeddings: Array,
    targets: Array,
    sites: Array,
    ids: Array,
    *,
    rng: np.random.Generator,
    fleet: int = 0,
) -> Change | None:
    """The latest change of concept among N labelled samples in order of arrival, if any.

    `embeddings` is N×features and `targets` has class positions. `sites` has site numbers, with
    INITIAL for the initial samples, and `ids` has each site's ids for its samples. `fleet` is the
    number of sites now, if some have sent nothing or have left.
    """
    sent = sites != INITIAL
    if np.count_nonzero(sent) < _FEWEST:
        return None
    # The initial samples have no order in time, and may be sorted by class.
    initial, sent = rng.permutation(np.flatnonzero(~sent)), np.flatnonzero(sent)
    order = np.concatenate([initial, sent[_order_seen(sites[sent], ids[sent])]])
    one_site = (fleet or len(np.unique(sites[sent]))) == 1
    store = _Store(project(embeddings)[order], targets[order], sites[order], one_site, rng)
    rows, trusted, starts = np.arange(len(order)), np.ones(len(order), bool), list[int]()
    # An older change may have moved other classes. It shows once this one is out of the way.
    while len(starts) < _MOST_CHANGES and (found := next(_changes(store, rows), None)):
        start, contradicted = found
        starts.append(start)
        trusted[order[contradicted]] = False
        rows = rows[trusted[order[rows]]]
    return Change(int(order[max(starts)]), trusted) if starts else None


def _order_seen(sites: Array, ids: Array) -> Array:
    """Positions in order of arrival, sorted by when the samples were seen, as far as ids tell.

    A spool sends its leftovers of the old concept just when a release has learnt the new one, for
    then they look like mistakes. Taken as they arrive, they would seem to change the concept back.
    But a sample was seen before the arrival of any with a higher id from the same run of its agent.
    """
    by_id = np.lexsort((ids, sites))
    breaks = (np.diff(sites[by_id]) != 0) | (np.diff(ids[by_id]) > _ID_GAP)
    offsets = len(ids) * np.concatenate([[0], np.cumsum(breaks)])  # so that runs do not mix
    seen_by = np.minimum.accumulate((by_id + offsets)[::-1])[::-1] - offsets
    return np.asarray(by_id[np.argsort(seen_by, kind="stable")])


def _changes(store: _Store, rows: Array) -> Iterator[tuple[int, Array]]:
    """The first sample of a new concept and the samples that it contradicts, the latest first."""
    sent = int(np.count_nonzero(store.sites[rows] != INITIAL))
    for first, split in _splits(len(rows), sent):
        if not (moves := _proven_moves(store, rows[first:split], rows[split:])):
            continue
        # A split beside the change mixes the concepts on one side, so the first answer is rough.
        start = _start(store, rows, first, split, moves)
        if start - first >= _FEWEST:
            start = _start(store, rows, first, start, moves)
        earlier, later = rows[max(0, min(first, start - _FEWEST)) : start], rows[start:]
        if len(earlier) < _FEWEST or not (moves := _proven_moves(store, earlier, later)):
            continue
        before, after = store.thinned(earlier, _MOST_EARLIER), store.thinned(later, _PLACING)
        held = _leanings(store, before, -_sides(store, before, earlier, later, moves))
        moved = _leanings(store, after, _sides(store, after, earlier, later, moves))
        if _most_agree(store, held) and _most_agree(store, moved):
            dissenting = [site for site, leaning in moved.items() if leaning < 0]
            voters = later[~np.isin(store.sites[later], dissenting)]
            if len(contradicted := _contradicted(store, rows[:start], voters, moves)):
                yield int(rows[start]), contradicted


def _splits(count: int, sent: int) -> Iterator[tuple[int, int]]:
    """Where the earlier side starts, and where the later one does.

    Short earlier sides show the end of a concept that the whole past would outvote.
    """
    longest = min(sent, count - _FEWEST)
    if longest < _FEWEST:
        return
    steps = math.ceil(math.log(longest / _FEWEST, _GROWTH)) + 1
    for length in np.unique(np.geomspace(_FEWEST, longest, steps).round()).astype(int).tolist():
        split = count - length
        for back in sorted(
            {min(split, max(n, 2 * _FEWEST)) for n in (length // 3, length, 3 * length, split)}
        ):
            yield split - back, split


def _proven_moves(store: _Store, earlier: Array, later: Array) -> _Moves:
    evidence, pair = _evidence(store, earlier, later)
    if pair and not _is_enough(evidence):
        # Two classes among many have few samples, which the others outvote or thinning leaves out.
        sides = [side[np.isin(store.labels[side], pair)] for side in (earlier, later)]
        if len(sides[1]) < len(later):
            evidence, _ = _evidence(store, *sides)
    return list(evidence) if _is_enough(evidence) else []


def _is_enough(evidence: dict[tuple[int, int], float]) -> bool:
    """Boundaries wander a little all the time, but classes do not trade places by chance."""
    traded = {old for old, _ in evidence} & {new for _, new in evidence}
    return sum(evidence.values()) >= (_EVIDENCE if traded else _ONE_WAY_EVIDENCE)


def _evidence(
    store: _Store, earlier: Array, later: Array
) -> tuple[dict[tuple[int, int], float], tuple[int, ...]]:
    """For each move that has any, the log likelihood ratio of its disputes against a fair coin.
    And the two classes that the earlier voters confuse most, if any.
    """
    earlier, later = store.thinned(earlier, _MOST_EARLIER), store.thinned(later, _MOST_LATER)
    was, witness, far = store.vote(later, earlier)
    pairs = np.sort([was, store.labels[later]], axis=0).T.tolist()
    confused = Counter((a, b) for a, b in pairs if _NO_VOTE < a < b)
    now, _, near = store.vote(later, store.thinned(later, len(earlier)), abroad=True)
    known = np.isin(now, store.labels[earlier])  # which neither a new class nor _NO_VOTE is
    disputed = (was != now) & (was != _NO_VOTE) & known & (far <= _FAMILIAR * near)
    was, now, witness, label = (each[disputed] for each in (was, now, witness, store.labels[later]))
    # A class that has only gained a neighbour still holds the places of its own samples.
    successor = store.vote(witness, later)[0]
    won = (label == now) & (successor == now)
    lost = (label == was) | ((label == now) & (successor == was))
    evidence = {}
    for old, new in sorted(set(zip(was[won].tolist(), now[won].tolist(), strict=True))):
        # A witness counts once, or one wrong label could lose any number of disputes.
        wins, losses = (len(set(witness[(was == old) & (now == new) & o])) for o in (won, lost))
        ratio = sum(n * math.log(2 * n / (wins + losses)) for n in (wins, losses) if n)
        if wins > _LEAD * losses and ratio > _PAIR_COST:
            evidence[old, new] = ratio - _PAIR_COST
    return evidence, max(confused, key=confused.__getitem__, default=())


def _start(store: _Store, rows: Array, first: int, split: int, moves: _Moves) -> int:
    """The place in `rows` from which the new labels lead the old ones by most."""
    places = first + np.flatnonzero(np.isin(store.labels[rows[first:]], moves))[::-1]
    places = places[store.sites[rows[places]] != INITIAL]
    # First a few of them, denser near the present, and then those around the best of the few.
    for _ in range(2):
        ages = np.unique(np.geomspace(1, len(places), _PLACING).round()).astype(int) - 1
        sides = _sides(store, rows[places[ages]], rows[first:split], rows[split:], moves)
        best = int(np.cumsum(sides).argmax())
        start = int(places[ages[best]])
        places = places[ages[best] : ages[min(best + _AROUND, len(ages) - 1)] + 1]
    return start


def _sides(store: _Store, asking: Array, earlier: Array, later: Array, moves: _Moves) -> Array:
    """1 for a sample with the new label of a place that moved, −1 with the old one, or else 0."""
    earlier, later = (side[np.isin(store.labels[side], moves)] for side in (earlier, later))
    was = store.vote(asking, store.thinned(earlier, _MOST_EARLIER))[0]
    now = store.vote(asking, store.thinned(later, _MOST_LATER))[0]
    label = store.labels[asking]
    moved = np.any([(was == old) & (now == new) for old, new in moves], axis=0)
    return np.asarray(moved * ((label == now).astype(int) - (label == was)))


def _leanings(store: _Store, rows: Array, sides: Array) -> dict[int, int]:
    """The sum of `sides` for each site that took any."""
    sites, sides = store.sites[rows[sides != 0]], sides[sides != 0]
    return {site: int(sides[sites == site].sum()) for site in np.unique(sites).tolist()}


def _most_agree(store: _Store, leanings: dict[int, int]) -> bool:
    agreeing = [site for site, leaning in leanings.items() if leaning > 0]
    backed = len(agreeing) > 1 or store.one_site or INITIAL in agreeing
    return backed and 2 * len(agreeing) > len(leanings)


def _contradicted(store: _Store, older: Array, present: Array, moves: _Moves) -> Array:
    """Only the classes of a move vote, so a thin present cannot unseat the other classes."""
    found = [np.zeros(0, np.int64)]
    for old in sorted({old for old, _ in moves}):
        rivals = [new for source, new in moves if source == old]
        voters = present[np.isin(store.labels[present], [old, *rivals])]
        voters, asking = store.thinned(voters, _MOST_VOTERS), older[store.labels[older] == old]
        vote, _, far = store.vote(asking, voters)
        against = np.isin(vote, rivals)
        # A class that only lost ground may live on where the selector has not looked.
        if against.any() and all(new != old for _, new in moves):
            against &= far <= _REACH * np.median(store.vote(voters, voters)[2])
        found.append(asking[against])
    return np.concatenate(found)
