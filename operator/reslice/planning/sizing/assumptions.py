"""Stand-ins for the nodes of a pool that has scaled to zero."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

from reslice.model.annotations import Spec, State, Status
from reslice.model.constraints import Constraints
from reslice.model.estimates import PRODUCT_LABEL
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.policies import MigMode
from reslice.model.selectors import Selector
from reslice.planning.sizing.menus import Listing, Settings, listing

ASSUMED_GPUS = 8
_MOST_NODES = 64


def assumed(models: Sequence[str], constraints: Constraints, settings: Settings) -> list[Listing]:
    """A node for each model and policy, labelled as the policy and the pod would have it.

    A model that the pod itself selects by its product label outranks `models`.
    """
    pools = [
        *((p.spec.node_selector, p.spec.mig_mode != MigMode.AUTO) for p in settings.policies),
        *((s.spec.node_selector, bool(s.spec.devices.profiles)) for s in settings.sharing),
    ]
    terms = [term.labels for term in constraints.node_affinity or ()] or [()]

    def nodes() -> Iterator[Node]:
        for (pool, has_mig), term in islice(product(pools, terms), _MOST_NODES):
            wanted = (*term, *constraints.node_selector)
            labels = _labels((*pool.requirements, *wanted))
            named = [v for r in wanted if r[:2] == (PRODUCT_LABEL, "In") for v in r.values]
            for model in named or models:
                if node := _node(model, labels, has_mig):
                    yield node

    return [found for node in islice(nodes(), _MOST_NODES) if (found := listing(node, settings))]


def _labels(selector: Selector) -> dict[str, str]:
    wanted = (r for r in selector if r.operator in ("In", "Exists"))
    return {r.key: next(iter(r.values), "") for r in wanted}


def _node(model: str, labels: dict[str, str], has_mig: bool) -> Node | None:
    family = family_of(model)
    if not family:
        return None
    grid, indices = family.grid, range(ASSUMED_GPUS)
    status = Status(
        gpus=tuple(Gpu(index, "", model, family.memory_mib or 0, grid) for index in indices),
        states={index: {} if has_mig else {WHOLE: State.FREE} for index in indices},
    )
    labels = labels | {PRODUCT_LABEL: model.replace(" ", "-")}
    return Node("", "", labels, {}, Spec(), status, (), False, True, {}, {})
