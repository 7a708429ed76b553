"""What holds for every plan of the reference runs."""

import os
from collections import Counter
from dataclasses import replace

import pytest

from reslice.model.layouts import WHOLE
from reslice.planning.decisions import Unplaced
from reslice.planning.plan import PlanCache, plan
from tests.planning import oracle
from tests.planning.reference.changing import ChangingRun
from tests.planning.reference.record import record
from tests.planning.reference.runs import Run

SEEDS = range(int(os.environ.get("RESLICE_REFERENCE_SEEDS", 60)))


def check_one_outcome_each(snapshot, decided):
    pending = {pod.uid: pod for pod in snapshot.pods if pod.is_pending}
    assert decided.outcomes.keys() == pending.keys()
    told = Counter(it.pod.uid for it in (*decided.placements, *decided.waiting))
    untried = Counter(uid for uid, it in decided.outcomes.items() if it is Unplaced.UNTRIED)
    assert told + untried == Counter(pending.keys())
    assert not any(pending[uid].unschedulable or pending[uid].has_our_gate for uid in untried)


def check_nothing_overlaps(snapshot, decided):
    given = Counter(
        (it.node, piece)
        for it in decided.placements
        for piece in it.slices
        if piece not in {grant.place for grant in it.shares}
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
    check_run(Run(seed))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_the_same_while_nodes_and_policies_change(seed):
    check_run(ChangingRun(seed))


def check_run(run):
    cache, known = PlanCache(), []
    for snapshot, decided in run.plans():
        check_one_outcome_each(snapshot, decided)
        check_nothing_overlaps(snapshot, decided)
        # The cache goes by identity, as the planner's watch keeps an unchanged Node.
        known.extend(node for node in snapshot.nodes if node not in known)
        same = replace(snapshot, nodes=tuple(known[known.index(node)] for node in snapshot.nodes))
        assert record(same, plan(same, cache)) == record(snapshot, plan(snapshot))
