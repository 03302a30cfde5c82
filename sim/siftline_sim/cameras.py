"""The demo's data: handwritten digits, filmed by a different simulated camera at each site.

The source is the 1,797 8×8 digits that scikit-learn bundles (E. Alpaydin and C. Kaynak, "Optical
Recognition of Handwritten Digits", UCI Machine Learning Repository). Each is filmed many times, so
the digits are split before any is filmed: a test frame never shows a digit that was trained on.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

from siftline_common.schema import Array

SIDE = 24

_INITIAL_DIGITS = 300
_TEST_DIGITS = 400
_TEST_FRAMES_PER_SITE = 1000
# Digits are enlarged once to this side, so that filming needs only the nearest pixel.
_CARD_SIDE = 64
# Small enough for a batch's coordinates to stay in the CPU's cache.
_BATCH = 500

Span = tuple[float, float]


@dataclass(frozen=True)
class Camera:
    """Each frame draws its own value from every span, uniformly."""

    tilt_degrees: Span = (-4, 4)
    digit_px: Span = (19, 21)
    right_px: Span = (-0.7, 0.7)
    down_px: Span = (-0.7, 0.7)
    ink: Span = (235, 255)
    background: Span = (0, 4)
    glare: Span = (0, 0)  # the share of white at the middle of a bright spot
    blur_px: float = 0
    grain: float = 1.5  # standard deviation of the sensor's noise, in grey levels


STUDIO = Camera()
SITE_CAMERAS = {
    "tilted": Camera(
        tilt_degrees=(10, 32), digit_px=(16, 20), right_px=(0, 2.5), down_px=(-2, 0.5), grain=3
    ),
    "dim": Camera(
        tilt_degrees=(-10, 10),
        digit_px=(17, 22),
        right_px=(-1.5, 1.5),
        down_px=(-1.5, 1.5),
        ink=(75, 130),
        background=(12, 30),
        blur_px=0.9,
        grain=8,
    ),
    "glare": Camera(
        tilt_degrees=(-14, 6),
        digit_px=(17, 22),
        right_px=(-1.5, 1.5),
        down_px=(-1.5, 1.5),
        ink=(215, 255),
        background=(60, 120),
        glare=(0.4, 0.85),
        grain=3,
    ),
}


@dataclass(frozen=True)
class DemoFrames:
    """Frames are uint8 N×24×24, labels are the digits 0 to 9, and sites are names."""

    initial_x: Array
    initial_y: Array
    stream_x: Array
    stream_y: Array
    stream_site: Array
    test_x: Array
    test_y: Array


def demo_frames(seed: int = 0, frames_per_site: int = 10_000) -> DemoFrames:
    """Studio frames to start from, the sites' shuffled stream, and test frames from every site."""
    digits = load_digits()
    cards = _cards(digits.images)
    # Separate generators keep the test frames the same whatever the length of the stream.
    split_rng, initial_rng, stream_rng, test_rng = np.random.default_rng(seed).spawn(4)
    initial, test_pool, stream_pool = np.split(
        split_rng.permutation(len(cards)), [_INITIAL_DIGITS, _INITIAL_DIGITS + _TEST_DIGITS]
    )
    stream_x, stream, stream_site = _film_sites(cards, stream_pool, frames_per_site, stream_rng)
    test_x, test, _ = _film_sites(cards, test_pool, _TEST_FRAMES_PER_SITE, test_rng)
    return DemoFrames(
        initial_x=_film(STUDIO, cards, initial, initial_rng),
        initial_y=digits.target[initial],
        stream_x=stream_x,
        stream_y=digits.target[stream],
        stream_site=stream_site,
        test_x=test_x,
        test_y=digits.target[test],
    )


def endless_digits(seed: int = 0) -> Callable[[Camera, int], tuple[Array, Array]]:
    """A function that films so many random digits with a camera, and gives frames and labels."""
    digits, rng = load_digits(), np.random.default_rng(seed)
    cards = _cards(digits.images)

    def film(camera: Camera, count: int) -> tuple[Array, Array]:
        shown = rng.integers(len(cards), size=count)
        return _film(camera, cards, shown, rng), digits.target[shown]

    return film


def _cards(digits: Array) -> Array:
    """N×8×8 counts from 0 to 16, as smooth strokes from 0 to 255 inside a blank edge."""
    inner = _CARD_SIDE - 2
    enlarge = ndimage.zoom(
        np.eye(8, dtype=np.float32), (inner / 8, 1), order=3, mode="grid-constant", grid_mode=True
    )
    smooth = enlarge @ (digits / 16).astype(np.float32) @ enlarge.T
    strokes = np.clip((smooth - 0.2) / 0.6, 0, 1)
    return np.pad((strokes * 255).astype(np.uint8), ((0, 0), (1, 1), (1, 1)))


def _film_sites(
    cards: Array, pool: Array, frames_per_site: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Frames of cards from `pool`, in random order, with each one's card and site."""
    sites = rng.permutation(np.repeat(list(SITE_CAMERAS), frames_per_site))
    shown = rng.choice(pool, len(sites))
    frames = np.empty((len(sites), SIDE, SIDE), np.uint8)
    for name, camera in SITE_CAMERAS.items():
        rows = np.flatnonzero(sites == name)
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            frames[batch] = _film(camera, cards, shown[batch], rng)
    return frames, shown, sites


def _film(camera: Camera, cards: Array, shown: Array, rng: np.random.Generator) -> Array:
    """One frame of each card that `shown` lists."""

    def draw(span: Span) -> Array:
        return rng.uniform(*span, (len(shown), 1, 1)).astype(np.float32)

    across = np.arange(SIDE, dtype=np.float32) - (SIDE - 1) / 2
    down = across[:, None]

    x, y = across - draw(camera.right_px), down - draw(camera.down_px)
    tilt, zoom = np.radians(draw(camera.tilt_degrees)), _CARD_SIDE / draw(camera.digit_px)
    cos, sin = zoom * np.cos(tilt), zoom * np.sin(tilt)
    # Whatever lies off the card is clipped onto its blank edge.
    column, row = (
        np.clip(offset + _CARD_SIDE / 2, 0, _CARD_SIDE - 1).astype(np.int32)
        for offset in (cos * x + sin * y, cos * y - sin * x)
    )
    strokes = cards.take((shown[:, None, None] * _CARD_SIDE + row) * _CARD_SIDE + column)

    background = draw(camera.background)
    light = background + strokes * ((draw(camera.ink) - background) / 255)
    if camera.glare[1]:
        reach, width = (-SIDE / 2, SIDE / 2), SIDE / 3
        spot_x, spot_y = (np.exp(-(((axis - draw(reach)) / width) ** 2)) for axis in (across, down))
        light += (255 - light) * (draw(camera.glare) * spot_x * spot_y)
    if camera.blur_px:
        light = ndimage.gaussian_filter(light, camera.blur_px, axes=(1, 2))
    light += camera.grain * rng.standard_normal(light.shape, np.float32)
    frames: Array = np.clip(light + 0.5, 0, 255).astype(np.uint8)
    return frames
