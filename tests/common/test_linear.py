"""The online learners, against their definitions written out in the plainest way."""

import math
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from scipy import sparse

from siftline_common.errors import InputError
from siftline_common.learning.linear import OnlineClassifier, saving, snapshots
from siftline_common.learning.linear.rows import Csr


def stream(count=300, features=30, classes=2, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, features)) * (rng.random((count, features)) < 0.2)
    y = (x @ rng.normal(size=(features, classes))).argmax(axis=1)
    x[np.arange(count), y] += 2
    wrong = rng.random(count) < noise
    return x, np.where(wrong, rng.integers(0, classes, count), y)


def by_definition(x, y, rule, C=1.0, eta=1.0, l1=0.1):
    """Every vector that the base learner held, with how long it lasted and when it went."""
    classes = y.max() + 1
    w = np.zeros((1 if classes == 2 else classes, x.shape[1] + 1))
    theta, past, survived = w.copy(), [], 0
    for time, (row, label) in enumerate(zip(x, y, strict=True)):
        row1, signs = np.append(row, 1), np.zeros(len(w))
        if classes == 2:
            signs[0] = 2 * label - 1
        else:
            signs[label] = 1
            signs[np.where(signs, -np.inf, w @ row1).argmax()] = -1
        if (loss := 1 - signs @ w @ row1) <= 1e-4:
            survived += 1
            continue
        past.append((w.copy(), survived, time))
        survived = 0
        if rule == "pac":
            w += loss / (signs @ signs * (row @ row) + 1 / (2 * C)) * np.outer(signs, row1)
        else:
            theta += eta * np.outer(signs, row1)
            w = np.sign(theta) * np.maximum(0, abs(theta) - eta * l1)
            w[:, -1] = theta[:, -1]
    return past, w


def served(model):
    return np.column_stack([model.coef_, model.intercept_])


def test_one_step_of_each_rule_by_hand():
    pac = OnlineClassifier("pac", C=0.5).partial_fit([[3, 0]], [1], classes=[0, 1])
    assert served(pac) == pytest.approx(np.array([[0.3, 0, 0.1]]))  # τ = 1 / (9 + 1)
    fsol = OnlineClassifier("fsol", eta=2, l1=1).partial_fit([[3, 0.5]], [0], classes=[0, 1])
    assert served(fsol).tolist() == [[-4, 0, -2]]  # θ = (−6, −1), less 2


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("rule", ["pac", "fsol"])
def test_the_base_learner_follows_its_rule(rule, classes, form):
    x, y = stream(60, classes=classes, noise=0)
    x, y = np.tile(x, (30, 1)), np.tile(y, 30)
    y[1700] = (y[1700] + 1) % classes
    past, w = by_definition(x, y, rule)
    assert max(survived for _, survived, _ in past) > 170  # so blocks were skimmed too
    model = OnlineClassifier(rule, average="none").fit(form(x), y)
    assert served(model) == pytest.approx(w, abs=1e-4)
    scores = x @ w[:, :-1].T + w[:, -1]
    assert model.decision_function(form(x)) == pytest.approx(scores.squeeze(), abs=1e-3)


@pytest.mark.parametrize(("ageing", "half_life"), [(0, 0), (0, 40), (3, 0)])
@pytest.mark.parametrize("mean", ["plain", "weighted"])
@pytest.mark.parametrize("weighting", ["linear", "exponential"])
@pytest.mark.parametrize(("rule", "classes", "voting"), [("pac", 2, False), ("fsol", 3, True)])
def test_the_reservoir_serves_the_mean_of_the_largest_keys(
    rule, classes, voting, weighting, mean, ageing, half_life, monkeypatch
):
    monkeypatch.setattr(snapshots, "_SLACK", 200)
    x, y = stream(classes=classes)
    rng, offers = np.random.default_rng(3), []
    for w, survived, time in by_definition(x, y, rule, l1=1.5)[0]:
        weight = survived if weighting == "linear" else math.exp(survived)
        weight *= (time + 1) ** ageing * (2 ** (time / half_life) if half_life else 1)
        u = math.exp(-math.exp(-rng.gumbel()))
        if weight:
            offers.append((math.log(u) / weight, weight, w))  # the log of u ** (1 / weight)
    _, weights, kept = zip(*sorted(offers, key=lambda offer: offer[0])[-8:], strict=True)
    wanted = np.average(kept, axis=0, weights=weights if mean == "weighted" else None)
    if voting:
        outvoted = (np.array(kept) == 0).sum(axis=0) > 4
        assert wanted[outvoted].any()
        wanted[outvoted] = 0
    options = {"weighting": weighting, "mean": mean, "voting": voting, "half_life": half_life}
    options["ageing"] = ageing
    model = OnlineClassifier(rule, seed=3, size=8, l1=1.5, **options).fit(sparse.csr_array(x), y)
    assert served(model) == pytest.approx(wanted, abs=1e-4)
    assert not served(model)[wanted == 0].any()


def test_the_rival_averages():
    x, y = stream(noise=0.2)
    past, last = by_definition(x, y, "pac")
    vectors = [w for w, _, _ in past] + [last]
    moving = OnlineClassifier(average="moving", size=5).fit(x, y)
    assert served(moving) == pytest.approx(np.mean(vectors[-5:], axis=0), abs=1e-4)
    average = vectors[0]
    for w in vectors:
        average = average + (w - average) / 3  # 2 / (5 + 1)
    exponential = OnlineClassifier(average="exponential", size=5).fit(x, y)
    assert served(exponential) == pytest.approx(average, abs=1e-4)


