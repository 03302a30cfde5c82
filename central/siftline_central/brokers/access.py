"""How the coordinator and each site get into the broker, and what it must allow them."""

import ssl
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cryptography import x509
from cryptography.x509.oid import NameOID

from siftline_central.brokers import authority
from siftline_central.brokers.settings import PASSWORD, BrokerSettings
from siftline_central.store.database import Identity
from siftline_central.store.sites import Site
from siftline_common.errors import InputError
from siftline_common.mqtt import tls_context
from siftline_common.protocol.framing import Broker, Endpoint, Topics

COORDINATOR = "central"  # its login at a served broker; a site's is its address, which is longer
_MAX_PEM_BYTES = 1_000_000
_MAX_LOGIN_CHARACTERS = 256


@dataclass(frozen=True, repr=False)
class Credentials:
    """What the operator gives a site, beyond its name. `certificate` and `key` are paths."""

    broker: str = ""
    username: str = ""
    password: str = ""
    certificate: str = ""
    key: str = ""
    client_id: str = ""


def coordinator_endpoint(settings: BrokerSettings, identity: Identity) -> Endpoint:
    broker = existing_broker(settings) if settings.url else settings.address
    if settings.serve:
        broker = _served(replace(broker, host=inner_host(settings)), identity)
        password = authority.password_for(identity.signing_key)
        broker = replace(broker, username=COORDINATOR, password=password)
    return Topics(settings.prefix, identity.project).coordinator(broker, settings.client_id)


def inner_host(settings: BrokerSettings) -> str:
    """Where the coordinator finds the broker that it serves. The sites' name may lead elsewhere."""
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(
        settings.listen_address, settings.listen_address
    )


def existing_broker(settings: BrokerSettings) -> Broker:
    return _with_files(settings.address, settings.ca, settings.certificate, settings.key)


def site_broker(settings: BrokerSettings, given: Credentials) -> Broker:
    """Checked. It never has the coordinator's login, which would let a site cut off all others."""
    own = settings.address
    broker = Broker.from_url(given.broker) if given.broker else Broker(own.host, own.port, own.tls)
    settings.check_safe(broker)
    if given.username or given.password:
        broker = replace(broker, username=given.username or None, password=given.password or None)
    for text in filter(None, (broker.username, given.client_id)):
        if not text.isprintable() or len(text) > _MAX_LOGIN_CHARACTERS:
            raise InputError(
                f"a username or client id is up to {_MAX_LOGIN_CHARACTERS} printable characters"
            )
    if broker.password and not broker.username:
        raise InputError("a password needs a username")
    if own.password and broker.password == own.password and broker.username != own.username:
        raise InputError(f"its password is the coordinator's; is {PASSWORD} still set?")
    has_login = bool(broker.username or given.certificate or given.key)
    if settings.serve:
        if has_login or given.client_id:
            raise InputError("the coordinator runs this broker, and makes each site's login itself")
        if (broker.host, broker.tls) != (own.host, True):
            raise InputError(f"the broker's certificate is for mqtts://{own.host}, on any port")
    elif (own.username or settings.certificate) and not (has_login or given.broker):
        raise InputError(
            "the broker wants a login, and the coordinator's is not handed out; give the site "
            "its own with --username or --certificate"
        )
    return _with_files(broker, settings.ca if broker.tls else "", given.certificate, given.key)


def with_served_login(broker: Broker, site: Site, identity: Identity) -> Broker:
    password = authority.password_for(site.key)
    return replace(_served(broker, identity), username=site.address, password=password)


def login_of(broker: Broker) -> str:
    """The name that an ACL knows a client by: its username, or else its certificate's."""
    if broker.username or not broker.certificate:
        return broker.username or ""
    subject = x509.load_pem_x509_certificate(broker.certificate.encode()).subject
    names = [str(name.value) for name in subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    return next(filter(str.isprintable, names), "")


@dataclass(frozen=True)
class Rule:
    site: str | None  # None for the coordinator
    login: str
    client_id: str
    publish: str
    subscribe: str


def rules(settings: BrokerSettings, identity: Identity, sites: Sequence[Site]) -> Iterator[Rule]:
    topics = Topics(settings.prefix, identity.project)
    ours = coordinator_endpoint(settings, identity)
    yield Rule(None, login_of(ours.broker), ours.client_id, topics.down("+"), ours.subscription)
    for site in sites:
        if not site.revoked:
            theirs = topics.site(ours.broker, site.address, site.client_id)
            login = site.address if settings.serve else site.login
            yield Rule(
                site.name, login, theirs.client_id, topics.up(site.address), theirs.subscription
            )


def mosquitto_acl(allowed: Sequence[Rule]) -> str:
    """Rules without a user apply to anonymous clients, and must come first."""
    blocks = []
    for rule in sorted(allowed, key=lambda rule: bool(rule.login)):
        who = "The coordinator" if rule.site is None else f"Site {rule.site}"
        user = f"user {rule.login}\n" if rule.login else ""
        topics = f"topic write {rule.publish}\ntopic read {rule.subscribe}\n"
        blocks.append(f"# {who}, with the client id {rule.client_id}\n{user}{topics}")
    return "\n".join(blocks)


def _served(broker: Broker, identity: Identity) -> Broker:
    return replace(broker, ca=authority.authority_pem(identity))


def _with_files(broker: Broker, ca: str, certificate: str, key: str) -> Broker:
    if not (ca or certificate or key):
        return broker
    if not broker.tls:
        raise InputError(f"certificates go with mqtts://, and the broker is {broker}")
    if key and not certificate:
        raise InputError(f"{key}: a key needs its certificate")
    broker = replace(broker, ca=_pem(ca), certificate=_pem(certificate) + _pem(key))
    for files, part, wanted in (
        (ca, replace(broker, certificate=""), "certificates"),
        (f"{certificate} {key}".strip(), broker, "a certificate and its key, with no passphrase,"),
    ):
        try:
            tls_context(part)
        except ssl.SSLError as error:
            raise InputError(
                f"{files}: give {wanted} in PEM ({error.reason or 'unreadable'})"
            ) from None
    return broker


def _pem(path: str) -> str:
    if not path:
        return ""
    with Path(path).open("rb") as file:
        content = file.read(_MAX_PEM_BYTES + 1)
    if b"-----BEGIN" not in content or len(content) > _MAX_PEM_BYTES:
        raise InputError(f"{path} is not a PEM file of up to 1 MB")
    return content.decode("ascii", "ignore") + "\n"  # a BOM, or a comment between blocks
