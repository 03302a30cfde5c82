"""The broker that the coordinator serves to a network: Mosquitto's files, and its keeper.

The keeper is a child process that ends Mosquitto when the coordinator is gone, however that went.
"""

import base64
import hashlib
import os
import pwd
import resource
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from siftline_central.brokers import access, authority
from siftline_central.brokers.settings import BrokerSettings
from siftline_central.store.database import Identity
from siftline_common.children import Parent
from siftline_common.database import write_private
from siftline_common.protocol.framing import KEEPALIVE_S, MAX_PACKET_BYTES, Topics

FOLDER = "broker"
RELOAD = "reload"
_ROUNDS = 101  # as mosquitto_passwd; these passwords are random, so more would only slow a rush


def write_files(folder: Path, settings: BrokerSettings, identity: Identity) -> None:
    """Paths in them are relative, as Mosquitto's user may not enter the project's folder."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o711)
    topics, address = Topics(settings.prefix, identity.project), settings.address
    hosts = [address.host, access.inner_host(settings)]
    _write(folder / "server.pem", authority.server_pem(identity, hosts))
    acl = [
        f"pattern write {topics.up('%u')}",
        f"pattern read {topics.down('%u')}",
        f"user {access.COORDINATOR}",
        f"topic write {topics.down('+')}",
        f"topic read {topics.up('+')}",
    ]
    _write(folder / "acl", "\n".join(acl))
    config = [
        "# The coordinator writes this file at every start.",
        "allow_anonymous false",
        "password_file passwords",
        "acl_file acl",
        "persistence false",
        "persistent_client_expiration 1h",
        "retain_available false",
        f"max_keepalive {KEEPALIVE_S}",
        f"max_packet_size {MAX_PACKET_BYTES}",
        "max_queued_messages 0",
        "max_queued_bytes 64000000",
        "set_tcp_nodelay true",
        "sys_interval 0",
        "log_dest stderr",
        "log_type error",
        "log_type information",
        "log_timestamp false",
        f"listener {address.port} {settings.listen_address}".strip(),
        "use_username_as_clientid true",  # or one site could close another's connection
        "max_qos 0",
        "certfile server.pem",
        "keyfile server.pem",
        "tls_version tlsv1.2",
    ]
    _write(folder / "mosquitto.conf", "\n".join(config))


def write_passwords(folder: Path, identity: Identity, keys: Mapping[str, bytes]) -> None:
    """On a reload, Mosquitto closes each connection whose password is no longer here."""
    lines = []
    for login, key in {**keys, access.COORDINATOR: identity.signing_key}.items():
        salt = secrets.token_bytes(12)
        digest = hashlib.pbkdf2_hmac("sha512", authority.password_for(key).encode(), salt, _ROUNDS)
        encoded = [base64.b64encode(part).decode() for part in (salt, digest)]
        lines.append("$".join([f"{login}:", "7", str(_ROUNDS), *encoded]))
    _write(folder / "passwords", "\n".join(lines))


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    write_private(draft, f"{text}\n".encode())
    if account := _account():
        os.chown(draft, account.pw_uid, account.pw_gid)
    draft.replace(path)


def _account() -> pwd.struct_passwd | None:
    """A server that faces a network does not run as root."""
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("mosquitto")
    except KeyError:
        return pwd.getpwnam("nobody")


def _keep(program: str, folder: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each site
    account = _account()
    broker = subprocess.Popen(
        [program, "-c", "mosquitto.conf"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        user=account.pw_uid if account else None,
        group=account.pw_gid if account else None,
        extra_groups=[] if account else None,
    )

    def end() -> None:
        broker.kill()  # it has nothing to save
        broker.wait()

    def follow() -> None:
        for _ in parent.requests():
            broker.send_signal(signal.SIGHUP)

    parent: Parent[str] = Parent(str, at_end=end)
    threading.Thread(target=follow, daemon=True).start()
    assert broker.stderr is not None
    problem = ""
    for line in broker.stderr:
        if line.rstrip().endswith(" running"):
            parent.reply("")
            break
        problem = problem or (line.strip() if line.startswith("Error") else "")
    else:
        parent.reply(problem or "it ended")
    for _ in broker.stderr:  # anyone who knocks at the port can fill this log
        pass
    broker.wait()


if __name__ == "__main__":
    _keep(*sys.argv[1:])
