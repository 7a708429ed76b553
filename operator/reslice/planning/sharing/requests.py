"""What pods ask of the GPUs, once it is known which resource names stand for shares."""

from collections.abc import Mapping, Set

from reslice.model.pods import Pod
from reslice.model.profiles import is_slice, kind_of, resource_of
from reslice.model.requests import OWN_PREFIX, VOLCANO_PREFIX, ContainerRequest
from reslice.model.text import listed


def wanted_by(pod: Pod, shared: Set[str]) -> Mapping[str, int]:
    """`Pod.slices`, with its requests for the `shared` resources."""
    if pod.memory_request:  # Even if its policy is gone, so that it is told why it waits.
        shared = {*shared, *(asked.resource for asked in pod.memory_request.containers)}
    if shared.isdisjoint(pod.requests) or (pod.selection and pod.selection.parts):
        return pod.slices
    others = {kind: count for kind, count in pod.slices.items() if resource_of(kind) not in shared}
    return others | {kind_of(name): n for name, n in pod.requests.items() if name in shared}


def devices_wanted(wanted: Mapping[str, int]) -> str:
    return listed(_amount(kind, count) for kind, count in sorted(wanted.items()))


def request_text(pod: Pod) -> str:
    devices = devices_wanted(pod.slices)
    return (
        f"{listed(map(_container_text, pod.memory_request.containers), 4, ' and ')} ({devices})"
        if pod.memory_request and pod.asks_by_memory
        else devices
    )


def _container_text(asked: ContainerRequest) -> str:
    memory = (
        f"{asked.memory_percent}% of a GPU" if asked.memory_percent else f"{asked.memory_mib} MiB"
    )
    cores = f" with {asked.cores}% of the cores" if asked.cores else ""
    return f"{asked.count} x " * (asked.count > 1) + memory + cores


def untranslated(pod: Pod) -> list[str]:
    """The resources that only the webhook gives a meaning. Another scheduler may be Volcano."""
    prefixes = OWN_PREFIX if pod.has_own_scheduler else (OWN_PREFIX, VOLCANO_PREFIX)
    return [name for name in pod.requests if name.startswith(prefixes)]


def _amount(kind: str, count: int) -> str:
    if not is_slice(kind):
        return f"{count} x {resource_of(kind)}"
    return kind if count == 1 else f"{count} x {kind}"
