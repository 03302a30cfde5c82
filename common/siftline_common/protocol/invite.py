"""The invite: all that a site needs to join a project. It holds the site's secret key."""

import codecs
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from siftline_common.budget import RESERVE_BYTES
from siftline_common.database import write_private
from siftline_common.errors import InputError
from siftline_common.protocol.framing import Broker, Endpoint, Topics
from siftline_common.protocol.sealing import KEY_BYTES
from siftline_common.release.manifest import MAX_MODEL_BYTES
from siftline_common.site_settings import SiteSettings

Key = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
_PAGE_BYTES = 2**20
_MAX_FILE_BYTES = 3 * MAX_MODEL_BYTES // 2  # base64 adds a third


class FirstModel(msgspec.Struct, frozen=True):
    """A release's SHA-256, and the package that gives it without a base."""

    digest: bytes
    package: bytes


class Invite(msgspec.Struct, frozen=True):
    """`settings` apply until the coordinator first answers."""

    format: Literal[1]
    site: str
    project: str
    address: str
    broker: str
    prefix: str
    key: Key
    coordinator_key: Key
    settings: SiteSettings
    client_id: str = ""
    ca: str = ""
    certificate: str = ""
    model: FirstModel | None = None

    def __post_init__(self) -> None:
        if self.settings.burst_bytes < (
            least := 2 * (self.endpoint.handshake_bytes + RESERVE_BYTES)
        ):
            raise InputError(
                f"the broker's login is so long that site.burst must be {least}B or more"
            )

    def __repr__(self) -> str:
        return f"<Invite for {self.site!r}>"

    @property
    def topics(self) -> Topics:
        return Topics(self.prefix, self.project)

    @property
    def endpoint(self) -> Endpoint:
        broker = replace(Broker.from_url(self.broker), ca=self.ca, certificate=self.certificate)
        return self.topics.site(broker, self.address, self.client_id)

    def write(self, path: Path) -> None:
        write_private(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def read(cls, path: Path) -> "Invite":
        try:
            with path.open("rb") as file:
                pages = iter(lambda: file.read(_PAGE_BYTES), b"")
                content = b"".join(islice(pages, _MAX_FILE_BYTES // _PAGE_BYTES))
            return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=cls)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(
                f"{path} is not an invite as `siftline-central invite` writes it: {error}"
            ) from error
