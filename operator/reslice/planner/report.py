"""Reports on the latest plan: Events, the policies' statuses, and the figures for the metrics.

A pass only hands its plan over. The rest is done in the background, and no plan waits for it.
"""

import asyncio
import heapq
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from reslice.kube.api import POLICIES, SHARING_POLICIES, Api
from reslice.kube.events import EventRecorder, Notice, Subject, timestamp
from reslice.kube.timing import Retry, sleep_until_set
from reslice.model.backoff import Backoff
from reslice.model.pods import Pod
from reslice.model.policies import Condition, Policy, PolicyStatus
from reslice.model.records import Json
from reslice.model.sharing import Sharing, SharingStatus
from reslice.planner import notices
from reslice.planner.apply import Decision
from reslice.planner.metrics import PlannerMetrics
from reslice.planner.notices import PodNotices, subject_of
from reslice.planner.policy_status import PolicyReview, geometry_condition, left_out, unreadable
from reslice.planner.quarantine import LeftOut
from reslice.planner.rejected_pods import RejectedPods
from reslice.planner.settings import Policies, Settings
from reslice.planner.sharing_status import SharingReview
from reslice.planner.threads import in_thread
from reslice.planner.writer import CONFLICT_SECONDS, Write, Writer
from reslice.planning.snapshot import Pods

BATCH = 16
"""So many pods are worded at a time, and their Events posted, before a new pod gets its turn."""
TURN_SECONDS = 0.02
"""For how long other pods' reasons may keep a new pod's waiting."""
BACKGROUND_SHARE = 0.05
"""Of the time, for each job that grows with the cluster rather than with what has changed."""
LONGEST_PAUSE_SECONDS = 30
_REWRITING = Backoff(first=CONFLICT_SECONDS, factor=4, cap=30)

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Reporter:
    """Lives for one term. `api` ends with the term. `reading` does not, and is for watches."""

    def __init__(
        self,
        api: Api,
        reading: Api,
        writer: Writer,
        metrics: PlannerMetrics,
        reread_settings: Callable[[], None],
    ) -> None:
        self._metrics = metrics
        self._pods = PodEvents(EventRecorder(api), metrics.note_waiting)
        self._statuses = Statuses(api, writer, reread_settings)
        self._rejected = RejectedPods(reading, api)
        self._recorder = EventRecorder(api)
        """For nodes, and for what is left out of the plans."""
        self._last: Decision | None = None
        self._problems: list[Notice] = []

    async def run(self, *recorders: EventRecorder) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in self._pods.run(), self._statuses.run(), self._rejected.run():
                tasks.create_task(work)
            for recorder in self._recorder, *recorders:
                tasks.create_task(recorder.run())

    def report_pods(self, decision: Decision, unwritten: Set[str]) -> None:
        self._pods.update(decision, unwritten)

    def report_others(
        self,
        decision: Decision,
        settings: Settings,
        new_errors: Mapping[str, Collection[str]],
        left_out: Sequence[LeftOut],
        unreadable: Iterable[tuple[Subject, str]],
    ) -> None:
        """`new_errors` are what agents have reported since the last pass, by node."""
        snapshot, plan, _ = decision
        if not self._last or _about_nodes(self._last) != _about_nodes(decision):
            self._problems = list(notices.of_problems(snapshot, plan))
            self._rejected.note_nodes(snapshot.nodes)
            self._metrics.note_nodes(snapshot.nodes, plan.problems)
        self._last = decision
        self._recorder.record(
            [*self._problems, *notices.of_left_out(left_out), *notices.of_unreadable(unreadable)],
            notices.of_new_errors(snapshot, plan, new_errors),
        )
        self._statuses.update(decision, settings, left_out)


def _about_nodes(decision: Decision) -> object:
    return decision.snapshot.nodes, decision.plan.problems, decision.plan.dry_run_changes


class _Pace:
    """Keeps a job to its share of the time."""

    def __init__(self) -> None:
        self.not_before = 0.0
        self._seconds = 0.0

    async def wait(self) -> None:
        """A costly job also gives a head start to the Event of the pod that has caused it."""
        await asyncio.sleep(max(self.not_before - time.monotonic(), min(self._seconds, 1)))

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds = time.monotonic() - began
        pause = min(self._seconds / BACKGROUND_SHARE - self._seconds, LONGEST_PAUSE_SECONDS)
        self.not_before = time.monotonic() + pause


