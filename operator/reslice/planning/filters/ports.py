"""Which host ports are taken on which nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from reslice.model.constraints import ANY_ADDRESS, HostPort
from reslice.model.pods import Pod
from reslice.planning.bitsets import union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.filters.objections import Objection, saying


class Ports:
    def __init__(self, candidates: NodeSets, bound: Iterable[Pod], waiting: Iterable[Pod]) -> None:
        self._taken: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        """By number and protocol, and then by address, a set of nodes."""
        self._wanted: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        """Likewise, a number of waiting pods."""
        for pod in waiting:
            for port in set(pod.constraints.ports):
                self._wanted[port[:2]][port.address] += 1
        for pod in bound:
            self.take(pod, candidates.named(pod.node or ""))

    def take(self, pod: Pod, node: int) -> None:
        for port in pod.constraints.ports:
            self._taken[port[:2]][port.address] |= node

    def is_contested(self, pod: Pod) -> bool:
        """Whether another waiting pod wants one of its ports."""
        own = set(pod.constraints.ports)
        return any(
            count > (port._replace(address=address) in own)
            for port in own
            for address, count in self._wanted[port[:2]].items()
            if _overlap(port, address)
        )

    def objections(self, pod: Pod) -> Iterator[Objection]:
        for port in pod.constraints.ports:
            taken = self._taken[port[:2]]
            nodes = union(taken[address] for address in taken if _overlap(port, address))
            text = f"has the host port {port.number}/{port.protocol} in use"
            yield Objection("host port", nodes, saying(text))


def _overlap(port: HostPort, address: str) -> bool:
    return port.address == address or ANY_ADDRESS in (port.address, address)
