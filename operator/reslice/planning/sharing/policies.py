"""Which SharingPolicies apply on a node, and to which of its GPUs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from reslice.model.device_lists import overlong_list
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.limits import MAX_SHARED_RESOURCES
from reslice.model.nodes import Node
from reslice.model.selector_index import SelectorIndex
from reslice.model.selectors import selects
from reslice.model.shares import MAX_MEBIBYTES, MAX_RULES, Rule, Terms, memory_of, rule_for
from reslice.model.sharing import MAX_MEMORY_SHARES, Sharing


class Refusal(NamedTuple):
    reason: str
    message: str


class NodeSharing(NamedTuple):
    rules: tuple[Rule, ...]
    """For `Spec.sharing`."""
    resources: tuple[str, ...]
    """For `Spec.shared_resources`."""
    refusals: Mapping[str, Refusal]
    """By policy. The node keeps the rule that it had from it, if any."""


_NOTHING_SHARED = NodeSharing((), (), {})
_UNDER_DRA = Refusal(
    "ServedByDra", "it is served through DRA, under which reslice offers no shares"
)
_MOST_KNOWN = 1 << 13


def sharing_on(node: Node, policies: Iterable[Sharing]) -> NodeSharing:
    """Turns the policies that select a node into its rules.

    The oldest go first, so that adding a policy never changes a device that already has one.
    """
    if not node.status.gpus:
        return NodeSharing(node.spec.sharing, node.spec.shared_resources, {})
    rules: list[Rule] = []
    refusals = {}
    for policy in sorted(policies, key=lambda policy: (policy.created, policy.name)):
        rule = _rule(policy, node)
        if rule and node.status.dra:
            refusals[policy.name], rule = _UNDER_DRA, None
        if rule and (refusal := _refusal(rule, rules, node.status.gpus, policy.is_limited)):
            refusals[policy.name] = refusal
            old = next((old for old in node.spec.sharing if old.policy == policy.name), None)
            rule = None if not old or _flaw(old, rules, node.status.gpus) else old
        rules += [rule] if rule else []
    return NodeSharing(tuple(rules), _resources(node, rules), refusals)


def _rule(policy: Sharing, node: Node) -> Rule | None:
    spec = policy.spec
    if not selects(spec.node_selector.requirements, node.labels):
        return None
    gpus = [gpu for gpu in node.status.gpus if spec.devices.selects(gpu)]
    rule = Rule(
        policy=policy.name,
        gpus=tuple(gpu.index for gpu in gpus),
        profiles=spec.devices.profiles or (),
        **{field: getattr(spec, field) for field in Terms.model_fields},
    )
    return rule if _devices_under(rule, (), gpus) else None


def _devices_under(
    rule: Rule, older: Sequence[Rule], gpus: Iterable[Gpu]
) -> list[tuple[Gpu, Instance]]:
    """Lists one device of each profile that the rule would share, whether it exists or not."""

    def instances(gpu: Gpu) -> list[Instance]:
        known = gpu.grid.by_name if gpu.grid else ()
        return [Instance(p, 0) for p in known if p in rule.profiles] if rule.profiles else [WHOLE]

    return [
        (gpu, instance)
        for gpu in gpus
        for instance in instances(gpu)
        if rule_for((*older, rule), Slice(gpu.index, instance)) is rule
    ]


def over_limit(rule: Rule, older: Sequence[Rule], gpus: Sequence[Gpu]) -> str | None:
    """What the limit on a device's shares would say against a rule that is in force."""
    refusal = _refusal(rule, older, gpus, is_limited=True)
    return refusal.message if refusal else None


def _refusal(
    rule: Rule, older: Sequence[Rule], gpus: Sequence[Gpu], is_limited: bool
) -> Refusal | None:
    refusal = _flaw(rule, older, gpus) or (_excess(rule, older, gpus) if is_limited else None)
    if refusal and refusal.reason == "TooManyShares":
        return refusal._replace(message=f"{refusal.message}; {_remedy(rule, older, gpus)}")
    return refusal