class PodEvents:
    """Tells each pending pod why it waits, or that a carve is under way for it.

    Wording a reason costs far more than knowing it, and Events are posted one at a time. So a pod's
    is worded only when it can be posted, in this order:

    1. Pods that are new or have changed, the latest first.
    2. Pods whose reason has changed. A scan of all pods finds those, some time after a plan.
    3. Pods that may only need new numbers, once the pause after their last Event is over.
    """

    def __init__(self, recorder: EventRecorder, on_scan: Callable[[Counter[str]], None]) -> None:
        self._recorder = recorder
        self._on_scan = on_scan
        self._decision: Decision | None = None
        self._latest: PodNotices | None = None
        self._pods: dict[str, Pod] = {}
        self._told: dict[str, str] = {}
        """The reason that the recorder has for each pod, by UID."""
        self._changed_pods: dict[str, None] = {}
        self._changed_reasons: dict[str, None] = {}
        self._to_reword: list[tuple[float, str]] = []
        """A heap, by when each pod's pause ends."""
        self._in_heap: set[str] = set()
        self._has_work, self._has_new_plan = asyncio.Event(), asyncio.Event()
        self._explaining = asyncio.Lock()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in self._recorder.run(), self._keep_telling(), self._keep_scanning():
                tasks.create_task(work)

    def update(self, decision: Decision, unwritten: Set[str]) -> None:
        if decision is self._decision:
            return
        self._decision, self._latest = decision, PodNotices(*decision[:2], unwritten)
        before, self._pods = self._pods, {p.uid: p for p in Pods.of(decision.snapshot.pods).unbound}
        for uid in before.keys() - self._pods.keys():
            self._tell(before[uid], None)
        changed = [uid for uid, pod in self._pods.items() if before.get(uid) is not pod]
        self._changed_pods |= dict.fromkeys(reversed(changed))
        # A carve can be over by the next plan, too late for its pod's Event.
        for pod, notice in self._latest.of_new_carves():
            self._tell(pod, notice)
        self._has_work.set()
        self._has_new_plan.set()

    async def _keep_telling(self) -> None:
        pace = _Pace()
        while True:
            await self._recorder.caught_up.wait()
            self._has_work.clear()
            due = max(self._to_reword[0][0], pace.not_before) if self._to_reword else math.inf
            if urgent := self._changed_pods or self._changed_reasons:
                await self._word([urgent.popitem()[0] for _ in range(min(len(urgent), BATCH))])
            elif due <= time.monotonic():
                with pace.timed():
                    await self._word(list(self._take_due()))
            elif self._to_reword:
                await sleep_until_set(self._has_work, due - time.monotonic())
            else:
                await self._has_work.wait()

    def _take_due(self) -> Iterator[str]:
        for _ in range(BATCH):
            if self._to_reword and self._to_reword[0][0] <= time.monotonic():
                self._in_heap.remove(uid := heapq.heappop(self._to_reword)[1])
                yield uid

    async def _word(self, uids: Sequence[str]) -> None:
        assert self._latest
        used = self._latest
        pods = [self._pods[uid] for uid in uids if uid in self._pods]
        for pod, notice in zip(pods, await self._ask(used.of, pods), strict=True):
            # A plan made meanwhile may have placed the pod. Its scan takes care of the rest.
            if self._latest is used or (pod.uid in self._pods and not self._latest.places(pod)):
                self._tell(pod, notice)
        if self._latest is not used:
            self._has_new_plan.set()

    async def _keep_scanning(self) -> None:
        pace = _Pace()
        while await self._has_new_plan.wait():
            await pace.wait()
            self._has_new_plan.clear()
            with pace.timed():
                await self._scan()
            self._has_work.set()

    async def _scan(self) -> None:
        assert self._latest
        used, pods = self._latest, list(reversed(self._pods.values()))
        waiting: Counter[str] = Counter()
        for pod, reason in zip(pods, await self._ask(used.reason_of, pods), strict=True):
            if reason and not used.places(pod):
                waiting[reason] += 1
            if reason != self._told.get(pod.uid):
                self._changed_reasons[pod.uid] = None
            elif reason and pod.uid not in self._in_heap:
                self._in_heap.add(pod.uid)
                pause_ends = self._recorder.pause_ends(subject_of(pod))
                heapq.heappush(self._to_reword, (pause_ends, pod.uid))
        self._on_scan(waiting)

    async def _ask(self, question: Callable[[Pod], _T], pods: Iterable[Pod]) -> list[_T]:
        """Asks about each pod in a thread, in short turns. Two questions never run at once."""
        left, answers = deque(pods), []

        def take_turn() -> None:
            ends = time.monotonic() + TURN_SECONDS
            while left and time.monotonic() < ends:
                answers.append(question(left[0]))
                left.popleft()

        while left:
            async with self._explaining:
                await in_thread(take_turn)
        return answers

    def _tell(self, pod: Pod, notice: Notice | None) -> None:
        self._changed_reasons.pop(pod.uid, None)
        if notice:
            self._told[pod.uid] = notice.reason
            self._recorder.put(notice)
        elif self._told.pop(pod.uid, None):
            self._recorder.withdraw(subject_of(pod))


