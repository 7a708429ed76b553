"""Which policy applies to a node."""

from collections.abc import Iterable

from reslice.model.nodes import Node
from reslice.model.policies import Policy, PolicySpec
from reslice.model.selector_index import SelectorIndex
from reslice.model.selectors import selects

UNMANAGED = Policy("", 0, PolicySpec.model_construct(gpus=(), dry_run=True))
"""For a node that only a SharingPolicy selects: its devices serve pods as they are."""


def claimants(node: Node, policies: Iterable[Policy]) -> list[Policy]:
    """The policies that select a node, the one that applies first.

    The oldest wins, so that adding a policy never changes a node that already has one.
    """
    if not node.has_gpus:
        return []
    selecting = [p for p in policies if selects(p.spec.node_selector.requirements, node.labels)]
    return sorted(selecting, key=lambda policy: (policy.created, policy.name))


def indexed(policies: Iterable[Policy]) -> SelectorIndex[Policy]:
    """For many nodes: pass `claimants` only the policies that this index finds."""
    return SelectorIndex(policies, lambda policy: policy.spec.node_selector.requirements)
