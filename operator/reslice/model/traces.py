"""Traces: which pods arrive when, as CSV, in the forms that spreadsheets save."""

import csv
import difflib
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import NamedTuple

from reslice.model.profiles import MIG_PREFIX, profile_of
from reslice.model.text import listed, quoted

MAX_BYTES = 32 << 20
MAX_PODS = 200_000
MAX_COUNT = 1000
MAX_ARRIVAL_SECONDS = 10**10
"""Lets Unix time in seconds through, and stops milliseconds."""
MAX_DURATION_SECONDS = 366 * 86400
MAX_TITLE_LINES = 50

COLUMNS = ("name", "arrival_s", "duration_s", "profile", "count", "gang")
_REQUIRED = COLUMNS[:4]
_NUMERIC = ("arrival_s", "duration_s", "count")
_PLAIN = re.compile(r"[0-9]{1,20}|[0-9]{4,20}[.][0-9]+|[0-9]{1,3}[.](?![0-9]{3}$)[0-9]+")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} '\u2019\xa0\u202f]\d{{3}})+)"
        rf"([{mark}]\d*)?(?<=[\d{mark}])([eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
"""By decimal mark."""


class TraceError(ValueError):
    """Says where the trace is wrong, and how to put it right."""


class Job(NamedTuple):
    """One pod of a trace. It holds its slices, all on one node, for `duration_s`."""

    name: str
    arrival_s: float
    duration_s: float
    profile: str
    slices: int = 1
    gang: str = ""
    """The pods that have the same one start at once, or not at all."""


class Trace(NamedTuple):
    jobs: tuple[Job, ...]
    """By arrival and then name, so that the order of the rows never matters."""
    has_counts: bool


def parse_trace(data: bytes, profiles: Collection[str]) -> Trace:
    if len(data) > MAX_BYTES:
        raise TraceError(f"the file is larger than {MAX_BYTES >> 20} MiB; replay a part of it")
    # A note in a legacy code page does no harm in a column that is not read.
    text = data.decode(json.detect_encoding(data), errors="replace")
    delimiter, skipped = _find_header(text)
    rows = dict(islice(_rows(text, delimiter, skipped), MAX_PODS + 1))
    if not rows:
        raise TraceError("there is no pod below the header; add a row such as p1,0,600,1g.10gb,1")
    if len(rows) > MAX_PODS:
        raise TraceError(f"there are more than {MAX_PODS} pods; replay a part of them")
    numbers = _Numbers({row.get(c, "") for row in rows.values() for c in _NUMERIC}, delimiter)
    jobs, lines = [], dict[str, int]()
    for line, row in rows.items():
        try:
            jobs.append(_job(row, numbers, profiles))
        except TraceError as error:
            raise TraceError(f"line {line}: {error}") from None
        if (first := lines.setdefault(row["name"], line)) != line:
            name = quoted(row["name"])
            raise TraceError(f"line {line}: the name {name} is also on line {first}; rename one")
    jobs.sort(key=lambda job: (job.arrival_s, job.name))
    return Trace(tuple(jobs), has_counts=any(row.get("count") for row in rows.values()))


def format_trace(jobs: Collection[Job]) -> str:
    text = io.StringIO()
    width = len(COLUMNS) - (not any(job.gang for job in jobs))
    csv.writer(text, lineterminator="\n").writerows(row[:width] for row in (COLUMNS, *jobs))
    return text.getvalue()


def complete(jobs: Collection[Job], can_run: Callable[[Job], bool]) -> list[Job]:
    """Returns those that can run, which a gang does only if all of its pods can."""
    broken = {job.gang for job in jobs if job.gang and not can_run(job)}
    return [job for job in jobs if job.gang not in broken and can_run(job)]


def known_profile(text: str, profiles: Collection[str]) -> str:
    """Read a profile's name or its resource name, in any case."""
    if text in profiles:
        return text
    bare = re.sub(r"^(nvidia\.com/)?mig[- ]", "", text.strip().lower())
    name = profile_of(MIG_PREFIX + bare) or ""
    if name in profiles:
        return name
    nearest = difflib.get_close_matches(name[:40], profiles, n=1)
    guess = f"did you mean {nearest[0]}? It" if nearest else "it"
    raise TraceError(
        f"this GPU model has no profile {quoted(text)}; {guess} has {listed(profiles, 16)}"
    )


def _column(cell: str) -> str:
    """`Arrival (s)` is `arrival_s`."""
    return "_".join(re.findall(r"[a-z0-9]+", cell.lower()))


