"""A project's folder: making one, and giving commands to whoever owns it."""

import secrets
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from siftline_central import config
from siftline_central.brokers.embedded import free_port
from siftline_central.config import ProjectSettings
from siftline_central.decisions.alarms import load_detector
from siftline_central.decisions.schedule import load_policy
from siftline_central.jobs import plan_job
from siftline_central.service import serve
from siftline_central.store import database
from siftline_central.store.commands import AddSite, Command, Outcome
from siftline_central.store.database import Identity, Store
from siftline_central.store.records import JobRecord, Release, Rollout, Standing
from siftline_central.store.samples import INITIAL
from siftline_central.store.sites import Site
from siftline_central.training.features import discard_features
from siftline_central.training.own_data import first_classes
from siftline_central.tuning.score import score_for
from siftline_common.config import load_settings, render_settings
from siftline_common.database import FolderInUseError, own_folder, write_private
from siftline_common.errors import InputError, SiftlineError
from siftline_common.learning.synopses import load_drawer
from siftline_common.protocol.invite import FirstModel, Invite
from siftline_common.protocol.parcels import Sample
from siftline_common.protocol.sealing import KEY_BYTES, public_key_of
from siftline_common.samples.labels import class_names, positions
from siftline_common.samples.readers import Dataset

_MAX_NAME_CHARACTERS = 100
_POLL_S = 0.05


def check_vacant(folder: Path) -> None:
    for name in (database.FILE, config.FILE):
        if (folder / name).exists():
            raise InputError(f"{folder} holds a project already ({name}); choose another folder")


def create_project(folder: Path, data: Dataset, settings: ProjectSettings, wall: float) -> Release:
    """Store `data`, and train the first release. A failure leaves no project behind."""
    from siftline_central.training.job import run_job  # loads torch
    from siftline_central.training.portions import hold_out

    settings = config.suited(config.anchored(settings, Path()), data.layout)
    classes, known = class_names(data.labels), first_classes(settings, data)
    settings.metric.check(known or classes)
    metric = settings.metric.resolved(np.bincount(positions(filter(None, data.labels), classes)))
    settings = msgspec.structs.replace(settings, metric=metric)
    _check_plugins(settings)
    rng = np.random.default_rng(settings.retraining.seed)
    held = hold_out(data.labels, settings.gate.held_out, metric, rng)
    if not settings.broker.url and not settings.broker.port:
        broker = msgspec.structs.replace(settings.broker, port=free_port())
        settings = msgspec.structs.replace(settings, broker=broker)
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
                trained = run_job(store, job)
                release = trained.release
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
    if not (settings.broker.url or settings.broker.port):
        raise InputError(f"{path}: under [broker], give a url, or a port for the embedded broker")
    try:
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


def new_site(name: str) -> AddSite:
    if not 0 < len(name) <= _MAX_NAME_CHARACTERS or not name.isprintable() or name != name.strip():
        raise InputError(
            f"a site's name is 1 to {_MAX_NAME_CHARACTERS} printable characters, with no space at "
            f"either end: {name!r}"
        )
    return AddSite(name, secrets.token_urlsafe(6), secrets.token_bytes(KEY_BYTES))


def invite_for(
    site: Site, identity: Identity, settings: ProjectSettings, broker: str = ""
) -> Invite:
    return Invite(
        format=1,
        site=site.name,
        project=identity.project,
        address=site.address,
        broker=broker or settings.broker.effective_url,
        prefix=settings.broker.prefix,
        key=site.key,
        coordinator_key=public_key_of(identity.signing_key),
        settings=settings.site,
    )


def invite_site(folder: Path, name: str, broker: str = "", *, with_model: bool = False) -> Invite:
    """Add a site if it is new. Inviting one again gives the same key."""
    run_command(folder, new_site(name))
    with open_store(folder) as store:
        site = next(site for site in store.sites.all() if site.name == name)
        invite = invite_for(site, store.identity, read_settings(folder), broker)
        if not with_model:
            return invite
        offer = store.history.current().offer
        model = FirstModel(offer.digest, store.history.package(offer.packages[0].tag))
        return msgspec.structs.replace(invite, model=model)


def _check_plugins(settings: ProjectSettings) -> None:
    load_policy(settings.retraining.policy)
    load_detector(settings.drift)
    load_drawer(settings.synopsis)
    score_for(settings.tuning)


def _discard(draft: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        draft.with_name(draft.name + suffix).unlink(missing_ok=True)
