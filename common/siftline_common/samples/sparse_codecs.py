"""Codecs for sparse rows. Both lose nothing."""

import numpy as np

from siftline_common.compression import compress, decompress
from siftline_common.entropy import Coder, Decoder, Encoder, code_integers
from siftline_common.errors import ProtocolError
from siftline_common.samples.sparse import Entries
from siftline_common.schema import (
    END,
    MAX_ENTRIES,
    MAX_INDEX,
    Array,
    Layout,
    Sparse,
    split_rows,
    to_bytes,
)

_MOST_ROWS = 512
_CODED_ENTRIES = 200_000  # the coder runs in Python


class Pairs:
    """Zstandard over the prepared rows, for batches that are too large for `Postings`."""

    def most(self, layout: Layout) -> int:
        if not isinstance(layout, Sparse):
            return 0
        return max(1, min(_MOST_ROWS, _CODED_ENTRIES // 2 // layout.usual_entries))

    def encode(self, inputs: Array, layout: Layout) -> bytes | None:
        return compress(to_bytes(inputs))

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        raw = decompress(data, count * 8 * (MAX_ENTRIES + 1))
        _require(len(raw) % 8 == 0 and raw.endswith(END.tobytes()))
        pairs = np.frombuffer(raw, np.float32).reshape(-1, 2)
        _require(np.isfinite(pairs).all() and (np.abs(pairs[:, 0]) <= MAX_INDEX).all())
        _require((pairs[:, 0] == END[0]).sum() == count)
        return _checked(Entries.of(split_rows(raw)))


class Postings(Pairs):
    """For each feature that occurs in the batch, the rows that have it, as in a search index.

    Rows share their frequent features, so each index is paid for once. Values are positions among
    the batch's distinct ones, which makes counts and ones almost free.
    """

    def encode(self, inputs: Array, layout: Layout) -> bytes | None:
        entries = Entries.of(inputs)
        if len(entries.values) > _CODED_ENTRIES:
            return None
        features, feature_of, uses = np.unique(
            entries.indexes, return_inverse=True, return_counts=True
        )
        distinct, places = np.unique(entries.values.view(np.uint32), return_inverse=True)
        order = np.lexsort((feature_of, _kinds(uses)[feature_of]))
        rows = entries.rows[order]
        firsts = np.diff(feature_of[order], prepend=-1) != 0
        encoder = Encoder()
        _code(encoder, np.array([len(features), len(distinct)]), [2])
        heads = np.r_[_gaps(features), uses - 1, _gaps(distinct.astype(np.int64))]
        _code(encoder, heads, [len(features), len(features), len(distinct)])
        _code(encoder, np.r_[np.where(firsts, rows, _gaps(rows)), places[order]], _runs(uses))
        return encoder.finish()

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        decoder = Decoder(data)
        width, kinds = _read(decoder, [2], _CODED_ENTRIES).tolist()
        heads = _read(decoder, [width, width, kinds], 2**32)
        features, uses, distinct = np.split(heads + 1, [width, 2 * width])
        _require(uses.sum() <= _CODED_ENTRIES and distinct.sum() <= 2**32)
        gaps, places = _read(decoder, _runs(uses), _CODED_ENTRIES).reshape(2, -1)
        decoder.finish()
        order = np.argsort(_kinds(uses), kind="stable")
        indexes, uses = np.repeat((features.cumsum() - 1)[order], uses[order]), uses[order]
        reached = np.r_[0, (gaps + 1).cumsum()]
        rows = reached[1:] - np.repeat(reached[uses.cumsum() - uses], uses) - 1
        _require((rows < count).all() and (places < kinds).all())
        values = (distinct.cumsum() - 1).astype(np.uint32).view(np.float32)[places]
        order = np.lexsort((indexes, rows))
        return _checked(Entries(np.bincount(rows, minlength=count), indexes[order], values[order]))


def _gaps(rising: Array) -> Array:
    return np.diff(rising, prepend=-1) - 1


def _kinds(uses: Array) -> Array:
    """Features that are about as frequent have like gaps between their rows, so go together."""
    return np.asarray(np.frexp(uses)[1] - 1)


def _runs(uses: Array) -> list[int]:
    """The rows' gaps for each kind of feature, and then the values for each."""
    runs: list[int] = np.bincount(_kinds(uses), uses, 1).astype(int).tolist()
    return runs * 2


def _code(coder: Coder, naturals: Array, sizes: list[int]) -> Array:
    """The coder's folding of signs is undone first, or each number would waste a bit."""
    signed = code_integers(coder, (naturals >> 1) ^ -(naturals & 1), sizes)
    return np.asarray((signed << 1) ^ (signed >> 63))


def _read(decoder: Decoder, sizes: list[int], most: int) -> Array:
    naturals = _code(decoder, np.zeros(sum(sizes), np.int64), sizes)
    _require(((naturals >= 0) & (naturals <= most)).all())
    return naturals


def _checked(entries: Entries) -> Array:
    counts, indexes, values = entries
    _require(counts.max() <= MAX_ENTRIES and ((indexes >= 0) & (indexes <= MAX_INDEX)).all())
    _require((np.diff(entries.rows * (MAX_INDEX + 1) + indexes) > 0).all())
    _require(np.isfinite(values).all())
    return entries.batch()


def _require(sound: bool | np.bool_) -> None:
    if not sound:
        raise ProtocolError("these are not sparse rows within the limits")
