"""Who gets into the broker: the Mosquitto that the coordinator serves, and one that exists."""

import dataclasses
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from siftline_central import project
from siftline_central.brokers.embedded import free_port
from siftline_central.brokers.readiness import settled
from siftline_central.brokers.settings import BrokerSettings
from siftline_central.cli import main
from siftline_central.config import ProjectSettings
from siftline_central.service import serve
from siftline_central.status import read_status
from siftline_central.web.access import project_token
from siftline_common.config import load_settings, render_settings
from siftline_common.database import own_folder
from siftline_common.errors import InputError
from siftline_common.mqtt import MqttTransport
from siftline_common.protocol.invite import Invite
from siftline_common.transport import Connect, Overhead, Publish
from siftline_edge import Agent
from tests.rigs import listens, points, running, wait_until


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("brokers") / "central"
    quick = {"training.steps": 20, "site.selector": "all"}
    project.create_project(
        folder, points(60), load_settings(ProjectSettings, None, quick.items()), 0
    )
    return folder


@pytest.fixture
def with_broker(template, tmp_path, monkeypatch):
    """Makes the project `central` in the working folder, with these `[broker]` settings."""
    monkeypatch.chdir(tmp_path)

    def make(**broker):
        shutil.copytree(template, "central")
        file = Path("central/siftline.toml")
        changes = [(f"broker.{key}", value) for key, value in broker.items()]
        file.write_text(render_settings(load_settings(ProjectSettings, file, changes)))

    return make


def central(name, *arguments, code=0, **options):
    done = CliRunner().invoke(main, [name, "central", *map(str, arguments)], **options)
    assert done.exit_code == code, (done.output, done.exception)
    return done.output


@contextmanager
def coordinator():
    folder, stop = Path("central"), threading.Event()
    with own_folder(folder):
        thread = threading.Thread(
            target=serve, args=(folder, project.read_settings(folder), stop.is_set)
        )
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class Client:
    """A plain MQTT client with an invite's login, and whatever else the test gives it."""

    def __init__(self, invite, subscription=None, client_id=None, **broker):
        endpoint = Invite.read(Path(invite)).endpoint
        endpoint = dataclasses.replace(
            endpoint,
            broker=dataclasses.replace(endpoint.broker, **broker),
            subscription=subscription or endpoint.subscription,
            client_id=client_id or endpoint.client_id,
        )
        self.events = queue.SimpleQueue()
        self.transport = MqttTransport(
            endpoint, lambda e: isinstance(e, Overhead) or self.events.put(e)
        )
        self.transport.send(Connect())
        self.first = self.events.get(timeout=30)

    def close(self):
        self.transport.close()


def stored(site):
    return read_status(Path("central"))["sites"][site]["samples"]


def send_one(agent, site):
    before = stored(site)
    agent.wait_for_model(timeout=60)
    agent.predict([1.0, 0.0], label="right")
    wait_until(lambda: stored(site) == before + 1)


@pytest.fixture
def served(with_broker, mosquitto_program):
    with_broker(serve=f"127.0.0.1:{(port := free_port())}")
    central("invite", "a", "b", "--out", "invites")
    return port


def test_sites_join_and_are_revoked_while_the_others_stay_connected(served, caplog):
    caplog.set_level("INFO")
    with coordinator():
        wait_until(lambda: listens(served))
        with Agent.open("a", "invites/a.invite") as a:
            send_one(a, "a")
            handshakes = a.status()["uplink_by_kind"]["connection"]
            central("invite", "late", "--out", "invites")
            with Agent.open("late", "invites/late.invite") as late:
                send_one(late, "late")
                central("revoke", "late")
                wait_until(lambda: not late.status()["connected"])
                late.predict([1.0, 0.0], label="right")
            assert "Not authorized" in Client("invites/late.invite").first.reason
            send_one(a, "a")
            assert a.status()["uplink_by_kind"]["connection"] == handshakes
        central("invite", "late", "--out", "again.invite")
        with Agent.open("late", "again.invite"):
            wait_until(lambda: stored("late") == 2)  # its spool outlives its key
    assert not listens(served)
    secrets = [*Path("central/broker").iterdir(), *Path("invites").iterdir(), Path("again.invite")]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    assert Invite.read(Path("invites/a.invite")).endpoint.broker.password not in caplog.text


