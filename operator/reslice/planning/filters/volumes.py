"""Where a pod can mount its claims: VolumeBinding, VolumeZone and VolumeRestrictions.

A kind of object that was not read rules nothing out.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from reslice.model.pods import Pod
from reslice.model.selectors import NodeTerm, Selector
from reslice.model.storage import ZONE_LABELS, StorageClass, Volume, VolumeClaim
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.filters.changes import EMPTY, Changes, PodChanges, Table, changes, recounted
from reslice.planning.filters.nodesets import NodeSets, Rejection, saying
from reslice.planning.snapshot import Snapshot

_K = TypeVar("_K")
_T = TypeVar("_T")
_ClaimKey = tuple[str, str]
"""A claim's namespace and name."""
_CLAIM_KEY: Callable[[VolumeClaim], _ClaimKey] = attrgetter("namespace", "name")
_NAME: Callable[[Volume], str] = attrgetter("name")

# No claim is named, so that the replicas of a StatefulSet can share one verdict.
_NO_AFFINITY = saying("does not match the node affinity of one of the pod's volumes")
_OTHER_ZONE = saying("is outside the zone of one of the pod's volumes")


class _Listed(NamedTuple):
    """As the snapshot has them."""

    claims: Sequence[VolumeClaim] | None = ()
    volumes: Sequence[Volume] | None = ()
    classes: Sequence[StorageClass] | None = None


class Storage(NamedTuple):
    """Claims, volumes and classes by name, and who uses each claim. It lasts from plan to plan."""

    listed: _Listed = _Listed()
    claims: Mapping[_ClaimKey, VolumeClaim] = EMPTY
    volumes: Mapping[str, Volume] = EMPTY
    classes: Mapping[str, StorageClass] = EMPTY
    exclusive: frozenset[_ClaimKey] = frozenset()
    """The claims that are ReadWriteOncePod."""
    users: Table[_ClaimKey, tuple[str, str]] = EMPTY
    """Each pod's node, or "" while it waits, and its UID. Empty unless a claim is exclusive."""

    def updated(self, snapshot: Snapshot, pods: PodChanges) -> tuple["Storage", Sequence[Pod]]:
        """Also returns the waiting pods that may now be judged differently."""
        old, new = self.listed, (snapshot.claims, snapshot.volumes, snapshot.storage_classes)
        if old == new and not self.exclusive:
            return self, ()
        listed = _Listed(*new)
        claims, claim_keys = _reindexed(self.claims, old.claims, listed.claims, _CLAIM_KEY)
        volumes, volume_names = _reindexed(self.volumes, old.volumes, listed.volumes, _NAME)
        classes = {each.name: each for each in listed.classes or ()}
        exclusive = self.exclusive
        if claim_keys:
            modified = (key for key in claim_keys if key in claims and claims[key].is_exclusive)
            exclusive = (exclusive - claim_keys).union(modified)
        users: Table[_ClaimKey, tuple[str, str]] = {}
        if exclusive:
            since = pods if self.exclusive else pods.from_nothing()
            steps = [*_user_steps(since.bound), *_user_steps(since.waiting)]
            users = recounted(self.users, steps)
            claim_keys |= {key for key, _, _ in steps if key in exclusive}
        storage = Storage(listed, claims, volumes, classes, exclusive, users)

        was_read = [kind is None for kind in old] == [kind is None for kind in new]
        if not was_read or classes != self.classes:
            return storage, [pod for pod in pods.now.waiting if pod.claims]
        if volume_names:
            claim_keys |= {key for key, claim in claims.items() if claim.volume in volume_names}
        return storage, _mounting(claim_keys, pods.now.waiting)


def _reindexed(
    index: Mapping[_K, _T],
    old: Sequence[_T] | None,
    new: Sequence[_T] | None,
    key: Callable[[_T], _K],
) -> tuple[Mapping[_K, _T], set[_K]]:
    """The index of `new`, given that of `old`, and the keys that have changed."""
    if old == new:
        return index, set()
    removed, added = changes(old or (), new or ())
    updated, keys = dict(index), set(map(key, removed))
    for gone in keys:
        updated.pop(gone, None)
    updated.update(zip(map(key, added), added, strict=True))
    if len(updated) != len(new or ()):  # Saved files may list an object twice. The last counts.
        updated = {key(each): each for each in new or ()}
    return updated, keys.union(map(key, added))


def _user_steps(pods: Changes[Pod]) -> Iterator[tuple[_ClaimKey, tuple[str, str], int]]:
    for pod, sign in pods.signed():
        if pod.claims:
            for key in _restricted_claims(pod):
                yield key, (pod.node or "", pod.uid), sign


def _restricted_claims(pod: Pod) -> list[_ClaimKey]:
    """The scheduler leaves the claims of ephemeral volumes out of its ReadWriteOncePod check."""
    ephemeral = set(pod.ephemeral_claims)
    return [(pod.namespace, name) for name in dict.fromkeys(pod.claims) if name not in ephemeral]


def _mounting(claims: set[_ClaimKey], pods: Sequence[Pod]) -> list[Pod]:
    """The pods that mount any of the claims, and perhaps a namesake in another namespace."""
    names = {name for _, name in claims}
    return [pod for pod in pods if not names.isdisjoint(pod.claims)] if names else []


