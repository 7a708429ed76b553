"""Which pods need the gate. It does no I/O.

Requests by memory and the pods of ordered policies wait behind it for their turn. For any other
pod it is a safeguard, against what a scheduler cannot know: that a slice can be carved in place of
a preemption, that another scheduler waits for the same new slice, and that a node's free shares lie
on several devices.
"""

from operator import itemgetter

from reslice.model.constraints import parse_constraints
from reslice.model.hardware import MAX_GPUS
from reslice.model.layouts import WHOLE
from reslice.model.placer import SharedDevice
from reslice.model.pods import effective_request, parse_pod
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU
from reslice.model.records import Json
from reslice.model.requests import MAX_CONTAINERS, ContainerRequest, MemoryRequest
from reslice.planning.sizing import Catalogue


def is_plain(resource: str) -> bool:
    return resource == WHOLE_GPU or resource.startswith(MIG_PREFIX)


def waits_its_turn(pod: Json, catalogue: Catalogue) -> bool:
    """Whether the gate of a stored pod is more than a safeguard."""
    try:
        return parse_pod(pod).asks_by_memory or Prospects(pod["spec"], catalogue).is_ordered
    except ValueError:
        return False  # No planner could read it either.


class Prospects:
    """What the nodes that one pod selects could give it. Taints aside: Kueue adds tolerations."""

    def __init__(self, spec: Json, catalogue: Catalogue) -> None:
        self._spec, self._catalogue = spec, catalogue
        self._requests = effective_request(spec)
        # Once its policy has gone, nvidia.com/gpu means a whole GPU again.
        shared = catalogue.shared_resources.union(filter(is_plain, catalogue.undersized))
        self._shared = sorted(self._requests.keys() & shared)
        self._plain = list(filter(is_plain, self._requests))
        is_ours = self._shared or self._plain
        self._nodes = catalogue.allowed(parse_constraints(spec, "", {})) if is_ours else 0
        self._node_types = catalogue.node_types(self._nodes)

    @property
    def is_ordered(self) -> bool:
        return bool(self._plain and self._nodes & self._catalogue.ordered)

    def needs_safeguard(self, lowest_priority: int, has_own_scheduler: bool) -> bool:
        """`lowest_priority` is the least that any pod can have."""
        if len(self._asking("containers", self._shared)) > 1 and not self.request_for_shares():
            return False  # The planner would seek one device for all of its containers.
        spec = self._spec
        outranks = spec.get("priority", 0) > lowest_priority
        may_preempt = outranks and spec.get("preemptionPolicy") != "Never"
        if (may_preempt or has_own_scheduler) and self._may_be_carved_for:
            return True
        return any(map(self._may_misfit, self._shared))

    def request_for_shares(self) -> MemoryRequest | None:
        """Returns the pod's shares as a request that devices can be assigned to.

        None if any device would do, or if how they lie on devices depends on which are free.
        """
        if len({*self._shared, *self._plain}) != 1 or not self._shared:
            return None
        (resource,) = self._shared
        if self._requests[resource] == 1 and not self._is_undersized(resource):
            return None
        of_init, devices = self._asking("initContainers", [resource]), self._devices(resource)
        sidecars = {name: of_init.pop(name) for name in self._sidecars if name in of_init}
        counts = sidecars | self._asking("containers", [resource])
        if sidecars and of_init:
            return None  # Which devices are handed on depends on their order.
        if len(counts) <= 1 and max(of_init.values(), default=0) > sum(counts.values()):
            counts = dict([max(of_init.items(), key=itemgetter(1))])  # The others inherit from it.
        is_inherited = len(counts) == 1 or not of_init
        is_complete = sum(counts.values()) == self._requests[resource]
        if not (devices and is_inherited and is_complete and len(counts) <= MAX_CONTAINERS):
            return None
        if all(device.by_memory and not device.may_split for device in devices):
            most, unit = max(d.total for d in devices), min(d.share_mib for d in devices)
            sizes = {name: {"shares": n, "memory_mib": n * unit} for name, n in counts.items()}
        elif not any(device.by_memory for device in devices):
            most, sizes = MAX_GPUS * 8, {name: {"count": n} for name, n in counts.items()}
        else:
            return None
        if max(counts.values()) > most:
            return None
        containers = (
            ContainerRequest.model_validate(
                {"container": name, "resource": resource, "plain": True, **size}
            )
            for name, size in sizes.items()
        )
        return MemoryRequest(containers=tuple(containers))

    @property
    def _sidecars(self) -> list[str]:
        """They keep their devices, as ordinary containers do."""
        of_init = self._spec.get("initContainers") or ()
        return [it["name"] for it in of_init if it.get("restartPolicy") == "Always"]

    @property
    def _may_be_carved_for(self) -> bool:
        wants_slices = any(name.startswith(MIG_PREFIX) for name in self._plain)
        return any(
            wants_slices or any(it.resource in self._requests for it in gpu.device_types)
            for gpu in {gpu for gpus in self._node_types for gpu in gpus if gpu.rules}
        )

    def _may_misfit(self, resource: str) -> bool:
        """Whether a node's total could be enough, and its devices still give the pod too little."""
        if self._is_undersized(resource):
            return True
        asked = (self._asking(kind, [resource]) for kind in ("initContainers", "containers"))
        if all(count == 1 for counts in asked for count in counts.values()):
            return False
        for gpus in self._node_types:
            types = [it for gpu in gpus for it in gpu.device_types if it.resource == resource]
            is_alone = len(types) == 1 and types[0].instance == WHOLE
            for device in (it.idle for it in types if it.idle.total > 1):
                if not (device.by_memory and (device.may_split or is_alone)):
                    return True
        return False

    def _is_undersized(self, resource: str) -> bool:
        return bool(self._nodes & self._catalogue.undersized.get(resource, 0))

    def _devices(self, resource: str) -> list[SharedDevice]:
        gpus = {gpu for gpus in self._node_types for gpu in gpus}
        return [it.idle for gpu in gpus for it in gpu.device_types if it.resource == resource]

    def _asking(self, kind: str, resources: list[str]) -> dict[str, int]:
        """Returns how many of these resources each container of that kind asks for, if any."""
        counts = {}
        for container in self._spec.get(kind) or () if resources else ():
            requests = effective_request({"containers": [container]})
            if count := sum(requests.get(resource, 0) for resource in resources):
                counts[container["name"]] = count
        return counts
