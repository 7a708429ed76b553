"""Which SharingPolicies apply on a node, and to which of its GPUs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from reslice.model.device_lists import overlong_list
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.limits import MAX_SHARED_RESOURCES
from reslice.model.nodes import Node
from reslice.model.selectors import selects
from reslice.model.shares import MAX_MEBIBYTES, MAX_RULES, Rule, Terms, memory_of, rule_for
from reslice.model.sharing import MAX_MEMORY_SHARES, Sharing


class Refusal(NamedTuple):
    reason: str
    message: str


class Allotment(NamedTuple):
    rules: tuple[Rule, ...]
    """For `Spec.sharing`."""
    resources: tuple[str, ...]
    """For `Spec.shared_resources`."""
    refusals: Mapping[str, Refusal]
    """By policy. The node keeps the rule that it had from it, if any."""


_NOTHING_SHARED = Allotment((), (), {})
_MOST_KINDS = 1 << 13


def allot(node: Node, policies: Iterable[Sharing]) -> Allotment:
    """The oldest first, so that adding a policy never changes a device that already has one."""
    if not node.status.gpus:
        return Allotment(node.spec.sharing, node.spec.shared_resources, {})
    rules: list[Rule] = []
    refusals = {}
    for policy in sorted(policies, key=lambda policy: (policy.created, policy.name)):
        rule = _rule(policy, node)
        if rule and (refusal := _refusal(rule, rules, node.status.gpus, policy.is_limited)):
            refusals[policy.name] = refusal
            old = next((old for old in node.spec.sharing if old.policy == policy.name), None)
            rule = None if not old or _flaw(old, rules, node.status.gpus) else old
        rules += [rule] if rule else []
    return Allotment(tuple(rules), _resources(node, rules), refusals)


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
    return rule if devices_under(rule, (), gpus) else None


def devices_under(
    rule: Rule, older: Sequence[Rule], gpus: Iterable[Gpu]
) -> list[tuple[Gpu, Instance]]:
    """One of each kind that the rule would share, whether it exists or not."""
    return [
        (gpu, instance)
        for gpu in gpus
        for instance in (WHOLE, *(Instance(p, 0) for p in (gpu.grid.by_name if gpu.grid else ())))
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
    devices = devices_under(rule, older, gpus)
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
    shapes = (rule.shape(memory_of(*device)) for device in devices_under(rule, older, gpus))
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


class Allotments:
    """Remembers `allot` for one set of policies. Most nodes are alike in all that it reads."""

    def __init__(self, policies: tuple[Sharing, ...]) -> None:
        self.policies = policies
        self._by_kind: dict[Hashable, Allotment] = {}
        self._by_node: dict[str, tuple[Node, Allotment]] = {}

    def of(self, node: Node) -> Allotment:
        if not (self.policies or node.spec.sharing or node.spec.shared_resources):
            return _NOTHING_SHARED
        known = self._by_node.get(node.name)
        if not known or known[0] is not node:
            if max(len(self._by_kind), len(self._by_node)) > _MOST_KINDS:
                self._by_kind, self._by_node = {}, {}
            if (kind := self._kind(node)) not in self._by_kind:
                self._by_kind[kind] = allot(node, self.policies)
            known = self._by_node[node.name] = node, self._by_kind[kind]
        return known[1]

    def _kind(self, node: Node) -> Hashable:
        gpus = node.status.gpus
        selected = tuple(
            selects(spec.node_selector.requirements, node.labels)
            and tuple(map(spec.devices.selects, gpus))
            for spec in (policy.spec for policy in self.policies)
        )
        return (
            selected,
            tuple([(gpu.index, gpu.memory_mib, gpu.grid) for gpu in gpus]),
            node.spec.sharing,
            tuple([(name, not node.capacity.get(name)) for name in node.spec.shared_resources]),
        )
