"""What a policy's status says, and what is doubtful about a geometry table."""

from collections import Counter
from collections.abc import Sequence

from reslice.model.families import family_of, model_key
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.policies import Condition, MigMode, Policy, PolicyStatus, condition
from reslice.model.text import counted, listed, quoted
from reslice.planning.decisions import Plan
from reslice.planning.gpus.rules import rules_for
from reslice.planning.nodes.ownership import claimants
from reslice.planning.snapshot import Snapshot

SHOWN_CHANGES = 20


def table_warnings(snapshot: Snapshot) -> list[str]:
    table = snapshot.table
    if table is None:
        return []
    kinds = {(gpu.model, gpu.grid): None for node in snapshot.nodes for gpu in node.status.gpus}
    skipped = [
        f"{geometry.origin}: skipped {geometry}, which the {model} cannot build: {flaw}"
        for model, grid in kinds
        if grid and grid.profiles
        for geometry, flaw in rules_for(grid, table.for_model(model)).skipped.items()
    ]
    present = {model_key(model) for model, _ in kinds}
    # A misspelt model would otherwise be unrestricted in silence.
    unknown = [
        f"the model {quoted(model)} matches no GPU in this cluster and no known one"
        for model in table.models
        if model_key(model) not in present and not _is_known_model(model)
    ]
    return sorted(set(skipped)) + unknown


def _is_known_model(name: str) -> bool:
    family = family_of(name)
    return family is not None and model_key(name) in map(model_key, family.models)


def geometry_condition(snapshot: Snapshot, error: str | None) -> Condition:
    if error and snapshot.table is None:
        message = f"{error}. No good table is known, so layouts stay as they are."
        return condition("GeometryValid", False, "GeometryInvalid", message)
    if error:
        message = f"{error}. The last good table stays in force."
        return condition("GeometryValid", False, "GeometryInvalid", message)
    if warnings := table_warnings(snapshot):
        return condition("GeometryValid", True, "GeometrySkipped", listed(warnings, 5, "; "))
    restricted = len(snapshot.table.geometries) if snapshot.table else 0
    message = f"The table restricts {counted(restricted, 'GPU model')}."
    return condition("GeometryValid", True, "GeometryLoaded", message)


def policy_statuses(snapshot: Snapshot, plan: Plan, geometry: Condition) -> dict[str, PolicyStatus]:
    won: dict[str, list[Node]] = {policy.name: [] for policy in snapshot.policies}
    lost: dict[str, list[str]] = {policy.name: [] for policy in snapshot.policies}
    for node in sorted(snapshot.nodes, key=lambda node: node.name):
        if selecting := claimants(node, snapshot.policies):
            won[selecting[0].name].append(node)
            for loser in selecting[1:]:
                lost[loser.name].append(f"{node.name} (policy {selecting[0].name})")
    statuses = {}
    for policy in snapshot.policies:
        nodes, overlap = won[policy.name], _overlapped(lost[policy.name])
        names = {node.name for node in nodes}
        rehearsed = tuple(str(change) for change in plan.rehearsed if change.node in names)
        if snapshot.table is None:
            ready = condition("Ready", False, geometry.reason, geometry.message)
        elif not nodes and lost[policy.name]:
            ready = condition("Ready", False, "Overlapped", overlap.message)
        else:
            ready = _ready(policy, nodes, plan, len(rehearsed))
        statuses[policy.name] = PolicyStatus(
            nodes=len(nodes),
            gpus=_covered_gpus(policy, nodes),
            would_change=rehearsed[:SHOWN_CHANGES] or None,
            conditions=(ready, geometry, overlap),
        )
    return statuses


def unreadable(cause: str) -> Condition:
    message = f"This release of reslice cannot read the policy, and ignores it: {cause}"
    return condition("Ready", False, "InvalidSpec", message)


def _covered_gpus(policy: Policy, nodes: Sequence[Node], only_whole: bool = False) -> int:
    return sum(
        gpu.grid is not None and policy.spec.covers(gpu.index)
        for node in nodes
        for gpu in node.status.gpus
        if not only_whole or WHOLE in node.status.states.get(gpu.index, ())
    )


def _ready(policy: Policy, nodes: Sequence[Node], plan: Plan, rehearsed: int) -> Condition:
    if not nodes:
        return condition("Ready", False, "NoNodes", "The selector matches no GPU node.")
    troubled = [f"{n.name}: {plan.problems[n.name][0]}" for n in nodes if plan.problems[n.name]]
    if troubled:
        message = f"{len(troubled)} of {counted(len(nodes), 'node')}: {listed(troubled, 3, '; ')}"
        return condition("Ready", False, "NodeProblem", message)
    gpus = _covered_gpus(policy, nodes)
    if not gpus:
        present = Counter(gpu.model for node in nodes for gpu in node.status.gpus)
        models = listed(f"{count} x {model}" for model, count in sorted(present.items()))
        among = f" at the indices {listed(policy.spec.gpus)}" if policy.spec.gpus else ""
        message = f"The policy covers no GPU with MIG support{among}. Its nodes have {models}."
        spec = policy.spec
        if spec.gpus or spec.keep_ready or spec.mig_mode == MigMode.ENABLE:
            return condition("Ready", False, "NoMigGpus", message)
        if not spec.dry_run:
            return condition("Ready", True, "NoMigGpus", f"{message} They are offered uncarved.")
    offered = {
        profile
        for node in nodes
        for gpu in node.status.gpus
        for profile in (gpu.grid.by_name if gpu.grid else ())
    }
    if offered and (unknown := sorted(set(policy.spec.keep_ready) - offered)):
        message = f"keepReady names {listed(unknown)}; the GPUs have {listed(sorted(offered), 24)}."
        return condition("Ready", False, "UnknownProfile", message)
    if policy.spec.dry_run:
        message = f"Dry run: {rehearsed} of {counted(gpus, 'GPU')} would change."
        return condition("Ready", True, "DryRun", message)
    message = f"Managing {counted(gpus, 'GPU')} on {counted(len(nodes), 'node')}."
    if switched_off := _covered_gpus(policy, nodes, only_whole=True):
        message += f" MIG is off on {switched_off}."
    return condition("Ready", True, "Managing", message)


def _overlapped(lost: Sequence[str]) -> Condition:
    if not lost:
        return condition("Overlapped", False, "NoOverlap", "No older policy selects its nodes.")
    message = f"An older policy applies on {counted(len(lost), 'node')}: {listed(lost, 5)}."
    return condition("Overlapped", True, "OlderPolicy", message)
