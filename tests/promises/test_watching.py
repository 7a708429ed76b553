"""What the real planner and agent count and log, in virtual time."""

import logging
from http import HTTPStatus

import pytest

from reslice.planner.metrics import PlannerMetrics
from tests.promises.test_eviction import evicted, fragmented, refuse
from tests.promises.world import LARGE, SMALL, installed


@pytest.fixture
def lines(caplog):
    """Call it inside the world, which has a handler of its own."""

    def lines():
        logging.getLogger("reslice").handlers.append(caplog.handler)
        return caplog.records

    with caplog.at_level(logging.INFO, "reslice"):
        yield lines


def test_each_decision_is_one_line_and_an_idle_cluster_logs_nothing(lines):
    with installed([""]) as world:
        world.run(5)
        records = lines()
        records.clear()
        world.running(SMALL)
        world.submit(LARGE)
        world.run(10)

        told = [record.getMessage() for record in records]
        words = "Plan ", "GPU 0: created", ": Carving: ", ": No place for "
        assert [sum(word in line for line in told) for word in words] == [1, 1, 1, 1], told
        assert len(told) == len(words), told
        about_gpus = {(r.reason, r.gpu) for r in records if hasattr(r, "gpu")}
        assert about_gpus == {("Planned", 0), ("Created", 0)}
        about_pods = {(r.reason, r.pod) for r in records if hasattr(r, "pod")}
        assert about_pods == {("Carving", "team/1g-1"), ("Fragmented", "team/4g-1")}
        records.clear()
        world.run(120)
        assert records == []


@pytest.mark.parametrize("refused", [0, 1])
def test_each_eviction_counts_once_and_a_refused_one_never(monkeypatch, refused):
    counted = []
    monkeypatch.setattr(PlannerMetrics, "note_eviction", lambda _, v: counted.append(v.pod.name))
    with installed([""]) as world:
        victims, _ = fragmented(world)

        def is_protected(name, dry_run):
            return refused and not dry_run and len(evicted(world)) > 0 and name != evicted(world)[0]

        refuse(world, HTTPStatus.TOO_MANY_REQUESTS, is_protected)
        world.run(30)
        assert sorted(counted) == sorted(set(victims) - set(world.pods()))
        assert len(counted) == 2 - refused