def test_a_sites_login_reaches_nothing_of_another_site(served):
    other = Invite.read(Path("invites/b.invite"))
    with coordinator(), Agent.open("b", "invites/b.invite") as b:
        send_one(b, "b")
        handshakes = b.status()["uplink_by_kind"]["connection"]
        own = Invite.read(Path("invites/a.invite"))
        for topic in (other.topics.up(other.address), other.topics.down(other.address)):
            with closing(Client("invites/a.invite")) as posing:
                posing.transport.send(Publish(topic, b"noise"))
        with closing(Client("invites/a.invite", "#", other.endpoint.client_id)) as nosy:
            nosy.transport.send(Publish(own.topics.up(own.address), b"noise"))
            wait_until(lambda: read_status(Path("central"))["sites"]["a"]["problems"])
            send_one(b, "b")
            assert nosy.events.empty()
        assert (b.status()["bad_messages"], b.status()["uplink_by_kind"]["connection"]) == (
            0,
            handshakes,
        )
        assert read_status(Path("central"))["sites"]["b"]["problems"] == []
        for change, cause in [
            ({"username": other.address}, "Not authorized"),
            ({"username": None, "password": None}, "Not authorized"),
            ({"ca": ""}, "CERTIFICATE_VERIFY_FAILED"),
            ({"tls": False}, "lost"),
        ]:
            assert cause in Client("invites/a.invite", **change).first.reason


def test_mosquitto_comes_back_is_not_root_and_ends_with_a_killed_coordinator(served):
    def broker():
        children = psutil.Process(process.pid).children(recursive=True)
        return next((child for child in children if child.name() == "mosquitto"), None)

    with running("central", "run", "central", "--http", "off") as process:
        with Agent.open("a", "invites/a.invite") as a:
            a.wait_for_model(timeout=60)
        first = broker()
        assert first.uids().effective != 0
        first.parent().kill()
        wait_until(lambda: (now := broker()) and now.pid != first.pid and listens(served))
        os.kill(process.pid, signal.SIGKILL)
        wait_until(lambda: not listens(served))


def test_new_keys_shut_out_every_old_invite_and_a_backup_keeps_the_old_ones(served):
    with coordinator():
        central("backup", "--out", "backups/monday")
        assert "exists" in central("backup", "--out", "backups/monday", code=2)
        assert "in use" in central("rekey", "--yes", code=2)
    token = project_token(Path("central"))
    assert "again: 2" in central("rekey", "--yes")
    assert project_token(Path("central")) != token
    central("invite", "a", "--out", "new.invite")
    with coordinator():
        wait_until(lambda: listens(served))
        assert "CERTIFICATE_VERIFY_FAILED" in Client("invites/a.invite").first.reason
        with Agent.open("a", "new.invite") as a:
            send_one(a, "a")
    shutil.rmtree("central")
    Path("backups/monday").rename("central")
    with coordinator(), Agent.open("b", "invites/b.invite") as b:
        send_one(b, "b")
    assert Path("central/coordinator.db").stat().st_mode & 0o077 == 0


def certify(name, *options):
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-noenc", "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run([*command, *options], check=True, capture_output=True)


