"""What a SharingPolicy's status says."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.policies import Condition, MigMode, Policy, condition
from reslice.model.shares import Rule, rule_for, shape_of
from reslice.model.sharing import MAX_MEMORY_SHARES, SHARE_LIMIT, Sharing, SharingStatus
from reslice.model.text import counted, listed
from reslice.planner.policy_status import NodeCache
from reslice.planning.nodes.health import faults_in_words
from reslice.planning.nodes.observed import OTHER_PLUGIN
from reslice.planning.nodes.ownership import claimants, indexed
from reslice.planning.plan import Plan
from reslice.planning.sharing.policies import NodeSharing, Refusal, SharingIndex, over_limit
from reslice.planning.snapshot import Snapshot


@dataclass(slots=True)
class _Finding:
    """What one policy amounts to on one node that it selects."""

    node: Node
    gpus: Sequence[Gpu]
    """Those that it selects."""
    applies: bool
    refusal: Refusal | None
    reported: str | None
    """The first problem that the node's agent reports."""
    excess: str | None = None
    """It applies although it breaks the limit on a device's shares."""
    devices: int = 0
    shares: int = 0
    may_grow: bool = False
    """A PartitionPolicy could make devices for it."""
    stuck: list[int] = field(default_factory=list)
    """GPUs on which it has no device, and none can be made."""
    lost_to: set[str] = field(default_factory=set)
    unshaped: list[Slice] = field(default_factory=list)


class SharingReview:
    """Works out the statuses, and looks again only at the nodes that have changed."""

    def __init__(self) -> None:
        self._cache = NodeCache(_finder)

    def statuses(self, snapshot: Snapshot, plan: Plan) -> dict[str, SharingStatus]:
        findings: dict[str, list[_Finding]] = {policy.name: [] for policy in snapshot.sharing}
        for by_policy in self._cache.findings(snapshot) if findings else ():
            for name, finding in by_policy.items():
                findings[name].append(finding)
        return {p.name: _status(p, findings[p.name], plan) for p in snapshot.sharing}


def _finder(snapshot: Snapshot) -> Callable[[Node], dict[str, _Finding]]:
    sharing_index, carvers = SharingIndex(snapshot.sharing), indexed(snapshot.policies)

    def findings(node: Node) -> dict[str, _Finding]:
        if not (node.has_gpus and (ours := sharing_index.selecting(node))):
            return {}
        sharing = sharing_index.of(node)
        carver = next(iter(claimants(node, carvers.selecting(node.labels))), None)
        return {policy.name: _finding(policy, node, sharing, carver) for policy in ours}

    return findings


def _finding(policy: Sharing, node: Node, sharing: NodeSharing, carver: Policy | None) -> _Finding:
    rules, devices = sharing.rules, policy.spec.devices
    own = next((rule for rule in rules if rule.policy == policy.name), None)
    selected = [gpu for gpu in node.status.gpus if devices.selects(gpu)]
    refusal = sharing.refusals.get(policy.name)
    found = _Finding(node, selected, own is not None, refusal, _reported(node))
    if own and not policy.is_limited:
        found.excess = over_limit(own, rules[: rules.index(own)], node.status.gpus)
    for gpu in node.status.gpus:
        _count_devices(found, gpu, rules, own, policy.spec.resource_name)
    for gpu in selected:
        kinds = [p for p in devices.profiles or (WHOLE.profile,) if _can_have(gpu, p)]
        owners = {kind: rule_for(rules, Slice(gpu.index, Instance(kind, 0))) for kind in kinds}
        found.lost_to |= {rule.policy for rule in owners.values() if rule and rule is not own}
        left = [kind for kind, rule in owners.items() if rule is None or rule is own]
        states = node.status.states.get(gpu.index)
        if left and states is not None and not any(i.profile in left for i in states):
            if _can_make(carver, gpu, WHOLE in states, whole=not devices.profiles):
                found.may_grow = True
            else:
                found.stuck.append(gpu.index)
    return found


