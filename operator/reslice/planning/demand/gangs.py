"""Gangs as demand: which waiting pods must be placed at once, and which are yet to be made."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reslice.model.limits import MAX_ALL_EXPECTED_PODS
from reslice.model.memberships import GroupId, Membership, System
from reslice.model.neighbours import Neighbours, PodGroup
from reslice.model.neighbours.objects import Together
from reslice.model.pods import Pod
from reslice.model.selectors import selects
from reslice.planning.demand import Gang
from reslice.planning.demand.expected import Expected, expected_pods, role_in
from reslice.planning.filters.changes import changed_keys
from reslice.planning.gpus.fitting import compute_of
from reslice.planning.sharing.requests import wanted_by

GATHERING_SECONDS = 60
"""For the rest of a gang to be made, from its newest pod."""

_Key = tuple[GroupId, str]
"""A group, and its replica."""


class Gangs(NamedTuple):
    all: Sequence[Gang] = ()
    covered: Sequence[Pod] = ()
    """The pods for which a placeholder of YuniKorn asks, so that they are no demand."""
    pending: Mapping[_Key, Sequence[Pod]] = {}
    """Every unbound pod that is in a group, whether or not that is a gang."""


class _Inputs(NamedTuple):
    group: PodGroup
    pending: Sequence[Pod]
    bound: Sequence[Pod]
    expects_pods: bool
    is_gathering: bool
    shared: Set[str]
    priorities: Mapping[str, int]


class GangCache:
    """A gang stays the very same object, with the same expected pods, until its inputs change."""

    def __init__(self) -> None:
        self._known: dict[_Key, tuple[_Inputs, Gang | None]] = {}
        self._bound: Mapping[str, Sequence[Pod]] = {}
        self._members: dict[_Key, dict[str, Pod]] = {}
        """The bound pods of each group, by UID."""

    def gangs(
        self,
        neighbours: Neighbours,
        pending: Sequence[Pod],
        bound: Mapping[str, Sequence[Pod]],
        shared: Set[str],
        now: float,
    ) -> Gangs:
        """`pending` are the unbound pods that are in a group."""
        by_group: dict[_Key, list[Pod]] = {}
        for pod in pending:
            for membership in pod.groups:
                by_group.setdefault(_key(membership), []).append(pod)
        expecting = _expecting(neighbours.expecting, now)
        known, self._known, covered = self._known, {}, list[Pod]()
        if by_group or expecting:
            self._follow(bound)
        for key in sorted({*by_group, *expecting}):
            waiting, running = by_group.get(key, []), list(self._members.get(key, {}).values())
            if key[0].system is System.YUNIKORN:
                covered += _covered(key[0], waiting, running)
                waiting = [pod for pod in waiting if _is_placeholder(pod)]
            group = neighbours.groups.get(key[0])
            # A pod that is past Kueue's gate has been admitted, whatever its Workload still says.
            if not group or (key[0].system is System.KUEUE and (group.refusal or not group.size)):
                group = _as_stated(key[0], waiting)
            if not group:
                continue
            if group.size <= 1 and key not in expecting and not group.refusal:
                continue
            is_gathering = any(now < pod.created + GATHERING_SECONDS for pod in waiting)
            rest = key in expecting, is_gathering, shared, neighbours.priorities
            inputs = _Inputs(group, waiting, running, *rest)
            old, gang = known.get(key) or (None, None)
            self._known[key] = inputs, gang if inputs == old else _gang(inputs)
        return Gangs([gang for _, gang in self._known.values() if gang], covered, by_group)

    def _follow(self, bound: Mapping[str, Sequence[Pod]]) -> None:
        members, changed = self._members, changed_keys(self._bound, bound)
        for key, pod in _in_groups(self._bound, changed):
            members[key].pop(pod.uid, None)
            if not members[key]:
                del members[key]
        for key, pod in _in_groups(bound, changed):
            members.setdefault(key, {})[pod.uid] = pod
        self._bound = bound


def _key(membership: Membership) -> _Key:
    return membership.group, membership.replica


def _in_groups(
    bound: Mapping[str, Sequence[Pod]], nodes: Sequence[str]
) -> Iterator[tuple[_Key, Pod]]:
    for pod in [pod for node in nodes for pod in bound.get(node, ()) if pod.groups]:
        yield from ((_key(it), pod) for it in pod.groups if not pod.finished)


def _expecting(groups: Sequence[PodGroup], now: float) -> dict[_Key, None]:
    """Returns the groups that are carved ahead for. Past the limit, the largest are left out."""
    queued = [it for it in groups if it.id.system is System.KUEUE and now < it.expects_until]
    # Volcano gets its turn with a job only after Kueue, whose Workload has the same pods.
    owners = {group.owner for group in queued if group.owner}
    others = (it for it in groups if it.id.system is not System.KUEUE and it.owner not in owners)
    chosen, count = dict[_Key, None](), 0
    for group in sorted((*queued, *others), key=lambda group: group.most_expected):
        if group.expects_pods and not group.refusal:
            count += group.most_expected
            chosen |= {(group.id, ""): None} if count <= MAX_ALL_EXPECTED_PODS else {}
    return chosen


def _as_stated(group: GroupId, pods: Sequence[Pod]) -> PodGroup | None:
    sizes = [it.size for pod in pods for it in pod.groups if it.group == group]
    size = max(sizes, default=0) or (len(pods) if group.system is System.YUNIKORN else 0)
    return PodGroup(group, size) if size else None


def _is_placeholder(pod: Pod) -> bool:
    return any(membership.is_placeholder for membership in pod.groups)


def _covered(group: GroupId, pending: Sequence[Pod], bound: Sequence[Pod]) -> Iterator[Pod]:
    spare = Counter(role_in(pod, group) for pod in (*pending, *bound) if _is_placeholder(pod))
    for pod in sorted(pending, key=_age):
        if not _is_placeholder(pod) and spare[role := role_in(pod, group)]:
            spare[role] -= 1
            yield pod


def _age(pod: Pod) -> tuple[float, str]:
    return pod.created, pod.key


def _gang(inputs: _Inputs) -> Gang | None:
    """Returns None where the pods are ordinary ones."""
    group, pending = inputs.group, sorted(inputs.pending, key=_age)
    bound = [pod for pod in inputs.bound if not pod.terminating]
    expected = list(_expected(inputs, [*bound, *pending])) if inputs.expects_pods else []
    # A pod that is in two groups belongs to its scheduler's gang.
    own = [pod for pod in pending if pod.groups[0].group == group.id]
    asking = [pod for pod in own if not pod.over_limit and wanted_by(pod, inputs.shared)]
    keys = {pod.uid for pod in asking}
    present = [*bound, *(pod for pod in pending if pod.uid not in keys)]
    chosen = _minimum(group, [*present, *(it.pod for it in expected)], asking)
    missing = 0 if expected else max(group.size - len(bound) - len(pending), 0)
    # Kueue's pods are bound one by one, and one that has finished is not seen here.
    is_kueues = group.id.system is System.KUEUE
    if (is_kueues and not _as_stated(group.id, pending)) or (
        not inputs.is_gathering and (bound or is_kueues)
    ):
        missing = 0
    if not (expected or (chosen and (len(chosen) > 1 or missing or group.refusal))):
        return None
    pods = [*(it.pod for it in expected), *chosen]
    together = {it.pod.uid: it.together for it in expected} | {pod.uid: () for pod in chosen}
    pods.sort(key=lambda pod: -compute_of(pod.slices))
    if expected or any(pod.constraints.affinity for pod in pods):
        together = {pod.uid: (*together[pod.uid], *_affinities(pod)) for pod in pods}
        pods.sort(key=lambda pod: (_follows_others(pod), together[pod.uid]))
    extras = tuple(pod for pod in asking if pod.uid not in together)
    newest = max((pod.created for pod in pending), default=0)
    until = newest + GATHERING_SECONDS if missing and inputs.is_gathering else 0
    return Gang(group, tuple(pods), together, extras, len(bound), missing, until)


def _expected(inputs: _Inputs, made: Sequence[Pod]) -> Iterator[Expected]:
    for pod, together in expected_pods(inputs.group, made, inputs.priorities):
        if not pod.over_limit and (wanted := wanted_by(pod, inputs.shared)):
            yield Expected(pod if wanted == pod.slices else replace(pod, slices=wanted), together)


def _minimum(group: PodGroup, present: Sequence[Pod], asking: Sequence[Pod]) -> list[Pod]:
    """Returns the oldest pods that make up the minimum of each role, and of the group."""
    # If the roles need more than the group, Volcano goes by the group's minimum alone.
    if not 0 < sum(group.roles.values()) <= group.size:
        return [*asking[: max(group.size - len(present), 0)]]
    lacking = Counter(group.roles) - Counter(role_in(pod, group.id) for pod in present)
    needed, others = list[Pod](), list[Pod]()
    for pod in asking:
        role = role_in(pod, group.id)
        (needed if lacking[role] > 0 else others).append(pod)
        lacking[role] -= 1
    return needed + others[: max(group.size - len(present) - len(needed), 0)]


def _affinities(pod: Pod) -> Iterator[Together]:
    """The first pod of a group that wants to be together chooses the domain for all."""
    for peers, key in pod.constraints.affinity:
        if selects(peers.selector, pod.labels):
            yield Together(str(peers), key)


def _follows_others(pod: Pod) -> bool:
    return any(not selects(term.peers.selector, pod.labels) for term in pod.constraints.affinity)
