"""A kubelet: serial admission, containers, the status tick, and restarts."""

import asyncio
import contextlib
import math
from dataclasses import dataclass
from typing import NamedTuple

from reslice.kube.api import ApiError
from reslice.sandbox.kubelet.devicemanager import AllocationError, Crash
from reslice.sandbox.kubelet.nodestatus import status_patch
from reslice.sandbox.kubelet.plugins import Count
from tests.promises.devicemanager import DeviceManager, uuids_in
from tests.promises.processes import Process
from tests.promises.scheduler import requests_of
from tests.support.apiserver import is_finished, is_placeholder, name_of

START_SECONDS = 0.4
STOP_SECONDS = 2.3
"""Also for how long the process of a force-deleted pod lives on."""
INIT_SECONDS = 3
WAKING_SECONDS = 0.3
"""After a restart: for how long the kubelet lists no pod, before it admits them again."""
UNREADABLE_SECONDS = 30
"""docs/agent.md: a GPU that cannot be read for so long counts as lost."""


class Pod:
    def __init__(self, raw):
        self.name, self.uid = name_of(raw), raw["metadata"]["uid"]
        self.key = f"{raw['metadata']['namespace']}/{self.name}"
        self.placeholder = is_placeholder(raw)
        self.deadline = raw["spec"].get("activeDeadlineSeconds")
        self.requests = requests_of(raw)
        self.init = "initContainers" in raw["spec"]
        self.container = raw["spec"]["initContainers" if self.init else "containers"][0]["name"]
        self.met = False
        """Its turn to be admitted has come."""
        self.cuda = raw["metadata"].get("labels", {}).get("cuda") == "true"
        self.granted = {}
        """By resource, from the moment that the kubelet has chosen them."""
        self.environment = {}
        self.sharing = set()
        """Its devices that had several shares when it got them."""
        self.robbed = set()
        """Its devices that were removed from outside."""
        self.admitted = self.started = self.running = self.stopping = False

    @property
    def ids(self):
        return [uuid for ids in self.granted.values() for uuid in uuids_in(ids)]


class Refusal(NamedTuple):
    pod: str
    cause: str
    excuse: str | None
    """The outage or outside cause behind it, if there is one."""


class Start(NamedTuple):
    pod: str
    lacking: list[str]
    beside: list[str]
    """Other pods whose processes still ran in its slices."""


@dataclass
class Loss:
    """A device that left the offer for an outside cause."""

    resource: str
    cause: str
    told_at: float = math.inf
    """The version from which the Node no longer counted it."""


