"""The bytes of a release, as the store takes them."""

import msgspec


class Files(msgspec.Struct, frozen=True):
    """Its compressed ONNX file, and each package's bytes."""

    packed: bytes
    packages: list[bytes]
