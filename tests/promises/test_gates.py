"""The real planner releases requests by memory, while plain pods take shares of the same GPUs."""

import pytest

from reslice.model.names import GATE
from tests.promises.scheduler import Scheduler
from tests.promises.test_sharing import BOTH
from tests.promises.world import installed
from tests.support.assigning import SHARED, ask, notes


@pytest.fixture(autouse=True, params=["reported", "inferred"])
def _agent(request, monkeypatch):
    if request.param == "inferred":
        monkeypatch.setattr("reslice.agent.reconcile.device_report", lambda *_: None)


@pytest.fixture(autouse=True)
def _scheduler_that_knows_gates(monkeypatch):
    take = Scheduler._take

    def unless_gated(self, kind, old, new):
        take(self, kind, old, None if new and new["spec"].get("schedulingGates") else new)

    monkeypatch.setattr(Scheduler, "_take", unless_gated)


def share(world, replicas):
    spec = {"replicas": replicas, "devices": BOTH}
    world.api.create("sharingpolicies", {"metadata": {"name": "shared"}, "spec": spec})
    world.until(lambda: world.node.allocatable(SHARED) == 2 * replicas, 15)
    world.until(lambda: not world.placeholders(), 15)


def submit_gated(world):
    name = world.submit(SHARED, notes=notes([ask(1000, "gpu")]))
    world.api.patch("pods", name, {"spec": {"schedulingGates": [{"name": GATE}]}})
    return name


@pytest.mark.parametrize("head_start", [0.01, 0.1, 0.45, 0.52])
def test_a_last_share_is_not_promised_while_a_plain_pod_may_have_it(head_start):
    """The plain pod gets the fuller GPU, against all advice. A refused pod fails the test."""
    with installed(["whole", "whole"]) as world:
        share(world, 3)
        for _ in range(3):
            world.running(SHARED)
        world.run(5)
        world.node.kubelet.manager.takes_advice = False
        world.api.lag["kubelet"] = 0.5
        plain = world.submit(SHARED)
        world.run(head_start)

        gated = submit_gated(world)

        world.until(lambda: world.runs(gated))
        assert [world.places_of(pod) for pod in (plain, gated)] == [
            ["n1 GPU 0 whole"],
            ["n1 GPU 1 whole"],
        ]


def test_a_stream_of_plain_pods_keeps_no_gate_shut():
    with installed(["whole", "whole"]) as world:
        share(world, 10)
        world.api.lag["kubelet"] = 0.5
        world.submit(SHARED)
        gated = submit_gated(world)
        for _ in range(5):  # At each moment, one of them awaits admission.
            world.submit(SHARED)
            world.run(0.3)
        assert world.runs(gated)
