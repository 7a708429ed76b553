"""Pending pods as demand."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed
from reslice.planning.decisions import Waiting
from reslice.planning.demand import Demand, Entry, turn_of
from reslice.planning.filters.changes import changes
from reslice.planning.memo import Memo
from reslice.planning.sharing.requests import untranslated, wanted_by
from reslice.planning.snapshot import Snapshot


class PendingPods(NamedTuple):
    """Both mappings are by UID."""

    waiting: Mapping[str, Pod]
    """Those that want devices which reslice plans. Their `slices` include their shares."""
    others: Mapping[str, Pod]
    unbound: Sequence[Pod] = ()
    shared: Set[str] = frozenset()

    def updated(self, unbound: Sequence[Pod], shared: Set[str]) -> "PendingPods":
        """Sorts the pods that have no node. One that is unchanged stays the very same object."""
        before = self if shared == self.shared else NONE_PENDING
        removed, added = changes(before.unbound, unbound)
        waiting, others = {**before.waiting}, {**before.others}
        for pod in removed:
            waiting.pop(pod.uid, None)
            others.pop(pod.uid, None)
        for pod in (pod for pod in added if pod.is_pending):
            if not pod.over_limit and (wanted := wanted_by(pod, shared)):
                waiting[pod.uid] = pod if wanted == pod.slices else replace(pod, slices=wanted)
            else:
                others[pod.uid] = pod
        return PendingPods(waiting, dict(sorted(others.items())), unbound, shared)


NONE_PENDING = PendingPods({}, {})


def entry_of(pod: Pod, demand: Demand, is_ordered: bool) -> Entry:
    return Entry(turn_of(pod, is_ordered), pod.uid, pod, demand, is_ordered)


def holding_already(
    nodes: Iterable[Node], waiting: Mapping[str, Pod], now: float
) -> dict[str, str]:
    """Returns, by UID, the node of each pod that seems to wait although it holds its slices there.

    The agent's word can outrun the pod's own update. It counts only while the pod's reservation
    does, since the holder may be an earlier pod of that name.
    """
    return {
        reservation.uid: node.name
        for node in nodes
        for reservation in node.spec.reservations
        if not reservation.is_hold
        and reservation.until > now
        and (pod := waiting.get(reservation.uid))
        and not pod.has_our_gate
        and any(pod.key in holders.values() for holders in node.status.holders.values())
    }


def covered(pods: Iterable[Pod]) -> Iterator[Waiting]:
    message = "A placeholder of YuniKorn asks for its devices, and will hand them over."
    return (Waiting(pod, Reason.SPACE_HELD, message, is_ours=False) for pod in pods)


def unplannable(others: Iterable[Pod], snapshot: Snapshot) -> Iterator[Waiting]:
    """Tells the pods that are past a limit, or ask by memory and were missed by the webhook."""
    nodes, shared = snapshot.nodes, snapshot.shared_resources
    # Volcano's own plugin may offer its names, and those pods are not ours.
    is_offered = Memo[str, bool](lambda name: any(node.allocatable.get(name) for node in nodes))
    for pod in others:
        names = [name for name in untranslated(pod) if not is_offered[name]]
        if pod.over_limit and wanted_by(pod, shared):
            yield Waiting(pod, Reason.TOO_COMPLEX, pod.over_limit)
        elif names:
            message = (
                f"0 of {counted(len(nodes), 'node')} offer {listed(names)}. reslice's webhook "
                "translates such a request when a pod is created, but it was down or not installed "
                "then, or skips this namespace. Once it runs, delete the pod and create it anew."
            )
            yield Waiting(pod, Reason.NOT_TRANSLATED, message)