class Kubelet:
    def __init__(self, api, scheduler, hardware, directory, tick_seconds):
        self.name, self.loop = hardware.name, hardware.loop
        self.manager = DeviceManager(self.loop, self.name, directory)
        self.pods = {}
        self.refusals, self.starts, self.crashes = [], [], []
        self.answers_list = True
        self.boots = 0
        self.inherited = set()
        self._api, self._scheduler, self._hardware = api, scheduler, hardware
        self._tick_seconds = tick_seconds
        self._runtime = Process(self.loop, f"{self.name} runtime")
        self._seen = set()
        self._last_healthy, self._known, self._losses = {}, {}, []
        self._awake = True
        self.manager.on_list = self._note_losses
        hardware.holders_of, hardware.on_vanish = self.holders_of, self._rob
        self._start(0)

    def holders_of(self, uuid):
        pods = (pod for pod in self.pods.values() if not pod.placeholder)
        return [pod.name for pod in pods if uuid in pod.ids and uuid not in pod.robbed]

    def is_real(self, resource, id_):
        [uuid] = uuids_in([id_])
        device = self._hardware.devices().get(uuid)
        renamed = id_ != uuid or (resource, id_) in self.inherited
        return device is not None and (renamed or device.resource == resource)

    def listed_pods(self):
        """List omits init containers and force-deleted pods, and everything after a restart."""
        self.manager.tidy({pod.uid for pod in self.pods.values()})
        return [pod for pod in self.pods.values() if self._awake and not pod.init]

    def inherit(self, name, ids):
        """The pod runs already, with devices from an earlier plugin."""
        started = {"phase": "Running", "startTime": self._api.timestamp()}
        raw = self._api.patch("pods", name, {"spec": {"nodeName": self.name}, "status": started})
        self._seen.add(name)
        self.pods[name] = pod = Pod(raw)
        [resource] = pod.requests
        pod.granted[resource] = self.manager.grants[pod.uid, resource] = ids
        self.inherited |= {(resource, id_) for id_ in ids}
        pod.met = pod.admitted = pod.started = pod.running = True

    def finish(self, name):
        """The pod's containers exit by themselves."""
        if name in self.pods:
            self._note(f"{name} exits")
            self._end(self.pods[name], {"phase": "Succeeded"})

    def restart(self, seconds):
        self.manager.up = self._awake = False
        self.manager.interrupt()
        self.process.kill(f"is down for {seconds} s")
        self._start(seconds)

    def reboot(self, seconds):
        self.boots += 1
        for pod in self.pods.values():
            pod.running = False
        self.restart(seconds)

    def _note(self, text):
        self.loop.note(f"{self.name} kubelet", text)

    def _rob(self, uuids):
        for pod in self.pods.values():
            pod.robbed |= uuids & set(pod.ids)

    def _start(self, delay):
        self.process = Process(self.loop, f"{self.name} kubelet")
        self._arrivals = asyncio.Queue()
        self.process.spawn(self._run(delay))

    async def _run(self, delay):
        await asyncio.sleep(delay)
        self.manager.up = True
        if not self._awake:
            await asyncio.sleep(WAKING_SECONDS)
            self._awake = True
            for pod in list(self.pods.values()):
                self._admit_again(pod)
        self.process.spawn(self._tick())
        self.process.spawn(self._admit())
        await self._api.reachable()
        stored, version = self._api.objects["pods"], self._api.version
        for name in [*self.pods, *stored]:
            self._update(name, stored.get(name))
        async for _, change in self._api.changes("kubelet", ("pods", "nodes"), version):
            if change.kind == "pods":
                self._update(name_of(change.new or change.old), change.new)
            else:
                self._note_told()

    def _update(self, name, raw):
        pod = self.pods.get(name)
        if raw is None:
            if self.pods.pop(name, None):
                self._note(f"forgets {name}, which was force-deleted")
                self.loop.call_later(STOP_SECONDS, self._hardware.end_processes, name)
        elif raw["spec"].get("nodeName") != self.name or is_finished(raw):
            return
        elif name not in self._seen:
            self._seen.add(name)
            self.pods[name] = Pod(raw)
            self._arrivals.put_nowait(self.pods[name])
            self._update(name, raw)
        elif "deletionTimestamp" in raw["metadata"] and pod and not pod.stopping:
            pod.stopping = True
            self.loop.call_later(STOP_SECONDS, self._end, pod, {"phase": "Failed"})

    async def _admit(self):
        while True:
            pod = await self._arrivals.get()
            if pod.stopping or pod.name not in self.pods:
                continue
            pod.met, told = True, []
            try:
                # A pod that asks for a resource that no plugin has registered runs without it.
                for resource in [r for r in pod.requests if r in self.manager.listed]:
                    active = {other.uid for other in self.pods.values()}
                    told += await self.manager.allocate(pod, resource, active)
            except AllocationError as error:
                self._refuse(pod, str(error), self._excuse(pod, resource))
                continue
            except Crash as error:
                self.crashes.append(str(error))
                self._note(f"crashes: {error}")
                return
            pod.admitted = True
            self._rob(self._hardware.vanished.keys() - self._hardware.devices().keys())
            self._note(f"admits {pod.name} with {pod.ids}")
            self._report(pod.name, {"startTime": self._api.timestamp()})
            self._runtime.spawn(self._run_pod(pod, told))

    def _admit_again(self, pod):
        """Only a running container skips the check."""
        unhealthy = any(set(ids) - self.manager.healthy(r) for r, ids in pod.granted.items())
        if not pod.admitted:
            pod.met, pod.granted = False, {}
            self._arrivals.put_nowait(pod)
        elif unhealthy and not pod.running and not pod.stopping:
            self._refuse(pod, "its devices are not healthy", "the kubelet restarted")

    def _refuse(self, pod, cause, excuse):
        self._note(f"REFUSES {pod.name}: {cause} ({excuse or 'no excuse'})")
        if not pod.placeholder and not pod.stopping and pod.name in self.pods:
            self.refusals.append(Refusal(pod.name, cause, excuse))
        self._end(pod, {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": cause})

    async def _run_pod(self, pod, told):
        if pod.deadline:
            self.loop.call_later(pod.deadline, self._end, pod, {"phase": "Failed"})
        if pod.placeholder:
            return
        await asyncio.sleep(START_SECONDS)
        while pod.name in self.pods and not pod.stopping:
            with contextlib.suppress(AllocationError):
                if self._awake:
                    await self.manager.pre_start(pod)
                    break
            await asyncio.sleep(1)
        if pod.name not in self.pods or pod.stopping:
            return
        self._start_container(pod, told)
        if pod.init:
            await asyncio.sleep(INIT_SECONDS)
            self._hardware.end_processes(pod.name)
            pod.running = False

    def _start_container(self, pod, told):
        devices = self._hardware.devices()
        lacking = [r for r, count in pod.requests.items() if len(pod.granted.get(r, ())) < count]
        lacking += [
            uuid
            for resource, ids in pod.granted.items()
            for id_, uuid in zip(ids, uuids_in(ids), strict=True)
            if uuid not in pod.robbed and not (uuid in told and self.is_real(resource, id_))
        ]
        usable = [uuid for uuid in pod.ids if uuid in devices and uuid not in pod.robbed]
        alone = set(usable) - pod.sharing
        beside = [w.owner for w in self._hardware.work.values() if w.uuid in alone]
        self.starts.append(Start(pod.name, lacking, [o for o in beside if o in self._seen]))
        self._note(f"starts {pod.name}")
        pod.started = pod.running = True
        for uuid in usable if pod.cuda else ():
            self._hardware.start_process(uuid, pod.name)
        self._report(pod.name, {"phase": "Running"})

    def _end(self, pod, status):
        """List forgets a pod before the API shows its end."""
        if self.pods.pop(pod.name, None):
            self._note(f"frees the devices of {pod.name}")
            self._hardware.end_processes(pod.name)
            self._report(pod.name, status)

    def _report(self, name, status):
        async def report():
            await asyncio.sleep(0.05)
            while not self._awake or self._api.down:  # noqa: ASYNC110 (two conditions)
                await asyncio.sleep(0.5)
            with contextlib.suppress(ApiError):
                if not is_finished(self._api.get("pods", name)):
                    raw = self._api.patch("pods", name, {"status": status})
                    if is_finished(raw) and "deletionTimestamp" in raw["metadata"]:
                        self._api.delete("pods", name)

        self._runtime.spawn(report())

    async def _tick(self):
        """Like the real one, it writes what differs from the Node that it has just read."""
        while True:
            await self._api.reachable()
            read = self._api.get("nodes", self.name)["status"]
            lists = self.manager.listed.items()
            counts = {r: Count(len(devices), sum(devices.values())) for r, devices in lists}
            patch = status_patch(read, counts, f"boot-{self.boots}")
            await asyncio.sleep(0.01)
            if patch and not self._api.down:
                self._note(f"tick: {patch.get('allocatable', {})}")
                self._api.patch("nodes", self.name, {"status": patch})
            await asyncio.sleep(self._tick_seconds)

    # Which failed admissions are not reslice's doing

    def _excuse(self, pod, resource):
        if resource in self.manager.interrupted:
            return "the agent or the kubelet was down"
        if set(pod.ids) & (pod.robbed | self._hardware.vanished.keys()):
            return "its device was removed from outside"
        if any(self._hardware.is_faulty(*self._known[uuid][:2]) for uuid in pod.ids):
            return "its device had failed"
        saw = self._scheduler.saw[pod.name]
        unheard = (x for x in self._losses if x.resource == resource and saw < x.told_at)
        return next((loss.cause for loss in unheard), None)

    def _note_losses(self, resource, healthy):
        self._known |= self._hardware.devices()
        for uuid in uuids_in(self._last_healthy.get(resource, set()) - healthy):
            if cause := self._outside_cause(uuid, resource in self.manager.interrupted):
                self._losses.append(Loss(resource, cause))
        self._last_healthy[resource] = healthy
        self._note_told()

    def _outside_cause(self, uuid, first_list):
        hardware = self._hardware
        if uuid in hardware.vanished:
            return "a device was removed from outside"
        gpu, instance, _ = self._known[uuid]
        if hardware.is_faulty(gpu, instance):
            return "hardware failed"
        trouble, at = hardware.misread.get(gpu, (None, 0))
        current = trouble and (trouble in hardware.troubles or self.loop.now - at < 1)
        if current and (first_list or self.loop.now - trouble.since >= UNREADABLE_SECONDS):
            return "a GPU could not be read"
        busy = any(work.uuid == uuid for work in hardware.work.values())
        if first_list and busy and not self.holders_of(uuid):
            return "a process took a slice while the agent was down"
        return None

    def _note_told(self):
        node = self._api.get("nodes", self.name)
        counts, version = node["status"]["allocatable"], int(node["metadata"]["resourceVersion"])
        for loss in self._losses:
            if int(counts.get(loss.resource, 0)) <= len(self._last_healthy[loss.resource]):
                loss.told_at = min(loss.told_at, version)