def _flaw(rule: Rule, older: Sequence[Rule], gpus: Sequence[Gpu]) -> Refusal | None:
    devices = _devices_under(rule, older, gpus)
    if not devices:
        return Refusal("Overlapped", "older policies share all that it selects")
    if len(older) >= MAX_RULES:
        return Refusal("TooManyPolicies", f"{MAX_RULES} older policies apply, which is the limit")
    for other in older:
        if other.resource_name == rule.resource_name and other.share_mib != rule.share_mib:
            message = f"policy {other.policy} offers {rule.resource_name} in another unit"
            return Refusal("ResourceConflict", message)
    for gpu, instance in devices:
        if not rule.shape(memory := memory_of(gpu, instance)):
            what = "" if instance == WHOLE else f"a {instance.profile} of "
            if not memory:
                return Refusal("NoShareFits", f"the memory of {what}GPU {gpu.index} is unknown")
            message = f"{what}GPU {gpu.index} has {memory} MiB, of which {rule.reserved_mib} are"
            return Refusal("NoShareFits", f"{message} reserved, so no share fits")
    if overlong := overlong_list((*older, rule), gpus):
        message = f"its list of {overlong[0]} would take {overlong[1] / 2**20:.1f} MiB"
        return Refusal("TooManyShares", f"{message}, and the kubelet accepts 4")
    return None


def _excess(rule: Rule, older: Sequence[Rule], gpus: Sequence[Gpu]) -> Refusal | None:
    shapes = (rule.shape(memory_of(*device)) for device in _devices_under(rule, older, gpus))
    most = max((shape.shares for shape in shapes if shape and shape.by_memory), default=0)
    if most <= MAX_MEMORY_SHARES:
        return None
    message = (
        f"a device has {most} shares of {rule.share_mib} MiB, and the limit is {MAX_MEMORY_SHARES}"
    )
    return Refusal("TooManyShares", message)


def _remedy(rule: Rule, older: Sequence[Rule], gpus: Sequence[Gpu]) -> str:
    """The nearest power of two that nothing else would be said against."""
    powers = [1 << power for power in range(MAX_MEBIBYTES.bit_length())]
    field, name = ("share_mib", "shareMiB") if rule.share_mib else ("replicas", "replicas")
    for value in powers if rule.share_mib else reversed(powers):
        other = rule.model_copy(update={field: value})
        if not (_flaw(other, older, gpus) or _excess(other, older, gpus)):
            return f"{name}: {value} fits"
    return "use another resourceName"


def _resources(node: Node, rules: Iterable[Rule]) -> tuple[str, ...]:
    """A name outlasts its policy, since the agent has yet to withdraw its shares."""
    former = sorted(node.spec.shared_resources, key=lambda name: not node.capacity.get(name))
    names = dict.fromkeys([*(rule.resource_name for rule in rules), *former])
    return tuple(sorted(list(names)[:MAX_SHARED_RESOURCES]))


class SharingIndex:
    """Does `sharing_on` for many nodes, once for all that are alike."""

    def __init__(self, policies: tuple[Sharing, ...]) -> None:
        self.policies = policies
        self._index = SelectorIndex(policies, lambda p: p.spec.node_selector.requirements)
        self._known: dict[Hashable, NodeSharing] = {}

    def selecting(self, node: Node) -> list[Sharing]:
        """Returns the policies whose node selector matches."""
        return self._index.selecting(node.labels)

    def of(self, node: Node) -> NodeSharing:
        spec, gpus = node.spec, node.status.gpus
        if not (self.policies or spec.sharing or spec.shared_resources):
            return _NOTHING_SHARED
        policies = self.selecting(node)
        key = (
            tuple([(id(p), *map(p.spec.devices.selects, gpus)) for p in policies]),
            tuple([(gpu.index, gpu.memory_mib, gpu.grid) for gpu in gpus]),
            spec.sharing,
            node.status.dra is None,
            tuple([(name, not node.capacity.get(name)) for name in spec.shared_resources]),
        )
        if (known := self._known.get(key)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            known = self._known[key] = sharing_on(node, policies)
        return known
