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


class Want(NamedTuple):
    """What one container is due."""

    ask: ContainerRequest
    gpus: GpuFilter = ANY_GPU
    seats: tuple[AssignedDevice, ...] = ()
    """Empty without an assignment on this node."""


class ContainerCall(NamedTuple):
    """One container's request for one resource."""

    pod: Pod
    container: str
    size: int
    one_off: bool = False
    """An init container, whose devices pass on to the containers after it."""
    want: Want | None = None
    heirs: tuple[Want, ...] = ()
    """Of those containers."""

    @property
    def key(self) -> tuple[str, str]:
        return self.pod.uid, self.container

    @property
    def terms(self) -> tuple[Want | None, tuple[Want, ...]]:
        return self.want, self.heirs

    @property
    def is_plain(self) -> bool:
        return not (self.want or self.heirs)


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
                    ContainerCall(pod, name, size, one_off, _want(pod, name, resource, node))
                )
    # An ask that is not true to its container was not written by the webhook.
    calls = [c if _size(c.want) == c.size else c._replace(want=None) for c in calls]
    heirs = tuple(call.want for call in calls if call.want and not call.one_off)
    return [c._replace(heirs=heirs) if c.one_off and not c.want else c for c in calls]


def ask_of(pod: Pod, container: str, resource: str) -> ContainerRequest | None:
    asks = pod.memory_request.containers if pod.memory_request else ()
    return next((a for a in asks if (a.container, a.resource) == (container, resource)), None)


def _want(pod: Pod, container: str, resource: str, node: str) -> Want | None:
    if not (pod.memory_request and (ask := ask_of(pod, container, resource))):
        return None
    assigned = pod.assignment.devices if pod.assignment and pod.assignment.node == node else ()
    seats = tuple(dict.fromkeys(seat for seat in assigned if seat.container == container))
    return Want(ask, pod.memory_request.gpus, seats if len(seats) == ask.count else ())


def _size(want: Want | None) -> int:
    return want.ask.count * want.ask.shares if want else 0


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
