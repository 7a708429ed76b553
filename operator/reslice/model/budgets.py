"""The part of a PodDisruptionBudget that decides whether a pod may be evicted."""

from dataclasses import dataclass

from reslice.model.records import Json
from reslice.model.selectors import Selector, selector_from

BUDGET_KIND = "PodDisruptionBudget"


@dataclass(frozen=True, slots=True)
class Budget:
    namespace: str
    name: str
    selector: Selector | None
    """None selects no pod, whereas an empty one selects all of the namespace."""
    allowed: int


def parse_budget(raw: Json) -> Budget:
    """Like the API server, it allows nothing until its controller has seen the latest spec."""
    metadata, status = raw["metadata"], raw.get("status") or {}
    selector = (raw.get("spec") or {}).get("selector")
    is_current = int(status.get("observedGeneration") or 0) >= int(metadata.get("generation") or 0)
    return Budget(
        namespace=metadata.get("namespace") or "default",
        name=metadata["name"],
        selector=None
        if selector is None
        else selector_from(selector.get("matchLabels"), selector.get("matchExpressions")),
        allowed=int(status.get("disruptionsAllowed") or 0) if is_current else 0,
    )
