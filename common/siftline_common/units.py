"""Sizes, durations and rates as people write them."""

import re

from siftline_common.errors import InputError

_BYTES = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}bit": 1000**power / 8 for power, prefix in enumerate(("", "k", "m", "g"))},
}
_SECONDS = {
    name + plural: seconds
    for names, seconds in (
        ("s sec second", 1),
        ("m min minute", 60),
        ("h hr hour", 3600),
        ("d day", 86_400),
        ("w week", 7 * 86_400),
        ("month", 30 * 86_400),
    )
    for name in names.split()
    for plural in ("", "s")
} | {"ms": 0.001}
_QUANTITY = re.compile(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)?\s*([A-Za-z]*)\s*")


def _quantity(text: str, units: dict[str, float], *, bare_unit: bool = False) -> float | None:
    match = _QUANTITY.fullmatch(text)
    if match is None:
        return None
    number, unit = match.groups()
    if not unit and number and float(number) == 0:
        return 0
    if unit.lower() not in units or not (number or bare_unit):
        return None
    if re.fullmatch("[KMG]b", unit):
        raise InputError(f"{text!r} could be bits or bytes; write {unit[0]}bit or {unit[0]}B")
    return float(number or 1) * units[unit.lower()]


def parse_size(text: str) -> int:
    """Bytes.

    >>> parse_size("80kB"), parse_size("2 MiB")
    (80000, 2097152)
    """
    size = _quantity(text, _BYTES)
    if size is None:
        raise InputError(f"{text!r} is not a size; write a number and a unit, such as 80kB or 2MiB")
    return round(size)


def parse_duration(text: str) -> float:
    """Seconds. A month is 30 days.

    >>> parse_duration("1.5h"), parse_duration("250ms")
    (5400.0, 0.25)
    """
    seconds = _quantity(text, _SECONDS)
    if seconds is None:
        raise InputError(f"{text!r} is not a time; write a number and a unit, such as 90s or 6h")
    return seconds


def parse_rate(text: str) -> float:
    """Bytes per second.

    >>> parse_rate("64kbit/s"), parse_rate("6kB/10min")
    (8000.0, 10.0)
    """
    size, seconds = parse_allowance(text)
    return size / seconds


def parse_allowance(text: str) -> tuple[float, float]:
    """A rate as it was written: bytes, and the seconds that they are for."""
    amount, _, period = text.partition("/")
    size, seconds = _quantity(amount, _BYTES), _quantity(period, _SECONDS, bare_unit=True)
    if size is None or not seconds:
        raise InputError(f"{text!r} is not a rate; write one such as 50MB/day or 64kbit/s")
    return size, seconds


def format_size(size_bytes: float) -> str:
    """
    >>> format_size(950), format_size(81_234), format_size(999_900)
    ('950 B', '81.2 kB', '1 MB')
    """
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


def format_duration(seconds: float) -> str:
    """
    >>> format_duration(45), format_duration(5400)
    ('45 s', '1.5 h')
    """
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_rate(rate_bytes_per_s: float) -> str:
    """
    >>> format_rate(10)
    '864 kB/day'
    """
    return f"{format_size(rate_bytes_per_s * 86_400)}/day"
