"""What holds for every plan of the reference runs."""

import os
from collections import Counter
from dataclasses import replace

import pytest

from reslice.model.layouts import WHOLE
from reslice.planning.plan import PlanCache, plan
from tests.planning import oracle
from tests.planning.reference.record import record
from tests.planning.reference.runs import Run

SEEDS = range(int(os.environ.get("RESLICE_REFERENCE_SEEDS", 60)))


def check_one_outcome_each(snapshot, decided):
    outcomes = Counter(it.pod.name for it in (*decided.placements, *decided.waiting))
    pending = [pod for pod in snapshot.pods if pod.is_pending]
    # A pod that the scheduler has yet to try is left to it, and may have no outcome.
    tried = Counter(pod.name for pod in pending if pod.unschedulable or pod.has_our_gate)
    assert tried <= outcomes <= Counter(pod.name for pod in pending)


def check_nothing_overlaps(snapshot, decided):
    given = Counter(
        (it.node, piece)
        for it in decided.placements
        for piece in it.slices
        if piece not in {portion.place for portion in it.shares}
    )
    assert max(given.values(), default=1) == 1
    for node in snapshot.nodes:
        for gpu, layout in decided.specs.get(node.name, node.spec).layouts.items():
            assert layout == {WHOLE} or oracle.buildable(node.status.gpus[gpu].model, layout)
    for change in decided.changes:
        (node,) = (node for node in snapshot.nodes if node.name == change.node)
        assert {node.status.states[change.gpu][it] for it in change.destroy} <= {"free"}


@pytest.mark.parametrize("seed", SEEDS)
def test_each_pod_has_one_outcome_nothing_overlaps_and_a_cache_changes_nothing(seed):
    memory, known = PlanCache(), []
    for snapshot, decided in Run(seed).plans():
        check_one_outcome_each(snapshot, decided)
        check_nothing_overlaps(snapshot, decided)
        # The cache goes by identity, as the planner's watch keeps an unchanged Node.
        known.extend(node for node in snapshot.nodes if node not in known)
        same = replace(snapshot, nodes=tuple(known[known.index(node)] for node in snapshot.nodes))
        assert record(same, plan(same, memory)) == record(snapshot, plan(snapshot))
