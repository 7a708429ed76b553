"""The node affinity with which the planner pins a pod, and which the webhook takes off a copy."""

from reslice.model.constraints import REQUIRED
from reslice.model.records import Json


def required_nodes(spec: Json) -> Json | None:
    return ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED)


def pinned(spec: Json, node: str) -> Json:
    """A merge patch. The API server lets a gated pod's terms be narrowed, each at its end.

    An empty term matches no node, so adding to it would be refused as a widening.
    """
    pin = _pin(node)
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), pin]} if any(term.values()) else term
        for term in _terms(spec)
    ] or [{"matchFields": [pin]}]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}


def unpin(spec: Json, node: str) -> None:
    """Undo `pinned`, in place."""
    for term in _terms(spec):
        if (term.get("matchFields") or [None])[-1] == _pin(node):
            term["matchFields"].pop()
            if not term["matchFields"]:
                del term["matchFields"]
            if not term:  # An empty term would match no node.
                spec["affinity"]["nodeAffinity"].pop(REQUIRED, None)


def _terms(spec: Json) -> list[Json]:
    return (required_nodes(spec) or {}).get("nodeSelectorTerms") or []


def _pin(node: str) -> Json:
    return {"key": "metadata.name", "operator": "In", "values": [node]}
