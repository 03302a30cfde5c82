"""Folders of images."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import numpy as np
from msgspec.structs import replace
from PIL import Image

from siftline_common.errors import InputError
from siftline_common.samples.dataset import Data, Dataset
from siftline_common.samples.images import DEEP_PEAK, fit, open_picture, resize
from siftline_common.samples.labels import label_text, natural_order
from siftline_common.schema import MAX_SAMPLE_BYTES, Array, Images

# The last three cannot be decoded, but they are photos, so their owner should hear of each one.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".pbm", ".pgm", ".ppm", ".heic", ".heif", ".jxl"}
)
UNLABELLED_FOLDER = "_unlabelled"
_SYSTEM_NAMES = frozenset({"__macosx", "@eadir", "thumbs.db", "desktop.ini"})
_RESERVED = re.compile(r"con|prn|aux|nul|(com|lpt)\d|train", re.IGNORECASE)  # Windows', and ours
_LONGEST_NAME_BYTES = 200


def read_folder(
    root: Path, layout: Images | None, image_size: int | Images, *, unlabelled: bool = False
) -> Data:
    frame = Images((image_size, image_size)) if isinstance(image_size, int) else image_size
    most = int((MAX_SAMPLE_BYTES / 3) ** 0.5)
    if not 1 <= (side := max(frame.shape)) <= most:
        raise InputError(f"the image size must be from 1 to {most}, not {side}")
    reader = _Reader(root, frame)
    train_folder, test_folder = reader.find_parts()
    files = reader.labelled_files(train_folder)
    if not files:
        raise InputError("there are no images in it; give a folder of class folders of images")
    if not (layout or unlabelled) and not any(label for _, label in files):
        raise InputError("its images have no labels; put them in one folder for each class")
    train = reader.read(files, layout)
    if layout is None and (bits := _deep_bits(reader.deep_peaks)) < 16:
        # Their top 8 bits would be black, or nearly.
        reader.frame, reader.skipped = replace(frame, deep_bits=bits), []
        reader.notes.append(f"its 16-bit images use only {bits} bits, and are read as such")
        train = reader.read(files, layout)
    if train is None:
        raise InputError(f"none of its images can be read; the first is {reader.skipped[0]}")
    assert isinstance(train.layout, Images)
    test = reader.read(reader.labelled_files(test_folder), train.layout) if test_folder else None
    if test_folder and test is None:
        reader.notes.append(f"{test_folder.name}/ has no readable images, so there is no test data")
    if reader.strays:
        reader.notes.append(
            f"files that are not images are left out: {len(reader.strays):,}, "
            f"such as {reader.strays[0].relative_to(root)}"
        )
    return Data(train, test, reader.skipped, reader.notes)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def folder_names(labels: Sequence[str]) -> dict[str, str]:
    """A folder for each label, safe and distinct on any file system, even one that ignores case.

    >>> list(folder_names(["../up", "crème brûlée", "a", "A", "_unlabelled"]).values())
    ['%2E.%2Fup', 'crème brûlée', 'a', '%41', '%5Funlabelled']
    """
    names, taken = {}, Counter[str]()
    for label in labels:
        plain = [c.isalnum() or unicodedata.combining(c) > 0 or c in " ,+()&'.-_" for c in label]
        plain[0] &= label[0] not in "._- " and not _RESERVED.fullmatch(label.partition(".")[0])
        plain[-1] &= label[-1] not in ". " and label.lower() not in _SYSTEM_NAMES
        taken[folded := unicodedata.normalize("NFKD", label).casefold()] += 1
        if taken[folded] > 1:
            plain = [ok and not c.isalpha() for c, ok in zip(label, plain, strict=True)]
        name = "".join(
            c if ok else "".join(f"%{byte:02X}" for byte in c.encode())
            for c, ok in zip(label, plain, strict=True)
        )
        if len(name.encode()) > _LONGEST_NAME_BYTES:
            name = f"{name[:40]}~{hashlib.sha256(label.encode()).hexdigest()[:8]}"
        names[label] = name
    return names


def folder_label(name: str) -> str | None:
    if name == UNLABELLED_FOLDER:
        return None
    decoded = unquote(name)
    return label_text(name if "\ufffd" in decoded else decoded)


def walk_images(root: Path, notes: list[str]) -> Iterator[tuple[Path, str | None]]:
    """Each training image and the name of its class folder, if any, without a list of them all.

    A folder that someone has made inside `_unlabelled` is a class folder too.
    """
    with os.scandir(root) as scan:
        has_parts = any(entry.name.lower() == "train" for entry in scan)
    reader = _Reader(root, Images(()))
    train, test = reader.find_parts() if has_parts else (root, None)
    notes += reader.notes + ([f"{test.name}/ is left out"] if test else [])
    strays = found = 0
    for path, name in _walk(train, None, ()):
        strays += not _is_image(path)
        if _is_image(path):
            found += 1
            yield path, name
    if not found:
        raise InputError("there are no images in it")
    if strays:
        notes.append(f"files that are not images are left out: {strays:,}")


def _walk(
    folder: Path, name: str | None, parents: tuple[Path, ...]
) -> Iterator[tuple[Path, str | None]]:
    if folder.resolve() in parents:
        return
    with os.scandir(folder) as scan:
        for entry in (entry for entry in scan if not is_hidden(entry.name)):
            if entry.is_dir():
                inner = entry.name if name in (None, UNLABELLED_FOLDER) else name
                yield from _walk(Path(entry), inner, (*parents, folder.resolve()))
            else:
                yield Path(entry), name


def _children(folder: Path) -> tuple[list[Path], list[Path]]:
    """Folders and files that are not hidden, in an order that is the same on every machine."""
    with os.scandir(folder) as scan:
        entries = [
            (Path(entry), entry.is_dir())
            for entry in sorted(scan, key=lambda entry: natural_order(entry.name))
            if not is_hidden(entry.name)
        ]
    return (
        [path for path, is_folder in entries if is_folder],
        [path for path, is_folder in entries if not is_folder],
    )


def _printable(path: Path) -> str:
    """A name that is not UTF-8 holds surrogates, which JSON refuses."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _exceeds(sides: tuple[int, int], frame: Images) -> bool:
    return sides[0] > frame.shape[0] or sides[1] > frame.shape[1]


