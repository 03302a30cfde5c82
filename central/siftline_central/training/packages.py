"""The forms in which a release can travel to a site, by what the site has."""

from siftline_central.store.files import Files
from siftline_central.store.history import History
from siftline_central.store.records import Release
from siftline_central.training.patches import make_patch
from siftline_common.compression import compress
from siftline_common.protocol.messages import Package, tag_of
from siftline_common.release.patch import extended

_MOST_PACKAGES = 6


def make_packages(
    history: History, base: Release | None, served: bytes, onnx: bytes
) -> tuple[list[Package], Files]:
    """`served` is the ONNX file of `base`."""
    contents = _packages(history, base, served, onnx)
    packages = [Package(tag, tag_of(content), len(content)) for tag, content in contents.items()]
    return packages, Files(compress(onnx), list(contents.values()))


def _packages(
    history: History, base: Release | None, served: bytes, onnx: bytes
) -> dict[bytes, bytes]:
    """The whole model, and by base the chains of patches that are smaller, the shortest first."""
    packages = {b"": extended(None, make_patch(None, onnx))}
    if base is None:
        return packages
    patch = make_patch(served, onnx)
    chains = {tag_of(base.offer.digest): extended(None, patch)}
    for earlier in base.offer.packages[1 : _MOST_PACKAGES - 1]:
        chains[earlier.base] = extended(history.package(earlier.tag), patch)
    return packages | {
        tag: chain for tag, chain in chains.items() if len(chain) < len(packages[b""])
    }
