"""Checks of what the policies select, and of what the GPUs under them can do."""

from collections import defaultdict
from collections.abc import Iterator

from reslice.cli.doctor.facts import OPT_OUTS, Facts, has_opted_out
from reslice.cli.doctor.findings import (
    Finding,
    Severity,
    applying_policy,
    in_our_namespace,
    kubectl,
)
from reslice.model.estimates import PRODUCT_LABEL, split_product
from reslice.model.families import family_of
from reslice.model.layouts import WHOLE
from reslice.model.names import GEOMETRY_CONFIGMAP, POLICY_KIND, SHARING_KIND
from reslice.model.nodes import Node
from reslice.model.policies import MigMode, Policy
from reslice.model.selectors import selects
from reslice.model.sharing import Sharing
from reslice.model.text import listed

_TOLD_ELSEWHERE = ("NoNodes", "NodeProblem", "InvalidSpec")


def policies(facts: Facts) -> Iterator[Finding]:
    if facts.nodes is not None and not facts.gpu_nodes:
        message = "No node has a GPU label. Label those with GPUs nvidia.com/gpu.present=true."
        look = (kubectl("get", "nodes", "--show-labels"),)
        yield Finding(Severity.WARNING, "NoGpuNodes", message, look=look)
    kinds = [raw["kind"] for raw in facts.stored_policies]
    if facts.gpu_nodes and facts.policies is not None and POLICY_KIND not in kinds:
        message = "No PartitionPolicy exists, so nothing is carved. This one selects all GPU nodes."
        fix = (applying_policy(POLICY_KIND, "default", {}),)
        yield Finding(Severity.NOTE, "NoPolicy", message, fix=fix)
    yield from _selecting_nothing(facts)
    yield from _not_ready(facts)
    if away := tuple(node.name for node in facts.gpu_nodes if has_opted_out(node)):
        message = f"The label {' or '.join(OPT_OUTS)} keeps the agent off these GPU nodes."
        yield Finding(Severity.NOTE, "OptedOut", message, away)
    covered = {*away, *(node.name for node, _ in facts.concerned)}
    if left := tuple(node.name for node in facts.gpu_nodes if node.name not in covered):
        message = "No policy selects these GPU nodes, so they are only observed, and not checked."
        look = (kubectl("get", "partitionpolicies", "-o", "yaml"),)
        yield Finding(Severity.NOTE, "NotSelected", message, left, look=look)


def _selecting_nothing(facts: Facts) -> Iterator[Finding]:
    both: list[Policy | Sharing] = [*(facts.policies or ()), *(facts.sharing or ())]
    for policy in both if facts.gpu_nodes else ():
        selector = policy.spec.node_selector.requirements
        if any(selects(selector, node.labels) for node in facts.gpu_nodes):
            continue
        kind = POLICY_KIND if isinstance(policy, Policy) else SHARING_KIND
        wants = listed(" ".join((r.key, r.operator, *r.values[:3])) for r in selector)
        message = (
            f"{kind} {policy.name} selects no GPU node. It wants: {wants}. Label the nodes, or "
            "edit its nodeSelector; a pool that is scaled to zero needs neither."
        )
        columns = ",".join(dict.fromkeys(requirement.key for requirement in selector))
        look = (kubectl("get", "nodes", f"--label-columns={columns}"),)
        yield Finding(Severity.WARNING, "PolicySelectsNothing", message, look=look)


def _not_ready(facts: Facts) -> Iterator[Finding]:
    """The planner's own verdicts."""
    tables = set()
    for raw in facts.stored_policies:
        kind, name = raw["kind"], raw["metadata"]["name"]
        look = (kubectl("describe", kind.lower(), name),)
        if cause := facts.unreadable_policies.get((kind, name)):
            message = f"This release cannot read {kind} {name}: {cause}"
            yield Finding(Severity.WARNING, "PolicyUnreadable", message, look=look)
        conditions = raw.get("status", {}).get("conditions", ())
        for failed in (c for c in conditions if c["status"] == "False"):
            if failed["reason"] == "GeometryInvalid":
                tables.add(failed["message"])
            elif (failed["type"], failed["reason"]) == ("ShareLimit", "Exceeded"):
                message = f"{kind} {name}: {failed['message']}"
                yield Finding(Severity.WARNING, "TooManyShares", message, look=look)
            elif failed["type"] == "Ready" and failed["reason"] not in _TOLD_ELSEWHERE:
                message = f"{kind} {name} is not ready ({failed['reason']}): {failed['message']}"
                yield Finding(Severity.WARNING, "PolicyNotReady", message, look=look)
    for message in sorted(tables):
        look = (in_our_namespace("describe", "configmap", GEOMETRY_CONFIGMAP),)
        yield Finding(Severity.BLOCKER, "GeometryInvalid", message, look=look)


def has_mig(node: Node) -> bool | None:
    """None if nothing tells."""
    if node.status.gpus:
        return any(gpu.grid is not None for gpu in node.status.gpus)
    if "nvidia.com/mig.capable" in node.labels:
        return node.labels["nvidia.com/mig.capable"] == "true"
    return True if family_of(split_product(node.labels.get(PRODUCT_LABEL, ""))[0]) else None


def is_in_mig_mode(node: Node) -> bool:
    """Whether the agent reports that of any GPU."""
    return any(WHOLE not in layout for layout in node.status.states.values())


def mig_capability(facts: Facts) -> Iterator[Finding]:
    nodes = [node for node, _ in facts.concerned]
    if plain := tuple(node.name for node in nodes if has_mig(node) is False):
        message = "These GPUs have no MIG. The agent offers them whole, or under a SharingPolicy."
        yield Finding(Severity.NOTE, "NoMig", message, plain)
    off: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        policy, states = facts.policy_of.get(node.name), node.status.states
        is_whole = bool(states) and all(WHOLE in layout for layout in states.values())
        if policy and policy.spec.mig_mode == MigMode.KEEP and has_mig(node) and is_whole:
            off[policy.name].append(node.name)
    for name, names in off.items():
        message = (
            f"MIG is off on every GPU, and policy {name} keeps it so. If you want slices there, "
            "let it switch idle GPUs as pods ask."
        )
        patch = '{"spec":{"migMode":"Auto"}}'
        fix = (kubectl("patch", "partitionpolicy", name, "--type=merge", "-p", patch),)
        yield Finding(Severity.NOTE, "MigOff", message, tuple(names), fix)
