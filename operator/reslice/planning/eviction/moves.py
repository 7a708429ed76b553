"""Whether the replacements of moved pods would all find a place."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice, permutations

from reslice.model.pods import Pod
from reslice.model.selectors import NodeTerm, Requirement
from reslice.planning.eviction.clearing import Steps
from reslice.planning.filters import Filters
from reslice.planning.gpus.fitting import compute_of, taking
from reslice.planning.gpus.spaces import TROUBLED, Gpus
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.board import Board, filters_of
from reslice.planning.placing.draft import Draft
from reslice.planning.sharing.demand import wanted_by
from reslice.planning.snapshot import Snapshot

ORDERS_TRIED = 6

_OBJECTS_PER_STEP = 50


class Mover:
    def __init__(self, draft: Draft, snapshot: Snapshot, nodes: int) -> None:
        """Replacements may go to `nodes`."""
        self._draft, self._snapshot, self._nodes = draft, snapshot, nodes
        self._shared = snapshot.shared_resources

    def has_room(self, victim: Pod) -> bool:
        """A first check, of one pod and of the GPUs alone."""
        board, replacement = self._draft.board, self._replacement(victim)
        return bool(board.best(replacement, board.filters.suitable(replacement) & self._nodes))

    def all_fit(
        self,
        pod: Pod,
        site: Site,
        held: Gpus,
        victims: Collection[Pod],
        moved: Collection[Pod],
        steps: Steps,
    ) -> bool:
        """`held` is the site with the pod's place closed. No victim's slice counts as free."""
        board, before = self._draft.board, site.spaces
        largest_first = sorted(moved, key=lambda victim: (-compute_of(victim.slices), victim.key))
        replacements = list(map(self._replacement, largest_first))
        board.rearrange(site, held)
        try:
            for order in islice(permutations(replacements), ORDERS_TRIED):
                if _place(board, order, self._nodes, None, steps):
                    filters = self._filters_after(pod, site, victims, order, steps)
                    return _place(board, order, self._nodes, filters, steps)
            return False
        finally:
            board.rearrange(site, before)

    def _replacement(self, victim: Pod) -> Pod:
        return replace(
            victim,
            node=None,
            slices=wanted_by(victim, self._shared),
            constraints=replace(victim.constraints, node_affinity=_unpinned(victim)),
            assignment=None,
        )

    def _filters_after(
        self,
        pod: Pod,
        site: Site,
        victims: Collection[Pod],
        replacements: Sequence[Pod],
        steps: Steps,
    ) -> Filters:
        """Those of the plan would count a victim against its own replacement's spread."""
        draft, snapshot, sites = self._draft, self._snapshot, self._draft.board.sites
        steps.left -= (len(snapshot.pods) + 10 * len(sites)) // _OBJECTS_PER_STEP
        spare, gone = [other.survey.spare for other in sites], {victim.uid for victim in victims}
        freed = Counter(spare[site.position])
        for victim in victims:
            freed.update(victim.requests)
        spare[site.position] = freed
        pods = (*(other for other in snapshot.pods if other.uid not in gone), *replacements)
        filters = filters_of(replace(snapshot, pods=pods), [s.survey for s in sites], spare)
        filters.assume(pod, site.position)
        for placement in draft.placements:
            filters.assume(placement.pod, draft.board.by_name[placement.node].position)
        return filters


def _place(
    board: Board, pods: Sequence[Pod], nodes: int, filters: Filters | None, steps: Steps
) -> bool:
    """Each where the planner would put it. The board is left as it was."""
    if not pods:
        return True
    pod, steps.left = pods[0], steps.left - 5
    choice = board.best(pod, nodes & (filters.allowed if filters else board.filters.suitable)(pod))
    if not choice or choice.fit.cost >= TROUBLED:
        return False
    site, spaces, pool = choice.site, choice.site.spaces, choice.site.pool
    if filters:
        filters.assume(pod, site.position)
    site.pool = pool.with_grants(choice.portions) if choice.portions else pool
    board.rearrange(site, taking(spaces, choice.fit.slices))
    fits = _place(board, pods[1:], nodes, filters, steps)
    site.pool = pool
    board.rearrange(site, spaces)
    return fits


def _unpinned(pod: Pod) -> tuple[NodeTerm, ...] | None:
    """The planner has tied a request by memory to its node, but not its replacement."""
    terms = pod.constraints.node_affinity
    if not (terms and pod.assignment):
        return terms
    pin = (Requirement("metadata.name", "In", (pod.assignment.node,)),)
    terms = tuple(t._replace(fields=t.fields[:-1]) if t.fields[-1:] == pin else t for t in terms)
    return None if terms == (NodeTerm((), ()),) else terms