def _count_devices(
    found: _Finding, gpu: Gpu, rules: Sequence[Rule], own: Rule | None, resource: str
) -> None:
    status = found.node.status
    states = status.states.get(gpu.index, {})
    for instance in in_order(i for i in states if states[i] in (State.FREE, State.USED)):
        place, tally = Slice(gpu.index, instance), status.shares.get(gpu.index, {}).get(instance)
        rule = rule_for(rules, place)
        if rule and rule is own:
            shape = shape_of(rules, gpu, instance)
            found.devices += 1
            found.shares += shape.size
            offered = (tally.resource, tally.total) if tally else (instance.resource, 1)
            if offered != (shape.resource, shape.size):
                found.unshaped.append(place)
        elif rule is None and tally and tally.resource == resource:
            found.unshaped.append(place)


def _can_have(gpu: Gpu, kind: str) -> bool:
    """An older driver lists no profile while MIG is off."""
    grid = gpu.grid
    return kind == WHOLE.profile or bool(grid and (kind in grid.by_name or not grid.profiles))


def _can_make(carver: Policy | None, gpu: Gpu, is_whole: bool, *, whole: bool) -> bool:
    if carver is None or carver.spec.dry_run or not carver.spec.covers(gpu.index):
        return False
    if whole:
        return carver.spec.mig_mode == MigMode.AUTO and not gpu.switch_needs_reboot
    return not is_whole or carver.spec.mig_mode != MigMode.KEEP


def _status(policy: Sharing, findings: Sequence[_Finding], plan: Plan) -> SharingStatus:
    overlap = _overlapped(findings)
    if fault := _fault(policy, findings, plan, overlap):
        ready = condition("Ready", False, *fault)
    else:
        ready = _ready(policy, findings)
    return SharingStatus(
        nodes=sum(found.applies for found in findings),
        devices=sum(found.devices for found in findings),
        shares=sum(found.shares for found in findings),
        conditions=(ready, overlap, _reshaping(findings), _share_limit(policy, findings)),
    )


def _fault(
    policy: Sharing, findings: Sequence[_Finding], plan: Plan, overlap: Condition
) -> tuple[str, str] | None:
    if not findings:
        return "NoNodes", "The selector matches no GPU node."
    refusals = [(f, f.refusal) for f in findings if f.refusal and f.refusal.reason != "Overlapped"]
    if refusals:
        causes = _by_cause((found.node.name, refusal.message) for found, refusal in refusals)
        kept = sum(found.applies for found, _ in refusals)
        former = f" Its former terms stay in force on {counted(kept, 'node')}." if kept else ""
        return refusals[0][1].reason, f"Refused on {causes}.{former}"
    if troubled := [(f.node.name, cause) for f in findings if (cause := _problem(f, plan))]:
        message = f"{len(troubled)} of {counted(len(findings), 'node')}: {_by_cause(troubled)}"
        return "NodeProblem", message
    selected = [gpu for found in findings for gpu in found.gpus]
    if not selected:
        present = Counter(gpu.model for found in findings for gpu in found.node.status.gpus)
        models = listed(f"{count} x {model}" for model, count in sorted(present.items()))
        return "NoDevices", f"No GPU matches spec.devices. Its nodes have {models}."
    profiles = policy.spec.devices.profiles or ()
    if unknown := [p for p in profiles if not any(_can_have(gpu, p) for gpu in selected)]:
        known = sorted({p for gpu in selected if gpu.grid for p in gpu.grid.by_name})
        have = listed(known, 24) or "no MIG support"
        return "UnknownProfile", f"devices.profiles names {listed(unknown)}; the GPUs have {have}."
    if any(found.devices or found.may_grow for found in findings):
        return None
    if stuck := _stuck(policy, findings):
        return "NotCarved" if profiles else "MigOn", stuck
    return ("Overlapped", overlap.message) if overlap.status == "True" else None


