"""Timestamps, and lengths of time as people write them in an annotation."""

import re
from datetime import UTC, datetime
from functools import lru_cache

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"[0-9]{1,9}(?:[.][0-9]{1,9})?"
_PART = re.compile(rf"({_NUMBER}) *([dhms]) *")
_DURATION = re.compile(rf"(?:{_PART.pattern}){{1,4}}")


@lru_cache(maxsize=1024)
def _seconds(text: str) -> float | None:
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text)) or None


def parse_duration(text: object) -> float | None:
    """Seconds, from `90s`, `45m`, `1h30m` or `2d`. None for all else: a bare 45 is ambiguous."""
    return _seconds(text.strip().lower()) if isinstance(text, str) and len(text) <= 64 else None


def seconds_of(timestamp: datetime | str | None) -> float:
    """Seconds since the epoch, or 0 for no timestamp. One without a zone is in UTC."""
    if not timestamp:
        return 0.0
    moment = datetime.fromisoformat(timestamp) if isinstance(timestamp, str) else timestamp
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
