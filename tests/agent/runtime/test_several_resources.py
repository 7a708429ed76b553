"""What a container is told whose devices come from several calls of `Allocate`."""

from unittest.mock import AsyncMock

import pytest

from reslice.agent.cluster import View, parsed_pods
from reslice.agent.deviceplugin.allocator import Allocator
from reslice.agent.deviceplugin.callers import Callers
from reslice.agent.deviceplugin.choosing.calls import Listed
from reslice.agent.deviceplugin.plugin import Plugin
from reslice.agent.runtime.settings import Strategy
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.offers import next_offers
from reslice.kube.api import ApiError
from reslice.kube.protos.deviceplugin_pb2 import AllocateRequest
from reslice.model.shares import Shape
from tests.support.staged_driver import OPERATOR_DRIVER, slice_of, whole

SMALL, LARGE, SHARED = (f"nvidia.com/{name}" for name in ("mig-1g.10gb", "mig-1g.20gb", "gib"))
DEVICES = [slice_of(0, 0), slice_of(0, 1), slice_of(0, 2, "1g.20gb"), slice_of(0, 4, "1g.20gb")]
A, B, C, D = (device.address.uuid for device in DEVICES)
VISIBLE = "NVIDIA_VISIBLE_DEVICES"


class Surroundings:
    """Stands in for both the agent's `Cluster` and its `Kubelet`, whose checkpoint is empty."""

    def __init__(self, host, run, *strategies):
        self._host, self._run, self._strategies = host, run, strategies
        self.bound, self.met = [], []
        self.watch_lags, self.lists, self.on_list = False, 0, lambda: None
        self.restart_agent()

    def restart_agent(self):
        devices, shapes = [*DEVICES, whole(1)], {whole(1).place: Shape(SHARED, 8, 1024, True)}
        delivery, state = self._host.delivery(*self._strategies), Checkpoint(self._host.state)
        self._run(delivery.prepare(devices))
        self._plugin = Plugin(self, state, delivery, lambda: None, Callers(self, self, "n1"))
        self._plugin.publish(next_offers({}, devices, (), (), shapes))

    def bind(self, name, *limits, met=True):
        containers = [
            {"name": f"c{number}", "resources": {"limits": each}}
            for number, each in enumerate(limits)
        ]
        metadata = {"namespace": "ns", "name": name, "uid": name}
        self.bound.append({"metadata": metadata, "spec": {"containers": containers}})
        self.met += [name] if met else []

    def allocate(self, resource, *ids):
        request = AllocateRequest(container_requests=[{"devices_ids": ids}])
        answer = self._run(Allocator(self._plugin, resource, AsyncMock()).Allocate(request))
        return answer.container_responses[0]

    def told(self, resource, *ids):
        return self.allocate(resource, *ids).envs.get(VISIBLE)

    async def view(self):
        pods = () if self.watch_lags else tuple(self.bound)
        return View(None, "", parsed_pods(pods), pods)

    async def pods(self):
        self.lists += 1
        self.on_list()
        return self.bound

    async def roster(self, _):
        return [Listed(f"ns/{name}", ()) for name in self.met]

    def checkpoint(self):
        return ()


@pytest.fixture
def host(host):
    return host.install_driver(OPERATOR_DRIVER).install_operators_toolkit()


@pytest.fixture
def node(host, run):
    return Surroundings(host, run, Strategy.ENVVAR)


@pytest.mark.parametrize("strategies", [[], *([it] for it in Strategy), list(Strategy)], ids=str)
def test_each_way_of_naming_devices_names_all_whichever_answer_wins(host, run, strategies):
    node = Surroundings(host, run, *strategies)
    node.bind("mixed", {SMALL: 1, LARGE: 2})
    first, last = node.allocate(LARGE, C, D), node.allocate(SMALL, A)

    ways = [str([getattr(it, way) for it in (first, last)]) for way in ("mounts", "cdi_devices")]
    ways += [str([*first.annotations.values(), *last.annotations.values()])]
    ways += [answer.envs.get(VISIBLE, "") for answer in (first, last)]
    named = {tuple(uuid for uuid in (A, B, C, D) if uuid in way) for way in ways}
    assert named - {()} == {(A, C, D)}


def test_the_allowance_has_a_figure_for_each_shared_device(node):
    node.bind("mixed", {SMALL: 1, SHARED: 2})
    node.allocate(SHARED, "GPU-1::0", "GPU-1::1")
    assert node.allocate(SMALL, A).envs == {VISIBLE: f"{A},GPU-1", "RESLICE_GPU_MEMORY_MIB": "2048"}


def test_each_container_has_its_own_although_the_watch_lags_and_the_agent_restarts(node):
    node.bind("mixed", {SMALL: 1, LARGE: 1}, {SMALL: 1, LARGE: 1})
    node.watch_lags = True
    assert [node.told(SMALL, A), node.told(LARGE, C)] == [None, f"{A},{C}"]
    assert node.told(LARGE, D) is None
    node.restart_agent()
    assert node.told(SMALL, B) == f"{D},{B}"


def test_a_plain_pod_costs_no_list_and_is_not_taken_for_one_that_waits_behind_it(node):
    node.bind("plain", {SMALL: 1})
    assert (node.told(SMALL, A), node.lists) == (A, 0)
    node.bind("mixed", {SMALL: 1, LARGE: 1}, met=False)
    assert node.told(SMALL, B) == B


def test_the_next_pod_gets_nothing_of_one_that_was_turned_away_halfway(node):
    node.bind("refused", {SMALL: 1, LARGE: 1})
    node.allocate(SMALL, A)
    node.bind("next", {LARGE: 1})
    reported_at = node.lists + 3
    node.on_list = lambda: node.lists == reported_at and node.bound.pop(0)
    assert node.told(LARGE, C) == C


def test_without_the_api_server_every_answer_names_its_own_devices(node, monkeypatch):
    def refuse():
        raise ApiError(503, "away")

    monkeypatch.setattr("reslice.agent.deviceplugin.callers.PATIENCE_SECONDS", 0.05)
    node.bind("mixed", {SMALL: 1, LARGE: 1})
    node.on_list = refuse
    assert [node.told(SMALL, A), node.told(LARGE, C)] == [A, C]
