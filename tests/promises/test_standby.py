"""An agent that waits beside another one, and then takes over."""

import asyncio

import pynvml
import pytest

from tests.promises.daemon import Daemon
from tests.promises.hardware import DESTROY_COMPUTE, READ
from tests.promises.world import LARGE, MEDIUM, SMALL, installed

LAYOUT = f"{SMALL}@0 {MEDIUM}@2"


class Lock:
    def __init__(self):
        self.free = asyncio.Event()
        self.wait, self.release = self.free.wait, self.free.set

    @property
    def is_taken(self):
        return not self.free.is_set()


@pytest.mark.parametrize("in_a_call", [False, True])
def test_an_agent_acts_only_with_the_lock_and_keeps_it_while_a_destroy_may_land(in_a_call):
    with installed([LAYOUT]) as world:
        node = world.node
        node.state_lock = lock = Lock()
        node.agent.kill()
        hang = node.hardware.hang(DESTROY_COMPUTE, 0)
        node.order("" if in_a_call else LAYOUT)
        world.run(7)
        assert node.agent.alive
        assert not node.agent.process.effects

        lock.free.set()
        world.until(lambda: hang.callers if in_a_call else node.offered(SMALL))
        lock.free.clear()
        node.agent.stop()
        world.until(lambda: not node.agent.alive)

        assert lock.free.is_set() != in_a_call


def standing_by(world):
    node = world.node
    node.state_lock, node.agent.restart_seconds = Lock(), None
    second = Daemon(world, node.agent.name, node.run_agent)
    second.start()
    world.run(0.3)
    return second


def take_over(world, second):
    node = world.node
    node.agent.kill()
    world.until(lambda: not any(map(node.offered, (SMALL, MEDIUM, LARGE))))
    node.agent = second
    node.state_lock.free.set()


@pytest.mark.parametrize("reading_seconds", [0, 0.6, 4])
def test_it_offers_nothing_that_the_other_has_destroyed_since_it_last_looked(reading_seconds):
    with installed([f"{SMALL}@0"]) as world:
        node, second = world.node, standing_by(world)
        world.finish(world.running(LARGE))
        node.hardware.delays[READ] = [reading_seconds]

        take_over(world, second)

        world.until(lambda: node.offered(LARGE))
        assert not node.offered(SMALL)


def test_a_reading_that_began_before_its_turn_does_not_count():
    with installed([f"{SMALL}@0"]) as world:
        node = world.node
        node.hardware.delays["nvmlDeviceGetComputeRunningProcesses"] = [4]
        second = standing_by(world)
        node.hardware.delays.clear()
        world.running(LARGE)

        take_over(world, second)

        world.until(lambda: node.offered(LARGE), within=5)
        assert not node.offered(SMALL)


def test_it_knows_what_the_other_has_allocated_meanwhile():
    with installed([f"{SMALL}@0"]) as world:
        node, second = world.node, standing_by(world)
        node.kubelet.manager.keeps_checkpoint = False
        world.running(SMALL, init=True)

        take_over(world, second)
        world.run(3)

        assert node.annotation("status-gpu-0") == f"{SMALL}@0=used"


def test_it_hears_an_xid_that_the_other_had_no_time_for():
    with installed([LAYOUT]) as world:
        node, second = world.node, standing_by(world)
        node.agent.kill()
        node.hardware.raise_xid(0, 48, f"{SMALL}@0")
        world.until(lambda: world.saw("reports XID 48"))
        node.hardware.delays[READ] = [4]

        take_over(world, second)

        world.until(lambda: node.offered(MEDIUM))
        assert not node.offered(SMALL)


def test_it_does_not_bring_back_a_fault_that_was_cleared_long_ago():
    with installed([LAYOUT]) as world:
        node, second = world.node, standing_by(world)
        node.hardware.raise_xid(0, 79)
        world.run(2)
        node.annotate("spec-clear-faults-0", "mended")
        node.hardware.faulty.clear()
        world.run(12)

        take_over(world, second)
        world.run(3)

        assert node.offered(SMALL)


def test_it_is_not_ready_without_a_driver_while_the_other_serves():
    with installed([LAYOUT]) as world:
        world.node.hardware.fail("nvmlInit", None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        liveness = standing_by(world).process.liveness
        world.run(20)
        assert liveness.obstacle
        assert world.saw("Not ready to take over: cannot use the NVIDIA driver")

        world.node.hardware.heal()

        world.until(lambda: not liveness.obstacle)


def test_a_broken_successor_leaves_the_lock_to_an_agent_that_restarts():
    with installed([LAYOUT]) as world:
        node = world.node
        node.hardware.fail("nvmlInit", None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        second = standing_by(world)

        take_over(world, second)
        world.run(60)

        assert second.process.liveness.obstacle
        assert not second.process.effects


def restart_broken(world, monkeypatch, *pods):
    """The agent comes back with no driver, in the last of these pods."""
    monkeypatch.setattr("socket.gethostname", lambda: pods[-1])
    node = world.node
    labels = {"app.kubernetes.io/name": "reslice", "app.kubernetes.io/component": "agent"}
    for name in pods:
        spec = {"nodeName": node.name, "containers": [{"name": "agent", "image": "reslice"}]}
        pod = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        world.api.create("pods", pod, "reslice-system")
        world.run(2)
    node.state_lock = Lock()
    node.state_lock.free.set()
    node.hardware.fail("nvmlInit", None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    node.agent.kill()
    world.run(20)


def is_ready_and_reports(node):
    return not node.agent.process.liveness.obstacle, bool(node.annotation("status-error"))


def test_a_broken_agent_that_is_alone_is_ready_and_reports(monkeypatch):
    with installed([LAYOUT]) as world:
        restart_broken(world, monkeypatch, "only")
        assert is_ready_and_reports(world.node) == (True, True)


def test_a_broken_successor_reports_once_it_is_alone_and_is_ready_only_once_mended(monkeypatch):
    with installed([LAYOUT]) as world:
        node = world.node
        restart_broken(world, monkeypatch, "old", "new")
        assert is_ready_and_reports(node) == (False, False)

        world.api.delete("pods", "old", force=True)
        world.run(5)
        assert is_ready_and_reports(node) == (False, True)
        node.agent.kill()
        world.run(20)
        assert is_ready_and_reports(node) == (False, True)

        node.hardware.heal()
        world.until(lambda: is_ready_and_reports(node) == (True, False))
