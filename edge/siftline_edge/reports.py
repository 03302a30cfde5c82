"""What a site's next report will say: tallies of all its traffic, and duels on some of it."""

from collections.abc import Sequence

import numpy as np

from siftline_common.errors import ReleaseError
from siftline_common.protocol.reports import Duel, Tally
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import choices, duel
from siftline_common.schema import Array
from siftline_common.summaries.views import count_inputs
from siftline_edge.predictor import Observed
from siftline_edge.state import SiteState
from siftline_edge.updates import Updates

# After this many samples in a report, ever fewer are drawn: 400 of a thousand, 2,100 of a million.
_DUEL_SAMPLES = 256


def surge(state: SiteState) -> bool:
    """Whether mistakes have come so much faster than usual that the report should not wait."""
    tally = state.tallies.get(state.release or 0)
    if tally is None:
        return False
    expected = state.usual_error * tally.labelled
    return tally.wrong > 2 * expected + 3


class Reporter:
    def __init__(self, state: SiteState, updates: Updates, rng: np.random.Generator) -> None:
        self._state = state
        self._updates = updates
        self._rng = rng

    def note_answers(self, seen: Observed, labels: Array) -> None:
        model, inputs = seen.model, []
        if views := model.conduct.views:
            inputs = count_inputs(views, model.schema.layout, seen.inputs).ravel().tolist()
        self._add(Tally.of_answers(model.number, seen.probabilities, inputs))
        self.note_labels(model.number, seen.probabilities.argmax(axis=1), labels)

    def note_labels(self, release: int, answers: Array, labels: Array) -> None:
        self._add(Tally.of_labels(release, answers, labels))

    def duel(
        self,
        model: Model,
        inputs: Array,
        labels: Sequence[str | None],
        probabilities: Array | None = None,
    ) -> None:
        """Try the rivals on a draw of these samples. Only a candidate is worth it unlabelled."""
        state, rivals = self._state, self._updates.rivals
        if not rivals:
            return
        rows = np.flatnonzero([bool(label or state.shadow) for label in labels])
        places = state.duel_offers + np.arange(len(rows))
        state.duel_offers += len(rows)
        rows = rows[self._rng.random(len(rows)) * (_DUEL_SAMPLES + places) < _DUEL_SAMPLES]
        if not len(rows):
            return
        drawn = model.run(inputs[rows])[0] if probabilities is None else probabilities[rows]
        for rival in rivals:
            try:
                rivalled = choices(rival, inputs[rows])
            except ReleaseError as error:
                self._updates.dismiss(rival, error)
                continue
            self._add_duel(
                duel(
                    model, drawn.argmax(axis=1), rival, rivalled, [labels[i] for i in rows.tolist()]
                )
            )

    def _add(self, tally: Tally) -> None:
        earlier = self._state.tallies.get(tally.release)
        self._state.tallies[tally.release] = earlier + tally if earlier else tally

    def _add_duel(self, new: Duel) -> None:
        duels = self._state.duels
        for i, earlier in enumerate(duels):
            if (earlier.release, earlier.rival) == (new.release, new.rival):
                duels[i] = earlier + new
                return
        duels.append(new)
