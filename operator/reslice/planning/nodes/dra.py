"""What differs on a node that is served through DRA.

The scheduler allocates particular devices there, so the arithmetic of `debts.py` does not apply.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reslice.model.dra.selections import Part, Selection
from reslice.model.layouts import Slice
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.planning.gpus.gpuinfo import Gpus
from reslice.planning.nodes.gpus import holders_of


def with_held_slices(node: Node, bound: Sequence[Pod]) -> list[Pod]:
    """Gives each pod with claims the `slices` that its end would free."""
    held: dict[str, Counter[str]] = {}
    report = node.status.devices
    for place, holder in holders_of(node).items():
        if not (report and len(report.device(place, None).holders) > 1):
            held.setdefault(holder, Counter())[place.instance.profile] += 1
    return [
        replace(pod, slices=dict(held.get(pod.key, ()))) if pod.resource_claims else pod
        for pod in bound
    ]


def still_idle(allocated: Iterable[Slice], gpus: Gpus) -> list[Slice]:
    """Returns the allocated devices that the agent does not show as used yet."""
    return sorted(it for it in allocated if it.gpu in gpus and it.instance in gpus[it.gpu].idle)


def takes(node: Node, selection: Selection) -> bool:
    dra = node.status.dra
    if not selection.parts:
        return dra is None or dra.reuses_init_devices
    return dra is not None and selection.node in ("", node.name)


def groups_for(node: Node, gpus: Gpus, part: Part) -> list[Gpus]:
    """Returns each set of `gpus` over which the part's devices may lie."""
    groups = part.gpu_groups(node.status.gpus, node.status.dra) if node.status.dra else ()
    usable = ({index: gpus[index] for index in group if index in gpus} for group in groups)
    return [group for group in usable if group]