def _find_header(text: str) -> tuple[str, int]:
    """The delimiter, and how many lines come before the header."""
    lines = list(islice(io.StringIO(text, newline=""), MAX_TITLE_LINES + 1))
    missing, at, delimiter = min(
        (
            ([column for column in _REQUIRED if column not in found], at, delimiter)
            for at, line in enumerate(lines or [""])
            for delimiter in ",;\t|"
            for found in [set(map(_column, line[:65536].split(delimiter)))]
        ),
        key=lambda candidate: len(candidate[0]),
    )
    wanted = f"{listed(_REQUIRED)} and, optionally, count and gang"
    if len(missing) == len(_REQUIRED):
        raise TraceError(f"found no header; save the trace as CSV with the columns {wanted}")
    if missing:
        raise TraceError(f"line {at + 1}: the header lacks {listed(missing)}; it needs {wanted}")
    return delimiter, at


def _records(text: str, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), skipped, None)
    # Strict, or a quote that is never closed would swallow the rows below it in silence.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(f"line {line}: {error}; look for a stray quotation mark") from None


def _rows(text: str, delimiter: str, skipped: int) -> Iterator[tuple[int, dict[str, str]]]:
    records = _records(text, delimiter, skipped)
    line, header = next(records)
    names = [_column(cell) for cell in header]
    for column in COLUMNS:
        if names.count(column) > 1 or (column in _REQUIRED and column not in names):
            raise TraceError(f"line {line}: the header needs exactly one column named {column}")
    positions = {column: names.index(column) for column in COLUMNS if column in names}
    for line, cells in records:
        if any(cells[len(header) :]):
            raise TraceError(
                f"line {line}: {len(cells)} cells under a header of {len(header)}; "
                f"put quotation marks around a value that contains {delimiter!r}"
            )
        if cells != header:
            yield line, {c: cells[at] if at < len(cells) else "" for c, at in positions.items()}


class _Numbers:
    """Reads `1,234` only where other cells show which decimal mark the file uses."""

    def __init__(self, cells: Collection[str], delimiter: str) -> None:
        self._readings = {cell: _readings(cell) for cell in cells}
        shown = {mark for found in self._readings.values() if len(found) == 1 for mark in found}
        self._mark = shown.pop() if len(shown) == 1 else None
        self._plain = delimiter == "," and not shown

    def read(self, column: str, cell: str) -> float:
        found = self._readings[cell]
        if not found:
            unit = "a whole number, such as 2" if column == "count" else "seconds, such as 5400"
            raise TraceError(f"{column} is {quoted(cell)}; write {unit}")
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        if mark := self._mark or ("." if self._plain and "." in cell else None):
            return found[mark]
        small, large = sorted(found.values())
        raise TraceError(
            f"{column} is {quoted(cell)}, which may mean {large:g} or {small:g}; "
            f"write {large:g} or {cell}0"
        )


def _readings(cell: str) -> dict[str, float]:
    """What the cell means under each decimal mark that it agrees with."""
    if _PLAIN.fullmatch(cell):  # Nearly every cell, so it takes the short way.
        return {".": float(cell)} if "." in cell else dict.fromkeys(".,", float(cell))
    if len(cell) > 40 or not re.match(r"[+-]?[.,]?[0-9]", cell):
        return {}
    return {
        mark: float(re.sub(rf"[^-+0-9eE{mark}]", "", cell).replace(mark, "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(cell)
    }


def _job(row: dict[str, str], numbers: _Numbers, profiles: Collection[str]) -> Job:
    if empty := [column for column in _REQUIRED if not row[column]]:
        raise TraceError(f"no value for {listed(empty)}; complete the row or delete it")
    for column in "name", "gang":
        if "\ufffd" in row.get(column, ""):
            raise _refusal(row, column, "save the file as CSV UTF-8")
    arrival = numbers.read("arrival_s", row["arrival_s"])
    duration = numbers.read("duration_s", row["duration_s"])
    count = numbers.read("count", row["count"]) if row.get("count") else 1.0
    if not 0 <= arrival <= MAX_ARRIVAL_SECONDS:
        raise _refusal(row, "arrival_s", f"write seconds, from 0 to {MAX_ARRIVAL_SECONDS}")
    if not 0 < duration <= MAX_DURATION_SECONDS:
        raise _refusal(
            row, "duration_s", f"write seconds, above 0 and up to {MAX_DURATION_SECONDS}"
        )
    if not (count.is_integer() and 1 <= count <= MAX_COUNT):
        raise _refusal(row, "count", f"write a whole number from 1 to {MAX_COUNT}")
    profile = known_profile(row["profile"], profiles)
    return Job(row["name"], arrival, duration, profile, int(count), row.get("gang", ""))


def _refusal(row: dict[str, str], column: str, fix: str) -> TraceError:
    return TraceError(f"{column} is {quoted(row[column])}; {fix}")
