"""The pods that a Workload or a PodGroup will have, as demand before they exist.

Each is planned for like any waiting pod. A real pod takes the place of one, so none counts twice.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from reslice.model.limits import MAX_EXPECTED_PODS
from reslice.model.memberships import GroupId, Membership
from reslice.model.names import EXPECTED
from reslice.model.neighbours.objects import PodGroup, PodSet, Template, Together, devices_in
from reslice.model.pod_object import Container, PodSpec, Quantities, Resources, Toleration
from reslice.model.pods import Pod, pod_of

_ANYWHERE = (Toleration(operator="Exists"),)
"""Without a template nothing is known of taints. Volcano counts every node's allocatable."""


class Expected(NamedTuple):
    pod: Pod
    together: tuple[Together, ...]


def role_in(pod: Pod, group: GroupId) -> str:
    return next(it.role for it in pod.groups if it.group == group)


def uid_prefix(group: GroupId) -> str:
    """Returns what the UIDs of a group's expected pods have before their `#`."""
    return f"{EXPECTED}{group}"


def expected_pods(
    group: PodGroup, made: Sequence[Pod], priorities: Mapping[str, int]
) -> Iterator[Expected]:
    """Yields those that ask for extended resources, less the pods that have been `made`."""
    pod_sets = group.pod_sets or _dividing(group, made)
    firsts = [_first_of(group, pod_set, priorities) for pod_set in pod_sets]
    taken = _taken(group.id, pod_sets, firsts, made if group.pod_sets else ())
    # An admitted group gets new UIDs, and so a new reservation that has its full time.
    stage, numbers = "admitted" if group.is_admitted else "pending", Counter[str]()
    for at, (pod_set, first) in enumerate(zip(pod_sets, firsts, strict=True)):
        role, start = pod_set.role, numbers[pod_set.role]
        numbers[role] += pod_set.size
        if devices_in(first.requests):
            for number in range(start + taken[at], numbers[role]):
                label, together = f"{role}-{number}".lstrip("-"), pod_set.together
                if pod_set.part:
                    key, size = pod_set.part
                    together += (Together(f"{role}-{number // size}", key),)
                name, uid = f"{first.name}[{label}]", f"{first.uid}#{stage}-{label}"
                yield Expected(replace(first, name=name, uid=uid), together)


def _first_of(group: PodGroup, pod_set: PodSet, priorities: Mapping[str, int]) -> Pod:
    spec = pod_set.template.spec
    spec = structs.replace(
        spec,
        node_selector={**(spec.node_selector or {}), **pod_set.node_selector},
        tolerations=(*(spec.tolerations or ()), *pod_set.tolerations),
        priority=priorities.get(spec.priority_class_name or group.priority_class, 0),
        node_name=None,
        scheduling_gates=None,
    )
    pod = pod_of(pod_set.template.pod(group.id.name, group.id.namespace, spec))
    return replace(
        pod,
        uid=uid_prefix(group.id),
        created=group.created,
        unschedulable=True,
        may_preempt=False,
        claims=tuple(name for name in pod.claims if name not in pod.ephemeral_claims),
        ephemeral_claims=(),
        groups=(Membership(group.id, pod_set.role),),
        is_expected=True,
    )


def _taken(
    group: GroupId, pod_sets: Sequence[PodSet], firsts: Sequence[Pod], made: Sequence[Pod]
) -> Counter[int]:
    """Counts the pods of each set that exist. A role has a set for each domain that it is given."""
    taken = Counter[int]()
    by_role: dict[str, list[int]] = {}
    for at, pod_set in enumerate(pod_sets):
        by_role.setdefault(pod_set.role, []).append(at)
    by_place = {
        (pod_sets[at].role, it.constraints.node_selector): at for at, it in enumerate(firsts)
    }
    for pod in made:
        role = role_in(pod, group)
        same_place = by_place.get((role, pod.constraints.node_selector))
        alike = by_role.get(role) or (a for a, it in enumerate(firsts) if it.slices == pod.slices)
        for at in (*([] if same_place is None else [same_place]), *alike):
            if taken[at] < pod_sets[at].size:
                taken[at] += 1
                break
    return taken


def _dividing(group: PodGroup, made: Sequence[Pod]) -> list[PodSet]:
    """Deals what is left of the group's total out to the pods that are missing."""
    left = Counter(group.total)
    for pod in made:
        left -= Counter(pod.requests)
    devices = left.total()
    # Spark counts only its driver as a member, and all of its executors in the total.
    size = min(group.size - len(made) if group.size > max(len(made), 1) else devices, devices)
    size = min(size, MAX_EXPECTED_PODS)
    shares: list[Quantities] = [{} for _ in range(size)]
    turn = 0
    for name, amount in sorted(left.items()) if size else ():
        each, rest = divmod(amount, size)
        for at, share in enumerate(shares):
            share[name] = each + ((at - turn) % size < rest)
        turn += rest
    return [
        PodSet("", _asking(dict(requests)), count, tolerations=_ANYWHERE)
        for requests, count in Counter(tuple(share.items()) for share in shares).items()
    ]


def _asking(requests: Quantities) -> Template:
    return Template(spec=PodSpec([Container(resources=Resources(requests))]))