class _StatusInputs(NamedTuple):
    decision: Decision
    settings: Settings
    left_out: Sequence[LeftOut]

    def is_like(self, other: "_StatusInputs") -> bool:
        is_same = self.settings == other.settings and self.left_out == other.left_out
        return is_same and _about_nodes(self.decision) == _about_nodes(other.decision)


class Statuses:
    """Keeps each policy's status, and the geometry ConfigMap's Event, true to the latest plan."""

    def __init__(self, api: Api, writer: Writer, reread_settings: Callable[[], None]) -> None:
        self._api = api
        self._writer = writer
        self._reread_settings = reread_settings
        self._recorder = EventRecorder(api)
        self._partitioning, self._sharing = PolicyReview(), SharingReview()
        self._pace = _Pace()
        self._inputs: _StatusInputs | None = None
        self._changed = asyncio.Event()

    def update(self, decision: Decision, settings: Settings, left_out: Sequence[LeftOut]) -> None:
        before, self._inputs = self._inputs, _StatusInputs(decision, settings, left_out)
        if not (before and before.is_like(self._inputs)):
            self._changed.set()

    async def run(self) -> None:
        retry = Retry(_REWRITING)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._recorder.run())
            while await self._changed.wait():
                await self._pace.wait()
                self._changed.clear()
                if not self._inputs or await self._write(self._inputs):
                    retry.reset()
                else:
                    await asyncio.sleep(retry.fail())
                    self._inputs = None  # So that the next pass counts as a change.
                    self._reread_settings()

    async def _write(self, inputs: _StatusInputs) -> bool:
        """Returns whether every status is written."""
        try:
            with self._pace.timed():
                geometry, writes = await in_thread(partial(self._outdated, inputs))
        except Exception:
            _log.exception("Cannot work out the policies' statuses")
            return False
        configmap = inputs.settings.geometries.configmap
        self._recorder.record([notices.of_geometry(configmap, geometry)] if configmap else [])
        return not await self._writer.write(writes)

    def _outdated(self, inputs: _StatusInputs) -> tuple[Condition, dict[str, Write]]:
        """The state of the geometry table, and a write for each status that differs."""
        (snapshot, plan, _), settings = inputs.decision, inputs.settings
        geometry = geometry_condition(snapshot, settings.geometries.error)
        partitioning = self._partitioning.statuses(snapshot, plan, geometry) | {
            name: PolicyStatus(conditions=(ready,))
            for name, ready in _ignored(settings.partitioning, inputs.left_out, Policy)
        }
        sharing = self._sharing.statuses(snapshot, plan) | {
            name: SharingStatus(conditions=(ready,))
            for name, ready in _ignored(settings.sharing, inputs.left_out, Sharing)
        }

        async def write(path: str, stored: dict[str, Json], name: str, patch: Json) -> None:
            stored[name] = await self._api.patch(f"{path}/{name}/status", patch)

        return geometry, {
            f"{kind} {name}": partial(write, path, stored, name, patch)
            for kind, path, stored, statuses in (
                ("policy", POLICIES, settings.partitioning.stored, partitioning),
                ("sharing policy", SHARING_POLICIES, settings.sharing.stored, sharing),
            )
            for name, status in statuses.items()
            if (patch := status_patch(stored[name], status))
        }


def _ignored(
    policies: Policies[_T], entries: Iterable[LeftOut], kind: type
) -> Iterator[tuple[str, Condition]]:
    """The name and the `Ready` condition of each policy that the plan has not seen."""
    yield from ((name, unreadable(cause)) for name, cause in policies.unreadable.items())
    yield from ((e.culprit.name, left_out(e.cause)) for e in entries if type(e.culprit) is kind)


def status_patch(stored: Json, status: PolicyStatus | SharingStatus) -> Json | None:
    """None if the stored status says the same."""
    metadata, before = stored["metadata"], stored.get("status") or {}
    since = {
        (c["type"], c["status"]): c.get("lastTransitionTime") for c in before.get("conditions", ())
    }
    wanted = status.model_dump(mode="json") | {"observedGeneration": metadata["generation"]}
    for condition in wanted["conditions"]:
        key = condition["type"], condition["status"]
        condition["lastTransitionTime"] = since.get(key) or timestamp()
    if all(before.get(key) == value for key, value in wanted.items()):
        return None
    return {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": wanted}
