"""The GPU Operator's clients, and a standby agent, around a switch that resets the GPU."""

import contextlib
import itertools

import pynvml
import pytest

from reslice.agent.changing.pausing import PAUSE_SECONDS, PAUSED
from reslice.agent.deviceplugin.withdrawal import STATUS_REPORT_SECONDS
from reslice.kube.api import ApiError
from tests.promises.gpu_operator import DCGM, DISCOVERY, EXPORTER, LABELS, NVSM, GpuOperator
from tests.promises.hardware import READ, SET_MODE
from tests.promises.test_standby import standing_by, take_over
from tests.promises.test_switches import CARVED, error, is_on_offer, is_pending, serving, switches
from tests.promises.world import LARGE, SMALL, World, installed, polling_every


def label_writes(world):
    metadata = (
        (write.body or {}).get("metadata", {}) for write in world.writes if write.kind == "nodes"
    )
    return [each["labels"] for each in metadata if "labels" in each]


@contextlib.contextmanager
def paused(mode="Enable", **options):
    """The exporter takes 30 s to go."""
    with serving("whole", mode=mode) as world:
        operator = GpuOperator(world, leaving_seconds=30, **options)
        world.node.order(CARVED)
        world.until(lambda: operator.pauses)
        yield world, operator


@pytest.mark.parametrize("leaving_seconds", [3, 31])
@pytest.mark.parametrize(("layout", "profile"), [("whole", SMALL), (f"{SMALL}@0", "whole")])
def test_under_auto_one_pause_and_one_switch_serve_a_pod(layout, profile, leaving_seconds):
    with installed([layout] * 3, mig_mode="Auto") as world:
        operator = GpuOperator(world, leaving_seconds=leaving_seconds)
        pod = world.submit(profile)

        world.until(lambda: world.runs(pod), within=leaving_seconds + 5)

        world.run(10)
        assert (operator.labels, len(operator.pauses)) == (LABELS, 1)
        assert len({attempt.gpu for attempt in switches(world)}) == 1
        assert (list(world.events(pod)), world.events("n1")) == (["Carving"], {})
        world.settle()


def test_under_enable_every_gpu_is_switched_in_one_pause():
    with World(["whole"] * 4, mig_mode="Enable") as world:
        operator = GpuOperator(world)
        world.install()

        world.until(lambda: len(world.node.hardware.done(SET_MODE)) == 4)

        world.until(lambda: operator.labels == LABELS, within=1)
        world.running(LARGE)
        assert len(operator.pauses) == 1


def test_only_clients_that_are_deployed_are_paused_and_restored():
    labels = LABELS | {DCGM: "paused-for-mig-change", NVSM: "true", DISCOVERY: "true"}
    with paused(labels=labels) as (world, operator):
        world.until(lambda: is_on_offer(world, CARVED), within=35)
        assert label_writes(world) == [dict.fromkeys([EXPORTER, NVSM], v) for v in (PAUSED, "true")]
        assert operator.labels == labels


@pytest.mark.parametrize("case", ["Hopper", "no client", "Keep", "another error", "turned off"])
def test_nothing_is_paused_unless_that_is_needed_and_allowed(case):
    agent = {"pause_clients": False} if case == "turned off" else {}
    mode = "Keep" if case == "Keep" else "Enable"
    with serving("whole", mode=mode, forgets_mode=case == "Hopper", agent=agent) as world:
        GpuOperator(world)
        if case == "no client":
            world.node.hardware.machine.detach_client(0)
        if case == "another error":
            world.node.hardware.fail(SET_MODE, 0, pynvml.NVML_ERROR_UNKNOWN)
        world.node.order(CARVED)
        world.run(20)
        assert switches(world)
        assert label_writes(world) == []
        assert is_on_offer(world, CARVED) == (case in ("Hopper", "no client")) == (not error(world))


def test_a_gpu_in_a_virtual_machine_pauses_nothing():
    with serving("whole", mode="Enable", vm=True) as world:
        GpuOperator(world)
        world.node.order(CARVED)
        world.run(20)
        assert (label_writes(world), is_pending(world)) == ([], True)


def fail_otherwise(world):
    world.node.hardware.fail(SET_MODE, 0, pynvml.NVML_ERROR_UNKNOWN)


def stop(world):
    world.node.agent.restart_seconds = None
    world.node.agent.stop()


