"""Which pod has each ReadWriteOncePod claim. No other can be scheduled meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from reslice.model.pods import Pod
from reslice.model.storage import VolumeClaim
from reslice.planning.filters.neighbours import is_bound

_Key = tuple[str, str]
"""A claim's namespace and name."""


class ExclusiveClaims:
    def __init__(self, claims: Iterable[VolumeClaim], pods: Iterable[Pod]) -> None:
        self._keys = {(claim.namespace, claim.name) for claim in claims if claim.is_exclusive}
        self._holders: defaultdict[_Key, dict[str, Pod]] = defaultdict(dict)
        """By UID, the bound pods, and the waiting ones that have been given a place."""
        self._users: Counter[_Key] = Counter()
        for pod in pods if self._keys else ():
            if pod.claims and (is_bound(pod) or pod.waits_for_slices):
                self._users.update(self._keys_of(pod))
                if pod.node:
                    self.take(pod)

    def take(self, pod: Pod) -> None:
        for key in self._keys_of(pod):
            self._holders[key][pod.uid] = pod

    def is_contested(self, pod: Pod) -> bool:
        """Whether another pod has or wants one of the pod's claims."""
        return any(self._users[key] > 1 for key in self._keys_of(pod))

    def holders(self, pod: Pod) -> list[tuple[str, Pod]]:
        """The other pods that have its claims, each after the claim's name."""
        return [
            (name, holder)
            for namespace, name in self._keys_of(pod)
            for holder in self._holders[namespace, name].values()
            if holder.uid != pod.uid
        ]

    def _keys_of(self, pod: Pod) -> list[_Key]:
        """The scheduler leaves the claims of ephemeral volumes out of this check."""
        if not self._keys:
            return []
        names = (name for name in dict.fromkeys(pod.claims) if name not in pod.ephemeral_claims)
        return [key for name in names if (key := (pod.namespace, name)) in self._keys]


def may_preempt(pod: Pod, holder: Pod) -> bool:
    """Whether the scheduler would evict the holder of a claim, once the pod fits on that node."""
    return bool(holder.node) and pod.may_preempt and holder.priority < pod.priority
