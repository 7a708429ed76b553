"""Under `migMode: Auto`: which mode a GPU is heading for, and whether it may be switched now."""

from collections.abc import Iterator
from typing import NamedTuple

from reslice.model.backoff import Backoff
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Layout
from reslice.model.nodes import Node
from reslice.model.reservations import Cooldown, ModeSwitch
from reslice.model.text import printable
from reslice.planning.gpus.gpuinfo import Lock
from reslice.planning.gpus.reports import Report
from reslice.planning.nodes.progress import in_flight

SETTLING_SECONDS = 120
"""After a pod has caused a switch, for how long the GPU keeps its new mode."""
TRYING_SECONDS = 5
"""By then the agent has tried four times."""
AFTER_FAILURE = Backoff(first=60, cap=3600)
REMEMBERED_SECONDS = 600
"""After a cooldown, for how long a further failure doubles the next."""
MAX_CAUSE = 200

IGNORED = "its agent has answered the plan without carrying it out"


class Mode(NamedTuple):
    is_switching: bool
    """The GPU's spec names the other mode, and still stands."""
    lock: Lock
    cooldown: Cooldown | None


def settling(gpu: int, now: float, before: Cooldown | None) -> Cooldown:
    """Returns the cooldown that begins with a switch."""
    return Cooldown(ModeSwitch(gpu), int(now) + SETTLING_SECONDS, before.failures if before else 0)


def stored_cooldown(node: Node, gpu: int, now: float) -> Cooldown | None:
    for stored in node.spec.cooldowns:
        if stored.subject == ModeSwitch(gpu) and now < _forgotten_at(stored):
            # The clock may have been set back since it was written.
            until = min(stored.until, int(now) + _length(stored))
            return stored._replace(until=until, cause=printable(stored.cause, MAX_CAUSE))
    return None


def deadlines(cooldown: Cooldown, is_failing: bool) -> Iterator[int]:
    """Yields the times at which a cooldown changes what may be planned."""
    yield from (cooldown.until, _forgotten_at(cooldown))
    if is_failing:
        yield _given_up_at(cooldown)


def mode_of(node: Node, gpu: Gpu, report: Report, spec: Layout | None, now: float) -> Mode:
    error, cooldown = node.status.gpu_errors.get(gpu.index), stored_cooldown(node, gpu.index, now)
    if spec is not None and (WHOLE in spec) != (WHOLE in report.layout):
        attempt = cooldown if cooldown and not cooldown.cause else None
        if report.used or gpu.switch_needs_reboot:
            cooldown = None if attempt else cooldown  # Nothing was switched, so nothing settles.
        elif in_flight(node) or not (error or report.layout - {WHOLE}):
            return Mode(True, Lock.SETTLING, cooldown)
        elif error:
            attempt = attempt or settling(gpu.index, now, cooldown)
            if now < _given_up_at(attempt):
                return Mode(True, Lock.SETTLING, attempt)
            cooldown = _failed(attempt, error, now)
        elif attempt:
            cooldown = _failed(attempt, IGNORED, now)
        # Otherwise someone else has turned MIG on and made slices, which are adopted.
    if gpu.switch_needs_reboot:
        return Mode(False, Lock.REBOOT, cooldown)
    if cooldown and now < cooldown.until:
        return Mode(False, Lock.FAILED if cooldown.cause else Lock.SETTLING, cooldown)
    return Mode(False, Lock.FAILED if error else Lock.NONE, cooldown)


def _failed(attempt: Cooldown, cause: str, now: float) -> Cooldown:
    failed = attempt._replace(failures=attempt.failures + 1, cause=printable(cause, MAX_CAUSE))
    return failed._replace(until=int(now) + _length(failed))


def _length(cooldown: Cooldown) -> int:
    if not cooldown.cause:
        return SETTLING_SECONDS
    return int(AFTER_FAILURE.delay(max(cooldown.failures, 1)))


def _given_up_at(attempt: Cooldown) -> int:
    return attempt.until - SETTLING_SECONDS + TRYING_SECONDS


def _forgotten_at(cooldown: Cooldown) -> int:
    return cooldown.until + (REMEMBERED_SECONDS if cooldown.cause else 0)
