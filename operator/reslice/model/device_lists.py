"""Whether a node's shares fit into the lists that its kubelet accepts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance
from reslice.model.shares import Rule, Shape, shape_of

LIST_BYTES = 4 << 20
"""For each resource name. The kubelet drops a longer list in silence, and offers nothing."""
_ENTRY_BYTES = 65
"""All of an entry but the share's number: a UUID, `::`, `Unhealthy`, a NUMA node and framing."""
MAX_SHARES = LIST_BYTES // _ENTRY_BYTES


def overlong_list(rules: Sequence[Rule], gpus: Iterable[Gpu]) -> tuple[str, int] | None:
    """A resource whose list could be too long under some layout, and its size in bytes."""
    total: Counter[str] = Counter()
    for gpu in gpus:
        most: Counter[str] = Counter()
        for shape, instances in _fillings(rules, gpu):
            most |= {shape.resource: int(instances * _bytes(shape))}
        total += most
    return next(((name, size) for name, size in sorted(total.items()) if size > LIST_BYTES), None)


def _fillings(rules: Sequence[Rule], gpu: Gpu) -> Iterator[tuple[Shape, float]]:
    """No mix of profiles has more shares than the densest of them would, if it filled the GPU."""
    yield shape_of(rules, gpu, WHOLE), 1
    if gpu.grid:
        for profile in gpu.grid.profiles:
            yield shape_of(rules, gpu, Instance(profile.name, 0)), gpu.grid.width / profile.size


def _bytes(shape: Shape) -> int:
    return shape.size * (_ENTRY_BYTES + len(str(shape.size - 1)))
