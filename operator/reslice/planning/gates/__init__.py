"""When a pod is let through our scheduling gate, and which devices are recorded on it.

One rule serves every use of the gate: it opens once the scheduler can do no harm with the pod.

    placed.py      A pod with a place goes once its devices are on offer, and no other can take them
    unplaced.py    One without goes at once, unless it waits its turn or would get a wrong device
    rivals.py      Which pods of another scheduler could be bound for the same device
    ended.py       Whether an agent is about to report room for it
    shares.py      Whether the scheduler's count of shares would mislead it
    gangs.py       The pods of a gang go together
    autoscaler.py  Which of the pods that stay is shown to an autoscaler
"""

from collections import Counter
from collections.abc import Iterator

from reslice.model.pods import Pod
from reslice.planning.decisions import Release
from reslice.planning.gates.gangs import as_gangs
from reslice.planning.gates.placed import release_placed
from reslice.planning.gates.unplaced import release_unplaced
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.preemption.stranded import evict_stranded
from reslice.planning.retries import Autoscaling
from reslice.planning.sharing.grants import assigned_devices, assignment_of
from reslice.planning.state import CycleState

_COVERED = "a placeholder of its scheduler asks for its devices"


def open_gates(state: CycleState) -> tuple[tuple[Release, ...], Autoscaling | None]:
    """Returns the releases, and what the next plan needs to know of those for an autoscaler."""
    unplaced, autoscaling = release_unplaced(state)
    releases = as_gangs(state, [*release_placed(state), *unplaced, *evict_stranded(state)])
    releases += [Release(pod, _COVERED) for pod in state.gangs.covered if pod.has_our_gate]
    releases += [
        Release(pod, _why_not_ours(pod)) for pod in state.others.values() if pod.has_our_gate
    ]
    for node in state.nodes.among(state.nodes.where(_needs_corrections)):
        releases += node.observed.recall(_corrections)
    return tuple(releases), autoscaling


def _why_not_ours(pod: Pod) -> str:
    return "reslice does not plan for it" if pod.over_limit else "it asks for no GPU"


def _needs_corrections(node: NodeInfo) -> bool:
    return bool(node.observed.recall(_corrections))


def _corrections(observed: Observed) -> list[Release]:
    return [
        release
        for pod in observed.bound
        if pod.memory_request
        for release in _corrected(observed, pod)
    ]


def _corrected(observed: Observed, pod: Pod) -> Iterator[Release]:
    """Where another pod took its slice first, a pod got one like it."""
    if not (request := pod.memory_request) or not pod.admitted:
        return
    held = [place for place, holder in observed.holders.items() if holder == pod.key]
    asked = Counter(it.resource for it in request.containers for _ in range(it.count))
    # Only one of the pods that share a device is named as its holder.
    unshared = Counter(s.instance.resource for s in held if not observed.pool.is_shared(s))
    if unshared == asked and set(assigned_devices(pod, observed.node)) != set(held):
        assignment = assignment_of(request, observed.node, held, ())
        if assignment != pod.assignment:  # GPUs with equal UUIDs cannot be told apart in it.
            yield Release(pod, "it holds other devices", observed.node.name, assignment)
