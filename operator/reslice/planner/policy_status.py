"""What a PartitionPolicy's status says, and what is doubtful about a geometry table."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from reslice.model.families import family_of, model_key
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.policies import Condition, MigMode, Policy, PolicyStatus, condition
from reslice.model.selector_index import SelectorIndex
from reslice.model.tables import Table
from reslice.model.text import counted, listed, quoted
from reslice.planning.gpus.rules import rules_for
from reslice.planning.nodes.ownership import claimants, indexed
from reslice.planning.plan import Plan
from reslice.planning.snapshot import Snapshot

SHOWN_CHANGES = 20
PLANNING_FAILED = "PlanningFailed"
LEFT_OUT = (
    "Plans fail with this object ({cause}), so they leave it out, and try it again from time to "
    "time. That is a bug in reslice; see the planner's log."
)

_T = TypeVar("_T")


class NodeCache(Generic[_T]):
    """Keeps a finding for each node until the node or a policy changes."""

    def __init__(self, finder: Callable[[Snapshot], Callable[[Node], _T]]) -> None:
        """`finder` indexes a snapshot's policies, and returns the function that judges a node."""
        self._finder = finder
        self._find: Callable[[Node], _T] | None = None
        self._policies: object = None
        self._found: dict[str, tuple[Node, _T]] = {}

    def findings(self, snapshot: Snapshot) -> list[_T]:
        """In the order of the nodes' names."""
        policies = snapshot.policies, snapshot.sharing
        if not self._find or policies != self._policies:
            self._policies, self._find, self._found = policies, self._finder(snapshot), {}
        found = {}
        for node in snapshot.nodes:
            known = self._found.get(node.name)
            found[node.name] = known if known and known[0] is node else (node, self._find(node))
        self._found = found
        return [found[name][1] for name in sorted(found)]


class _Finding(NamedTuple):
    """What the policies amount to on one node."""

    node: Node
    policies: Sequence[Policy]
    """Those that select it, the one that applies first."""
    gpus: int
    """How many GPUs with MIG support that policy covers."""
    switched_off: int
    """On how many of those MIG is off."""
    profiles: frozenset[str]
    """Those that its GPUs have, if that policy has a `keepReady` to check against them."""


def table_warnings(snapshot: Snapshot) -> list[str]:
    table = snapshot.table
    if table is None or table == Table():
        return []
    gpus = (gpu for node in snapshot.nodes for gpu in node.status.gpus)
    kinds = {(gpu.model, gpu.grid): None for gpu in gpus}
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


class PolicyReview:
    """Works out the statuses, and looks again only at the nodes that have changed."""

    def __init__(self) -> None:
        self._cache = NodeCache(lambda snapshot: partial(_finding, indexed(snapshot.policies)))

    def statuses(
        self, snapshot: Snapshot, plan: Plan, geometry: Condition
    ) -> dict[str, PolicyStatus]:
        won: dict[str, list[_Finding]] = {policy.name: [] for policy in snapshot.policies}
        lost: dict[str, list[str]] = {policy.name: [] for policy in snapshot.policies}
        for found in filter(None, self._cache.findings(snapshot)):
            winner = found.policies[0].name
            won[winner].append(found)
            for loser in found.policies[1:]:
                lost[loser.name].append(f"{found.node.name} (policy {winner})")
        statuses = {}
        for policy in snapshot.policies:
            findings, overlap = won[policy.name], _overlapped(lost[policy.name])
            names = {found.node.name for found in findings} if policy.spec.dry_run else ()
            changes = (
                [change for change in plan.dry_run_changes if change.node in names] if names else []
            )
            if snapshot.table is None:
                ready = condition("Ready", False, geometry.reason, geometry.message)
            elif not findings and lost[policy.name]:
                ready = condition("Ready", False, "Overlapped", overlap.message)
            else:
                ready = _ready(policy, findings, plan, len(changes))
            statuses[policy.name] = PolicyStatus(
                nodes=len(findings),
                gpus=sum(found.gpus for found in findings),
                would_change=tuple(map(str, changes[:SHOWN_CHANGES])) or None,
                conditions=(ready, geometry, overlap),
            )
        return statuses


def policy_statuses(snapshot: Snapshot, plan: Plan, geometry: Condition) -> dict[str, PolicyStatus]:
    return PolicyReview().statuses(snapshot, plan, geometry)


def unreadable(cause: str) -> Condition:
    message = f"This release of reslice cannot read the policy, and ignores it: {cause}"
    return condition("Ready", False, "InvalidSpec", message)


def left_out(cause: str) -> Condition:
    return condition("Ready", False, PLANNING_FAILED, LEFT_OUT.format(cause=cause))


def _finding(index: SelectorIndex[Policy], node: Node) -> _Finding | None:
    if not (policies := claimants(node, index.selecting(node.labels))):
        return None
    grids = {gpu.index: gpu.grid for gpu in node.status.gpus if gpu.grid}
    covered = [index for index in grids if policies[0].spec.covers(index)]
    switched_off = sum(WHOLE in node.status.states.get(index, ()) for index in covered)
    wanted = grids.values() if policies[0].spec.keep_ready else ()
    profiles = frozenset(profile for grid in wanted for profile in grid.by_name)
    return _Finding(node, policies, len(covered), switched_off, profiles)


def _ready(policy: Policy, findings: Sequence[_Finding], plan: Plan, changes: int) -> Condition:
    if not findings:
        return condition("Ready", False, "NoNodes", "The selector matches no GPU node.")
    spec, nodes = policy.spec, [found.node for found in findings]
    troubled = [f"{n.name}: {plan.problems[n.name][0]}" for n in nodes if plan.problems[n.name]]
    if troubled:
        message = f"{len(troubled)} of {counted(len(nodes), 'node')}: {listed(troubled, 3, '; ')}"
        return condition("Ready", False, "NodeProblem", message)
    gpus = sum(found.gpus for found in findings)
    if not gpus:
        present = Counter(gpu.model for node in nodes for gpu in node.status.gpus)
        models = listed(f"{count} x {model}" for model, count in sorted(present.items()))
        among = f" at the indices {listed(spec.gpus)}" if spec.gpus else ""
        message = f"The policy covers no GPU with MIG support{among}. Its nodes have {models}."
        if spec.gpus or spec.keep_ready or spec.mig_mode == MigMode.ENABLE:
            return condition("Ready", False, "NoMigGpus", message)
        if not spec.dry_run:
            return condition("Ready", True, "NoMigGpus", f"{message} They are offered uncarved.")
    offered = frozenset[str]().union(*{found.profiles for found in findings})
    if offered and (unknown := sorted(set(spec.keep_ready) - offered)):
        message = f"keepReady names {listed(unknown)}; the GPUs have {listed(sorted(offered), 24)}."
        return condition("Ready", False, "UnknownProfile", message)
    if spec.dry_run:
        message = f"Dry run: {changes} of {counted(gpus, 'GPU')} would change."
        return condition("Ready", True, "DryRun", message)
    message = f"Managing {counted(gpus, 'GPU')} on {counted(len(nodes), 'node')}."
    if switched_off := sum(found.switched_off for found in findings):
        message += f" MIG is off on {switched_off}."
    return condition("Ready", True, "Managing", message)


def _overlapped(lost: Sequence[str]) -> Condition:
    if not lost:
        return condition("Overlapped", False, "NoOverlap", "No older policy selects its nodes.")
    message = f"An older policy applies on {counted(len(lost), 'node')}: {listed(lost, 5)}."
    return condition("Overlapped", True, "OlderPolicy", message)
