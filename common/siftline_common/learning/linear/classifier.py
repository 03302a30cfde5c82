"""The online learners for use on their own, in scikit-learn's manner."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from siftline_common.config import load_settings, suggest
from siftline_common.errors import InputError
from siftline_common.learning.linear import saving
from siftline_common.learning.linear.learner import Learner
from siftline_common.learning.linear.rows import Rows, rows_of
from siftline_common.learning.linear.settings import RULES, LinearSettings, Rule
from siftline_common.schema import MAX_CLASSES, Array


class OnlineClassifier:
    """PAC or FSOL, steadied by a weighted reservoir of its earlier weights.

    `options` are the fields of `LinearSettings`. Rows are an array, or any scipy sparse matrix.
    How they are split among calls makes no difference, once all classes are known.

    >>> model = OnlineClassifier("pac", C=0.5)
    >>> model.partial_fit([[1, 0], [0, 2]], ["spam", "ham"]).predict([[3, 0], [0, 3]]).tolist()
    ['spam', 'ham']
    >>> round(model.decision_function([[3, 0]]).item(), 2)
    1.7
    """

    def __init__(self, rule: Rule = "pac", *, seed: int = 0, **options: Any) -> None:
        if rule not in RULES:
            raise InputError(f"unknown rule {rule!r}; {suggest(rule, RULES)}")
        plain = ((k, v.item() if isinstance(v, np.generic) else v) for k, v in options.items())
        self.rule = rule
        self.settings = load_settings(LinearSettings, None, plain)
        self._seed = seed
        self._learner: Learner | None = None
        self._positions: dict[saving.Name, int] = {}

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from each row in turn. A class may be named in `classes`, or simply appear."""
        rows, labels = self._rows(X), _names(y)
        if len(labels) != rows.count:
            raise InputError(f"{rows.count:,} rows came with {len(labels):,} labels")
        named = {*labels, *([] if classes is None else _names(classes))}
        if new := named.difference(self._positions):
            self._add_classes(new, rows.features)
        if labels:
            self._fitted.learn(rows, np.fromiter(map(self._positions.get, labels), int))
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, and make one pass."""
        self._learner, self._positions = None, {}
        return self.partial_fit(X, y)

    def decision_function(self, X: Any) -> Array:
        """N×classes. For two classes it is N, and positive for the second."""
        rows = self._rows(X)
        scores = rows.scores(self._fitted.served, 0, rows.count)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Array:
        scores = self.decision_function(X)
        best = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        return self.classes_.take(best, mode="clip")  # one class may be all that it has seen

    def score(self, X: Any, y: Any) -> float:
        """The accuracy."""
        predicted, labels = self.predict(X), _names(y)
        if not 0 < len(labels) == len(predicted):
            raise InputError(f"{len(predicted):,} rows came with {len(labels):,} labels")
        return float(np.mean(predicted == np.array(labels)))

    @property
    def classes_(self) -> Array:
        """Those of the first call in sorted order, and then later ones."""
        return np.array(list(self._positions))

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted.weights) - 1

    @property
    def coef_(self) -> Array:
        """Classes × features, or 1 × features for two classes: the weights that answer."""
        return self._fitted.served[:-1].T.copy()

    @property
    def intercept_(self) -> Array:
        return np.array(self._fitted.served[-1])

    def save(self, path: str | os.PathLike[str]) -> None:
        """All that it needs to go on learning. The file is replaced in one step."""
        partial = Path(f"{os.fspath(path)}.partial")
        partial.write_bytes(saving.encode(self._fitted, list(self._positions)))
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            learner, classes = saving.decode(Path(path).read_bytes())
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        model = cls(learner.rule)
        model.settings, model._learner = learner.settings, learner
        model._positions = {name: i for i, name in enumerate(classes)}
        return model

    @property
    def _fitted(self) -> Learner:
        if self._learner is None:
            raise InputError("this classifier has learnt nothing yet; call partial_fit first")
        return self._learner

    def _rows(self, matrix: Any) -> Rows:
        rows = rows_of(matrix)
        if self._learner and rows.features != self.n_features_in_:
            raise InputError(
                f"these rows have {rows.features:,} features, and the earlier ones had "
                f"{self.n_features_in_:,}"
            )
        return rows

    def _add_classes(self, new: set[saving.Name], features: int) -> None:
        if (count := len(self._positions) + len(new)) > MAX_CLASSES:
            raise InputError(f"there are {count:,} classes, and the limit is {MAX_CLASSES:,}")
        if len({isinstance(name, str) for name in (*self._positions, *new)}) > 1:
            raise InputError("labels must be all text or all numbers")
        if self._learner is None:
            self._learner = Learner(self.rule, self.settings, features, count, self._seed)
        self._learner.grow(count)
        for name in sorted(new):
            self._positions[name] = len(self._positions)


def _names(labels: Any) -> list[saving.Name]:
    array = np.asarray(labels)
    names: list[saving.Name] = array.tolist() if array.ndim == 1 else []
    if array.ndim != 1 or not all(isinstance(n, saving.Name) and n == n for n in set(names)):
        raise InputError("give a list of labels, each of them text or a number, and none missing")
    return names
