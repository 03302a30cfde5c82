"""Made-up data for the tutorials, so that a reader without any can follow them."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_SIDE, _PHOTOS, _READINGS = 128, 45, 1500
_BELTS = {"north": (70, 75, 85), "south": (150, 135, 115)}
_COLOURS = {"apple": (190, 45, 40), "banana": (225, 200, 60), "pear": (150, 180, 70)}
_SHAKING = {"idle": 1.0, "steady": 2.5, "boost": 5.0}  # in mm/s, of a sound pump


def write_photos(folder: Path) -> None:
    """Drawings of fruit on two sites' belts, for two days. Each file's name tells what it shows."""
    rng = np.random.default_rng(0)
    for day in ("monday", "tuesday"):
        for site, belt in _BELTS.items():
            (folder / day / site).mkdir(parents=True)
            for number, fruit in enumerate(rng.choice(list(_COLOURS), _PHOTOS)):
                path = folder / day / site / f"{day}-{number:02}-{fruit}.png"
                _photo(fruit, belt, rng).save(path)


def _photo(fruit: str, belt: tuple[int, int, int], rng: np.random.Generator) -> Image.Image:
    mask = Image.new("L", (_SIDE, _SIDE))
    draw = ImageDraw.Draw(mask)
    if fruit == "banana":
        draw.ellipse((20, 30, 108, 90), 255)
        draw.ellipse((14, 8, 114, 68), 0)
    else:
        draw.ellipse((38, 46, 90, 98), 255)
        draw.ellipse((50, 24, 78, 68) if fruit == "pear" else (62, 34, 66, 50), 255)
    right, down = rng.integers(-14, 15, 2).tolist()
    mask = mask.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, translate=(right, down))
    cover = np.asarray(mask)[..., None] / 255
    pixels = cover * rng.normal(_COLOURS[fruit], 12) + (1 - cover) * np.array(belt)
    pixels = pixels * rng.uniform(0.7, 1.15) + rng.normal(0, 3, (_SIDE, _SIDE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_telemetry(folder: Path) -> None:
    """Two days of readings from pumps, and whether each pump went on to overheat."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for day in ("monday", "tuesday"):
        ids = [f"{day}-{number}" for number in range(_READINGS)]
        modes, wear = rng.choice(list(_SHAKING), _READINGS), rng.normal(size=_READINGS)
        load = rng.uniform(20, 100, _READINGS).round()
        heat = rng.normal(size=_READINGS)
        temperature = (45 + 0.25 * load + 4 * heat).round(1)
        vibration = (np.array([_SHAKING[mode] for mode in modes]) * np.exp(0.25 * wear)).round(2)
        trouble = wear + heat + rng.normal(0, 0.2, _READINGS) > 0.8
        readings = {"temperature": temperature, "vibration": vibration, "load": load, "mode": modes}
        outcomes = {"label": np.where(trouble, "overheats", "fine")}
        for name, columns in ((f"{day}.csv", readings), (f"{day}-outcomes.csv", outcomes)):
            with (folder / name).open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["id", *columns])
                writer.writerows(zip(ids, *columns.values(), strict=True))
