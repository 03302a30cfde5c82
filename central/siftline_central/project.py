"""A project's folder: making one, and giving commands to whoever owns it."""

import secrets
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from siftline_central import config
from siftline_central.brokers.readiness import settled
from siftline_central.cold_start import check_cold_start, note_cold_start
from siftline_central.config import ProjectSettings
from siftline_central.decisions.alarms import load_detector
from siftline_central.decisions.consulting import load_policy
from siftline_central.jobs import plan_job
from siftline_central.store import database
from siftline_central.store.caches import discard_features
from siftline_central.store.commands import Command, Outcome
from siftline_central.store.database import Identity, Store
from siftline_central.store.records import JobRecord, Release, Rollout, Standing
from siftline_central.store.samples import INITIAL
from siftline_central.training.own_data import first_classes
from siftline_central.tuning.score import score_for
from siftline_common.config import load_settings, render_settings
from siftline_common.database import FolderInUseError, own_folder, write_private
from siftline_common.errors import InputError, SiftlineError
from siftline_common.learning.synopses import load_drawer
from siftline_common.protocol.parcels import Sample
from siftline_common.protocol.sealing import KEY_BYTES
from siftline_common.samples.labels import class_names, positions
from siftline_common.samples.readers import Dataset

_POLL_S = 0.05


def check_vacant(folder: Path) -> None:
    for name in (database.FILE, config.FILE):
        if (folder / name).exists():
            raise InputError(f"{folder} holds a project already ({name}); choose another folder")


def is_cold(data: Dataset) -> bool:
    """Whether there is nothing to train on yet."""
    return len(class_names(data.labels)) < 2


def create_project(
    folder: Path,
    data: Dataset,
    settings: ProjectSettings,
    wall: float,
    classes: tuple[str, ...] = (),
    begin: Callable[[], None] = lambda: None,
) -> Release:
    """Store `data`, and make the first release. A failure leaves no project behind.

    With `classes`, `data` needs no labels, and may be empty. `begin` is called once the settings
    have passed their checks.
    """
    from siftline_central.training.blank import blank_release  # these load torch
    from siftline_central.training.job import run_job
    from siftline_central.training.portions import hold_out

    settings = config.suited(config.anchored(settings, Path()), data.layout)
    labels, known = class_names(data.labels), first_classes(settings, data, classes)
    settings.metric.check(known or labels)
    _check_plugins(settings)
    held = np.zeros(len(data), bool)
    if cold := bool(known) and is_cold(data):
        check_cold_start(settings.model, data)
    else:
        counts = np.bincount(positions(filter(None, data.labels), labels))
        settings = msgspec.structs.replace(settings, metric=settings.metric.resolved(counts))
        rng = np.random.default_rng(settings.retraining.seed)
        held = hold_out(data.labels, settings.gate.held_out, settings.metric, rng)
    begin()
    settings = msgspec.structs.replace(settings, broker=settled(settings.broker))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = folder / f"{database.FILE}.draft"
    identity = Identity(secrets.token_hex(3), secrets.token_bytes(KEY_BYTES), data.layout)
    samples = (
        Sample(i, row.tobytes(), label, 0 if held[i] else None)
        for i, (row, label) in enumerate(zip(data.inputs, data.labels, strict=True))
    )
    with own_folder(folder):
        check_vacant(folder)
        try:
            _discard(draft)
            with closing(Store(draft, identity)) as store, store.transaction:
                store.samples.add(INITIAL, 0, samples, wall)
                job = msgspec.structs.replace(plan_job(settings, number=1), classes=known)
                trained = blank_release(store, job, data.inputs) if cold else run_job(store, job)
                release = trained.release
                if release.blank:
                    note_cold_start(store)
                release.trained_at, release.standing = wall, Standing.ISSUED
                release.reason = "it is the first"
                store.history.add_release(trained)
                store.history.save_rollout(Rollout(since=wall))
                store.history.add_job(JobRecord(wall, store.samples.labels_taken()))
            # Private, because the broker's URL may hold a password.
            write_private(folder / config.FILE, render_settings(settings).encode())
            draft.rename(folder / database.FILE)
        except BaseException:
            discard_features(folder)
            raise
        finally:
            _discard(draft)
    return release


def open_store(folder: Path) -> closing[Store]:
    return closing(Store(folder / database.FILE))


def read_settings(folder: Path) -> ProjectSettings:
    with open_store(folder) as store:  # a folder without a project gets that message first
        layout = store.identity.layout
    settings = load_settings(ProjectSettings, path := folder / config.FILE)
    try:
        settings.broker.check_complete()
        return config.suited(config.anchored(settings, folder), layout)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def run_command(
    folder: Path, command: Command, meanwhile: Callable[[Store, int], None] = lambda *_: None
) -> Outcome:
    """Have the running coordinator carry out `command`, or do it here if none runs.

    `meanwhile` is called often, with the command's number.
    """
    settings = read_settings(folder)
    with open_store(folder) as store:
        number = store.commands.submit(command)

        def answered() -> Outcome | None:
            outcome = store.commands.outcome(number)
            meanwhile(store, number)
            return outcome

        try:
            while (outcome := answered()) is None:
                try:
                    with own_folder(folder, wait_s=0):
                        from siftline_central.service import serve  # half a second, for onnx

                        serve(folder, settings, lambda: answered() is not None, online=False)
                except FolderInUseError:
                    time.sleep(_POLL_S)
        except KeyboardInterrupt:
            with store.transaction:  # or a coordinator would carry it out unasked
                store.commands.finish(number, Outcome("cancelled"))
            raise
    if outcome.mistake:
        raise InputError(outcome.mistake)
    if outcome.failure or outcome.rejection:
        raise SiftlineError(outcome.failure or outcome.rejection)
    return outcome


def _check_plugins(settings: ProjectSettings) -> None:
    load_policy(settings.retraining.policy)
    load_detector(settings.drift)
    load_drawer(settings.synopsis)
    score_for(settings.tuning)


def _discard(draft: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        draft.with_name(draft.name + suffix).unlink(missing_ok=True)
