"""Keeping a fault that lasts from filling the log."""

_HOUR_S = 3600.0
_MOST_LINES = 50


class Repeats:
    """Lets a text be logged `times` in an hour, and 50 lines in all.

    >>> repeats = Repeats()
    >>> [repeats.allows("full", now) for now in (0, 5, 3599, 3601, 3602)]
    [True, False, False, True, False]
    """

    def __init__(self, times: int = 1) -> None:
        self._times = times
        self._said: list[tuple[float, str]] = []

    def allows(self, text: str, now: float) -> bool:
        self._said = [(at, said) for at, said in self._said if now - at < _HOUR_S]
        count = sum(said == text for _, said in self._said)
        if count >= self._times or len(self._said) >= _MOST_LINES:
            return False
        self._said.append((now, text))
        return True
