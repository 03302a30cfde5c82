"""Zstandard, with a limit on what the network may make us inflate."""

import zstandard

from siftline_common.errors import ProtocolError


def compress(raw: bytes) -> bytes:
    return zstandard.compress(raw, level=9)


def decompress(
    data: bytes | memoryview,
    limit_bytes: int,
    dictionary: zstandard.ZstdCompressionDict | None = None,
) -> bytes:
    try:
        # The frame states its size, and the decoder holds it to that.
        if not 0 <= zstandard.frame_content_size(data) <= limit_bytes:
            raise ProtocolError("compressed data is larger than it may be")
        return zstandard.ZstdDecompressor(dictionary).decompress(data)
    except zstandard.ZstdError as error:
        raise ProtocolError(f"compressed data is damaged: {error}") from error
