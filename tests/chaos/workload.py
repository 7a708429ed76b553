"""Keeps jobs in flight, as their controllers would, and runs their processes on the GPUs."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from http import HTTPStatus
from queue import SimpleQueue

from reslice.sandbox.client import ApiError
from reslice.sandbox.processes import wait_until
from tests.chaos.cluster import PODS, Cluster, Node
from tests.chaos.evidence import NAMESPACE, RECORDS
from tests.chaos.jobs import Job, pod_body, rival_of
from tests.chaos.journal import RETRY_SECONDS, follow

ORPHAN_SECONDS = 10
"""By then, the container of a vanished pod has been killed if it has not said `end`."""
ASSIGNMENT = "reslice.dev/assignment"
DISRUPTIONS = {"EvictionByEvictionAPI": "evicted", "PreemptionByScheduler": "preempted"}
JOURNALLED = (
    *("profile", "count", "shares", "gpu", "holder", "mib", "cores"),
    *("scheduler", "priority", "movable", "protected"),
)


@dataclass
class Attempt:
    job: Job
    number: int
    submitted: float = 0
    node: str | None = None
    pids: list[tuple[Node, int]] = field(default_factory=list)
    deleted: bool = False
    ended: bool = False
    gated: bool | None = None
    """None until the watch has shown it."""
    translated: str | None = None
    """What the webhook made of a request by memory, as a job's profile."""
    released: bool = False
    ordered: bool = False
    displaced: bool = False
    """It was evicted or preempted, or the webhook missed it."""

    @property
    def name(self) -> str:
        return f"{self.job.name}-{self.number}"


