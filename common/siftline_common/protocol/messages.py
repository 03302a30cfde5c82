"""Every message, as a MessagePack array whose first item is its tag.

A site asks and the coordinator answers: CheckIn with State, Piece with Ack, Fetch with Chunks.
The coordinator also sends State and Hello unasked. Any message may be lost or repeated.
"""

import hashlib
from collections.abc import Container
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from siftline_common.release.manifest import MAX_MODEL_BYTES
from siftline_common.schema import MAX_SAMPLE_BYTES
from siftline_common.site_settings import SiteSettings

CHUNK_BYTES = 32_000
CHUNKS_PER_FETCH = 8
MAX_PARCEL_BYTES = 2 * MAX_SAMPLE_BYTES
MAX_PROBLEM_CHARACTERS = 200
MAX_LOCAL_STEPS = 100_000

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Number = Annotated[int, Meta(ge=0, lt=2**31)]  # of a release; 0 is none
Tag = Annotated[bytes, Meta(max_length=6)]
Problem = Annotated[str, Meta(max_length=MAX_PROBLEM_CHARACTERS)]


def tag_of(content: bytes) -> bytes:
    """Enough of a hash to tell apart the few things that one site has in hand."""
    return hashlib.sha256(content).digest()[:6]


class Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Backlog(Message, frozen=True, omit_defaults=True):
    """Samples that wait at a site; since enrolment, those that better ones displaced, and lost."""

    waiting: Count = 0
    evicted: Count = 0
    dropped: Count = 0


class CheckIn(Message, frozen=True, omit_defaults=True, tag=0):
    """What a site runs. `start` is new each time its agent starts; `serial` counts within it.

    `shadow` is the candidate that it runs beside `release`, and `refused` a release that it cannot.
    """

    start: Count
    serial: Count
    desired_number: Count
    desired_tag: Tag
    release: Number
    backlog: Backlog = Backlog()
    problem: Problem = ""
    shadow: Number = 0
    refused: Number = 0
    private: bool = False


class Piece(Message, frozen=True, tag=1):
    """Part or all of an encoded parcel, which is named by its hash."""

    parcel: Tag
    offset: Count
    total: Annotated[int, Meta(gt=0, le=MAX_PARCEL_BYTES)]
    data: Annotated[bytes, Meta(min_length=1)]


class Fetch(Message, frozen=True, tag=2):
    package: Tag
    chunks: Annotated[
        list[Annotated[int, Meta(ge=0, le=MAX_MODEL_BYTES // CHUNK_BYTES)]],
        Meta(max_length=CHUNKS_PER_FETCH),
    ]


class Package(Message, frozen=True):
    """Patches. `base` is the tag of the digest of the release that they apply to, or empty.

    If that release is a `root`, later ones will have packages on it too, so a site keeps it.
    """

    base: Tag
    tag: Tag
    size_bytes: Annotated[int, Meta(gt=0, le=MAX_MODEL_BYTES)]
    root: bool = False


class Offer(Message, frozen=True):
    """A release: its number, the SHA-256 of its ONNX file, and the packages that give that file."""

    number: Count
    digest: bytes
    packages: Annotated[list[Package], Meta(min_length=1)]  # the first needs no base

    @property
    def root(self) -> bytes:
        """Its tag, or empty if the whole model is one patch."""
        return next((package.base for package in self.packages if package.root), b"")

    def package_for(self, held_tags: Container[bytes]) -> Package:
        """The smallest for a site that has the releases whose digests have these tags."""
        usable = [self.packages[0], *(p for p in self.packages if p.base in held_tags)]
        return min(usable, key=lambda package: package.size_bytes)


class Blueprint(Message, frozen=True):
    """The settings that build a built-in network. It can name no code."""

    family: Literal["auto", "conv", "dense", "rnn", "lstm", "gru"]
    depth: Literal["auto"] | Annotated[int, Meta(ge=0, le=16)]
    width: Annotated[int, Meta(gt=0, le=1024)]
    pooling: Literal["stride", "max", "average"]
    reduction: Literal["none", "shrink", "spectrum", "projection", "hashing"]
    keep: Annotated[float, Meta(gt=0, le=1)]


class Call(Message, frozen=True):
    """Asks a private site for one update, and says how to train it.

    Without a `blueprint`, only the last layer can be trained. It asks for means of the classes at
    the positions `means_for`, and of those that the release lacks; None asks for no means at all.
    """

    number: Count
    steps: Annotated[int, Meta(gt=0, le=MAX_LOCAL_STEPS)]
    bits: Annotated[float, Meta(gt=0, le=16)]
    proximal: Annotated[float, Meta(ge=0, le=1000)]
    learning_rate: Annotated[float, Meta(gt=0)]
    flips: bool
    blueprint: Blueprint | None
    means_for: tuple[Count, ...] | None = None


class Desired(Message, frozen=True, omit_defaults=True):
    """What one site should run. A site takes only a higher `number` than it has.

    A site tries `rivals`, if it holds them, and a `candidate`, which it fetches, on some of its
    traffic. Neither answers a caller. `withdrawn` is the highest release that was rolled back.
    """

    project: str
    address: str
    number: Count
    release: Offer
    fidelity: str  # for when the site is short of bytes
    settings: SiteSettings
    rivals: tuple[Tag, ...] = ()  # of their digests
    candidate: Offer | None = None
    withdrawn: Number = 0
    call: Call | None = None


class Signed(Message, frozen=True):
    desired: bytes
    signature: bytes


class State(Message, frozen=True, tag=3):
    """`serial` is that of the CheckIn answered, or 0. `signed` is None if the site has it."""

    serial: Count
    signed: Signed | None


class Ack(Message, frozen=True, tag=4):
    """The coordinator has committed `held` bytes of the parcel, or gives a `refusal` for good."""

    parcel: Tag
    held: Count
    refusal: Problem = ""


class Chunk(Message, frozen=True, tag=5):
    package: Tag
    index: Count
    data: bytes


class Hello(Message, frozen=True, tag=6):
    """The coordinator has just connected, and may have missed something."""


Uplink = CheckIn | Piece | Fetch
Downlink = State | Ack | Chunk | Hello
