"""Faults that last. Each must end in recovery or one clear message, while the site answers."""

import os
import shutil
import sqlite3
import subprocess
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import click
import numpy as np
from chaos_rig import Field, Program, bars, bars_project, field_of
from speed_rig import command, wait_until

from siftline_central.status import read_status
from siftline_central.store import database
from siftline_edge import Agent, state
from siftline_sim.invariants import require

_WEEK_HOURS = 7 * 24


def overwrite(path: Path, content: bytes, whole_page: bool = False) -> None:
    """Put noise where a closed database holds `content`, or on the whole page that holds it."""
    with closing(sqlite3.connect(path)) as connection:
        (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
    file = bytearray(path.read_bytes())
    require(content in file, f"{path.name} does not hold what was to be damaged")
    while (start := file.find(content)) >= 0:
        start, size = (start - start % page_bytes, page_bytes) if whole_page else (start, 8)
        file[start : start + size] = os.urandom(size)
    path.write_bytes(file)


def first_bytes(path: Path, query: str) -> bytes:
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchone()[0][:32]


def _once(program: Program, words: str) -> None:
    wait_until(lambda: program.said(words), 120)
    require(program.said(words) == 1, f"{words!r} was said {program.said(words)} times")


def full_disk_at_a_site(field: Field) -> None:
    (site,) = field.sites
    site.fill_disk()
    _once(site, "the disk is full")
    site.await_answers(400)
    _once(site, "the disk is full")
    site.stop()
    site.start()  # on a disk that is still full
    site.await_answers()
    site.fill_disk(False)
    _once(site, "can save its state again")


def full_disk_at_the_centre(field: Field) -> None:
    coordinator, (site,) = field.coordinator, field.sites
    coordinator.fill_disk()
    _once(coordinator, "the disk is full")
    site.await_answers(400)
    _once(coordinator, "the disk is full")
    coordinator.fill_disk(False)
    field.await_samples()
    require(not site.status()["evicted"], "the site did not keep its samples")


def _cut_off(field: Field) -> Path:
    """Stop both ends, with samples in the spool. Returns the site's database."""
    (site,) = field.sites
    field.coordinator.stop()
    site.await_answers(200)
    site.stop()
    field.note_acknowledged(site)
    return site.folder / state.FILE


def damaged_spool(field: Field) -> None:
    (site,), path = field.sites, _cut_off(field)
    waiting = site.status()["waiting"]
    overwrite(path, first_bytes(path, "SELECT raw FROM spool LIMIT 1 OFFSET 50"), whole_page=True)
    site.start()
    field.coordinator.start()
    _once(site, "is mended")
    wait_until(lambda: site.status()["damaged"])
    require(site.status()["damaged"] < waiting / 2, "one bad page cost most of the spool")


def destroyed_site_database(field: Field) -> None:
    (site,), path = field.sites, _cut_off(field)
    path.write_bytes(os.urandom(path.stat().st_size))
    del site.options[-2:]  # the invite, with its model
    site.start()
    _once(site, "is mended")
    field.coordinator.start()


def damaged_model(field: Field) -> None:
    (site,), release = field.sites, field.coordinator.release()
    wait_until(lambda: site.release == release)
    path = _cut_off(field)
    overwrite(path, first_bytes(path, "SELECT content FROM file_blocks ORDER BY rowid DESC"))
    site.start()
    _once(site, "restored from its spare copy")
    require(site.release == release, "the site fell back to an earlier release")
    field.coordinator.start()


def week_offline(field: Field) -> None:
    """The agent runs in this process, whose clock for it goes an hour with every batch."""
    (site,), ahead_s = field.sites, 0.0
    _cut_off(field)
    rng = np.random.default_rng(0)
    with Agent.open(site.folder, clock=lambda: time.monotonic() + ahead_s) as agent:
        for _ in range(_WEEK_HOURS):
            ahead_s += 3600
            agent.predict_batch(*bars(8, rng))
            agent.flush()
        field.coordinator.start()
        release = field.coordinator.release()
        ahead_s += 300  # its tries have become rare
        agent.flush()
        agent.wait_for_model(120, release=release)
        wait_until(lambda: not agent.status()["waiting"], poll_s=0.1)
        status = agent.status()
    require(status["acknowledged"] == status["seen"], "samples of the week were lost")
    site.start()


def cloned_site(field: Field) -> None:
    (site,), coordinator = field.sites, field.coordinator
    _cut_off(field)
    clone = field.add_site(site.name, shutil.copytree(site.folder, field.scratch / "clone"))
    field.start()
    _once(coordinator, "two agents run as")
    wait_until(lambda: "two agents" in str(read_status(coordinator.folder)["sites"]), 60, 0.1)
    clone.stop()
    field.note_acknowledged(clone)
    site.stop()
    site.start()


def damaged_store_and_restore(field: Field) -> None:
    (site,), coordinator, backup = field.sites, field.coordinator, field.scratch / "backup"
    field.note_acknowledged(site)
    arguments = command("central", "backup", coordinator.folder, "--out", backup)
    subprocess.run(arguments, check=True, capture_output=True)
    before, later = set(field.acknowledged), coordinator.release()
    wait_until(lambda: site.release == later)
    coordinator.stop()
    path = coordinator.folder / database.FILE
    overwrite(path, first_bytes(path, "SELECT record FROM sites"), whole_page=True)
    coordinator.launch()
    require(coordinator.await_end() == 2, "a damaged store gave no exit code 2")
    _once(coordinator, "restored from a backup")

    # What was acknowledged after the backup is lost, as the log must say.
    field.note_acknowledged(site)
    field.forgiven = field.acknowledged - before
    shutil.rmtree(coordinator.folder)
    backup.rename(coordinator.folder)
    coordinator.start()
    _once(coordinator, "after that backup is lost")
    wait_until(lambda: site.release == 1)
    release = coordinator.release()
    require(release > later, "a release's number was used twice")
    wait_until(lambda: site.release == release)


DRILLS = (
    full_disk_at_a_site,
    full_disk_at_the_centre,
    damaged_spool,
    destroyed_site_database,
    damaged_model,
    week_offline,
    cloned_site,
    damaged_store_and_restore,
)


def run_drill(drill: Callable[[Field], None], scratch: Path, made: Path) -> None:
    """Afterwards samples must flow again, and the ledger must be clean."""
    with field_of(scratch, made) as field:
        field.start()
        drill(field)
        field.await_samples()
        field.drain()
        ledger = field.ledger()
        require(ledger.pop("acknowledged") > 0 and not any(ledger.values()), str(ledger))


def drill_figures(seeds: range, scratch: Path) -> dict[str, float]:
    made, failed = bars_project(scratch), 0
    for seed in seeds:
        drill = DRILLS[seed % len(DRILLS)]
        try:
            run_drill(drill, scratch / str(seed), made)
        except Exception:
            failed += 1
            click.echo(f"{drill.__name__} failed; repeat it with --seed {seed}.", err=True)
            traceback.print_exc(limit=-4)
    return {"drills": len(seeds), "drills_failed": failed}
