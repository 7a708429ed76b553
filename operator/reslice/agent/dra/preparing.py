"""Prepares the claims of the node's pods, and remembers which are prepared."""

import math
import time
from collections.abc import Collection, Mapping
from http import HTTPStatus

from reslice.agent.cluster import Cluster, View
from reslice.agent.dra import specs
from reslice.agent.dra.claims import Claim, NodeClaims
from reslice.agent.dra.evidence import is_running, started_at
from reslice.agent.dra.server import Call
from reslice.agent.hardware.devices import Device, Reading
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.node import NodeState, devices_of
from reslice.agent.state.usage import Allocation, Grant, Holding, Usage
from reslice.kube.api import ignoring, pod_path
from reslice.model.dra import DRIVER
from reslice.model.layouts import WHOLE, Slice
from reslice.model.names import GROUP
from reslice.model.records import Json

RETRY_ANNOTATION = f"{GROUP}/prepare-again"
RETRY_SECONDS = 2
"""By then the kubelet has asked for a new pod's claims by itself, unless it waits for a volume."""
RESIDENT_SECONDS = 20
"""A process that outlives its pod on a whole GPU for longer is taken for the host's."""


class Preparer:
    def __init__(self, cluster: Cluster, checkpoint: Checkpoint, delivery: Delivery) -> None:
        self.claims: Mapping[str, Claim] = {}
        """By UID, as this pass counts them as use."""
        self.holdups: dict[str, str] = {}
        """By UID, why a claim cannot have its devices."""
        self._cluster, self._checkpoint, self._delivery = cluster, checkpoint, delivery
        self._node_claims = NodeClaims(cluster.api, cluster.node)
        self._began_at = time.time()
        self._answered: set[str] = set()
        """The claims that this process has prepared or unprepared."""
        self._retry_at: dict[str, float] = {}
        self._orphaned_at: dict[str, float] = {}
        """The claims that no pod here has any more, and that the kubelet has yet to unprepare."""

    async def usage(self, view: View, readings: Mapping[int, Reading]) -> Usage:
        self.claims = claims = await self._node_claims.of(view.pods)
        self._answered &= claims.keys()
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if uid in claims}
        devices = {device.place: device for device in devices_of(readings)}
        await self._tidy_up(view, devices.values())
        holdings, grants, allocations = [], [], dict(self._checkpoint.allocations)
        for claim in claims.values():
            for device in filter(None, map(devices.get, claim.held)):
                for pod, uuid in ((pod, uuid) for pod in claim.pods for uuid in device.uuids):
                    holdings.append(Holding(pod.key, device.resource, uuid))
                    grants.append(Grant(pod.uid, device.resource, uuid))
                    allocations.setdefault(uuid, Allocation(resource=device.resource, pod=pod.key))
        required = frozenset(it for c in claims.values() if not c.refusal for it in c.held)
        return Usage(tuple(holdings), allocations, tuple(grants), view.pods, required)

    async def answer(
        self, calls: Collection[Call], view: View, state: NodeState, unusable: Mapping[Slice, str]
    ) -> None:
        """Also restores the spec of a prepared claim, if that is lost or its devices are new."""
        self.holdups = {}
        for claim in self.claims.values():
            waiting = [call for call in calls if call.uid == claim.uid and not call.answer.done()]
            prepared = self._prepared  # The kubelet may have unprepared it during this loop.
            if holdup := claim.refusal or self._holdup(claim, state, unusable):
                self.holdups[claim.uid] = holdup
                self._retry_at.pop(claim.uid, None)
                for call in waiting:
                    call.holdup = holdup
                    if claim.refusal:
                        call.answer.set_result(holdup)
            elif waiting or (claim.uid in prepared and not self._is_intact(claim, state)):
                await self._prepare(claim, waiting, view, state)

    async def unprepare(self, uid: str) -> None:
        specs.remove(self._delivery.settings.cdi_dir, uid)
        self._answered.add(uid)
        self._orphaned_at.pop(uid, None)
        records = self._checkpoint.allocations
        await self._checkpoint.revise(records, {u: a for u, a in records.items() if a.claim != uid})

    def note_failure(self, uid: str) -> None:
        self._answered.discard(uid)
        self._retry_at.pop(uid, None)

    async def prompt_kubelet(self, calls: Collection[Call], view: View) -> float:
        """Has it ask again at once for claims that are ready now. Returns the seconds until more.

        After a failure, or a call that found no plugin, it would wait for over a minute.
        """
        now, raw = time.monotonic(), _by_uid(view)
        busy = {*self._answered, *self.holdups, *(call.uid for call in calls)}
        for claim in (it for it in self.claims.values() if not (it.uid in busy or it.refusal)):
            pods = [it for it in claim.pods if not (it.terminating or is_running(raw[it.uid]))]
            if pods and now >= self._retry_at.setdefault(claim.uid, now + RETRY_SECONDS):
                self._retry_at[claim.uid] = math.inf
                for pod in pods:
                    notes = {RETRY_ANNOTATION: f"{time.time():.3f}"}
                    patch = {"metadata": {"uid": pod.uid, "annotations": notes}}
                    with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                        await self._cluster.api.patch(pod_path(pod.namespace, pod.name), patch)
        due = (at - now for uid, at in self._retry_at.items() if uid not in busy and at > now)
        return min(due, default=math.inf)

    def unprepared(self, view: View) -> dict[str, str]:
        """Returns by UID why a pod cannot start. One that runs has all that it needs."""
        idle = {uid for uid, raw in _by_uid(view).items() if not is_running(raw)}
        pods = ((pod, why) for uid, why in self.holdups.items() for pod in self.claims[uid].pods)
        return {pod.uid: why for pod, why in pods if pod.uid in idle}

    def started_unprepared(self, view: View) -> str | None:
        """Returns a pod whose containers the kubelet has started without asking for its claim."""
        raw, folder = _by_uid(view), self._delivery.settings.cdi_dir
        asked = self._answered | self._prepared
        for claim in (it for it in self.claims.values() if it.places and it.uid not in asked):
            for pod in claim.pods:
                is_new = started_at(raw[pod.uid]) >= self._began_at and not pod.terminating
                if is_new and not specs.file_of(folder, claim.uid).exists():
                    return pod.key
        return None

    @property
    def _prepared(self) -> set[str]:
        """Those for which the kubelet would not call again."""
        records = self._checkpoint.allocations.values()
        return {record.claim for record in records if record.claim}.union(self._orphaned_at)

    def _is_intact(self, claim: Claim, state: NodeState) -> bool:
        recorded = {u for u, it in self._checkpoint.allocations.items() if it.claim == claim.uid}
        present = {uuid for it in state.devices if it.place in claim.held for uuid in it.uuids}
        has_spec = specs.file_of(self._delivery.settings.cdi_dir, claim.uid).exists()
        return has_spec and recorded == present

    def _holdup(self, claim: Claim, state: NodeState, unusable: Mapping[Slice, str]) -> str | None:
        if not claim.places:
            return "another driver has offered its devices"
        devices = {device.place: device for device in state.devices}
        for place in specs.needed_with(claim, self.claims):
            device = devices.get(place)
            if not (device and device.address) or place in state.being_destroyed:
                return f"{place} does not exist"
            if place in state.faulty:
                return f"{place} is faulty"
            if cause := unusable.get(place):
                return f"{place} cannot be used: {cause}"
        for place in claim.held:
            record = self._checkpoint.allocations.get(devices[place].uuids[0])
            # The kubelet may ask before it has unprepared a force-deleted pod's claim. Some
            # releases of the scheduler can also allocate one device twice.
            if record and record.claim != claim.uid:
                return f"{place} is still another pod's"
            # On a whole GPU, that may be a display server.
            if not record and devices[place].processes and place.instance != WHOLE:
                has_started = specs.file_of(self._delivery.settings.cdi_dir, claim.uid).exists()
                if not has_started:
                    return f"another process runs in {place}"
        return None

    async def _prepare(
        self, claim: Claim, waiting: Collection[Call], view: View, state: NodeState
    ) -> None:
        uuids = {device.place: device.address.uuid for device in state.devices if device.address}
        try:
            answer = specs.publish(self._delivery, claim, self.claims, _by_uid(view), uuids)
        except (OSError, specs.NotDeliverableError) as error:
            for call in waiting:
                call.answer.set_result(str(error))
            self.holdups[claim.uid] = str(error)
            return
        # Under the driver's name, so that a device plugin would not take them for its own.
        record = Allocation(resource=DRIVER, pod=claim.pods[0].key, claim=claim.uid)
        records = self._checkpoint.allocations
        others = {uuid: it for uuid, it in records.items() if it.claim != claim.uid}
        self._orphaned_at.pop(claim.uid, None)
        await self._checkpoint.revise(records, others | {uuids[it]: record for it in claim.held})
        self._answered.update(call.uid for call in waiting)
        for call in waiting:
            call.answer.set_result(answer)

    async def _tidy_up(self, view: View, devices: Collection[Device]) -> None:
        """Frees the devices of pods that have gone, once their processes have too.

        The kubelet may unprepare a claim only a minute after its pod's end.
        """
        now, records = time.monotonic(), self._checkpoint.allocations
        by_uuid = {uuid: device for device in devices for uuid in device.uuids}
        orphans = self._prepared - self.claims.keys()
        for uid in orphans - self._orphaned_at.keys():
            self._orphaned_at[uid] = now
            specs.remove(self._delivery.settings.cdi_dir, uid)
        pods = {pod.key for pod in view.pods if pod.admitted and not pod.resource_claims}

        def stands(uuid: str, record: Allocation) -> bool:
            device = by_uuid.get(uuid)
            if not record.claim:  # The device plugin's.
                return record.pod in pods
            if claim := self.claims.get(record.claim):
                # After a reboot, its UUID may be another instance's.
                return device is None or device.place in claim.held
            is_young = now < self._orphaned_at[record.claim] + RESIDENT_SECONDS
            return bool(
                device and device.processes and (is_young or device.place.instance != WHOLE)
            )

        kept = {uuid: record for uuid, record in records.items() if stands(uuid, record)}
        await self._checkpoint.revise(records, kept)


def _by_uid(view: View) -> dict[str, Json]:
    return {raw["metadata"]["uid"]: raw for raw in view.raw_pods}
