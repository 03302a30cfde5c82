"""Faults on real processes. The benchmark has the rest, and the times."""

import shutil
import signal
import time

from chaos_drills import full_disk_at_a_site, full_disk_at_the_centre, run_drill
from chaos_kills import kill_figures
from chaos_rig import field_of
from chaos_stops import stop_figures

from siftline_central.project import open_store, read_settings
from siftline_central.service import serve
from siftline_common.protocol.parcels import Sample


def test_killing_each_kind_of_process_loses_and_repeats_nothing(made, tmp_path, mosquitto_program):
    figures = kill_figures(range(5), tmp_path, made)
    assert figures["acknowledged"] > 0
    losses = ("acknowledged_lost", "duplicates", "spooled_lost", "unanswered")
    assert [figures[key] for key in losses] == [0, 0, 0, 0]


def test_the_ledger_shows_a_lost_sample_and_one_stored_under_two_ids(made, tmp_path):
    with field_of(tmp_path, made, sites=0) as field:
        with open_store(field.coordinator.folder) as store, store.transaction:
            store.samples.add(1, 1, [Sample(id_, bytes(144), "0") for id_ in (7, 8)], 0)
        field.acknowledged = {7, 8, 9}
        assert [field.ledger()[key] for key in ("acknowledged_lost", "duplicates")] == [1, 1]


def test_both_ends_say_once_that_the_disk_is_full_and_recover(made, tmp_path):
    def both(field):
        full_disk_at_the_centre(field)
        full_disk_at_a_site(field)

    run_drill(both, tmp_path, made)


def test_sigterm_ends_both_with_a_stalled_teacher_and_source_and_leaves_no_child(made, tmp_path):
    stop_figures(range(1, 2), tmp_path, made)  # it raises on a child, a traceback or an exit code


def test_a_slow_signal_handler_does_not_leave_an_idle_coordinator_waiting(made, tmp_path):
    folder, signals = shutil.copytree(made, tmp_path / "project"), []

    def handle(*_):
        signals.append(time.sleep(0.2))  # longer than the coordinator means to wait
        assert len(signals) == 1, "it still waits"

    def arm(_connected):
        if not signals:
            signal.setitimer(signal.ITIMER_REAL, 0.05, 60)

    earlier = signal.signal(signal.SIGALRM, handle)
    try:
        serve(folder, read_settings(folder), lambda: bool(signals), online=False, pulse=arm)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