class VolumeBinding:
    """Whether a pod's claims are ready, and from which nodes their volumes can be reached."""

    def __init__(self, candidates: NodeSets, storage: Storage) -> None:
        self._candidates, self._storage = candidates, storage
        self._by_topology: dict[tuple[tuple[NodeTerm, ...] | None, Selector], list[Rejection]] = {}

    def problem(self, pod: Pod) -> str | None:
        """The claim that keeps the pod off every node, and why, as "claim data, which ..."."""
        ephemeral = set(pod.ephemeral_claims)
        for name in pod.claims if self._storage.listed.claims is not None else ():
            if problem := self._problem_of(pod, name, name in ephemeral):
                return f"claim {name}, which {problem}"
        return None

    def _problem_of(self, pod: Pod, name: str, is_ephemeral: bool) -> str | None:
        storage = self._storage
        claim = storage.claims.get((pod.namespace, name))
        if claim is None:
            return (
                "has yet to be made for its ephemeral volume" if is_ephemeral else "does not exist"
            )
        if claim.problem:
            return claim.problem
        if is_ephemeral and claim.owner != pod.uid:
            return "was not made for this pod's ephemeral volume"
        knows_volumes = storage.listed.volumes is not None
        if claim.volume and knows_volumes and claim.volume not in storage.volumes:
            return f"is bound to the missing volume {claim.volume}"
        if claim.pending_class and storage.listed.classes is not None:
            if not (its_class := storage.classes.get(claim.pending_class)):
                return f"is not bound, and names the missing StorageClass {claim.pending_class}"
            return None if its_class.waits_for_pod else "is not bound"
        return None

    def rejections(self, pod: Pod) -> Iterator[Rejection]:
        for name in pod.claims:
            claim = self._storage.claims.get((pod.namespace, name))
            if claim and (volume := self._storage.volumes.get(claim.volume or "")):
                topology = volume.node_affinity, volume.zones
                found = self._by_topology.get(topology)
                if found is None:
                    found = self._by_topology[topology] = list(self._out_of_reach(volume))
                yield from found

    def _out_of_reach(self, volume: Volume) -> Iterator[Rejection]:
        if volume.node_affinity is not None and (nodes := self._unmatched(volume.node_affinity)):
            yield Rejection("volume", nodes, _NO_AFFINITY)
        if volume.zones and (nodes := self._outside(volume.zones)):
            yield Rejection("volume", nodes, _OTHER_ZONE)

    def _unmatched(self, terms: tuple[NodeTerm, ...]) -> int:
        # The scheduler gives this check only the node's labels, so `matchFields` always holds.
        nodes = self._candidates
        return nodes.all ^ union(nodes.selected(term.labels) for term in terms if any(term))

    def _outside(self, zones: Selector) -> int:
        nodes, inside = self._candidates, self._candidates.all
        for zone in zones:
            stand_in = nodes.meeting(zone._replace(key=ZONE_LABELS[zone.key]))
            inside &= nodes.meeting(zone) | stand_in & ~nodes.having(zone.key)
        # A node with no zone label at all counts as being in every zone.
        return union(map(nodes.having, ZONE_LABELS)) & ~inside


class VolumeRestrictions:
    """Which pod has each ReadWriteOncePod claim during one plan. No other can be scheduled."""

    def __init__(
        self, candidates: NodeSets, storage: Storage, bound: Mapping[str, Sequence[Pod]]
    ) -> None:
        self._candidates, self._storage, self._bound = candidates, storage, bound
        self._assumed: dict[_ClaimKey, dict[str, Pod]] = {}
        """By UID, the waiting pods that have been given a place."""

    def _exclusive_claims(self, pod: Pod) -> list[_ClaimKey]:
        exclusive = self._storage.exclusive
        return [key for key in _restricted_claims(pod) if key in exclusive] if exclusive else []

    def is_contested(self, pod: Pod) -> bool:
        """Whether another pod has or wants one of the pod's claims."""
        return any(len(self._storage.users.get(key, ())) > 1 for key in self._exclusive_claims(pod))

    def assume(self, pod: Pod) -> None:
        for key in self._exclusive_claims(pod):
            self._assumed.setdefault(key, {})[pod.uid] = pod

    def forget(self, pod: Pod) -> None:
        for key in self._exclusive_claims(pod):
            self._assumed.get(key, {}).pop(pod.uid, None)

    def holders(self, pod: Pod) -> list[tuple[str, Pod]]:
        """The other pods that have the pod's claims, each after the claim's name."""
        return [
            (key[1], holder)
            for key in self._exclusive_claims(pod)
            for holder in (*self._bound_holders(key), *self._assumed.get(key, {}).values())
            if holder.uid != pod.uid
        ]

    def _bound_holders(self, key: _ClaimKey) -> Iterator[Pod]:
        if users := self._storage.users.get(key):
            for node, uid in users.derived("bound", lambda: sorted(u for u in users if u[0])):
                yield next(pod for pod in self._bound[node] if pod.uid == uid)

    def problem(self, pod: Pod) -> str | None:
        """A claim whose holder the scheduler would not preempt, as "claim data, which ..."."""
        for name, holder in self.holders(pod):
            if not (holder.node and pod.may_preempt and holder.priority < pod.priority):
                return _in_use(name, holder)
        return None

    def rejections(self, pod: Pod) -> Iterator[Rejection]:
        # The scheduler preempts only on the node that the pod gets, and only if its slices exist.
        for name, holder in self.holders(pod):
            yield cannot_mount(_in_use(name, holder), ~self._candidates.named(holder.node or ""))


def _in_use(claim: str, holder: Pod) -> str:
    use = "in use by" if holder.node else "about to be used by"
    return f"claim {claim}, which is ReadWriteOncePod and {use} pod {holder.name}"


def cannot_mount(claim: str, nodes: NodeMask) -> Rejection:
    return Rejection("volume", nodes, saying(f"cannot mount the pod's {claim}"))