def crash_and_find_no_driver(world):
    world.node.agent.kill()
    world.node.hardware.fail("nvmlDeviceGetCount", None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def crash_and_lose_the_state(world):
    world.node.agent.kill()
    world.node.spoil_state()
    world.node.order("whole")


def lose_the_kubelet(world):
    world.node.kubelet.answers_list = False


@pytest.mark.parametrize(
    ("event", "seconds"),
    [
        (fail_otherwise, 3),
        (lambda world: world.node.order("whole"), 1),
        (stop, STATUS_REPORT_SECONDS + 1),
        (crash_and_find_no_driver, 3),
        (crash_and_lose_the_state, 3),
        (lambda world: world.node.hardware.hang(SET_MODE, 0), 15),
        (lambda world: world.node.hardware.fail(READ, 0, pynvml.NVML_ERROR_GPU_IS_LOST), 3),
        (lose_the_kubelet, PAUSE_SECONDS + 10),
    ],
    ids=["failure", "withdrawn", "stop", "no driver", "no state", "hang", "lost", "no kubelet"],
)
def test_the_clients_are_restored_however_the_switch_ends(event, seconds):
    with paused() as (world, operator):
        event(world)
        world.until(lambda: operator.labels == LABELS, within=seconds)


@pytest.mark.parametrize("after", [False, True])
def test_a_crash_at_any_step_leaves_nothing_paused_and_the_gpu_switched(after):
    for effect in itertools.count(1):
        with serving("whole", mode="Enable") as world:
            operator, first = GpuOperator(world, leaving_seconds=1), world.node.agent.process
            first.kill_at(effect, after)
            world.node.order("")
            world.until(lambda w=world: w.node.annotation("status-gpu-0") == "", within=40)
            world.until(lambda o=operator: o.labels == LABELS, within=3)
            if first.alive:
                assert effect > 8
                return


def test_the_clients_are_restored_after_an_outage_and_after_a_lost_answer():
    with paused() as (world, operator):
        world.api.set_down(True)
        world.run(2 * PAUSE_SECONDS)
        world.api.lost_answers[world.node.agent.name] = 3
        world.api.set_down(False)
        world.until(lambda: operator.labels == LABELS, within=30)


@pytest.mark.parametrize("mode", ["Enable", "Auto"])
def test_pauses_that_do_not_help_are_bounded_and_ever_rarer(mode):
    with polling_every(30), World(["whole"], mig_mode=mode) as world:
        operator = GpuOperator(world)
        operator.held_by_host = {0}
        world.install().submit(SMALL)

        world.run(800)

        assert all(end - start < PAUSE_SECONDS + 2 for start, end in operator.pauses)
        first, second = operator.pauses
        assert second[0] - first[1] > 299
        assert "monitoring client" in world.events("n1")["NodeProblem"]


def test_a_gpu_that_can_never_be_reset_does_not_keep_another_waiting_for_long():
    with polling_every(30), serving("whole", "whole", mode="Enable") as world:
        operator = GpuOperator(world)
        operator.held_by_host = {0}
        world.node.order("", "whole")
        world.until(lambda: len(operator.pauses) == 2 and operator.pauses[1][1], within=900)

        world.node.order("", CARVED)

        world.until(lambda: is_on_offer(world, CARVED), within=660)


@pytest.mark.parametrize("read_before_the_pause", [False, True])
def test_a_driver_upgrade_during_a_pause_is_not_undone_and_leaves_nothing_paused(
    read_before_the_pause,
):
    with paused() as (world, operator):
        operator.begin_driver_upgrade(LABELS if read_before_the_pause else None)
        during = operator.labels
        assert not world.run(2 * PAUSE_SECONDS, until=lambda: operator.labels != during)

        operator.end_driver_upgrade()

        world.until(lambda: operator.labels == LABELS, within=1)


def test_an_upgrade_that_begins_between_the_read_and_the_write_is_not_undone(monkeypatch):
    with paused() as (world, operator):
        patch, during = world.api.patch, {}

        def racing(kind, name, body):
            if "true" in body.get("metadata", {}).get("labels", {}).values() and not during:
                during[EXPORTER] = "begun"
                operator.begin_driver_upgrade()
                during.update(operator.labels)
            return patch(kind, name, body)

        monkeypatch.setattr(world.api, "patch", racing)
        world.until(lambda: is_on_offer(world, CARVED), within=35)
        world.run(5)
        assert operator.labels == during


def test_a_refused_pause_is_not_repeated_and_the_switch_reports_its_cause(monkeypatch):
    with serving("whole", mode="Enable") as world:
        GpuOperator(world)
        patch = world.api.patch

        def refusing(kind, name, body):
            if "labels" in body.get("metadata", {}):
                raise ApiError(403, "the agent may not change metadata.labels")
            return patch(kind, name, body)

        monkeypatch.setattr(world.api, "patch", refusing)
        world.node.order(CARVED)
        world.until(lambda: "monitoring client" in error(world), within=2)
        world.run(100)
        assert len(label_writes(world)) == 1


def test_a_standby_agent_lets_go_of_the_gpus_for_a_switch_and_can_still_take_over():
    with installed(["whole"], mig_mode="Auto") as world:
        second = standing_by(world)
        pod = world.submit(SMALL)

        world.until(lambda: world.runs(pod), within=10)

        assert switches(world)[0].status == pynvml.NVML_ERROR_IN_USE
        world.run(10)
        take_over(world, second)
        world.until(lambda: world.node.offered(SMALL), within=2)


def test_a_standby_that_stops_leaves_the_pause_alone():
    with paused() as (world, operator):
        second = standing_by(world)
        second.stop()
        world.until(lambda: not second.alive)
        assert len(label_writes(world)) == 1
        assert operator.labels[EXPORTER] == PAUSED