def _deep_bits(peaks: set[int]) -> Literal[8, 12, 16]:
    """A guess of 10 or 14 would more often take a dim scene for a shallow sensor."""
    peak = max(peaks, default=0)
    return 16 if not 0 < peak < 2**12 else 8 if peak < 2**8 else 12


def _is_grey(pixels: Array) -> bool:
    return pixels.ndim == 2 or bool((pixels == pixels[..., :1]).all())


@dataclass
class _Reader:
    root: Path
    frame: Images
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    deep_peaks: set[int] = field(default_factory=set)

    def find_parts(self) -> tuple[Path, Path | None]:
        """The folders of the training and the test images."""
        folders = {folder.name.lower(): folder for folder in _children(self.root)[0]}
        if "train" not in folders:
            return self.root, None
        others = [folder.name for name, folder in folders.items() if name not in ("train", "test")]
        if others and not _children(folders["train"])[0]:
            return self.root, None  # A class, as in bus/, car/ and train/.
        self.notes += [f"{name}/ is left out: only train/ and test/ are read" for name in others]
        return folders["train"], folders.get("test")

    def labelled_files(self, part: Path) -> list[tuple[Path, str | None]]:
        folders, files = _children(part)
        loose = [path for path in files if _is_image(path)]
        found = {folder: self._images_under(folder, (part.resolve(),)) for folder in folders}
        if not any(found.values()):
            return [(path, None) for path in loose]
        if loose:
            self.notes.append(
                f"images outside the class folders are left out: {len(loose):,}, "
                f"such as {loose[0].relative_to(self.root)}"
            )
        self.notes += [
            f"{folder.relative_to(self.root)}/ has no images"
            for folder, paths in found.items()
            if not paths
        ]
        labels = {folder: folder_label(folder.name) for folder in folders}
        return [(path, labels[folder]) for folder in folders for path in found[folder]]

    def _images_under(self, folder: Path, parents: tuple[Path, ...]) -> list[Path]:
        if folder.resolve() in parents:  # A link that leads back up.
            return []
        folders, files = _children(folder)
        self.strays += [path for path in files if not _is_image(path)]
        images = [path for path in files if _is_image(path)]
        for inner in folders:
            images += self._images_under(inner, (*parents, folder.resolve()))
        return images

    def read(self, files: list[tuple[Path, str | None]], layout: Images | None) -> Dataset | None:
        frame = layout or self.frame
        pictures, labels, sizes = [], [], set()
        for path, label in files:
            try:
                picture = open_picture(path, frame)
            except InputError as error:
                self.skipped.append(f"{_printable(path)}: {error}")
                continue
            self.deep_peaks.add(picture.info.get(DEEP_PEAK, 0))
            sizes.add((picture.height, picture.width))
            # Shrink at once, to hold little in memory. One large image already settles the size.
            if layout or _exceeds((picture.height, picture.width), frame):
                picture = resize(picture, frame)
            pictures.append(np.asarray(picture))
            labels.append(label)
        if not pictures:
            return None
        if layout is None:
            size = sizes.pop()
            sides = frame.shape if sizes or _exceeds(size, frame) else size
            layout = replace(frame, shape=sides if all(map(_is_grey, pictures)) else (*sides, 3))
        inputs = np.empty((len(pictures), *layout.shape), np.uint8)
        while pictures:  # each is let go as it is copied, so that they are not held twice
            pixels = fit(Image.fromarray(pictures.pop()), layout)
            inputs[len(pictures)] = pixels
        return Dataset(layout, inputs, np.array(labels, object))
