"""Codecs for batches of clips, whose frames are mostly like the one before."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from siftline_common.compression import compress, decompress
from siftline_common.errors import ProtocolError
from siftline_common.samples.array_codecs import Packed
from siftline_common.samples.image_codecs import Levels, Sheet, from_sheet, to_sheet
from siftline_common.schema import Array, Clips, Images, Layout

_HEADER_BYTES = 4096  # at most, for the file and for each frame


def _frame(layout: Layout) -> Images:
    assert isinstance(layout, Clips)
    return layout.frame


@dataclass(frozen=True)
class Stills:
    """All frames as one batch of images.

    With `changes`, each but a clip's first is its difference from the last, modulo 256. That wins
    where the camera is still, and needs a lossless codec.
    """

    codec: Packed | Sheet | Levels
    changes: bool = False

    def most(self, layout: Layout) -> int:
        return self.codec.most(layout.frame) // layout.shape[0] if isinstance(layout, Clips) else 0

    def encode(self, inputs: Array, layout: Layout) -> bytes:
        if self.changes:
            inputs = np.diff(inputs, axis=1, prepend=np.uint8(0))
        return self.codec.encode(inputs.reshape(-1, *layout.shape[1:]), _frame(layout))

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        frames = self.codec.decode(data, _frame(layout), count * layout.shape[0])
        clips = frames.reshape(count, *layout.shape)
        return clips.cumsum(axis=1, dtype=np.uint8) if self.changes else clips


@dataclass(frozen=True)
class Film:
    """An AVIF sequence, which predicts each frame from the others and follows what moves.

    Its frames are contact sheets of the batch, so that all clips share one header.
    """

    quality: int

    def most(self, layout: Layout) -> int:
        return Sheet(self.quality).most(layout.frame) if isinstance(layout, Clips) else 0

    def encode(self, inputs: Array, layout: Layout) -> bytes:
        first, *rest = (to_sheet(frames, _frame(layout)) for frames in inputs.swapaxes(0, 1))
        file = io.BytesIO()
        first.save(
            file, "AVIF", save_all=True, append_images=rest, quality=self.quality, max_threads=1
        )
        return compress(_undated(file.getvalue()))  # it halves the header, of a kilobyte

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        clips = np.empty((count, *layout.shape), np.uint8)
        data = decompress(data, _HEADER_BYTES * (1 + layout.shape[0]) + 4 * clips.nbytes)
        try:
            film = Image.open(io.BytesIO(data), formats=["AVIF"])
            for place in range(layout.shape[0]):
                film.seek(place)
                clips[:, place] = from_sheet(film, _frame(layout), count)
        except Exception as error:  # Pillow's decoders raise many kinds
            raise ProtocolError(f"a film of clips is damaged: {error}") from error
        return clips


def _undated(film: bytes) -> bytes:
    """Pillow stamps three boxes with the time, and the same clips must give the same bytes."""
    undated = bytearray(film)
    for box in (b"mvhd\x01", b"tkhd\x01", b"mdhd\x01"):
        if (start := film.find(box, 0, film.find(b"mdat"))) >= 0:
            undated[start + 8 : start + 24] = bytes(16)
    return bytes(undated)
