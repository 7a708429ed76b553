"""Finds the one object that makes every plan fail, and plans without it for a while.

Such a failure is a bug in planning. A restart would not help, nor would the standby: both would
meet the same object. So plans are tried on parts of the snapshot, and their results thrown away.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace

from reslice.kube.timing import Retry
from reslice.model.backoff import Backoff
from reslice.model.neighbours import Neighbour
from reslice.model.neighbours.dra import DraObject
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.selectors import selects
from reslice.model.sharing import Sharing
from reslice.planning.nodes.ownership import claimants, indexed
from reslice.planning.snapshot import Pods, Snapshot

READMITTING = Backoff(first=30, factor=4, cap=600)
"""The failure may have needed a second object too, which is gone by now."""
MOST_SEARCHES = 8
"""If so many objects were not enough, the cause is likely something that they have in common."""

Object = Policy | Sharing | Node | Neighbour | Pod
Trial = Callable[[Snapshot], Awaitable[bool]]
"""Tells whether a plan for the snapshot succeeds."""

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class LeftOut:
    culprit: Object
    cause: str
    retry: Retry


class Quarantine:
    def __init__(self) -> None:
        self._entries: dict[tuple[type, str], LeftOut] = {}

    def admit(self, snapshot: Snapshot) -> tuple[Snapshot, list[LeftOut]]:
        """Returns the snapshot without the objects that are left out for now, and their entries."""
        forgotten = time.monotonic() - READMITTING.cap
        self._entries = {k: e for k, e in self._entries.items() if e.retry.not_before > forgotten}
        in_force = {key: entry for key, entry in self._entries.items() if entry.retry.seconds_left}
        if not in_force:
            return snapshot, []
        left_out = []

        def is_admitted(present: Object) -> bool:
            entry = in_force.get(_key(present))
            if entry is None or _is_new_case(entry.culprit, present):
                return True
            left_out.append(entry)
            return False

        pods = Pods.of(snapshot.pods)
        hosts = {e.culprit.node for e in in_force.values() if isinstance(e.culprit, Pod)}
        thinned = {n: tuple(filter(is_admitted, on)) for n, on in pods.bound.items() if n in hosts}
        admitted = replace(
            snapshot,
            policies=tuple(filter(is_admitted, snapshot.policies)),
            sharing=tuple(filter(is_admitted, snapshot.sharing)),
            nodes=tuple(filter(is_admitted, snapshot.nodes)),
            neighbours=tuple(filter(is_admitted, snapshot.neighbours)),
            dra=tuple(filter(is_admitted, snapshot.dra)),
            pods=Pods({**pods.bound, **thinned}, tuple(filter(is_admitted, pods.unbound))),
        )
        return _without_nodes_of_missing_policies(admitted, snapshot), left_out

    async def search(
        self, failed: Snapshot, last_good: Snapshot | None, cause: str, succeeds: Trial
    ) -> bool:
        """Returns whether something more is left out now."""
        culprits = await _Search(failed, last_good, succeeds).culprits()
        for culprit in culprits:
            known = self._entries.get(_key(culprit))
            retry = known.retry if known else Retry(READMITTING)
            self._entries[_key(culprit)] = LeftOut(culprit, cause, retry)
            name = culprit.key if isinstance(culprit, Pod) else culprit.name
            words = type(culprit).__name__, name, retry.fail()
            _log.error("Plans fail with %s %s, so it is left out for %g s", *words)
        return bool(culprits)


def _without_nodes_of_missing_policies(admitted: Snapshot, whole: Snapshot) -> Snapshot:
    """Leaves out the nodes of each policy that is left out, so that their specs stay as they are.

    A plan would take the policy for deleted. It would end the sharing on those nodes, or hand them
    to a younger policy, which may carve and evict where this one forbids it.
    """
    partitioning = {p.name for p in whole.policies} - {p.name for p in admitted.policies}
    sharing = {p.name for p in whole.sharing} - {p.name for p in admitted.sharing}
    if not (partitioning or sharing):
        return admitted
    admitted = replace(admitted, has_all_sharing=not sharing)
    index = indexed(whole.policies)

    def is_affected(node: Node) -> bool:
        policies = claimants(node, index.selecting(node.labels))
        if policies and policies[0].name in partitioning:
            return True
        return any(rule.policy in sharing for rule in node.spec.sharing)

    return replace(admitted, nodes=tuple(n for n in admitted.nodes if not is_affected(n)))


def _key(subject: Object) -> tuple[type, str]:
    return type(subject), subject.uid if isinstance(subject, Pod | Node) else subject.name


def _is_new_case(culprit: Object, present: Object) -> bool:
    """Whether a policy was edited, or a pod bound. Other changes are too frequent to try each."""
    if isinstance(culprit, Pod) and isinstance(present, Pod):
        return culprit.node != present.node
    return isinstance(culprit, Policy | Sharing | Neighbour) and culprit != present


class _Search:
    """Bisects a list of the objects for the first one with which the plan fails.

    A failure often takes a policy, a node and a pod together. The last of them in the list gets
    the blame, so the list ends with what is least missed: waiting pods. Within each kind, it ends
    with what has changed since the last good plan. One new pod is thus found with a few plans.
    """

    def __init__(self, failed: Snapshot, last_good: Snapshot | None, succeeds: Trial) -> None:
        self._failed = failed
        self._last_good = last_good
        self._trial = succeeds
        # `last_good` keeps its objects alive, so no other can have their identity.
        self._unchanged = set(map(id, _objects(last_good))) if last_good else set()

    async def culprits(self) -> list[Object]:
        """Empty if the plan succeeds this time, or fails even without any object."""
        everything = _objects(self._failed)
        if await self._succeeds(everything) or not await self._succeeds([]):
            return []
        found: list[Object] = []
        rest = everything
        for _ in range(MOST_SEARCHES):
            culprit = await self._first_bad(rest)
            # One workload may have a thousand replicas. The second one speaks for them all.
            is_second = any(_are_replicas(culprit, earlier) for earlier in found)
            found += [o for o in rest if _are_replicas(culprit, o)] if is_second else [culprit]
            rest = _without(everything, found)
            if await self._succeeds(rest):
                return found
        for kind in Node, Policy, Sharing:
            suspect = await self._first_bad(everything, last=kind)
            rest = _without(everything, [suspect])
            if self._explains(suspect, found) and await self._succeeds(rest):
                return [suspect]
        return found

    def _explains(self, suspect: Object, found: Sequence[Object]) -> bool:
        """Without its only node or policy a plan succeeds too, but serves nobody."""
        nodes = self._failed.nodes
        if isinstance(suspect, Pod | Neighbour):
            return False
        if isinstance(suspect, Node):
            return len(nodes) > 1 and all(isinstance(culprit, Pod) for culprit in found)
        if good := self._last_good:
            return suspect not in (*good.policies, *good.sharing)
        selected = [n for n in nodes if selects(suspect.spec.node_selector.requirements, n.labels)]
        return selected[: len(found)] == found  # Not one of its nodes has passed.

    async def _first_bad(self, objects: Sequence[Object], last: type | None = None) -> Object:
        groups: dict[tuple[bool, int, bool], list[Object]] = {}
        for each in objects:
            rank = type(each) is last, _dispensability(each), id(each) not in self._unchanged
            groups.setdefault(rank, []).append(each)
        ordered = [each for rank in sorted(groups) for each in groups[rank]]
        # The plan succeeds with the first `good` objects, and fails with the first `bad` ones.
        good = bad = len(ordered)
        for rank in sorted(groups, reverse=True):
            good, bad = good - len(groups[rank]), good
            if not good or await self._succeeds(ordered[:good]):
                break
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if await self._succeeds(ordered[:middle]) else (good, middle)
        return ordered[good]

    async def _succeeds(self, objects: Collection[Object]) -> bool:
        neighbours = [each for each in objects if isinstance(each, Neighbour)]
        part = replace(
            self._failed,
            policies=tuple(each for each in objects if isinstance(each, Policy)),
            sharing=tuple(each for each in objects if isinstance(each, Sharing)),
            nodes=tuple(each for each in objects if isinstance(each, Node)),
            neighbours=tuple(it for it in neighbours if not isinstance(it, DraObject)),
            dra=tuple(it for it in neighbours if isinstance(it, DraObject)),
            pods=Pods.of(each for each in objects if isinstance(each, Pod)),
        )
        return await self._trial(part)


def _objects(snapshot: Snapshot) -> list[Object]:
    return [
        *snapshot.policies,
        *snapshot.sharing,
        *snapshot.nodes,
        *snapshot.neighbours,
        *snapshot.dra,
        *snapshot.pods,
    ]


def _without(objects: Sequence[Object], unwanted: Sequence[Object]) -> list[Object]:
    identities = set(map(id, unwanted))
    return [each for each in objects if id(each) not in identities]


def _dispensability(subject: Object) -> int:
    if isinstance(subject, Pod):
        return 3 if subject.node else 4
    if isinstance(subject, Neighbour):
        return 5
    return (Policy, Sharing, Node).index(type(subject))


def _are_replicas(one: Object, other: Object) -> bool:
    def traits(pod: Pod) -> tuple[object, ...]:
        return pod.namespace, pod.node is None, pod.requests, pod.constraints, pod.labels

    return isinstance(one, Pod) and isinstance(other, Pod) and traits(one) == traits(other)
