"""Under `migMode: Auto`: which mode a GPU is heading for, and whether it may be switched now.

What holds a switch back is stored among the node's reservations, so it outlasts the planner.
"""

from collections.abc import Iterator
from typing import NamedTuple

from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Layout
from reslice.model.nodes import Node
from reslice.model.reservations import Reservation
from reslice.model.text import printable
from reslice.planning.gpus.reports import Report
from reslice.planning.gpus.spaces import Lock
from reslice.planning.nodes.progress import in_flight

SETTLING_SECONDS = 120
"""After a pod has caused a switch, for how long the GPU keeps its new mode."""
TRYING_SECONDS = 5
"""By then the agent has tried four times."""
FIRST_PAUSE_SECONDS = 60
LONGEST_PAUSE_SECONDS = 3600
REMEMBERED_SECONDS = 600
"""After a pause, for how long a further failure doubles it."""
MAX_CAUSE = 200

IGNORED = "its agent has answered the plan without carrying it out"


class Course(NamedTuple):
    is_switching: bool
    """Its spec names the other mode, and still stands."""
    lock: Lock
    rest: Reservation | None


def settling(gpu: int, now: float, before: Reservation | None) -> Reservation:
    failures = before.failures if before else 0
    return Reservation("", _key(gpu), (), int(now) + SETTLING_SECONDS, failures=failures)


def stored_rests(node: Node, now: float) -> dict[int, Reservation]:
    """By GPU. The clock may have been set back since they were written."""
    stored = {r.uid: r for r in node.spec.reservations if not r.pod}
    return {
        gpu.index: rest._replace(
            until=min(rest.until, int(now) + _length(rest)), cause=printable(rest.cause, MAX_CAUSE)
        )
        for gpu in node.status.gpus
        if (rest := stored.get(_key(gpu.index))) and now < _forgotten_at(rest)
    }


def turning_points(rest: Reservation, is_failing: bool) -> Iterator[int]:
    yield from (rest.until, _forgotten_at(rest))
    if is_failing:
        yield _given_up_at(rest)


def course_of(
    node: Node, gpu: Gpu, report: Report, spec: Layout | None, rest: Reservation | None, now: float
) -> Course:
    error = node.status.gpu_errors.get(gpu.index)
    if spec is not None and (WHOLE in spec) != (WHOLE in report.layout):
        attempt = rest if rest and not rest.cause else None
        if report.used or gpu.switch_needs_reboot:
            rest = None if attempt else rest  # Nothing was switched, so nothing has to settle.
        elif in_flight(node) or not (error or report.layout - {WHOLE}):
            return Course(True, Lock.SETTLING, rest)
        elif error:
            attempt = attempt or settling(gpu.index, now, rest)
            if now < _given_up_at(attempt):
                return Course(True, Lock.SETTLING, attempt)
            rest = _failed(attempt, error, now)
        elif attempt:
            rest = _failed(attempt, IGNORED, now)
        # Otherwise someone else has turned MIG on and made slices, which are adopted.
    if gpu.switch_needs_reboot:
        return Course(False, Lock.REBOOT, rest)
    if rest and now < rest.until:
        return Course(False, Lock.FAILED if rest.cause else Lock.SETTLING, rest)
    return Course(False, Lock.FAILED if error else Lock.NONE, rest)


def _failed(attempt: Reservation, cause: str, now: float) -> Reservation:
    rest = attempt._replace(failures=attempt.failures + 1, cause=printable(cause, MAX_CAUSE))
    return rest._replace(until=int(now) + _length(rest))


def _key(gpu: int) -> str:
    return f"mode:{gpu}"


def _length(rest: Reservation) -> int:
    if not rest.cause:
        return SETTLING_SECONDS
    doublings = min(max(rest.failures - 1, 0), 16)
    return min(FIRST_PAUSE_SECONDS << doublings, LONGEST_PAUSE_SECONDS)


def _given_up_at(attempt: Reservation) -> int:
    return attempt.until - SETTLING_SECONDS + TRYING_SECONDS


def _forgotten_at(rest: Reservation) -> int:
    return rest.until + (REMEMBERED_SECONDS if rest.cause else 0)
