"""What each side of an eviction is told. An Event names no pod of another namespace."""

from collections.abc import Sequence

from reslice.model.pods import Pod
from reslice.model.text import counted, listed
from reslice.planning.decisions import Eviction, Victim, devices_text
from reslice.planning.sharing.requests import request_text


def to_waiting_pod(eviction: Eviction) -> str:
    pod, remaining = eviction.pod, eviction.remaining
    message = f"Node {eviction.node} holds {devices_text(eviction.slices)} for it."
    if remaining:
        message += f" Evicting {victims_text(remaining, pod)}."
    if leaving := [victim for victim in eviction.victims if victim not in remaining]:
        message += f" Waiting for the end of {victims_text(leaving, pod)}."
    return message + (f" That is held up: {eviction.holdup}." if eviction.holdup else "")


def to_served_pod(eviction: Eviction, gone: Sequence[Victim]) -> str:
    return f"Evicted from node {eviction.node} for this pod: {victims_text(gone, eviction.pod)}."


def to_victim(eviction: Eviction, victim: Victim) -> str:
    pod, own = eviction.pod, victim.pod
    whom = f"pod {pod.name}" if pod.namespace == own.namespace else "a pod of another namespace"
    why = (
        "This pod is marked as movable, and its replacement has a place elsewhere."
        if victim.moved
        else f"That pod has priority {pod.priority}, and this one {own.priority}."
    )
    return (
        f"Evicted from {devices_text(victim.slices)} of node {eviction.node}, to make room for "
        f"{whom} that needs {request_text(pod)}. {why}"
    )


def victims_text(victims: Sequence[Victim], reader: Pod) -> str:
    def named(victim: Victim) -> str:
        is_neighbour = victim.pod.namespace == reader.namespace
        name = victim.pod.name if is_neighbour else "one of another namespace"
        return f"{name} on {devices_text(victim.slices)}" if victim.slices else name

    return f"{counted(len(victims), 'pod')} ({listed(map(named, victims), 7, '; ')})"
