"""The forms in which a release can travel to a site, by what the site has.

A small release is a whole patch of its own. A large one is an earlier release, its *root*, and a
tail of patches on that, for as long as the tail is slight. So a frozen backbone is packed and
stored once, and a site that holds the root needs only the tail, however long it was away.
"""

from siftline_central.store.files import LARGE_BYTES, Chain, Files, blocks_of
from siftline_central.store.history import History
from siftline_central.store.records import Release
from siftline_central.training.patches import make_patch
from siftline_common.blocks import File, cut, size_of
from siftline_common.protocol.messages import Package, tag_of
from siftline_common.release.manifest import MAX_MODEL_BYTES
from siftline_common.release.patch import apply_patch

_LONGEST_CHAIN = 5  # for a site that missed some releases
_LONGEST_TAIL = 8
_TAIL_SHARE = 0.25  # of the root's bytes


def make_packages(
    history: History, base: Release | None, served: bytes, onnx: bytes
) -> tuple[list[Package], Files]:
    """`served` is the ONNX file of `base`. The whole model comes first."""
    contents: dict[bytes, memoryview] = {}

    def patch_from(source: bytes) -> File:
        pieces = list(cut(make_patch(source, onnx)))
        contents.update((block.key, piece) for block, piece in pieces)
        return [block for block, _ in pieces]

    chains: dict[bytes, Chain] = {}
    whole, root = None, b""
    if base:
        patch, base_tag = patch_from(served), tag_of(base.offer.digest)
        earlier = {package.base: history.chain(package.tag) for package in base.offer.packages}
        first, *tail = [*earlier.pop(b""), patch]
        chains = {base_tag: [patch]} | {
            tag: [*chain, patch] for tag, chain in earlier.items() if len(chain) < _LONGEST_CHAIN
        }
        if size_of(first) >= LARGE_BYTES:
            if len(tail) > _LONGEST_TAIL:
                tail = [patch_from(apply_patch(b"", history.blocks.read(first)))]
            if _size(tail) <= min(_TAIL_SHARE * size_of(first), MAX_MODEL_BYTES - size_of(first)):
                whole, root = [first, *tail], base.offer.root or base_tag
                chains[root] = tail
    whole = whole or [patch_from(b"")]
    chains = {b"": whole} | {tag: c for tag, c in chains.items() if _size(c) < _size(whole)}
    packages = [
        Package(tag, _tag(c), _size(c), bool(tag) and tag == root) for tag, c in chains.items()
    ]
    used = {block.key for chain in chains.values() for block in blocks_of(chain)}
    new = {key: bytes(content) for key, content in contents.items() if key in used}
    return packages, Files(list(chains.values()), new)


def _size(chain: Chain) -> int:
    return size_of(blocks_of(chain))


def _tag(chain: Chain) -> bytes:
    return tag_of(b"".join(block.key for block in blocks_of(chain)))
