"""Karpenter's NodeClaims.

Karpenter counts a node as initialized only once all that its claim requests is allocatable at the
same time. Until then it never removes the node, not even an empty one.
"""

from msgspec import field

from reslice.model.neighbours.objects import Fields, Neighbour, devices_in
from reslice.model.nodes import Node
from reslice.model.pod_object import Quantities
from reslice.model.quantities import amounts

POOL_LABEL = "karpenter.sh/nodepool"
INITIALIZED_LABEL = "karpenter.sh/initialized"


class _Resources(Fields, frozen=True):
    requests: Quantities = field(default_factory=dict)


class _Spec(Fields, frozen=True):
    resources: _Resources = _Resources()


class _Status(Fields, frozen=True):
    node_name: str = ""


class NodeClaim(Neighbour, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()

    def __post_init__(self) -> None:
        amounts(self.spec.resources.requests)

    @property
    def resources(self) -> frozenset[str]:
        """The extended resources that its node was launched for."""
        requests = devices_in(amounts(self.spec.resources.requests))
        return frozenset(name for name, amount in requests.items() if amount > 0)


def is_initializing(node: Node) -> bool:
    return POOL_LABEL in node.labels and node.labels.get(INITIALIZED_LABEL) != "true"
