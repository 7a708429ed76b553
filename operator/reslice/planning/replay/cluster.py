"""The simulated cluster's pods, and a scheduler that behaves like the default one, with gangs."""

import heapq
from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reslice.model.layouts import Layout, Slice
from reslice.model.traces import Job
from reslice.planning.replay.machines import DraMachine, Machine, Tracker


class Start(NamedTuple):
    job: Job
    start_s: float
    node: int
    slices: tuple[Slice, ...]

    @property
    def end_s(self) -> float:
        return self.start_s + self.job.duration_s


def _age(job: Job) -> tuple[float, str]:
    return job.arrival_s, job.name


class Cluster:
    def __init__(
        self, nodes: int, layouts: Sequence[Layout], has_gates: bool = False, is_dra: bool = False
    ) -> None:
        self.tracker, self._is_dra = Tracker(), is_dra
        kind = DraMachine if is_dra else Machine
        self.machines = [kind(index, layouts, self.tracker) for index in range(nodes)]
        self.waiting: dict[str, Job] = {}
        self.gated: set[str] = set()
        """Waiting pods that the scheduler does not see."""
        self._has_gates = has_gates
        self.running: dict[str, Start] = {}
        self._queues: defaultdict[tuple[str, int], deque[Job]] = defaultdict(deque)
        """By request, oldest first: if the first of a queue finds no node, none of them does."""
        self.gang_sizes = Counter[str]()
        self._gangs: defaultdict[str, deque[Job]] = defaultdict(deque)
        """By name, the pods that the scheduler sees, oldest first."""
        self._endings: list[tuple[float, str]] = []

    @property
    def next_ending(self) -> float | None:
        return self._endings[0][0] if self._endings else None

    @property
    def promising(self) -> list[Machine]:
        return [self.machines[index] for index in sorted(self.tracker.promising)]

    def submit(self, job: Job) -> None:
        self.waiting[job.name] = job
        if self._has_gates:
            self.gated.add(job.name)
        else:
            self._queue_of(job).append(job)

    def ungate(self, name: str) -> None:
        self.gated.remove(name)
        job = self.waiting[name]
        insort(self._queue_of(job), job, key=_age)

    def end_pods(self, now: float) -> None:
        while self._endings and self._endings[0][0] <= now:
            ended = self.running.pop(heapq.heappop(self._endings)[1])
            self.machines[ended.node].release(ended.job.name, ended.slices)

    def open_freed(self) -> bool:
        """Open the freed DRA devices that the planner had no use for. Says if there were any."""
        machines = [self.machines[index] for index in self.tracker.with_freed]
        for machine in machines:
            assert isinstance(machine, DraMachine)
            machine.open_freed()
        return bool(machines)

    def schedule(self, now: float) -> list[Start]:
        """Bind nominated pods to their nodes, and then whatever else fits, oldest first."""
        started = []
        # A nomination keeps room for its pod, also while that is still gated, but no DRA device.
        kept, nominated = Counter[tuple[int, str]](), {}
        for job, machine in self._nominations():
            if self._is_dra:
                nominated[job.name] = machine
            elif job.gang or job.name in self.gated:
                kept[machine.index, job.profile] += job.slices
                nominated[job.name] = machine
            elif job.name in self.waiting and machine.room(job.profile) >= job.slices:
                started.append(self._bind(job, machine, now))
        gangs = [pods for name, pods in self._gangs.items() if len(pods) == self.gang_sizes[name]]
        with_room = self.tracker.with_room
        queues = [q for q in (*self._queues.values(), *gangs) if q and with_room[q[0].profile]]
        # No two have the same first pod, so the queues themselves are never compared.
        heap = sorted((self._is_dra or q[0].name not in nominated, _age(q[0]), q) for q in queues)
        while heap:
            *_, queue = heapq.heappop(heap)
            if queue[0].gang:
                started += self._bind_gang(queue, nominated, kept, now)
            elif chosen := self._machine_for(queue[0], nominated, kept):
                started.append(self._bind(queue[0], chosen, now))
                if queue:
                    heapq.heappush(heap, (True, _age(queue[0]), queue))
        return started

    def _queue_of(self, job: Job) -> deque[Job]:
        return self._gangs[job.gang] if job.gang else self._queues[job.profile, job.slices]

    def _bind_gang(
        self,
        pods: Sequence[Job],
        nominated: Mapping[str, Machine],
        kept: Counter[tuple[int, str]],
        now: float,
    ) -> list[Start]:
        """Binds all of them, or none."""
        own = Counter[tuple[int, str]]()
        for job in (job for job in pods if job.name in nominated):
            own[nominated[job.name].index, job.profile] += job.slices
        taken, places = kept - own, []
        for job in sorted(pods, key=lambda job: (job.name not in nominated, -job.slices)):
            if not (machine := self._machine_for(job, nominated, taken)):
                return []
            taken[machine.index, job.profile] += job.slices
            places.append((job, machine))
        kept -= own
        started = [self._bind(job, machine, now) for job, machine in places]
        del self._gangs[started[0].job.gang]
        return started

    def _machine_for(
        self, job: Job, nominated: Mapping[str, Machine], kept: Mapping[tuple[int, str], int]
    ) -> Machine | None:
        """The nominated one, or by the default scoring, which spreads by CPU and memory alone."""
        machines, profile = self.machines, job.profile
        first = [(0, nominated[job.name].index)] if job.name in nominated else []
        by_load = [(len(machines[at].pods), at) for at in self.tracker.with_room[profile]]
        for _, at in first + sorted(by_load):
            if machines[at].room(profile) - kept.get((at, profile), 0) >= job.slices:
                return machines[at]
        return None

    def _nominations(self) -> list[tuple[Job, Machine]]:
        """The planner never nominates a pod for space that is only held."""
        nominated = [
            (self.waiting[reservation.uid], machine)
            for machine in self.promising
            for reservation in machine.spec.reservations
            if not reservation.is_hold and reservation.uid in self.waiting
        ]
        return sorted(nominated, key=lambda pair: _age(pair[0]))

    def _bind(self, job: Job, machine: Machine, now: float) -> Start:
        del self.waiting[job.name]
        self._queue_of(job).remove(job)
        slices = machine.admit(job.name, job.profile, job.slices)
        start = self.running[job.name] = Start(job, now, machine.index, slices)
        heapq.heappush(self._endings, (start.end_s, job.name))
        return start