def test_an_outlier_ruins_the_base_learner_and_not_the_reservoir():
    x, y = stream(1000, noise=0)
    outlier = x[y == 1].mean(axis=0, keepdims=True) / 20
    base, steady = (
        OnlineClassifier(C=100, average=average).fit(x, y).partial_fit(outlier, [0]).score(x, y)
        for average in ("none", "reservoir")
    )
    assert base < 0.7 < 0.95 < steady


def test_ageing_follows_a_change_that_the_plain_reservoir_does_not():
    x, y = stream(3000, noise=0)
    changed = np.where(np.arange(3000) < 2600, y, 1 - y)
    plain, ageing = (
        OnlineClassifier(size=16, ageing=0, half_life=rows).fit(x, changed).score(x, 1 - y)
        for rows in (0, 30)
    )
    assert plain < 0.5 < 0.85 < ageing


def test_a_vector_may_last_longer_than_its_exponential_can_be_written():
    x, y = np.tile([[1.0], [-1.0]], (1500, 1)), np.tile([1, 0], 1500)
    model = OnlineClassifier(C=1e6, weighting="exponential", mean="weighted").fit(x, y)
    assert model.partial_fit([[1.0]], [0]).score(x, y) == 1


@pytest.mark.parametrize("rule", ["pac", "fsol"])
def test_neither_batches_nor_saving_change_what_it_learns(rule, tmp_path):
    x, y = stream(classes=3)
    names = np.array(["a", "b", "c"])[y]
    whole, parts = OnlineClassifier(rule, size=8).fit(x, names), OnlineClassifier(rule, size=8)
    for start in range(0, len(x), 23):
        parts.partial_fit(x[start : start + 23], names[start : start + 23], classes=["a", "b", "c"])
        parts.predict(x[:1])
        parts.save(tmp_path / "model")
        parts = OnlineClassifier.load(tmp_path / "model")
    assert served(parts) == pytest.approx(served(whole), abs=1e-5)
    assert parts.predict(x).tolist() == whole.predict(x).tolist()


def test_classes_may_appear_one_by_one():
    x, y = stream(900, classes=4, noise=0)
    model = OnlineClassifier().partial_fit(x[y == 3][:1], [3])
    assert set(model.predict(x)) == {3}
    model.partial_fit(x[y >= 2], y[y >= 2])
    before = model.partial_fit(x[:0], [], classes=[0]).predict(x[y >= 2])
    assert np.mean(before == y[y >= 2]) > 0.9
    assert model.partial_fit(x, y).score(x, y) > 0.9
    assert model.classes_.tolist() == [3, 2, 0, 1]


def test_unsorted_and_repeated_features_add_up():
    untidy = Csr(np.array([1.0, 2, 3, 4]), np.array([2, 0, 2, 1]), np.array([0, 3, 3, 4]), (3, 3))
    tidy = [[2, 0, 4], [0, 0, 0], [0, 4, 0]]
    ours, wanted = (served(OnlineClassifier().fit(x, [0, 1, 1])) for x in (untidy, tidy))
    assert ours == pytest.approx(wanted)


def test_a_million_features_cost_only_what_rows_touch(tmp_path):
    x, y = stream(2000, noise=0.2)
    wide = sparse.csr_array(x)
    wide = sparse.csr_array((wide.data, wide.indices * 33_333, wide.indptr), (2000, 10**6))
    model = OnlineClassifier().fit(wide, y)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 64 * 31 * 8 + 4000
    assert model.predict(wide).tolist() == OnlineClassifier().fit(x, y).predict(x).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.partial_fit([[1, np.nan]], [0]), "no NaN"),
        (lambda m: m.partial_fit([[1, 1e30]], [0]), "no value beyond"),
        (lambda m: m.partial_fit([[1, 2, 3]], [0]), "3 features, and the earlier ones had 2"),
        (lambda m: m.partial_fit([1, 2], [0]), "put one row in a list"),
        (lambda m: m.partial_fit([["a", "b"]], [0]), "must hold numbers"),
        (lambda m: m.partial_fit([[1, 2]], [0, 1]), "1 rows came with 2 labels"),
        (lambda m: m.partial_fit([[1, 2]], [None]), "none missing"),
        (lambda m: m.partial_fit([[1, 2]], ["0"]), "all text or all numbers"),
        (lambda m: m.fit(sparse.csr_array((40, 10**6)), range(40)), "over the limit"),
        (lambda m: OnlineClassifier(C=1e3).fit([[1e-3]] * 40, [0, 1] * 20), "diverged"),
        (lambda m: OnlineClassifier().predict([[1, 2]]), "learnt nothing yet"),
        (lambda m: OnlineClassifier(halflife=3), "did you mean 'half_life'"),
        (lambda m: OnlineClassifier(average="moving", half_life=3), "go with"),
        (lambda m: OnlineClassifier("pa"), "did you mean 'pac'"),
        (lambda m: saving.decode(b"junk"), "not a saved classifier"),
        (lambda m: saving.decode(msgspec.msgpack.encode({"format": 2})), "has format 2"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(OnlineClassifier().fit([[1, 0], [0, 1]], [0, 1]))


def test_it_needs_numpy_alone():
    code = (
        "import sys; from siftline_common.learning.linear import OnlineClassifier;"
        "OnlineClassifier().fit([[1], [-1]], [0, 1]).predict([[2]]);"
        "sys.exit(bool({'scipy', 'sklearn', 'torch'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
