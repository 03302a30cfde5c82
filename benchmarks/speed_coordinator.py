"""What one coordinator spends on 1,000 sites and on 10,000, and what its commands then cost.

Each site joins, reports, sends a parcel of 8 kB and takes a release. So the store ends with 53
samples for each. Commands run while the coordinator does.
"""

import itertools

import numpy as np
from speed_crowd import SMALL_PARCEL, Crowd, coded, piece_of
from speed_rig import (
    MB,
    Bench,
    Centre,
    Run,
    command,
    cpu_s,
    growth,
    idle_percent,
    peak_mb,
    timed,
    wait_until,
    watching,
)

from siftline_central.project import open_store, run_command
from siftline_central.store import database
from siftline_central.store.commands import Pin
from siftline_common.protocol.messages import (
    CHUNK_BYTES,
    Ack,
    CheckIn,
    Chunk,
    Desired,
    Fetch,
    Signed,
    State,
    tag_of,
)
from siftline_common.protocol.reports import Report, Tally
from siftline_common.protocol.sealing import public_key_of, verify
from siftline_common.release.runtime import Model
from siftline_common.summaries.views import count_inputs

_IN_FLIGHT = 200
_REPORTED = 200  # samples in a report
_SETTINGS = {"site.report_every": "5s"}  # so that a period soon ends, and its cost is counted


def coordinator_figures(bench: Bench) -> dict:
    (usual, _), (tenfold, figures) = (_play(bench, sites) for sites in bench.sizes(1000))
    return growth(usual, tenfold) | figures


def _play(bench: Bench, sites: int) -> tuple[dict[str, Run], dict[str, float]]:
    images, labels = (each[: 100 * SMALL_PARCEL] for each in bench.mnist())
    runs: dict[str, Run] = {}
    with Centre(bench.mnist_project(), _SETTINGS) as live, open_store(live.folder) as store:
        key, centre = public_key_of(store.identity.signing_key), live.coordinator

        def confirm(states: dict[int, State], serial: int) -> None:
            signed = (states[number].signed for number in range(sites))
            crowd.ask((_check_in(each, verify(each, key), serial) for each in signed), State)

        with watching(centre, runs, "sites_join"):
            crowd = Crowd(live, sites, _IN_FLIGHT)
            confirm(crowd.ask([CheckIn(1, 1, 0, b"", 0)] * sites, State)[1], serial=2)
        tallies = itertools.cycle(_tallies(Model(store.history.model(1)), images, labels))
        for turn in range(2):  # a site's first report only sets up its drift detector
            with watching(centre, runs, "sites_report"):
                crowd.ask((piece_of(Report(turn, [next(tallies)])) for _ in range(sites)), Ack)
                seen = (turn + 1) * sites * _REPORTED
                wait_until(lambda n=seen: sum(p.seen for p in store.journal.periods(1000)) >= n)
        batches = itertools.cycle(coded(images, labels, SMALL_PARCEL))
        runs["sites_send_8kB"] = crowd.deliver(list(itertools.islice(batches, sites)))
        with watching(centre, runs, "sites_take_release"):
            run_command(live.folder, Pin(2))
            states = dict(crowd.hear() for _ in range(sites))
            held = tag_of(store.history.release(1).offer.digest)
            patch = store.history.release(2).offer.package_for([held])
            for index in range(-(-patch.size_bytes // CHUNK_BYTES)):
                crowd.ask([Fetch(patch.tag, [index])] * sites, Chunk)
            confirm(states, serial=3)
        assert {site.release for site in store.sites.all()} == {2}
        figures = {
            "coordinator_sites": sites,
            "coordinator_samples": store.samples.counts()[0],
            "coordinator_store_mb": (live.folder / database.FILE).stat().st_size / MB,
            "coordinator_idle_cpu_percent": idle_percent(centre, 3),
            "patch_kb": patch.size_bytes / 1000,
        }
        runs |= _commands(live)
        live.restart()
        runs["central_run"] = Run(0, cpu_s(live.coordinator), peak_mb(live.coordinator))
    return runs, figures


def _commands(live: Centre) -> dict[str, Run]:
    """A command's time includes what it has the coordinator do."""
    labels, runs = live.scratch / "labels.csv", {}
    for job, (name, *options) in {
        "status": ["status"],
        "releases": ["releases"],
        "decisions": ["decisions"],
        "invite": ["invite", "one-more", "--out", live.scratch / "invite"],
        "set": ["set", "site-1", "--budget", "1MB/day"],
        "revoke": ["revoke", "site-2"],
        "export_model": ["export", "--model", live.scratch / "model.onnx"],
        "export_samples": ["export", "--samples", live.scratch / "samples.npz"],
        "export_labels": ["export", "--labels", labels],
        "import_labels": ["import", labels, "--confirm"],
        "backup": ["backup", "--out", live.scratch / "backup"],
        "delete": ["delete", "--site", "site-3", "--yes"],
    }.items():
        before = cpu_s(live.coordinator)
        run = timed(command("central", name, live.folder, *options))
        runs[f"central_{job}"] = run._replace(cpu_s=run.cpu_s + cpu_s(live.coordinator) - before)
    return runs


def _check_in(signed: Signed, desired: Desired, serial: int) -> CheckIn:
    return CheckIn(1, serial, desired.number, tag_of(signed.desired), desired.release.number)


def _tallies(model: Model, images: np.ndarray, labels: np.ndarray) -> list[Tally]:
    tallies, rng = [], np.random.default_rng(0)
    for rows in rng.integers(len(images), size=(49, _REPORTED)):
        probabilities, _ = model.run(images[rows])
        views = count_inputs(model.conduct.views, model.schema.layout, images[rows])
        answered = Tally.of_answers(1, probabilities, views.ravel().tolist())
        truth = labels[rows].astype(int)
        tallies.append(answered + Tally.of_labels(1, probabilities.argmax(axis=1), truth))
    return tallies
