"""A project as it would be after a month with a large fleet: every table is at its bound.

The samples are MNIST digits, each stored many times. Sites' figures and the logs are drawn at
random. Release 2 is trained from the full store, and the later ones are copies of it.
"""

import random
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from siftline_central import config, invites
from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.project import create_project, open_store, read_settings
from siftline_central.store.database import Store
from siftline_central.store.history import KEPT_RELEASES
from siftline_central.store.journal import KEPT_DECISIONS, KEPT_PERIODS, Entry, Kind, Period
from siftline_central.store.records import Rollout, Standing, Trained
from siftline_central.store.sites import Site
from siftline_central.store.studies import Stage, Study
from siftline_central.training.job import run_job
from siftline_central.tuning.records import Candidate, Choice, Findings, Trial
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.study import pareto_front
from siftline_common.config import load_settings, render_settings
from siftline_common.protocol.messages import Backlog
from siftline_common.protocol.parcels import Sample
from siftline_common.protocol.reports import Report, Tally
from siftline_common.samples.readers import Dataset

_INITIAL = 1000
_ROUNDS = 20  # in which each site sends samples and a report
_PERIOD_S = 900


def fill_project(folder: Path, digits: Dataset, sites: int, samples: int) -> None:
    now, rng = time.time(), random.Random(0)
    options = {"training.steps": 100, "retraining.policy": "never"}
    settings = load_settings(ProjectSettings, None, options.items())
    began = now - KEPT_PERIODS * _PERIOD_S
    create_project(folder, digits.take(np.arange(_INITIAL)), settings, began)
    with open_store(folder) as store:
        fleet = [_site(number, now, rng) for number in range(1, sites + 1)]
        _add_traffic(store, fleet, digits, samples, now, rng)
        trained = run_job(store, plan_job(read_settings(folder), 2, base=1))
        with store.transaction:
            _add_releases(store, trained, began, now)
            _add_logs(store, fleet, began, rng)
            _add_study(store, now, rng)
    # The next retrain must outlast the measurements.
    settings = read_settings(folder)
    settings = replace(settings, training=replace(settings.training, steps=10_000))
    (folder / config.FILE).write_text(render_settings(settings))


def _site(number: int, now: float, rng: random.Random) -> Site:
    added, drifting = invites.new_site(f"line-{number}"), rng.random() < 0.05
    site = Site(number, added.name, added.address, added.key, confirmed=True, drifting=drifting)
    site.heard_at = now - rng.uniform(0, 900 if rng.random() < 0.95 else 100_000)
    site.release = KEPT_RELEASES - (rng.random() < 0.1)
    site.backlog = Backlog(rng.randrange(2000), rng.randrange(50_000), drifting * rng.randrange(99))
    site.labelled, site.wrong = 200, rng.uniform(20, 60) if drifting else rng.uniform(0, 10)
    if drifting:
        site.alarm, site.alarm_at = "its inputs have changed", now - rng.uniform(0, 20_000)
    for hour in range(24, 0, -1):
        site.count_uplink(rng.randrange(2000 * number), now - 3600 * (hour - 1))
    return site


def _add_traffic(
    store: Store, fleet: list[Site], digits: Dataset, samples: int, now: float, rng: random.Random
) -> None:
    """One sample in ten is an audit sample, and three in ten have no label."""
    raws, each = [row.tobytes() for row in digits.inputs], samples // len(fleet) // _ROUNDS
    draws = np.random.default_rng(0)
    for turn in range(_ROUNDS):
        with store.transaction:
            for site in fleet:
                parcel = [
                    Sample(
                        site.samples + k,
                        raws[row],
                        digits.labels[row] if rng.random() < 0.7 else None,
                        3 if rng.random() < 0.1 else None,
                    )
                    for k, row in enumerate(draws.integers(len(raws), size=each))
                ]
                site.samples += store.samples.add(site.number, 1, parcel, now)
                chances = draws.dirichlet(np.full(10, 0.1), 1000)
                tally = Tally.of_answers(site.release or 0, chances, [10] * 200)
                answers = chances.argmax(axis=1)
                labels = np.where(draws.random(1000) < 0.97, answers, draws.integers(10, size=1000))
                tally += Tally.of_labels(tally.release, answers, labels)
                store.sites.add_report(site.number, Report(turn, [tally]), now)
                site.latest = site.latest + tally if site.latest else tally
                site.seen += tally.seen
                store.sites.save(site)


def _add_releases(store: Store, trained: Trained, began: float, now: float) -> None:
    for number in range(2, KEPT_RELEASES + 1):
        share = number / KEPT_RELEASES
        release = replace(
            trained.release,
            offer=replace(trained.release.offer, number=number),
            base=number - 1,
            standing=Standing.ISSUED,
            reason="it is a copy of release 2",
            trained_at=began + share * (now - began),
            uplink_bytes=round(share * trained.release.uplink_bytes),
        )
        store.history.add_release(replace(trained, release=release))
    store.history.save_rollout(Rollout(KEPT_RELEASES, now, trail=[KEPT_RELEASES - 1]))


def _add_logs(store: Store, fleet: list[Site], began: float, rng: random.Random) -> None:
    uplink_bytes = sum(site.uplink_bytes for site in fleet)
    for number in range(1 - KEPT_PERIODS, 1):  # the coordinator's own begin at 1
        share = 1 + number / KEPT_PERIODS
        period = Period(
            number=number,
            at=began + share * KEPT_PERIODS * _PERIOD_S,
            duration_s=_PERIOD_S,
            release=1 + int(share * (KEPT_RELEASES - 1)),
            seen=200_000,
            labelled=2000,
            loss=rng.uniform(0.02, 0.1),
            fresh_loss=0.02,
            staleness=0,
            rivals={},
            wear=0,
            returning=False,
            retrain_cost=100,
            uplink_bytes=round(share * uplink_bytes),
        )
        store.journal.add_period(period)
    for number in range(KEPT_DECISIONS):
        for kind in (Kind.DRIFT, Kind.KEEP):
            reason = f"at {rng.choice(fleet).name}, the inputs have changed"
            store.journal.note(Entry(began + number * _PERIOD_S, kind, KEPT_RELEASES, reason))


def _add_study(store: Store, now: float, rng: random.Random) -> None:
    candidates = []
    for _ in range(TuningSettings().trials):
        choice = Choice(rng.randrange(200, 50_000), rng.randrange(1, 60), "conv", 4, 16)
        seconds = rng.uniform(2, 90)
        accuracy = 0.99 - 0.1 / seconds - rng.uniform(0, 0.01)
        store.studies.add_trial(1, Trial(choice, "done", accuracy, 0.1, seconds))
        candidates.append(Candidate(choice, accuracy, 0.1, seconds, accuracy - seconds / 1000))
    best = sorted(candidates, key=lambda each: -each.score)
    findings = Findings(tuple(best[:3]), pareto_front(candidates), best[-1])
    outcome = "its candidates wait for the operator's choice"
    study = Study(number=1, began_at=now, stage=Stage.ENDED, findings=findings, outcome=outcome)
    store.studies.save(study)
