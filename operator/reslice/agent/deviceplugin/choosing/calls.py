"""Which container the kubelet is allocating for. Its calls name none.

It admits one pod at a time, and lists a pod from the moment that its turn begins. It serves the
init containers and then the others, each in the order of the spec, and writes its checkpoint
after each.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from reslice.model.assignments import AssignedDevice
from reslice.model.pods import Pod
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.requests import ANY_GPU, ContainerRequest, GpuFilter


class Listed(NamedTuple):
    """A pod in the kubelet's list, which gives no UID and omits init containers."""

    pod: str
    served: Collection[str]
    """Its containers that have devices of the resource."""


class Entitlement(NamedTuple):
    """What a container that asks by memory is due."""

    request: ContainerRequest
    gpus: GpuFilter = ANY_GPU
    assigned: tuple[AssignedDevice, ...] = ()
    """Empty without an assignment on this node."""
    volcano: bool = False

    @property
    def size(self) -> int:
        return self.request.count * self.request.shares


class ContainerCall(NamedTuple):
    """One container's request for one resource."""

    pod: Pod
    container: str
    size: int
    one_off: bool = False
    """An init container, whose devices pass on to the containers after it."""
    entitlement: Entitlement | None = None
    heirs: tuple[Entitlement, ...] = ()
    """Of those containers."""

    @property
    def key(self) -> tuple[str, str]:
        return self.pod.uid, self.container

    @property
    def terms(self) -> tuple[Entitlement | None, tuple[Entitlement, ...]]:
        return self.entitlement, self.heirs

    @property
    def is_plain(self) -> bool:
        return not (self.entitlement or self.heirs)


def calls_of(pod: Pod, spec: Json, resource: str, node: str) -> list[ContainerCall]:
    """In the order in which the kubelet serves them."""
    calls = []
    for kind in ("initContainers", "containers"):
        for container in spec.get(kind) or ():
            limits = (container.get("resources") or {}).get("limits") or {}
            if size := amounts({resource: limits.get(resource, 0)})[resource]:
                name = container["name"]
                one_off = kind == "initContainers" and container.get("restartPolicy") != "Always"
                calls.append(
                    ContainerCall(pod, name, size, one_off, _entitlement(pod, name, resource, node))
                )
    # A request that is not true to its container was not written by the webhook.
    calls = [
        c if c.entitlement and c.entitlement.size == c.size else c._replace(entitlement=None)
        for c in calls
    ]
    heirs = tuple(call.entitlement for call in calls if call.entitlement)
    return [c._replace(heirs=heirs) if c.one_off and not c.entitlement else c for c in calls]


def request_of(pod: Pod, container: str, resource: str) -> ContainerRequest | None:
    requests = pod.memory_request.containers if pod.memory_request else ()
    return next((r for r in requests if (r.container, r.resource) == (container, resource)), None)


def _entitlement(pod: Pod, container: str, resource: str, node: str) -> Entitlement | None:
    if not (pod.memory_request and (request := request_of(pod, container, resource))):
        return None
    assigned = pod.assignment.devices if pod.assignment and pod.assignment.node == node else ()
    own = tuple(dict.fromkeys(device for device in assigned if device.container == container))
    own = own if len(own) == request.count else ()
    return Entitlement(request, pod.memory_request.gpus, own, pod.memory_request.volcano)


def suspects(
    unserved: Iterable[Sequence[ContainerCall]], roster: Sequence[Listed], size: int
) -> list[ContainerCall]:
    """Whose call this can be. `unserved` has, for each pod, what the checkpoint does not show."""
    found = [call for calls in unserved for call in _next(calls, roster) if call.size == size]

    def unlikeliness(call: ContainerCall) -> tuple[bool, bool]:
        # An admitted pod is served again only by a kubelet that has lost its checkpoint.
        return call.pod.admitted, call.pod.terminating

    least = min(map(unlikeliness, found), default=None)
    return [call for call in found if unlikeliness(call) == least]


def _next(calls: Sequence[ContainerCall], roster: Sequence[Listed]) -> Iterator[ContainerCall]:
    """A name can be listed twice, while an earlier pod of that name ends."""
    for listed in roster:
        if calls and listed.pod == calls[0].pod.key:
            done = [n for n, call in enumerate(calls, 1) if call.container in listed.served]
            yield from calls[max(done, default=0) :][:1]
