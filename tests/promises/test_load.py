"""What an agent asks of the API server, when idle and when the server is overloaded."""

import pytest

from reslice.kube.api import ApiError
from tests.promises.processes import CURRENT
from tests.promises.world import SMALL, installed


def count_reads(world, monkeypatch, status=None):
    """Returns the times of the agent's reads of pods, which get `status` if there is one."""
    answer, times = world.api.answer, []

    def counting(method, path, body, query):
        if CURRENT.get().name == world.node.agent.name and path.endswith("/pods"):
            times.append(world.loop.now)
            if status:
                raise ApiError(status, "too busy")
        return answer(method, path, body, query)

    monkeypatch.setattr(world.api, "answer", counting)
    return times


def test_an_idle_agent_lists_no_pods_whatever_the_other_pods_do(monkeypatch):
    with installed([f"{SMALL}@0"]) as world:
        world.running(SMALL)
        world.run(10)
        reads = count_reads(world, monkeypatch)
        spec = {"nodeName": "n1", "containers": [{"name": "web", "image": "web"}]}
        for number in range(5):
            world.api.create("pods", {"metadata": {"name": f"web-{number}"}, "spec": spec}, "team")
            world.api.patch("nodes", "n1", {"metadata": {"annotations": {"beat": str(number)}}})
            world.run(30)
        assert reads == []


def test_a_pod_that_goes_while_the_watch_is_broken_frees_its_slice():
    with installed([f"{SMALL}@0"]) as world:
        node, pod = world.node, world.running(SMALL, init=True)
        world.run(10)
        world.api.lag[node.agent.name] = 1000
        world.finish(pod)
        world.run(20)
        assert node.annotation("status-gpu-0") == f"{SMALL}@0=used"

        world.api.lag.clear()
        world.api.expire_watches()

        world.until(lambda: node.annotation("status-gpu-0") == f"{SMALL}@0=free", within=5)


@pytest.mark.parametrize("status", [429, 503])
def test_an_overloaded_server_is_asked_ever_less_and_the_devices_stay(monkeypatch, status):
    with installed([f"{SMALL}@0"]) as world:
        node, pod = world.node, world.running(SMALL)
        world.run(1)
        with monkeypatch.context() as overload:
            reads = count_reads(world, overload, status)
            world.finish(pod)  # Its record ends only with a consistent list.
            assert not world.run(120, until=lambda: not node.offered(SMALL))
        assert 5 <= len({int(at) for at in reads}) <= 12

        world.run(25)
        world.running(SMALL)


def test_a_container_that_waits_for_the_driver_causes_no_lists(monkeypatch):
    def away(_):
        raise FileNotFoundError("the driver is away")

    with installed([f"{SMALL}@0"]) as world:
        with monkeypatch.context() as outage:
            outage.setattr("reslice.agent.runtime.delivery.find_driver", away)
            pod = world.submit(SMALL)
            world.run(4)
            reads = count_reads(world, outage)
            assert not world.run(15, until=lambda: world.runs(pod))
            assert world.api.get("pods", pod)["spec"]["nodeName"] == "n1"
            assert reads == []
        world.until(lambda: world.runs(pod), within=2)
