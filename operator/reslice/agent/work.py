"""What must be done to make each GPU match its spec, and when to try again."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reslice.agent.devices import Reading
from reslice.model.annotations import Spec, State, Status
from reslice.model.layouts import WHOLE, Instance, Layout

FIRST_RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 300
QUICK_RETRIES = 3
"""Their devices stay withdrawn: a new placeholder would have to wait for the old one to go."""


class Job(NamedTuple):
    gpu: int
    target: Layout
    destroy: Layout
    create: Layout


@dataclass(frozen=True, slots=True)
class Failure:
    target: Layout
    message: str
    count: int
    retry_at: float


def spec_flaw(reading: Reading, target: Layout) -> str | None:
    """Checked before anything is touched, so that a bad spec changes no GPU."""
    if reading.gpu is None or target in ({WHOLE}, reading.layout):
        return None
    if reading.gpu.grid is None:
        return f"the {reading.gpu.model} has no MIG"
    return reading.gpu.grid.flaw(target)


def job_for(gpu: int, states: Mapping[Instance, str], target: Layout) -> Job | None:
    """None if the GPU matches, or if anything that would have to go is in use."""
    complete = {instance for instance, state in states.items() if state != State.INCOMPLETE}
    destroy, create = frozenset(states) - target, target - complete
    if any(states[instance] not in (State.FREE, State.INCOMPLETE) for instance in destroy):
        return None
    return Job(gpu, target, destroy, create) if destroy or create else None


class Agenda:
    """Remembers which GPUs have matched their spec, and which failed to."""

    def __init__(self, spec: Spec, status: Status) -> None:
        done = spec.plan is not None and spec.plan == status.plan
        self._matched = {
            gpu: (spec.plan, target)
            for gpu, target in spec.layouts.items()
            if done and gpu not in status.gpu_errors
        }
        self._failures: dict[int, Failure] = {}
        self.errors: dict[int, str] = {}
        self.jobs: list[Job] = []
        self._running: set[int] = set()

    def review(
        self,
        spec: Spec,
        readings: Mapping[int, Reading],
        states: Mapping[int, Mapping[Instance, str]],
        broken: Collection[int] = (),
    ) -> None:
        self.errors, self.jobs, self._running = dict(spec.garbled), [], set()
        for gpu, target in spec.layouts.items():
            if gpu not in readings:
                self.errors[gpu] = f"its spec names GPU {gpu}, but the node has {len(readings)}"
            elif readings[gpu].error or gpu in broken:
                continue
            elif readings[gpu].doomed is not None:
                self._running.add(gpu)
            elif flaw := spec_flaw(readings[gpu], target):
                self.errors[gpu] = f"its spec cannot be built: {flaw}"
            elif frozenset(states[gpu]) == target and State.INCOMPLETE not in states[gpu].values():
                self._matched[gpu] = spec.plan, target
            elif job := job_for(gpu, states[gpu], target):
                # What appears after a plan is done was made by someone else, and is adopted.
                # What vanishes, as in a reboot, is restored.
                adopts = self._matched.get(gpu) == (spec.plan, target) and job.destroy - {WHOLE}
                self.jobs += [] if adopts else [job]
        targets = {job.gpu: job.target for job in self.jobs}
        targets |= {gpu: spec.layouts[gpu] for gpu in self._running}
        self._failures = {g: f for g, f in self._failures.items() if targets.get(g) == f.target}
        self.errors |= {gpu: failure.message for gpu, failure in self._failures.items()}

    @property
    def done(self) -> bool:
        """Everything has been tried once. Retries do not keep the planner waiting."""
        return self._running.union(job.gpu for job in self.jobs) <= self._failures.keys()

    @property
    def imminent(self) -> list[Job]:
        patient = {gpu for gpu, failure in self._failures.items() if failure.count <= QUICK_RETRIES}
        return [job for job in self.jobs if job.gpu not in self.errors or job.gpu in patient]

    @property
    def next_retry(self) -> float | None:
        return min((failure.retry_at for failure in self._failures.values()), default=None)

    def due(self, now: float) -> list[Job]:
        failures = self._failures
        return [j for j in self.jobs if j.gpu not in failures or failures[j.gpu].retry_at <= now]

    def next_batch(self, now: float) -> list[Job]:
        """Jobs to run together, behind one placeholder.

        Those that only add go first and need none. Retries go alone, or one slice that the
        placeholder can never get would hold up every other GPU.
        """
        due = self.due(now)
        adding = [job for job in due if not job.destroy]
        return adding or [job for job in due if job.gpu not in self._failures] or due[:1]

    def failed(self, job: Job, message: str, now: float) -> None:
        count = self._failures[job.gpu].count + 1 if job.gpu in self._failures else 1
        pause = min(FIRST_RETRY_SECONDS * 2 ** min(count - 1, 16), LONGEST_RETRY_SECONDS)
        self._failures[job.gpu] = Failure(job.target, message, count, now + pause)