@pytest.mark.parametrize("login", ["password", "certificate"])
def test_an_existing_broker_works_under_the_printed_acl(with_broker, start_mosquitto, login):
    certify("ca", "-addext", "keyUsage=keyCertSign")
    signed = "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
    certify("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    port, here = free_port(), Path.cwd()
    config = [f"cafile {here}/ca.crt", f"certfile {here}/server.crt", f"keyfile {here}/server.key"]
    common = {"ca": "../ca.crt", "prefix": "plant/7", "client_id": "acme-hub"}
    if login == "password":
        with_broker(url=f"mqtts://hub:hub-secret@127.0.0.1:{port}", **common)
        Path("passwords").write_text("hub:hub-secret\nuser 1:p@ss/w;rd\n")
        subprocess.run(["mosquitto_passwd", "-U", "passwords"], check=True)
        config.append(f"password_file {here}/passwords")
        listed = 'Sites\n\nSite;Username;Password;Client ID\ngate;user 1;"p@ss/w;rd";acme-1\n'
    else:
        certify("hub", *signed)
        certify("thing", *signed)
        files = {"certificate": "../hub.crt", "key": "../hub.key"}
        with_broker(url=f"mqtts://127.0.0.1:{port}", **common, **files)
        config += ["require_certificate true", "use_identity_as_username true"]
        listed = "site,certificate,key,client_id\ngate,thing.crt,thing.key,acme-1\n"
    assert "not handed out" in central("invite", "gate", "--out", "gate.invite", code=2)
    Path("sites.csv").write_text(listed)
    central("invite", "--list", "sites.csv", "--out", "invites")
    assert "hub-secret" not in Path("invites/gate.invite").read_text()
    assert [rule["client_id"] for rule in json.loads(central("acl", "--json"))] == [
        "acme-hub",
        "acme-1",
    ]
    Path("acl").write_text(central("acl"))
    start_mosquitto(port, *config, f"acl_file {here}/acl", "clientid_prefixes acme-")
    with coordinator(), Agent.open("gate", "invites/gate.invite") as gate:
        send_one(gate, "gate")


def test_a_password_is_asked_for_and_is_not_an_argument(with_broker, monkeypatch):
    with_broker(url="mqtts://hub:secret@127.0.0.1")
    central("invite", "gate", "--username", "gate", "--out", "invite", input="s:3/cret\n")
    assert Invite.read(Path("invite")).endpoint.broker.password == "s:3/cret"
    monkeypatch.setenv("SIFTLINE_BROKER_PASSWORD", "secret")
    assert "coordinator's" in central("invite", "b", "--username", "b", "--out", "b", code=2)
    monkeypatch.setenv("SIFTLINE_BROKER_PASSWORD", "s:3/#")
    assert settled(BrokerSettings(url="mqtts://hub@127.0.0.1")).address.password == "s:3/#"


@pytest.mark.parametrize("password", ["1234#secret", "1234?secret", "12/secret", "se#cret"])
def test_a_password_that_breaks_its_url_is_not_taken_for_a_port(password):
    with pytest.raises(InputError, match="%23") as refusal:
        BrokerSettings(url=f"mqtts://hub:{password}@hub.example")
    assert "12" not in str(refusal.value)


@pytest.mark.parametrize("package", ["edge", "central", "sim"])
def test_importing_a_package_turns_telemetry_off_before_a_library_can_read_it(package):
    code = f"import os, sys, siftline_{package}; print(*os.environ, *sys.modules)"
    bare = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    said = subprocess.check_output([sys.executable, "-c", code], env=bare, text=True).split()
    assert {"ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"} < {*said}
    assert "onnxruntime" not in said


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("north\nsouth\n", "needs a header"),
        ("site,pasword\nnorth,x\n", "did you mean 'password'"),
        ("site\nnorth\nsouth\nnorth\n", "line 4: 'north' is listed twice"),
        ("site,client_id\nnorth,x\nsouth,x\n", "site 'south': its client id is also that of north"),
        ("site,broker\nnorth,\nsouth,mqtt://hub.example\n", "allow_plain"),
        ("site,broker,certificate\nnorth,mqtts://127.0.0.1,sites.csv\n", "not a PEM file"),
    ],
)
def test_a_mistake_in_a_list_adds_no_site(with_broker, listed, cause):
    with_broker()
    Path("sites.csv").write_text(listed)
    assert cause in central("invite", "--list", "sites.csv", "--out", "invites", code=2)
    assert read_status(Path("central"))["sites"] == {}


def test_plain_mqtt_to_another_machine_is_a_choice():
    with pytest.raises(InputError, match="allow_plain") as refusal:
        BrokerSettings(url="mqtt://hub:secret@hub.example")
    assert "secret" not in str(refusal.value)
    assert not BrokerSettings(url="mqtt://hub.example", allow_plain=True).address.tls
    assert not BrokerSettings(url="mqtt://[::1]:1883").address.tls


@pytest.mark.parametrize("serve", ["0.0.0.0", "hub\nallow_anonymous true", "mqtts://hub", "u@hub"])
def test_serve_takes_only_a_name_that_sites_can_reach(serve):
    with pytest.raises(InputError, match="serve: "):
        BrokerSettings(serve=serve)


def test_a_site_gets_a_budget_and_selector_of_its_own(with_broker):
    with_broker()
    central("invite", "gate", "--out", "invite")
    assert "did you mean 'gate'" in central("set", "gates", "--budget", "1MB/day", code=2)
    assert "control traffic" in central("set", "gate", "--budget", "1B/day", code=2)
    assert "1MB/day and the selector margin" in central(
        "set", "gate", "--budget", "1MB/day", "--selector", "margin"
    )
    assert "10MB/day and the selector margin" in central("set", "gate", "--budget", "default")
