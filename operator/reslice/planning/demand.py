"""What pods ask of the GPUs, once it is known which resource names stand for shares."""

from collections.abc import Mapping, Set
from dataclasses import replace

from reslice.model.pods import Pod
from reslice.model.profiles import is_slice, kind_of, resource_of
from reslice.model.text import listed


def wanted_by(pod: Pod, shared: Set[str]) -> Mapping[str, int]:
    """`Pod.slices`, with its requests for the `shared` resources."""
    if shared.isdisjoint(pod.requests):
        return pod.slices
    others = {kind: count for kind, count in pod.slices.items() if resource_of(kind) not in shared}
    return others | {kind_of(name): n for name, n in pod.requests.items() if name in shared}


def with_shares(pods: tuple[Pod, ...], shared: Set[str]) -> tuple[Pod, ...]:
    if not shared:
        return pods
    return tuple(
        pod
        if pod.node or (wanted := wanted_by(pod, shared)) == pod.slices
        else replace(pod, slices=wanted)
        for pod in pods
    )


def request_text(pod: Pod) -> str:
    return listed(_amount(kind, count) for kind, count in sorted(pod.slices.items()))


def _amount(kind: str, count: int) -> str:
    if not is_slice(kind):
        return f"{count} x {resource_of(kind)}"
    return kind if count == 1 else f"{count} x {kind}"