def _problem(found: _Finding, plan: Plan) -> str | None:
    node = found.node
    if not node.status.gpus:
        return node.status.error or "no agent has reported its GPUs"
    if not found.applies:
        return None
    # The plan knows more, but only of nodes that it carves.
    return next(iter(plan.problems.get(node.name, ())), found.reported)


def _reported(node: Node) -> str | None:
    status = node.status
    causes = (
        status.error,
        status.other_plugin and f"{OTHER_PLUGIN}: {status.other_plugin}",
        *(f"GPU {gpu}: {cause}" for gpu, cause in sorted(status.gpu_errors.items())),
        *(f"GPU {gpu}: {cause}" for gpu, cause in sorted(faults_in_words(node).items())),
    )
    return next(filter(None, causes), None)


def _ready(policy: Sharing, findings: Sequence[_Finding]) -> Condition:
    noun = "slice" if policy.spec.devices.profiles else "GPU"
    devices = counted(sum(found.devices for found in findings), noun)
    nodes = counted(sum(found.applies for found in findings), "node")
    parts = [f"Sharing {devices} on {nodes} as {policy.spec.resource_name}."]
    if any(found.may_grow for found in findings):
        parts.append("More follow as pods ask.")
    parts.append(_stuck(policy, findings))
    return condition("Ready", True, "Sharing", " ".join(filter(None, parts)))


def _stuck(policy: Sharing, findings: Sequence[_Finding]) -> str:
    places = [f"{found.node.name} GPU {gpu}" for found in findings for gpu in found.stuck]
    where = f"{counted(len(places), 'selected GPU')} ({listed(places, 3)})"
    if not places:
        return ""
    if profiles := policy.spec.devices.profiles:
        return (
            f"No PartitionPolicy carves {listed(profiles)} on {where}. "
            "One must cover the GPU, and MIG must be on or migMode be Enable or Auto."
        )
    return f"MIG is on for {where}. Share slices with devices.profiles, or turn it off."


def _overlapped(findings: Sequence[_Finding]) -> Condition:
    lost = [f"{f.node.name} (policy {listed(sorted(f.lost_to), 2)})" for f in findings if f.lost_to]
    if not lost:
        return condition("Overlapped", False, "NoOverlap", "No older policy selects its devices.")
    message = f"An older policy has devices of {counted(len(lost), 'node')}: {listed(lost, 5)}."
    return condition("Overlapped", True, "OlderPolicy", message)


def _reshaping(findings: Sequence[_Finding]) -> Condition:
    places = [
        f"{found.node.name} GPU {gpu}" + ("" if instance == WHOLE else f" {instance}")
        for found in findings
        for gpu, instance in found.unshaped
    ]
    if not places:
        return condition("Reshaping", False, "UpToDate", "Its devices are offered as it says.")
    message = (
        f"The new shape is still to come for {counted(len(places), 'device')}: "
        f"{listed(places, 5)}. A device in use keeps its old one until it is empty."
    )
    return condition("Reshaping", True, "AwaitingDevices", message)


def _share_limit(policy: Sharing, findings: Sequence[_Finding]) -> Condition:
    """`parse_sharing` reads this back, so its status must never change."""
    limit = f"{MAX_MEMORY_SHARES} shares of memory for each device"
    if policy.is_limited:
        return condition(SHARE_LIMIT, True, "Enforced", f"It may make up to {limit}.")
    if excesses := [(found.node.name, found.excess) for found in findings if found.excess]:
        message = (
            "The policy is older than the limit, and stays in force. But from Kubernetes 1.36, a "
            f"pod's status lists every share that it holds. On {_by_cause(excesses)}."
        )
        return condition(SHARE_LIMIT, False, "Exceeded", message)
    return condition(SHARE_LIMIT, False, "Exempt", f"It is older than the limit of {limit}.")


def _by_cause(causes: Iterable[tuple[str, str]]) -> str:
    nodes: dict[str, list[str]] = {}
    for name, cause in causes:
        nodes.setdefault(cause, []).append(name)
    return listed((f"{listed(names, 3)}: {cause}" for cause, names in nodes.items()), 3, "; ")
