"""Sealing messages with a site's key, and signing desired states with the coordinator's.

The cipher is AES-SIV. It needs no nonce, so it adds only 16 bytes and stays safe when a site's disk
is restored or cloned. In return, a broker can see that two messages are the same.
"""

from typing import Generic, TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from siftline_common.errors import ProtocolError
from siftline_common.protocol.framing import MAX_PACKET_BYTES, Topics
from siftline_common.protocol.messages import Desired, Downlink, Message, Signed, Uplink

KEY_BYTES = 32
_VERSION = b"\x01"
_SIGNED_AS = b"siftline desired state 1\0"
_UPLINK: msgspec.msgpack.Decoder[Uplink] = msgspec.msgpack.Decoder(Uplink)
_DOWNLINK: msgspec.msgpack.Decoder[Downlink] = msgspec.msgpack.Decoder(Downlink)

Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """One end of one site's conversation. A message opens only on the topic it was sealed for."""

    def __init__(
        self, key: bytes, topic: str, reply_topic: str, decoder: msgspec.msgpack.Decoder[Incoming]
    ) -> None:
        self.topic = topic
        self._cipher = AESSIV(key)
        self._sent_as = [_VERSION + topic.encode()]
        self._received_as = [_VERSION + reply_topic.encode()]
        self._decoder = decoder

    def seal(self, message: Message) -> bytes:
        return _VERSION + self._cipher.encrypt(msgspec.msgpack.encode(message), self._sent_as)

    def open(self, payload: bytes) -> Incoming:
        if len(payload) > MAX_PACKET_BYTES:
            raise ProtocolError(f"a message of {len(payload)} bytes is over the limit")
        if payload[:1] != _VERSION:
            raise ProtocolError("a message has another protocol version")
        try:
            return self._decoder.decode(self._cipher.decrypt(payload[1:], self._received_as))
        except InvalidTag:
            raise ProtocolError("a message is damaged, or sealed with another key") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"unreadable message: {error}") from error


def site_channel(topics: Topics, address: str, key: bytes) -> Channel[Downlink]:
    return Channel(key, topics.up(address), topics.down(address), _DOWNLINK)


def coordinator_channel(topics: Topics, address: str, key: bytes) -> Channel[Uplink]:
    return Channel(key, topics.down(address), topics.up(address), _UPLINK)


def public_key_of(signing_key: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(signing_key).public_key().public_bytes_raw()


def sign(desired: Desired, signing_key: bytes) -> Signed:
    content = msgspec.msgpack.encode(desired)
    key = Ed25519PrivateKey.from_private_bytes(signing_key)
    return Signed(content, key.sign(_SIGNED_AS + content))


def verify(signed: Signed, public_key: bytes) -> Desired:
    try:
        key = Ed25519PublicKey.from_public_bytes(public_key)
        key.verify(signed.signature, _SIGNED_AS + signed.desired)
        return msgspec.msgpack.decode(signed.desired, type=Desired)
    except InvalidSignature:
        raise ProtocolError("a desired state is not signed by this site's coordinator") from None
    except msgspec.DecodeError as error:
        raise ProtocolError(f"unreadable desired state: {error}") from error
