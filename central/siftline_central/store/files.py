"""The bytes of a release, as the store takes them."""

import json
from collections.abc import Collection
from contextlib import suppress

import msgspec

from siftline_common.blocks import Block, File, Span, cut

Chain = list[File]  # the patches of a package
LARGE_BYTES = 1_000_000  # a whole patch of this size is worth sharing among releases


def blocks_of(chain: Chain) -> File:
    return [block for patch in chain for block in patch]


class Files(msgspec.Struct, frozen=True):
    """A chain for each package, and the master weights. `contents` are the blocks that are new."""

    chains: list[Chain]
    contents: dict[bytes, bytes]
    weights: File = []

    def with_weights(self, weights: bytes, known: Collection[Block]) -> "Files":
        pieces = list(cut(weights, _tensor_spans(weights)))
        new = {block.key: bytes(piece) for block, piece in pieces if block not in known}
        return Files(self.chains, self.contents | new, [block for block, _ in pieces])


def _tensor_spans(weights: bytes) -> list[Span]:
    """Of a safetensors file, whose JSON header follows an 8-byte length. Another kind has none."""
    begin = 8 + int.from_bytes(weights[:8], "little")
    if begin <= len(weights):
        with suppress(ValueError):
            header = json.loads(weights[8:begin])
            places = [
                each["data_offsets"] for name, each in header.items() if name != "__metadata__"
            ]
            return [(begin + start, stop - start) for start, stop in places]
    return []
