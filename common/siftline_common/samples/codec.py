"""Coding a batch of prepared samples for the link, without loss."""

import numpy as np
import zstandard

from siftline_common.errors import ProtocolError
from siftline_common.schema import MAX_SAMPLE_BYTES, Array, Layout, sample_bytes

MAX_BATCH_BYTES = 2 * MAX_SAMPLE_BYTES  # once decoded
_PIXELS, _PLANES = 0, 1


def encode(inputs: Array) -> tuple[int, bytes]:
    """The codec's number, and the coded batch."""
    if inputs.dtype == np.uint8:
        return _PIXELS, compress(inputs.tobytes())
    # Like bytes of like columns compress well side by side: signs and exponents hardly vary.
    planes = inputs.astype("<f4").reshape(len(inputs), -1).view(np.uint8).T
    return _PLANES, compress(planes.tobytes())


def decode(codec: int, data: bytes, layout: Layout, count: int) -> Array:
    size = count * sample_bytes(layout)
    if size > MAX_BATCH_BYTES:
        raise ProtocolError(f"a batch of {size} bytes is over the limit")
    if codec != (_PIXELS if layout.dtype is np.uint8 else _PLANES):
        raise ProtocolError(f"codec {codec} is unknown, or does not fit this project's samples")
    raw = np.frombuffer(decompress(data, size), np.uint8)
    if len(raw) != size:
        raise ProtocolError("the samples do not have this project's shape")
    if codec == _PLANES:
        raw = np.ascontiguousarray(raw.reshape(-1, count).T).view("<f4")
        if np.isinf(raw).any():
            raise ProtocolError("a sample holds an infinite value")
    return raw.reshape(count, *layout.shape)


def compress(raw: bytes) -> bytes:
    return zstandard.compress(raw, level=9)


def decompress(
    data: bytes, limit_bytes: int, dictionary: zstandard.ZstdCompressionDict | None = None
) -> bytes:
    try:
        # The frame states its size, and the decoder holds it to that.
        if not 0 <= zstandard.frame_content_size(data) <= limit_bytes:
            raise ProtocolError("compressed data is larger than it may be")
        return zstandard.ZstdDecompressor(dictionary).decompress(data)
    except zstandard.ZstdError as error:
        raise ProtocolError(f"compressed data is damaged: {error}") from error
