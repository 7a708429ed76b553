"""Says why a pod has failed or does not run, from what the kubelet wrote in its status."""

from collections.abc import Iterator
from datetime import datetime

from pydantic import ValidationError

from reslice.model.records import Json, Record
from reslice.model.text import counted, printable

_STARTING = ("ContainerCreating", "PodInitializing")
_SHORT_RUN_SECONDS = 600
"""After a longer one, the kubelet forgets its back-off."""


class _Cause(Record):
    reason: str | None = None
    message: str | None = None

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.reason, (self.message or "").strip().rstrip("."))))


class _End(_Cause):
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None

    def __str__(self) -> str:
        cause = super().__str__()
        return f"exit code {self.exit_code}" + (f" ({cause})" if cause else "")


class _Run(Record):
    started_at: datetime | None = None


class _State(Record):
    running: _Run | None = None
    waiting: _Cause | None = None
    terminated: _End | None = None


class _Container(Record):
    name: str = ""
    restart_count: int = 0
    state: _State = _State()
    last_state: _State = _State()

    def problem(self) -> str | None:
        waiting, ended, last = self.state.waiting, self.state.terminated, self.last_state.terminated
        if ended:
            return f"ended with {ended}" if ended.exit_code else None
        if waiting and waiting.reason == "CrashLoopBackOff" and last:
            return f"is in CrashLoopBackOff, and last ended with {last}"
        if waiting and waiting.reason not in _STARTING:
            return f"cannot start: {waiting}"
        return None

    def retried_at(self) -> float | None:
        """When the present run began, if it follows several restarts and a short run."""
        run, last = self.state.running, self.last_state.terminated
        if not (run and run.started_at and last and last.started_at and last.finished_at):
            return None
        was_short = (last.finished_at - last.started_at).total_seconds() < _SHORT_RUN_SECONDS
        return run.started_at.timestamp() if was_short and self.restart_count > 1 else None


class _Condition(_Cause):
    type: str
    status: str | bool


class PodStatus(_Cause):
    phase: str = "Pending"
    conditions: tuple[_Condition, ...] = ()
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()

    @property
    def containers(self) -> tuple[_Container, ...]:
        return *self.init_container_statuses, *self.container_statuses

    def problem(self) -> str | None:
        """The first cause. Containers that are killed with their pod only show its effect."""
        return next((printable(cause, 600) for cause in self._causes() if cause), None)

    def restarts(self) -> str | None:
        """How the container that was restarted most often last ended."""
        worst = max(self.containers, key=lambda it: it.restart_count, default=None)
        if not (worst and (last := worst.last_state.terminated)):
            return None
        times = counted(worst.restart_count, "time")
        return printable(f"container {worst.name} was restarted {times}, last after {last}", 600)

    def retried_at(self) -> float | None:
        """When a container that keeps ending was last started."""
        return max(filter(None, (it.retried_at() for it in self.containers)), default=None)

    def _causes(self) -> Iterator[str]:
        yield str(self)
        for condition in self.conditions:
            key = condition.type, str(condition.status)
            if key in (("DisruptionTarget", "True"), ("PodScheduled", "False")):
                yield str(condition)
        for container in self.containers:
            if problem := container.problem():
                yield f"container {container.name} {problem}"


def problem_in(status: Json) -> str | None:
    """None if the status names no cause, or was mistyped."""
    try:
        return PodStatus.model_validate(status).problem()
    except ValidationError:
        return None
