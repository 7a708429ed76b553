"""How the kubelet's device manager chooses and records a container's devices.

The caller makes the calls to the plugin: the stand-in over gRPC, and the tests in virtual time.
"""

import json
import random
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from reslice.kube.protos import deviceplugin_pb2 as api


class AllocationError(Exception):
    """The pod fails its admission."""


class Crash(Exception):
    """The real kubelet would have died here."""


class Grant(NamedTuple):
    """A plugin's answer to Allocate."""

    container: str
    resource: str
    ids: frozenset[str]
    envs: Mapping[str, str]


def _shuffled(ids: Set[str]) -> list[str]:
    """The real kubelet iterates over Go maps, so no plugin may rely on an order."""
    return random.sample(list(ids), len(ids))


class Allocation:
    """One container's request for one resource. Its methods are in the order of the protocol."""

    def __init__(
        self,
        container: str,
        resource: str,
        size: int,
        free: Set[str],
        reusable: Set[str] = frozenset(),
        order: Callable[[Set[str]], list[str]] = _shuffled,
    ) -> None:
        """`reusable` are the devices that the pod's init containers will have finished with."""
        self._container, self._resource, self._size = container, resource, size
        self._free, self._order = free, order
        self.ids = order(reusable)[:size]
        self.needed = size - len(self.ids)
        if self.needed > len(free):
            raise AllocationError(
                f"requested number of devices unavailable for {resource}. "
                f"Requested: {self.needed}, Available: {len(free)}"
            )

    def preference_request(self) -> api.PreferredAllocationRequest:
        question = api.ContainerPreferredAllocationRequest(
            available_deviceIDs=self._order({*self._free, *self.ids}),
            must_include_deviceIDs=self.ids,
            allocation_size=self._size,
        )
        return api.PreferredAllocationRequest(container_requests=[question])

    def choose(self, advice: api.PreferredAllocationResponse | None) -> api.AllocateRequest:
        """Health is not looked at again: what was free before the advice can still be chosen."""
        answers = advice.container_responses[:1] if advice else ()
        preferred = {device for answer in answers for device in answer.deviceIDs}
        ranked = self._order(self._free & preferred) + self._order(self._free - preferred)
        self.ids += ranked[: self.needed]
        request = api.ContainerAllocateRequest(devices_ids=self._order(set(self.ids)))
        return api.AllocateRequest(container_requests=[request])

    def grant(self, answer: api.AllocateResponse, listed: Set[str]) -> Grant:
        """`listed` is what the plugin lists now that it has answered."""
        if not answer.container_responses:
            raise AllocationError("no containers return in allocation response")
        if unlisted := sorted(set(self.ids) - listed):
            raise Crash(f"{self._resource} unlisted {', '.join(unlisted)}, yet Allocate succeeded")
        envs = dict(answer.container_responses[0].envs)
        return Grant(self._container, self._resource, frozenset(self.ids), envs)


def write_checkpoint(directory: Path, grants: Iterable[tuple[str, Grant]]) -> None:
    """Records each grant under its pod's UID, as the real kubelet does. Only plugins read it."""
    entries = [
        {
            "PodUID": uid,
            "ContainerName": grant.container,
            "ResourceName": grant.resource,
            "DeviceIDs": {"-1": sorted(grant.ids)},
        }
        for uid, grant in grants
    ]
    draft = directory / ".checkpoint"
    draft.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    draft.replace(directory / "kubelet_internal_checkpoint")
