"""The groups of coscheduling, KAI and Kubernetes itself. Their pods exist from the start."""

from collections.abc import Iterator

from reslice.model.memberships import System
from reslice.model.neighbours.objects import Count, Fields, Lookup, Neighbour, PodGroup


class _Minimum(Fields, frozen=True):
    name: str = ""
    min_member: Count = 0


class _Progress(Fields, frozen=True):
    succeeded: Count = 0


class CoschedulingGroup(Neighbour, frozen=True):
    spec: _Minimum = _Minimum()
    status: _Progress = _Progress()

    def groups(self, others: Lookup, now: float) -> Iterator[PodGroup]:
        yield self.group(System.COSCHEDULING, self.spec.min_member - self.status.succeeded)


class _SubGroup(_Minimum, frozen=True):
    parent: str | None = None


class _KaiSpec(_Minimum, frozen=True):
    sub_groups: tuple[_SubGroup, ...] = ()


class KaiGroup(Neighbour, frozen=True):
    spec: _KaiSpec = _KaiSpec()

    def groups(self, others: Lookup, now: float) -> Iterator[PodGroup]:
        """Only a subgroup without subgroups of its own has pods."""
        parents = {it.parent for it in self.spec.sub_groups}
        roles = {it.name: it.min_member for it in self.spec.sub_groups if it.name not in parents}
        size = sum(roles.values()) or self.spec.min_member
        yield self.group(System.KAI, size)._replace(roles=roles)


class _Gang(Fields, frozen=True):
    min_count: Count = 0


class _Policy(Fields, frozen=True):
    gang: _Gang = _Gang()


class _NamedPolicy(Fields, frozen=True):
    name: str
    policy: _Policy = _Policy()


class _WorkloadSpec(Fields, frozen=True):
    pod_groups: tuple[_NamedPolicy, ...] = ()


class KubernetesWorkload(Neighbour, frozen=True):
    """Kubernetes 1.35 lists the groups here."""

    spec: _WorkloadSpec = _WorkloadSpec()

    def groups(self, others: Lookup, now: float) -> Iterator[PodGroup]:
        for each in self.spec.pod_groups:
            name = f"{self.metadata.name}/{each.name}"
            yield self.group(System.KUBERNETES, each.policy.gang.min_count, name)


class _PodGroupSpec(Fields, frozen=True):
    scheduling_policy: _Policy = _Policy()


class KubernetesGroup(Neighbour, frozen=True):
    """From Kubernetes 1.36."""

    spec: _PodGroupSpec = _PodGroupSpec()

    def groups(self, others: Lookup, now: float) -> Iterator[PodGroup]:
        yield self.group(System.KUBERNETES, self.spec.scheduling_policy.gang.min_count)