class Workload:
    """Only `step` changes its state. Requests go to `requests`, so an outage stalls no process."""

    def __init__(
        self, cluster: Cluster, jobs: Iterator[Job], requests: Executor, contend: bool
    ) -> None:
        self._contend = contend
        self.in_flight = self.finished = self.failed = 0
        self.seen = Counter[str]()
        self._cluster = cluster
        self._journal = cluster.journal
        self._jobs = jobs
        self._requests = requests
        self._sent: list[Future] = []
        self._attempts: dict[str, Attempt] = {}
        self._timers: list[tuple[float, Callable[[Attempt], None], Attempt]] = []
        self._news = SimpleQueue()
        self._records = cluster.folder / RECORDS
        self._read = 0
        follow(cluster.client, "/api/v1/pods", self._saw, cluster.over)

    def step(self, wanted_in_flight: int) -> None:
        while not self._news.empty():
            self._update(*self._news.get())
        self._read_records()
        now = time.time()
        due = [timer for timer in self._timers if timer[0] <= now]
        self._timers = [timer for timer in self._timers if timer[0] > now]
        for _, action, attempt in due:
            action(attempt)
        while self.in_flight < wanted_in_flight:
            self.in_flight += 1
            self._submit(Attempt(next(self._jobs), 0))
        self._sent = [request for request in self._sent if not request.done() or request.result()]

    def _saw(self, pod: dict, gone: bool) -> None:
        self._news.put((pod, gone, time.time()))

    def _update(self, pod: dict, gone: bool, now: float) -> None:
        name, node, status = pod["metadata"]["name"], pod["spec"].get("nodeName"), pod["status"]
        if pod["metadata"]["namespace"] != NAMESPACE:
            asks = pod["spec"]["containers"][0]["resources"]["limits"]
            leaving = "deletionTimestamp" in pod["metadata"]
            state = "gone" if gone else "leaving" if leaving else status["phase"]
            self._journal.write("placeholder", name=name, node=node, state=state, asks=asks)
            return
        attempt = self._attempts[name]
        if attempt.gated is None:
            self._note_admission(attempt, pod, now)
        if not (attempt.released or pod["spec"].get("schedulingGates")):
            attempt.released = True
            self._journal.write("pod", name=name, released=now)
        if node and not attempt.node:
            attempt.node = node
            record = json.loads(pod["metadata"].get("annotations", {}).get(ASSIGNMENT, "{}"))
            gpus = [seat["gpu"] for seat in record["devices"]] if record.get("node") == node else []
            self._journal.write("pod", name=name, node=node, bound=now, assigned=gpus)
        self._note_disruption(attempt, status)
        if not attempt.ended and (gone or status["phase"] in ("Succeeded", "Failed")):
            attempt.ended = True
            message = status.get("message") or str(status.get("containerStatuses"))
            self._journal.write("pod", name=name, ended=now, phase=status["phase"], message=message)
            self._timers.append((now + ORPHAN_SECONDS, self._end_process, attempt))
            if attempt.deleted or (status["phase"] == "Succeeded" and not attempt.displaced):
                self.in_flight, self.finished = self.in_flight - 1, self.finished + 1
                self._count(attempt)
            else:
                self.failed += 1
                job = replace(attempt.job, seconds=1) if attempt.job.has_rival else attempt.job
                self._submit(Attempt(job, attempt.number + 1))
            if not attempt.deleted:
                self._send(self._cluster.client.delete, f"{PODS}/{name}")

    def _count(self, attempt: Attempt) -> None:
        job = attempt.job
        self.seen["sized"] += bool(job.mib)
        self.seen["ordered"] += bool(attempt.ordered and attempt.gated and not job.mib)
        self.seen["shares"] += job.shares > 1
        self.seen["second"] += bool(job.scheduler)

    def _note_admission(self, attempt: Attempt, pod: dict, now: float) -> None:
        attempt.gated = "schedulingGates" in pod["spec"]
        uid = pod["metadata"]["uid"]
        self._journal.write("pod", name=attempt.name, uid=uid, gated=attempt.gated, created=now)
        if attempt.job.mib:
            resource = min(pod["spec"]["containers"][0]["resources"]["limits"])
            profile = attempt.translated = resource.removeprefix("nvidia.com/mig-")
            self._journal.write("pod", name=attempt.name, profile=profile)
            if resource.startswith(("reslice.dev/", "volcano.sh/")):
                attempt.displaced = True
                self._journal.write("pod", name=attempt.name, untranslated=True)
                self._timers.append((time.time() + 1, self._withdraw, attempt))

    def _withdraw(self, attempt: Attempt) -> None:
        """As its Event advises."""
        self._send(self._cluster.client.delete, f"{PODS}/{attempt.name}")

    def _note_disruption(self, attempt: Attempt, status: dict) -> None:
        for condition in status.get("conditions", ()):
            key = DISRUPTIONS.get(condition.get("reason"))
            if key and not (attempt.displaced or attempt.ended):
                attempt.displaced = True
                at = datetime.fromisoformat(condition["lastTransitionTime"]).timestamp()
                self._journal.write("pod", name=attempt.name, **{key: at})
                self.seen["evictions" if key == "evicted" else "preemptions"] += bool(attempt.node)

    def _read_records(self) -> None:
        with self._records.open("rb") as file:
            file.seek(self._read)
            text = b"".join(line for line in file if line.endswith(b"\n"))
        self._read += len(text)
        for line in text.decode().replace(",", " ").splitlines():
            _, name, container, what, *devices = line.partition(" with")[0].split()
            attempt = self._attempts[name]
            if container == attempt.job.holder and what == "start":
                self._note_mode(attempt, devices)
                self._send_rival(attempt, devices)
            if container == attempt.job.holder and what == "end":
                self._end_process(attempt)
            elif container == attempt.job.holder and attempt.job.has_process:
                self._start_process(attempt, devices)
            if (container, what) == ("main", "start") and attempt.job.deletion:
                self._timers.append((time.time() + attempt.job.seconds, self._delete, attempt))

    def _send_rival(self, attempt: Attempt, devices: list[str]) -> None:
        if not attempt.job.has_rival or attempt.number or self._cluster.winding_down.is_set():
            return
        gpus = (
            uuid
            for node in self._cluster.nodes
            for uuid, index in node.gpus.items()
            if not set(devices).isdisjoint(node.devices(index).values())
        )
        if (gpu := next(gpus, None)) and f"{attempt.job.name}-rival-0" not in self._attempts:
            self.in_flight += 1
            self._submit(Attempt(rival_of(attempt.job, gpu), 0))

    def _note_mode(self, attempt: Attempt, devices: list[str]) -> None:
        for node in self._cluster.nodes:
            if any(node.machine.mig_enabled(node.gpus[d]) for d in devices if d in node.gpus):
                self._journal.write("pod", name=attempt.name, found_mig=time.time())

    def _start_process(self, attempt: Attempt, devices: list[str]) -> None:
        # A container can start before the watch has shown its node.
        for node in self._cluster.nodes:
            for uuid in devices:
                if attempt.node in (None, node.name):
                    with suppress(ValueError):  # No such device: the observer will say so.
                        attempt.pids.append((node, node.machine.start_process(uuid)))

    def _end_process(self, attempt: Attempt) -> None:
        if attempt.pids:
            self._journal.write("pod", name=attempt.name, process_ended=time.time())
        while attempt.pids:
            node, pid = attempt.pids.pop()
            node.machine.end_process(pid)

    def _submit(self, attempt: Attempt) -> None:
        self._attempts[attempt.name] = attempt
        if not (self._contend or self._take_turns(attempt)):
            self._timers.append((time.time() + RETRY_SECONDS, self._submit, attempt))
            return
        job, name, attempt.submitted = attempt.job, attempt.name, time.time()
        attempt.ordered = bool(self._cluster.policies.partitioning.get("ordered"))
        fields = {field: getattr(job, field) for field in JOURNALLED} | {"ordered": attempt.ordered}
        self._journal.write("pod", name=name, job=job.name, submitted=attempt.submitted, **fields)
        self._send(self._cluster.client.post, PODS, pod_body(job, name, self._records))

    def _take_turns(self, attempt: Attempt) -> bool:
        """Give the job to the scheduler that already waits for its resource. False: not yet.

        Two schedulers that wait for one device both bind a pod to it, under any device plugin.
        A request by memory could become any resource, and stays with the default scheduler.
        """
        job = attempt.job
        unbound = [
            it for it in self._attempts.values() if not (it.node or it.ended or it is attempt)
        ]
        if job.mib:
            return not any(it.job.scheduler for it in unbound)
        alike = [it for it in unbound if job.profile in (it.job.profile, it.translated)]
        untranslated = [it for it in unbound if it.job.mib and not it.translated]
        if others := alike + untranslated:
            attempt.job = replace(job, scheduler=others[0].job.scheduler)
        return True

    def _delete(self, attempt: Attempt) -> None:
        if not attempt.ended:
            attempt.deleted, forced = True, attempt.job.deletion == "forced"
            self._journal.write("pod", name=attempt.name, deleted=time.time(), forced=forced)
            path = f"{PODS}/{attempt.name}"
            self._send(
                self._cluster.client.delete, path, {"gracePeriodSeconds": 0 if forced else 9}
            )

    def _send(self, request: Callable, *arguments) -> None:
        def attempt() -> bool:
            try:
                request(*arguments)
            except ApiError as error:
                # An earlier try may have worked, and only its answer been lost.
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    raise
            return True

        def send() -> None:
            wait_until(attempt, "the API server to take a request")

        self._sent.append(self._requests.submit(send))
