"""Patches that let a pod through our scheduling gate, and pin it to a node on the way."""

from reslice.model.constraints import REQUIRED
from reslice.model.names import GATE
from reslice.model.records import Json


def ungated(raw: Json, annotations: Json | None = None, spec: Json | None = None) -> Json:
    """A merge patch that removes our gate. It replaces their list, so a changed pod gives 409.

    Only a gated pod's affinity can be narrowed, so such a change of `spec` must go along.
    """
    others = [gate for gate in raw["spec"].get("schedulingGates", ()) if gate["name"] != GATE]
    notes = {"annotations": annotations} if annotations else {}
    return {
        "metadata": {"resourceVersion": raw["metadata"]["resourceVersion"], **notes},
        "spec": {"schedulingGates": others or None, **(spec or {})},
    }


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
