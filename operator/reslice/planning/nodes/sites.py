"""A managed node while a plan is being made."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.reservations import Reservation
from reslice.planning.nodes.survey import Survey
from reslice.planning.sharing.grants import suitable_gpus

_T = TypeVar("_T")
_NO_SLICES: frozenset[Slice] = frozenset()


class Site:
    """Starts as its `survey`, and changes as pods are placed. It lasts for one call of `plan()`."""

    __slots__ = (
        "debt",
        "name",
        "pool",
        "position",
        "reservations",
        "spaces",
        "survey",
        "undrained",
    )

    def __init__(self, position: int, survey: Survey) -> None:
        self.position = position
        self.survey = survey
        self.name = survey.node.name
        self.spaces = survey.spaces
        self.pool = survey.pool
        self.debt = survey.debt
        self.reservations: tuple[Reservation, ...] = ()
        self.undrained = _NO_SLICES
        """Instances in held space that need not drain, since only gated pods want their profile."""

    def is_in(self, nodes: int) -> bool:
        return bool(nodes >> self.position & 1)

    def recall(self, key: Hashable, compute: Callable[["Site"], _T]) -> _T:
        """`compute(self)`, from an earlier plan if this one has not touched the node."""
        if self.reservations or self.spaces is not self.survey.spaces:
            return compute(self)
        return self.survey.recall(key, compute, self)

    def is_choosy(self, pod: Pod) -> bool:
        """Whether some GPUs here will not do for it, which the scheduler cannot know."""
        return len(
            suitable_gpus(pod.memory_request, self.survey.node, self.pool, self.spaces)
        ) < len(self.spaces)

    def with_spares(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """What must be idle here before the scheduler sees room for `wanted`."""
        return {profile: count + self.debt.get(profile, 0) for profile, count in wanted.items()}


def nodes_of(sites: Iterable[Site]) -> int:
    return sum(1 << site.position for site in sites)
