"""The file beside the store that holds a backbone's features of its samples."""

from contextlib import suppress
from pathlib import Path

FILE = "features-1.cache"  # another format takes another name


def discard_features(folder: Path) -> None:
    for suffix in ("", "-journal"):
        with suppress(OSError):
            (folder / f"{FILE}{suffix}").unlink()
