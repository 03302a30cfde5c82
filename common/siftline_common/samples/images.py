"""Any picture as pixels of one shape. Files and live frames both come through here.

`open_picture` gives what a viewer would show, in 8 bits; `fit` brings that to a layout's shape.
"""

import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from siftline_common.errors import InputError
from siftline_common.schema import Array, Images

MAX_PIXELS = 80_000_000
DEEP_PEAK = "siftline.deep_peak"

# Pillow knows many more, and hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Below twice this side a JPEG is decoded whole, so it gives exactly what its pixel array would.
_DRAFT_SIDE = 512


def prepare_image(sample: object, layout: Images) -> Array:
    try:
        return fit(open_picture(sample, layout), layout)
    except InputError as error:
        if isinstance(sample, str | os.PathLike):
            raise InputError(f"{sample}: {error}") from None
        raise


def open_picture(sample: Any, layout: Images) -> Image.Image:
    """Upright, grey or RGB, with alpha only if `layout` has a channel for it.

    One that had 16 bits has its largest value of those in `info[DEEP_PEAK]`.
    """
    if isinstance(sample, bytes | bytearray | memoryview):
        sample = io.BytesIO(sample)
    try:
        if isinstance(sample, Image.Image):
            return _as_shown(sample, layout)
        if isinstance(sample, str | os.PathLike | io.IOBase):
            source: Any = sample
            with Image.open(source, formats=_FORMATS) as image:
                _check_size(*image.size)
                side = max(_DRAFT_SIDE, 2 * max(layout.shape[:2]))
                image.draft(None, (side, side))
                return _as_shown(image, layout)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"not an image in a known format ({', '.join(_FORMATS)}); "
            "have a phone save JPEG in place of HEIC"
        ) from None
    except Image.DecompressionBombError:
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # On damaged files, Pillow's decoders raise errors of many types.
        cause = getattr(error, "strerror", None) or f"the image is damaged ({error})"
        raise InputError(cause) from None
    return _as_shown(_from_array(sample, layout), layout)


def pixels_in(file: bytes) -> int:
    """By its header alone. It is 0 for a file that `open_picture` will refuse at once."""
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            return image.width * image.height
    except Exception:
        return 0


def resize(picture: Image.Image, layout: Images) -> Image.Image:
    """A crop could cut off the very thing to classify, so it is only for models that ask for it."""
    height, width = layout.shape[:2]
    if picture.size == (width, height):
        return picture
    box = None
    if layout.cropped:
        rows, columns = covering((picture.height, picture.width), (height, width))
        top, left = round((rows - height) / 2), round((columns - width) / 2)
        box = (
            picture.width * left / columns,
            picture.height * top / rows,
            picture.width * (left + width) / columns,
            picture.height * (top + height) / rows,
        )
    return picture.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=3)


def covering(sides: tuple[int, int], least: tuple[int, int]) -> tuple[int, int]:
    """`sides` scaled alike until they just cover `least`, rounded down as torchvision does.

    >>> covering((3000, 4000), (256, 256))
    (256, 341)
    """
    zoom = max(least[0] / sides[0], least[1] / sides[1])
    return int(sides[0] * zoom + 1e-6), int(sides[1] * zoom + 1e-6)


def fit(picture: Image.Image, layout: Images) -> Array:
    picture = resize(picture, layout).convert(_MODES[_channels(layout.shape)])
    return np.array(picture).reshape(layout.shape)


def _channels(shape: tuple[int, ...]) -> int:
    return shape[2] if len(shape) == 3 else 1


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"the image is {width}×{height}; it must have 1 to {MAX_PIXELS:,} pixels")


def _as_shown(image: Image.Image, layout: Images) -> Image.Image:
    _check_size(*image.size)
    is_netpbm = image.format == "PPM"
    image.load()
    try:
        image = ImageOps.exif_transpose(image)
    except Exception:  # Damaged metadata is no reason to lose good pixels.
        image = image.copy()
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image)
        # Some 16-bit files open as 32-bit integers, and a deep PGM always does.
        if image.mode == "I" and (is_netpbm or (pixels.min() >= 0 and 255 < pixels.max() < 2**16)):
            pixels = pixels.astype(np.uint16)
        image = Image.fromarray(_eight_bits(pixels, layout))
        if pixels.itemsize == 2:
            image.info[DEEP_PEAK] = int(pixels.max())
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    image = image.convert("RGBA")
    if _channels(layout.shape) in (2, 4):
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert(mode)


def _from_array(sample: object, layout: Images) -> Image.Image:
    try:
        pixels = np.asarray(sample)
    except (TypeError, ValueError):
        pixels = np.asarray(None)
    if pixels.dtype.kind not in "biuf" or pixels.ndim == 0:
        raise InputError(
            "an image is an array of pixels, a PIL image, encoded bytes or a path, "
            f"not this {type(sample).__name__}"
        )
    if pixels.ndim not in (2, 3) or _channels(pixels.shape) not in _MODES:
        raise InputError(
            "an image array is H×W, or H×W×C with up to 4 channels last; "
            f"this one has the shape {pixels.shape}"
        )
    _check_size(pixels.shape[1], pixels.shape[0])
    if _channels(pixels.shape) == 1:
        pixels = pixels.reshape(pixels.shape[:2])
    return Image.fromarray(_eight_bits(pixels, layout))


def _eight_bits(pixels: Array, layout: Images) -> Array:
    kind = pixels.dtype.kind
    if pixels.dtype == np.uint8:
        return pixels
    if kind == "b":
        return pixels.astype(np.uint8) * np.uint8(255)
    if kind == "u" and pixels.itemsize == 2:
        return np.asarray(np.minimum(pixels >> (layout.deep_bits - 8), 255), np.uint8)
    low, high = pixels.min(), pixels.max()
    if low >= 0 and high <= 255:
        whole = kind != "f" or np.array_equal(pixels, np.rint(pixels))
        if not whole and high <= 1:
            return np.asarray(np.rint(pixels * 255), np.uint8)
        # Floats that are all 0 or 1 could be black and white, or black and nearly black.
        if whole and not (kind == "f" and high == 1):
            return pixels.astype(np.uint8)
    raise InputError(
        f"the scale of {pixels.dtype} pixels from {low:g} to {high:g} is unclear; "
        "pass uint8 pixels from 0 to 255"
    )
