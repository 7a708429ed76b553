"""The topology that a Kueue Workload asks for, and the one that it is given."""

from collections.abc import Iterator

from reslice.model.limits import MAX_EXPECTED_PODS
from reslice.model.neighbours.objects import Count, Fields
from reslice.model.pod_object import Labels


class TopologyRequest(Fields, frozen=True):
    required: str | None = None
    pod_set_group_name: str | None = None
    pod_set_slice_required_topology: str | None = None
    pod_set_slice_size: Count | None = None

    @property
    def part(self) -> tuple[str, int] | None:
        key, size = self.pod_set_slice_required_topology, self.pod_set_slice_size
        return (key, size) if key and size else None


class _Domain(Fields, frozen=True):
    values: tuple[str, ...]
    count: Count


class _Individual(Fields, frozen=True):
    prefix: str = ""
    suffix: str = ""
    roots: tuple[str, ...] = ()


class _Level(Fields, frozen=True):
    universal: str = ""
    individual: _Individual | None = None

    def value(self, at: int) -> str:
        each = self.individual
        return f"{each.prefix}{each.roots[at]}{each.suffix}" if each else self.universal


class _Counts(Fields, frozen=True):
    universal: Count = 0
    individual: tuple[Count, ...] = ()


class _Slice(Fields, frozen=True):
    """Several domains, with what their values have in common written once."""

    domain_count: Count
    values_per_level: tuple[_Level, ...]
    pod_counts: _Counts

    def __post_init__(self) -> None:
        lists = [level.individual.roots for level in self.values_per_level if level.individual]
        lengths = {*map(len, lists), len(self.pod_counts.individual) or self.domain_count}
        if lengths != {self.domain_count} or (not lists and self.domain_count > 1):
            raise ValueError("its lists do not agree with domainCount")

    def domains(self) -> Iterator[_Domain]:
        counts = self.pod_counts
        for at in range(min(self.domain_count, MAX_EXPECTED_PODS)):
            values = tuple(level.value(at) for level in self.values_per_level)
            yield _Domain(values, counts.individual[at] if counts.individual else counts.universal)


class TopologyAssignment(Fields, frozen=True):
    levels: tuple[str, ...] = ()
    domains: tuple[_Domain, ...] = ()
    """As `v1beta1` has them."""
    slices: tuple[_Slice, ...] = ()
    """As `v1beta2` has them."""

    def counts(self) -> Iterator[tuple[Labels, int]]:
        """Yields the node labels of each domain, with its number of pods."""
        for domain in (*self.domains, *(it for each in self.slices for it in each.domains())):
            yield dict(zip(self.levels, domain.values, strict=False)), domain.count
