"""What must be done to make each GPU match its spec, and when to try again."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from reslice.agent.hardware.devices import Job, JobFailure, Obstacle, Reading
from reslice.agent.state.node import NodeState
from reslice.model.annotations import MAX_FAILURES, Spec, State, Status, Step, StepFailure
from reslice.model.backoff import Backoff
from reslice.model.layouts import WHOLE, Instance, Layout, Slice, in_order
from reslice.model.policies import MigMode

RETRY = Backoff(first=0.5, cap=300)
QUICK_RETRIES = 3
"""Their devices stay withdrawn: a new placeholder would have to wait for the old one to go."""


@dataclass(frozen=True, slots=True)
class Failure:
    target: Layout
    switch: bool | None
    message: str
    obstacles: Obstacle
    count: int
    at: float
    retry_at: float


def spec_flaw(reading: Reading, target: Layout) -> str | None:
    """Checked before anything is touched, so that a bad spec changes no GPU."""
    if reading.gpu is None or target in ({WHOLE}, reading.layout):
        return None
    if reading.gpu.grid is None:
        return f"the {reading.gpu.model} has no MIG"
    return reading.gpu.grid.flaw(target)


def with_required(spec: Spec, state: NodeState) -> Spec:
    """Makes room in the spec for each missing device that a bound pod has been allocated.

    The scheduler was allocating it as it left the offer, or a reboot has taken it.
    """
    required, existing = state.usage.required, {d.place for d in state.devices if d.uuids}
    layouts = dict(spec.layouts)
    for gpu in {place.gpu for place in required - existing} & state.readings.keys():
        reading, layout = state.readings[gpu], {i for index, i in required if index == gpu}
        used = (instance for index, instance in state.used if index == gpu)
        for instance in (*in_order(used), *in_order(layouts.get(gpu, reading.layout))):
            grid = reading.gpu and reading.gpu.grid
            if grid and WHOLE not in layout | {instance} and not grid.flaw(layout | {instance}):
                layout.add(instance)
        layouts[gpu] = frozenset(layout)
    return spec if layouts == spec.layouts else replace(spec, layouts=layouts)


def job_for(gpu: int, states: Mapping[Instance, str], target: Layout) -> Job | None:
    """None if the GPU matches, or if anything that would have to go is in use."""
    complete = {instance for instance, state in states.items() if state != State.INCOMPLETE}
    destroy, create = frozenset(states) - target, target - complete
    if any(states[instance] not in (State.FREE, State.INCOMPLETE) for instance in destroy):
        return None
    return Job(gpu, target, destroy, create) if destroy or create else None


def with_cancellation(
    job: Job | None, gpu: int, states: Mapping[Instance, str], target: Layout
) -> Job | None:
    """Setting a mode may reset the GPU, so all of it must be idle, and is withdrawn first."""
    existing = frozenset(states)
    if job:
        # Before the new slices, whose pods would put it off. But it holds up no carve.
        empties = job.switch is None and job.destroy == existing
        return job._replace(cancels=empties)
    if existing == target and all(state == State.FREE for state in states.values()):
        return Job(gpu, target, existing, frozenset(), cancels=True)
    return None


class JobQueue:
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
        self.failed_steps: dict[Slice, StepFailure] = {}
        self._running: set[int] = set()
        self._newly_failed: set[int] = set()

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
                self.errors[gpu] = f"its spec names GPU {gpu}, which the node lacks or --gpus hides"
            elif readings[gpu].error or gpu in broken:
                continue
            elif readings[gpu].doomed is not None:
                self._running.add(gpu)
            elif flaw := spec_flaw(readings[gpu], target):
                self.errors[gpu] = f"its spec cannot be built: {flaw}"
            else:
                self._review_gpu(spec, gpu, readings[gpu], states[gpu])
        # Once the mode has changed, the layout must not wait out the back-off of the switch.
        aims = {job.gpu: (job.target, job.switch) for job in self.jobs}
        self._failures = {
            gpu: failure
            for gpu, failure in self._failures.items()
            if aims.get(gpu) == (failure.target, failure.switch)
            or (gpu in self._running and spec.layouts[gpu] == failure.target)
        }
        self.errors |= {gpu: failure.message for gpu, failure in self._failures.items()}
        self._count_failed_steps()

    def _review_gpu(
        self, spec: Spec, gpu: int, reading: Reading, states: Mapping[Instance, str]
    ) -> None:
        target = spec.layouts[gpu]
        job = job_for(gpu, states, target)
        if frozenset(states) == target and State.INCOMPLETE not in states.values():
            self._matched[gpu] = spec.plan, target
        elif job:
            # What appears after a plan is done was made by someone else, and is adopted.
            # What vanishes, as in a reboot, is restored.
            adopts = self._matched.get(gpu) == (spec.plan, target) and job.destroy - {WHOLE}
            job = None if adopts else job
        if spec.management and spec.management.mig_mode == MigMode.AUTO:
            if job and job.switch is not None and reading.gpu and reading.gpu.switch_needs_reboot:
                mode, job = "on" if job.switch else "off", None
                self.errors[gpu] = f"cannot turn MIG {mode} without a reboot of its virtual machine"
            elif reading.switch_pending:
                job = with_cancellation(job, gpu, states, target)
        self.jobs += [job] if job else []

    @property
    def done(self) -> bool:
        """Everything has been tried once. Retries do not keep the planner waiting."""
        return self._running.union(job.gpu for job in self.jobs) <= self._failures.keys()

    @property
    def imminent(self) -> list[Job]:
        patient = {gpu for gpu, failure in self._failures.items() if failure.count <= QUICK_RETRIES}
        return [job for job in self.jobs if job.gpu not in self.errors or job.gpu in patient]

    @property
    def blocked(self) -> dict[int, Failure]:
        """The switches whose last attempt found another client on the GPU."""
        return self.hindered_by(Obstacle.OTHER_CLIENT)

    def hindered_by(self, obstacle: Obstacle) -> dict[int, Failure]:
        return {gpu: it for gpu, it in self._failures.items() if obstacle in it.obstacles}

    def retry_soon(self, gpus: Iterable[int], now: float) -> None:
        """Starts their back-off anew, since the cause is about to end."""
        for gpu in gpus:
            failure = self._failures[gpu]
            retry_at = min(failure.retry_at, now + RETRY.delay(2))
            self._failures[gpu] = replace(failure, count=1, retry_at=retry_at)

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

    def failed(self, failure: JobFailure, now: float) -> None:
        job, message, obstacles = failure
        count = self._failures[job.gpu].count + 1 if job.gpu in self._failures else 1
        retry_at = now + RETRY.delay(count)
        self._failures[job.gpu] = Failure(
            job.target, job.switch, message, obstacles, count, now, retry_at
        )
        self._newly_failed.add(job.gpu)

    def _count_failed_steps(self) -> None:
        """What a failed job has left undone shows in the next one, once its GPU is read back."""
        steps = {p: failure for p, failure in self.failed_steps.items() if p.gpu in self._failures}
        self._newly_failed &= self._failures.keys()
        for job in (job for job in self.jobs if job.gpu in self._newly_failed):
            self._newly_failed.remove(job.gpu)
            earlier = {place: steps.pop(place) for place in list(steps) if place.gpu == job.gpu}
            if job.switch is not None:
                continue
            # Nothing is created until all that must go has gone.
            doomed = job.destroy - job.target
            step = Step.DESTROY if doomed else Step.CREATE
            for place in (Slice(job.gpu, instance) for instance in doomed or job.create):
                old = earlier.get(place)
                count = min(old.count + 1, MAX_FAILURES) if old else 1
                since = old.since if old else int(time.time())
                steps[place] = StepFailure(step=step, count=count, since=since)
        self.failed_steps = steps
