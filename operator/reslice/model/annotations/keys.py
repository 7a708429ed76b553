"""Reads and patches single annotations, whatever they say."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeVar

from reslice.model import limits
from reslice.model.names import GROUP
from reslice.model.records import cause_of
from reslice.model.text import printable

PREFIX = f"{GROUP}/"
_T = TypeVar("_T")


def patch(
    current: Mapping[str, str], wanted: Mapping[str, str], owned: re.Pattern[str]
) -> dict[str, str | None]:
    ours = keys_of(current, owned)
    return {key: wanted.get(key) for key in (*ours, *wanted) if current.get(key) != wanted.get(key)}


def keys_of(annotations: Mapping[str, str], owned: re.Pattern[str]) -> list[str]:
    return [k for k in annotations if k.startswith(PREFIX) and owned.fullmatch(k, len(PREFIX))]


def prefixed(values: Mapping[str, str | None]) -> dict[str, str]:
    return {PREFIX + key: value for key, value in values.items() if value is not None}


def one_line(text: str | None, limit: int = limits.MAX_MESSAGE) -> str | None:
    return text and printable(text, limit)


def read(
    annotations: Mapping[str, str],
    key: str,
    decode: Callable[[str], _T],
    limit: int = limits.MAX_ANNOTATION,
) -> tuple[_T | None, str | None]:
    if PREFIX + key not in annotations:
        return None, None
    if len(annotations[PREFIX + key]) > limit:
        return None, f"annotation {PREFIX}{key} is garbled: it has over {limit} characters"
    try:
        return decode(annotations[PREFIX + key]), None
    except ValueError as error:
        return None, f"annotation {PREFIX}{key} is garbled: {cause_of(error)}"


def read_per_gpu(
    annotations: Mapping[str, str], stem: str, decode: Callable[[str], _T], limit: int
) -> tuple[dict[int, _T], dict[int, str]]:
    values: dict[int, _T] = {}
    errors: dict[int, str] = {}
    indices = _indices(stem)
    for key in filter(indices.__contains__, annotations):
        value, error = read(annotations, key.removeprefix(PREFIX), decode, limit)
        if value is not None:
            values[indices[key]] = value
        elif error:
            errors[indices[key]] = error
    return values, errors


@lru_cache
def _indices(stem: str) -> dict[str, int]:
    return {f"{PREFIX}{stem}-{index}": index for index in range(100)}
