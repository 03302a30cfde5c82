"""Finding out why a site does not work, and saying what to do about it."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec

from siftline_common.database import DamagedError, DiskError, FolderInUseError, own_folder
from siftline_common.errors import ReleaseError
from siftline_common.protocol.invite import Invite
from siftline_common.release.manifest import digest_of, known_input
from siftline_common.release.runtime import Model
from siftline_common.units import format_size
from siftline_edge.probe import Contact, Probe
from siftline_edge.settings import AgentSettings, read_settings
from siftline_edge.shelf import Shelf
from siftline_edge.sources.counts import read_counts
from siftline_edge.spares import Spares
from siftline_edge.state import FILE, NotEnrolledError, SiteState, load_state, open_site

_LEAST_FREE_BYTES = 20_000_000
_CLOCK_SLACK_S = 3600
_SET_CLOCK = "Set the date, and turn on NTP (timedatectl set-ntp true)."
_MEND_DISK = "Check that the state folder is writable and its disk sound and not full."
_NEW_INVITE = "Get a new invite from `siftline-central invite`, and start once with --invite FILE."
# By words in the cause of a failed connection: the check that fails, and what to do.
_CAUSES = (
    ("not yet valid", "clock", _SET_CLOCK),
    ("certificate has expired", "clock", f"{_SET_CLOCK} If it is right, renew the certificate."),
    ("CERTIFICATE_VERIFY", "broker", f"Its certificate does not fit the invite. {_NEW_INVITE}"),
    ("ALERT", "credentials", f"The broker refuses this site's certificate. {_NEW_INVITE}"),
    ("SSL", "broker", "Check that this port speaks TLS; if it does not, the URL is mqtt://."),
    ("refused to subscribe", "credentials", "Let this login read the site's topic at the broker."),
    ("Server unavailable", "broker", "It turns clients away for now; see its log."),
    ("refused the connection", "credentials", f"The login is wrong or revoked. {_NEW_INVITE}"),
    ("Connection refused", "broker", "Start the broker, or `siftline-central run` if it has one."),
    ("was lost", "broker", "Check mqtt:// against mqtts://, and that one agent has this invite."),
    ("uplink_limit", "broker", "Raise uplink_limit in agent.toml."),
    ("", "broker", "Check the network, DNS and the firewall, and the address in the invite."),
)


class Finding(msgspec.Struct, frozen=True):
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    advice: str = ""


def examine(folder: Path, invite: Path | None, timeout_s: float) -> list[Finding]:
    invited = Invite.read(invite) if invite else None
    if invited:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    settings = read_settings(folder, {})
    clock = _within(timeout_s, "clock", lambda: [_clock(folder)])  # before anything is written
    try:
        state = _enrolled(folder, invited)
    except (DamagedError, DiskError) as error:
        advice = _MEND_DISK if isinstance(error, DiskError) else "Start the agent, which mends it."
        return [*clock, Finding("disk", "failed", str(error), advice)]
    link = _within(2 * timeout_s + 3, "broker", lambda: _link(folder, invited, settings, timeout_s))
    findings = {finding.check: finding for finding in [*link, *clock, *link]}
    rest = [
        *_within(timeout_s, "disk", lambda: [_disk(folder, settings)]),
        *_within(timeout_s, "model", lambda: [_model(folder, state)]),
    ]
    return [*findings.values(), *rest]


def _within(timeout_s: float, check: str, work: Callable[[], list[Finding]]) -> list[Finding]:
    """A dead disk or share blocks for ever, so the thread is left behind."""
    outcome: Future[list[Finding]] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # whatever it is, it is what the doctor was called for
            outcome.set_result([Finding(check, "failed", str(error), _MEND_DISK)])

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(timeout_s)
    except TimeoutError:
        advice = "Check the disk and the load on this machine, or raise --timeout."
        return [Finding(check, "failed", f"the check did not end in {timeout_s:g} s", advice)]


def _enrolled(folder: Path, invite: Invite | None) -> SiteState:
    try:
        return _state(folder)
    except NotEnrolledError:
        if Spares(folder).state():  # enrolling it afresh would lose what the agent can restore
            raise DamagedError(f"{folder / FILE} is gone") from None
        if invite is None:
            raise
    open_site(folder, invite).close()
    return _state(folder)


def _state(folder: Path) -> SiteState:
    with closing(open_site(folder, None)) as database:
        return load_state(database)


def _link(
    folder: Path, invite: Invite | None, settings: AgentSettings, timeout_s: float
) -> list[Finding]:
    try:
        lock = own_folder(folder, wait_s=0.2)
    except FolderInUseError:
        # A second connection with the site's client id would close the agent's.
        return list(_as_the_agent_sees_it(folder))
    try:
        with closing(open_site(folder, invite)) as database:
            contact = Probe(database, settings.uplink_limit_bytes).run(timeout_s)
    finally:
        lock.release()
    return list(_judge(contact, _state(folder)))


def _as_the_agent_sees_it(folder: Path) -> Iterator[Finding]:
    state = _state(folder)
    problems = state.problems
    contact = Contact(
        connected=state.connected,
        failure="" if state.connected else problems.get("broker", "it has not connected yet"),
        answered=bool(state.desired) and "coordinator" not in problems,
        bad_answer=problems.get("message", ""),
    )
    for finding in _judge(contact, state):
        detail = f"{finding.detail}, says the running agent"
        yield (
            finding
            if finding.result == "skipped"
            else msgspec.structs.replace(finding, detail=detail)
        )
    for name, counts in read_counts(folder).items():
        if counts.state == "running" and counts.problem:
            advice = "Mend it; the agent keeps trying, and needs no restart."
            yield Finding(name, "failed", counts.problem, advice)


def _judge(contact: Contact, state: SiteState) -> Iterator[Finding]:
    broker = state.invite.endpoint.broker
    findings = {
        check: Finding(check, "skipped", "there is no connection")
        for check in ("broker", "credentials", "coordinator")
    }
    if not contact.affordable:
        advice = "Run the agent, which earns budget, and call the doctor while it runs."
        findings["broker"] = Finding("broker", "warning", "no budget is left to try it", advice)
    elif contact.failure:
        _, check, advice = next(cause for cause in _CAUSES if cause[0] in contact.failure)
        if check != "broker":
            findings["broker"] = Finding("broker", "ok", f"{broker} answers")
        findings[check] = Finding(check, "failed", contact.failure, advice)
    else:
        findings["broker"] = Finding("broker", "ok", f"{broker} answers")
        findings["credentials"] = Finding("credentials", "ok", "the broker lets this site in")
        findings["coordinator"] = _coordinator(contact, state.invite.site)
    yield from findings.values()


def _coordinator(contact: Contact, site: str) -> Finding:
    if contact.answered:
        return Finding("coordinator", "ok", f"it answered the last check-in of {site!r}")
    if contact.bad_answer:
        return Finding("coordinator", "failed", contact.bad_answer, _NEW_INVITE)
    advice = (
        f"Start `siftline-central run`, and check that its `status` lists {site!r}: "
        "a site that is revoked, or of another project, gets no answer. "
        "A broker of your own must allow what `siftline-central acl` prints."
    )
    return Finding("coordinator", "failed", "it does not answer", advice)


def _clock(folder: Path) -> Finding:
    """With no trusted time at hand, it can only find a clock that has gone back."""
    newest = max([Path(__file__), *folder.glob("*")], key=lambda path: path.lstat().st_mtime)
    now, written = time.time(), newest.lstat().st_mtime
    if now < written - _CLOCK_SLACK_S:
        detail = f"it shows {_date(now)}, but {newest} was written at {_date(written)}"
        return Finding("clock", "failed", detail, f"{_SET_CLOCK} TLS needs the right date.")
    return Finding("clock", "ok", f"it shows {_date(now)}")


def _date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"


def _disk(folder: Path, settings: AgentSettings) -> Finding:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(4096))
        os.fsync(file.fileno())
    free = shutil.disk_usage(folder).free
    wanted = settings.spool_bytes + settings.label_window_bytes - (folder / FILE).stat().st_size
    detail = f"{folder} is writable, with {format_size(free)} free"
    advice = "Free some space, or lower spool_size and label_window in agent.toml."
    if free < _LEAST_FREE_BYTES:
        return Finding("disk", "failed", detail, advice)
    if free < wanted:
        return Finding("disk", "warning", f"{detail}; it may grow by {format_size(wanted)}", advice)
    return Finding("disk", "ok", detail)


def _model(folder: Path, state: SiteState) -> Finding:
    with closing(open_site(folder, None)) as database:
        shelf = Shelf(database)
        digest = next(iter(shelf.served()), None)
        onnx = digest and shelf.get(digest)
    if state.refused:
        detail = state.problems.get("release") or f"release {state.refused} was refused"
        return Finding("model", "failed", detail, "Upgrade Siftline and onnxruntime, or roll back.")
    if not digest:
        advice = "Run the agent while the coordinator runs, or use an invite made --with-model."
        return Finding("model", "warning", state.problems.get("release", "none has come"), advice)
    try:
        if digest_of(onnx or b"") != digest:
            raise ReleaseError("the stored model is damaged")
        model = Model(onnx or b"")
    except ReleaseError as error:
        return Finding("model", "failed", str(error), "Restart the agent, which replaces it.")
    sample, began = known_input(model.schema.layout), time.perf_counter()
    model.run(sample)
    took_ms = 1000 * (time.perf_counter() - began)
    return Finding(
        "model", "ok", f"release {model.number} is intact, and answers in {took_ms:.2f} ms"
    )
