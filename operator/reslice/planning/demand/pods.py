"""Pending pods as demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed
from reslice.planning.decisions import Waiting
from reslice.planning.demand import Demand, Entry, turn_of
from reslice.planning.memo import Memo
from reslice.planning.sharing.requests import untranslated, wanted_by
from reslice.planning.snapshot import Snapshot


class PendingPods(NamedTuple):
    waiting: dict[str, Pod]
    """By UID, those that want devices which reslice plans. Their `slices` include their shares."""
    others: list[Pod]
    originals: dict[str, Pod]
    """By UID, the pods as they were before their shares were added."""
    shared: Set[str]


NONE_PENDING = PendingPods({}, [], {}, frozenset())


def pending_pods(unbound: Sequence[Pod], shared: Set[str], before: PendingPods) -> PendingPods:
    """Sorts the pods that have no node. One that is unchanged since `before` stays one object."""
    known = before.originals if shared == before.shared else {}
    pending = PendingPods({}, [], {}, shared)
    waiting, others, originals, _ = pending
    for pod in unbound:
        if not pod.is_pending:
            continue
        uid = pod.uid
        if known.get(uid) is pod:
            waiting[uid], originals[uid] = before.waiting[uid], pod
        elif not pod.over_limit and (wanted := wanted_by(pod, shared)):
            waiting[uid] = pod if wanted == pod.slices else replace(pod, slices=wanted)
            originals[uid] = pod
        else:
            others.append(pod)
    return pending


def entries_of(
    waiting: Mapping[str, Pod],
    demand_of: Callable[[Pod], Demand],
    ordered: Set[str],
    before: Iterable[Entry],
) -> dict[str, Entry]:
    """Returns the entries by key, in turn. `ordered` has the UIDs of those under that strategy."""
    kept = [e for e in before if waiting.get(e.key) is e.pod and e.is_ordered == (e.key in ordered)]
    entries = {entry.key: entry for entry in kept}
    if len(entries) == len(waiting):
        return entries
    for uid in waiting.keys() - entries.keys():
        pod, is_ordered = waiting[uid], uid in ordered
        kept.append(Entry(turn_of(pod, is_ordered), uid, pod, demand_of(pod), is_ordered))
    kept.sort()
    return {entry.key: entry for entry in kept}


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


def unplannable(others: Sequence[Pod], snapshot: Snapshot) -> Iterator[Waiting]:
    """Tells the pods that are past a limit, or ask by memory and were missed by the webhook."""
    nodes, shared = snapshot.nodes, snapshot.shared_resources
    # Volcano's own plugin may offer its names, and those pods are not ours.
    is_offered = Memo[str, bool](lambda name: any(node.allocatable.get(name) for node in nodes))
    for pod in others:
        names = [name for name in untranslated(pod) if not is_offered[name]]
        if pod.over_limit and wanted_by(pod, shared):
            yield Waiting(pod, Reason.TOO_COMPLEX, pod.over_limit)
        elif names and not pod.has_own_scheduler:
            message = (
                f"0 of {counted(len(nodes), 'node')} offer {listed(names)}. reslice's webhook "
                "translates such a request when a pod is created, but it was down or not installed "
                "then, or skips this namespace. Once it runs, delete the pod and create it anew."
            )
            yield Waiting(pod, Reason.NOT_TRANSLATED, message)
