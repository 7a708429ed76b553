"""Idle slices that no pod has asked for: for Karpenter, for `keepReady`, for NVIDIA's validator.

They get what the pods have left of a node, and give way to any pod. Each node is judged alone, so
they need no entry and no reservation.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU, compute_slices, kind_of, resource_of
from reslice.model.shares import shape_of
from reslice.model.text import listed
from reslice.planning.gpus.fitting import best_slice, fit, largest_first, taking
from reslice.planning.gpus.gpuinfo import Gpus, Lock, Traits
from reslice.planning.nodes.choices import choice_on, emptied
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed, idle_slices

VALIDATOR_LABEL = "nvidia.com/gpu.deploy.operator-validator"
_COUNTED = (WHOLE_GPU, MIG_PREFIX)
"""Both are prefixes to the validator."""
_WITHOUT_CAPACITY = (State.INCOMPLETE, State.SPLIT)
"""A faulty device is not among them: the kubelet counts it in capacity, as unhealthy."""


def with_warm_slices(observed: Observed, gpus: Gpus, may_switch: bool) -> Gpus:
    """`may_switch` says whether a GPU may have MIG turned on for `keepReady`."""
    ready = observed.policy.spec.keep_ready
    if observed.launched_for:
        in_use = {instance.profile for gpu in gpus.values() for instance in gpu.taken}
        lacking = Counter(launched_kinds(observed) - in_use)
        gpus = _with_ready(observed, gpus, lacking, may_switch=True)
        ready = Counter(ready) - lacking
    gpus = _with_ready(observed, gpus, ready, may_switch)
    for profile, indices in _for_validator(observed, gpus):
        before = {index: gpus[index] for index in indices}
        after = _with_ready(observed, before, {profile: 1}, may_switch=True)
        if any(after[index].taken != before[index].taken for index in indices):
            return {**gpus, **after}
    return gpus


def launch_problems(observed: Observed) -> tuple[str, ...]:
    """Says so if the node can never offer all that Karpenter has launched it for."""
    if not observed.launched_for or observed.outage or observed.unlisted:
        return ()
    kinds = launched_kinds(observed)
    if not kinds or choice_on(emptied(NodeInfo.of(observed, 0)), dict.fromkeys(sorted(kinds), 1)):
        return ()
    return (
        f"Karpenter launched it for {listed(map(resource_of, sorted(kinds)))}, and it cannot offer "
        f"{'those at once' if len(kinds) > 1 else 'that'}. So Karpenter will never count it as "
        "initialized, nor remove it: delete its NodeClaim, and see `reslice doctor`",
    )


def launched_kinds(observed: Observed) -> set[str]:
    names = set(observed.launched_for).difference(observed.sharing.resources)
    return {kind_of(name) for name in names if name == WHOLE_GPU or name.startswith(MIG_PREFIX)}


def _with_ready(
    observed: Observed, gpus: Gpus, counts: Mapping[str, int], may_switch: bool
) -> Gpus:
    """Takes so many idle slices, as far as they fit.

    All that exist are claimed before any is carved, or two profiles would displace each other.
    They move only where that leaves some out, and all would fit in another arrangement.
    """
    if not counts:
        return gpus
    # An error ends with the spec that caused it, so avoiding errors would swing between GPUs.
    gpus = {
        index: (gpu.but(troubled=False) if gpu.troubled else gpu).unshared
        for index, gpu in gpus.items()
    }
    if not may_switch:
        gpus = {index: gpu.but(traits=Traits(Lock.POLICY)) for index, gpu in gpus.items()}
    # The scheduler would count such a slice against the debt, so it could never be withdrawn.
    wanted = +Counter({p: count for p, count in counts.items() if p not in observed.debt})
    ready = idle_slices(observed.node, gpus, wanted, {})
    missing = wanted - Counter(piece.instance.profile for piece in ready)
    after, complete = taking(gpus, ready), True
    carvable = {*observed.profiles, WHOLE.profile}
    known = {profile: count for profile, count in missing.items() if profile in carvable}
    for profile in largest_first(gpus.values(), known):
        if found := best_slice(after, profile):
            after = taking(after, found.slices)
        else:
            complete = False
    if not complete and (found := fit(gpus, wanted)):
        return taking(gpus, found.slices)
    return after


def _for_validator(observed: Observed, gpus: Gpus) -> list[tuple[str, list[int]]]:
    """Returns profiles that would satisfy the GPU Operator's validator, each with its GPUs.

    It fails on a node with no capacity under NVIDIA's names, as when all GPUs are in MIG mode and
    empty. A driver upgrade then leaves the node cordoned, and by default goes on to no other node.
    The smallest profile comes first, and no GPU is switched to MIG mode for this.
    """
    # During a driver upgrade, the value is `paused-for-driver-upgrade`.
    if not observed.node.labels.get(VALIDATOR_LABEL, "").startswith(("true", "paused")):
        return []
    status = observed.node.status
    usable = [gpu for gpu in status.gpus if gpu.index in gpus]
    for gpu in usable:
        states = status.states.get(gpu.index, {})
        offered = (i for i in gpus[gpu.index].layout if states.get(i) not in _WITHOUT_CAPACITY)
        if any(_counts(observed, gpu, instance) for instance in offered):
            return []
    found: dict[tuple[int, int, str], list[int]] = defaultdict(list)
    for gpu in usable:
        if gpu.grid and WHOLE not in gpus[gpu.index].layout:
            for profile in gpu.grid.profiles:
                if _counts(observed, gpu, Instance(profile.name, 0)):
                    rank = profile.size, compute_slices(profile.name), profile.name
                    found[rank].append(gpu.index)
    return [(name, indices) for (_, _, name), indices in sorted(found.items())]


def _counts(observed: Observed, gpu: Gpu, instance: Instance) -> bool:
    return shape_of(observed.sharing.rules, gpu, instance).resource.startswith(_COUNTED)
