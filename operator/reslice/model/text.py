"""Wording helpers for messages that people read."""

from collections.abc import Iterable
from datetime import UTC, datetime


def quoted(text: str, limit: int = 60) -> str:
    """Show untrusted text: bounded, and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listed(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    texts = [str(item) for item in items]
    more = [f"and {len(texts) - limit} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + more)


def printable(text: str, limit: int = 400) -> str:
    """Pass on another program's message: one bounded line, without terminal escapes."""
    if len(text) <= limit and text.isprintable():
        return text
    line = "".join(char if char.isprintable() else " " for char in text[:limit])
    return line if len(text) <= limit else line + "..."


def time_of_day(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%H:%M:%S UTC")
