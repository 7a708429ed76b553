"""Which devices are in use.

That is the union of the kubelet's list, our record of `Allocate` and NVML's processes. The list
alone omits init containers and force-deleted pods, and NVML alone omits an idle notebook.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import not_
from typing import NamedTuple

from pydantic import Field

from reslice.agent.hardware.devices import Device
from reslice.model.annotations import State
from reslice.model.layouts import Slice
from reslice.model.names import NAMESPACE
from reslice.model.pods import Pod
from reslice.model.records import Record
from reslice.model.shares import Rule, Shape, uuid_of

PLACEHOLDER_PREFIX = "reslice-placeholder-"


class Holding(NamedTuple):
    """One line of the kubelet's list."""

    pod: str
    resource: str
    device_id: str
    container: str = ""

    @property
    def uuid(self) -> str:
        return uuid_of(self.device_id)

    @property
    def by_placeholder(self) -> bool:
        return self.pod.startswith(f"{NAMESPACE}/{PLACEHOLDER_PREFIX}")


class Grant(NamedTuple):
    """One line of the kubelet's checkpoint."""

    pod_uid: str
    resource: str
    device_id: str
    container: str = ""


class Allocation(Record):
    resource: str
    pod: str | None = None
    """Unknown until the kubelet's list shows it: `Allocate` does not name the pod."""
    claim: str = Field(default="", exclude_if=not_)
    """The UID of the ResourceClaim that it is prepared for, under DRA."""


class Allowance(NamedTuple):
    """How much of a shared device's memory one container may use."""

    pod_uid: str
    container: str
    uuid: str
    resource: str
    mib: int
    rule: Rule | None
    """None if no policy shares the device under this name any more."""


@dataclass(frozen=True)
class Usage:
    holdings: tuple[Holding, ...]
    allocations: Mapping[str, Allocation]
    """By device ID. Includes every holding but the placeholders'."""
    grants: tuple[Grant, ...] = ()
    pods: tuple[Pod, ...] = ()
    """Those on the node, as they were before the kubelet was asked."""
    required: frozenset[Slice] = frozenset()
    """The devices that bound pods have been allocated, whether they exist or not."""

    @cached_property
    def _by_uuid(self) -> dict[str, dict[str, Allocation]]:
        records: dict[str, dict[str, Allocation]] = {}
        for device_id, allocation in self.allocations.items():
            records.setdefault(uuid_of(device_id), {})[device_id] = allocation
        return records

    @cached_property
    def _holders(self) -> set[tuple[str, str]]:
        return {(h.uuid, h.pod) for h in self.holdings if not h.by_placeholder}

    def records(self, device: Device) -> dict[str, Allocation]:
        return {i: a for uuid in device.uuids for i, a in self._by_uuid.get(uuid, {}).items()}

    def is_held(self, device: Device) -> bool:
        return not self._by_uuid.keys().isdisjoint(device.uuids)

    def state(self, device: Device) -> State:
        if not device.uuids:
            return State.INCOMPLETE
        if device.address is None:
            return State.SPLIT
        in_use = device.processes or self.is_held(device)
        return State.USED if in_use else State.FREE

    def holder(self, device: Device) -> str | None:
        return min((pod for uuid, pod in self._holders if uuid in device.uuids), default=None)

    def held_unbeknown(self, device: Device, shape: Shape) -> bool:
        """Held under another name or ID, so the kubelet would give it to a second pod."""
        held, ids = self.records(device), {i for uuid in device.uuids for i in shape.ids(uuid)}
        renamed = any(a.resource != shape.resource for a in held.values())
        return renamed or not ids.issuperset(held)


@lru_cache(maxsize=1024)
def _allocation(resource: str, pod: str) -> Allocation:
    """A pod can hold thousands of shares, and every pass compares their records."""
    return Allocation(resource=resource, pod=pod)


def _recorded(holdings: Iterable[Holding], devices: Iterable[Device]) -> dict[str, Allocation]:
    uuids = {uuid for device in devices for uuid in device.uuids}
    return {
        h.device_id: _allocation(h.resource, h.pod)
        for h in holdings
        if h.uuid in uuids and not h.by_placeholder
    }


def recovered(
    grants: Iterable[Grant], pods: Iterable[Pod], devices: Iterable[Device]
) -> dict[str, Allocation]:
    """What a lost record, or one that another plugin never kept, would say."""
    live = {pod.uid: pod.key for pod in pods if not pod.finished}
    holdings = (Holding(live[uid], name, id_) for uid, name, id_, _ in grants if uid in live)
    return _recorded(holdings, devices)


def settle(
    allocations: Mapping[str, Allocation],
    holdings: Collection[Holding],
    pods: Iterable[Pod],
    devices: Collection[Device],
) -> dict[str, Allocation]:
    """Bring the record up to date. `pods` and `holdings` must be newer than `allocations`."""
    live = {pod.key: pod for pod in pods if not pod.finished and not pod.placeholder}
    counts = Counter((holding.pod, holding.resource) for holding in holdings)
    unlisted = Counter(
        {
            (key, resource): amount - counts[key, resource]
            for key, pod in live.items()
            for resource, amount in pod.requests.items()
        }
    )
    # A process keeps no share's record, since it may be any sharer's.
    busy = {uuid for device in devices if device.processes for uuid in device.uuids}
    parked = {(h.device_id, h.resource) for h in holdings if h.by_placeholder}
    listed = _recorded(holdings, devices)
    others = {
        u: a for u, a in allocations.items() if u not in listed and (u, a.resource) not in parked
    }
    known = Counter((a.pod, a.resource) for a in others.values() if a.pod)
    unexplained = unlisted - known

    def may_be_held(uuid: str, allocation: Allocation) -> bool:
        if allocation.claim:  # From when the node was served through DRA.
            return uuid in busy or allocation.pod in live
        if allocation.pod is None:
            # Kept for a process alone, a nameless record would pass for that of a live pod.
            return any(allocation.resource == name for _, name in unexplained)
        # A restarting kubelet lists nothing for a moment, so its silence frees no device.
        return uuid in busy or unlisted[allocation.pod, allocation.resource] > 0

    kept = {uuid: a for uuid, a in others.items() if may_be_held(uuid, a)}
    return _attributed(kept, unexplained, live) | listed


def _attributed(
    allocations: Mapping[str, Allocation],
    unexplained: Mapping[tuple[str, str], int],
    live: Mapping[str, Pod],
) -> dict[str, Allocation]:
    """Name the pod behind an init container's devices where only one can be.

    Otherwise it would, for as long as it lives, keep every other such record alive too.
    """
    nameless = Counter(a.resource for a in allocations.values() if a.pod is None)
    suspects = Counter(resource for _, resource in unexplained)
    owners = {
        resource: key
        for (key, resource), count in unexplained.items()
        if suspects[resource] == 1 and nameless[resource] == count and live[key].admitted
    }
    return {
        uuid: a
        if a.pod or a.resource not in owners
        else Allocation(resource=a.resource, pod=owners[a.resource])
        for uuid, a in allocations.items()
    }
