"""Promises 1 and 3: each source of "in use" protects a slice by itself."""

import asyncio

import pynvml
import pytest

from reslice.agent.state.checkpoint import Checkpoint
from reslice.kube.api import PODS, ApiError
from tests.promises.hardware import DESTROY, LIST_PROCESSES
from tests.promises.world import MEDIUM, SMALL, World, installed

ONE = f"{SMALL}@0"


def require_left_alone(world):
    """Not even tried: the placeholder, which would refuse too, is a guard of its own."""
    world.node.order("")
    world.run(8)
    assert world.node.annotation("status-gpu-0") == f"{ONE}=used"
    assert world.node.annotation("status-plan") == world.node.annotation("spec-plan")
    assert world.node.annotation("status-error-0") is None
    assert not world.node.hardware.attempts


@pytest.mark.parametrize("init", [False, True], ids=["list", "checkpoint"])
@pytest.mark.parametrize("state", [None, "{"], ids=["lost", "corrupt"])
def test_without_its_own_record_the_agent_learns_of_a_holder_from_the_kubelet(init, state):
    with installed([ONE]) as world:
        world.node.kubelet.manager.keeps_checkpoint = init
        world.running(SMALL, init=init)
        world.node.agent.kill()
        world.node.spoil_state(state)

        require_left_alone(world)


def test_an_init_containers_slice_is_on_record_before_the_kubelet_has_the_answer():
    with installed([ONE]) as world:
        world.node.kubelet.manager.keeps_checkpoint = False
        pod = world.submit(SMALL, init=True)
        world.until(lambda: "answer Allocate" in world.node.agent.process.effects)
        world.node.agent.kill()

        require_left_alone(world)

        assert world.runs(pod)


def test_a_slice_with_an_outsiders_process_is_neither_offered_nor_destroyed():
    with installed([ONE]) as world:
        node = world.node
        node.hardware.start_process(node.hardware.uuid(0, ONE))
        world.until(lambda: not node.allocatable(SMALL), within=6)
        require_left_alone(world)
        assert not node.offered(SMALL)

        node.hardware.end_processes()

        world.until(lambda: node.hardware.done(DESTROY))


def test_a_process_that_starts_during_the_withdrawal_is_seen_by_the_last_check():
    with installed([ONE]) as world:
        node = world.node
        node.order("")
        world.until(world.placeholders)
        node.hardware.start_process(node.hardware.uuid(0, ONE))

        world.run(3)

        assert not node.hardware.attempts


@pytest.mark.parametrize("source", ["kubelet", "NVML", "API server"])
def test_nothing_is_destroyed_while_a_source_cannot_be_read(source):
    with installed([ONE]) as world:
        node = world.node
        # Off offer, so that no placeholder is needed, which would ask kubelet and API server too.
        holder = world.running(SMALL)
        node.order(ONE, drain=ONE)
        world.until(lambda: not node.offered(SMALL))
        node.order("", drain=ONE)
        world.run(1)
        if source == "NVML":
            node.hardware.fail(LIST_PROCESSES, 0, pynvml.NVML_ERROR_UNKNOWN)
        node.kubelet.answers_list = source != "kubelet"
        world.api.set_down(source == "API server")
        world.finish(holder)

        world.run(8)

        assert not node.hardware.attempts
        node.hardware.heal()
        node.kubelet.answers_list = True
        world.api.set_down(False)
        world.until(lambda: node.hardware.done(DESTROY))


def test_an_init_containers_slice_stays_on_record_while_the_pod_list_cannot_be_read(monkeypatch):
    with installed([ONE]) as world:
        world.node.kubelet.manager.keeps_checkpoint = False
        world.running(SMALL, init=True)
        answer = world.api.answer

        def without_pods(method, path, *rest):
            if path == PODS:
                raise ApiError(500, "no pods today")
            return answer(method, path, *rest)

        monkeypatch.setattr(world.api, "answer", without_pods)
        world.node.order(ONE)
        world.run(2)
        monkeypatch.undo()

        require_left_alone(world)


def test_a_restarting_kubelets_empty_list_frees_no_slice():
    with installed([ONE]) as world:
        world.node.kubelet.manager.keeps_checkpoint = False
        world.running(SMALL)
        world.node.order(ONE, drain=ONE)
        world.until(lambda: not world.node.offered(SMALL))
        world.node.kubelet.restart(0.2)

        require_left_alone(world)


def test_a_pod_starts_only_once_the_process_of_its_force_deleted_forerunner_has_ended():
    with installed([ONE]) as world:
        forerunner = world.running(SMALL, cuda=True)
        world.node.order(ONE)
        pod = world.submit(SMALL, cuda=True)
        world.run(1)
        world.delete(forerunner, force=True)
        world.until(lambda: world.saw(f"admits {pod}"), within=0.1)

        world.until(lambda: world.runs(pod), within=4)


@pytest.mark.parametrize("compute", ["none", "partial"])
def test_an_instance_that_no_compute_instance_fills_is_not_offered(compute):
    with installed([""]) as world:
        world.node.order("")
        world.run(1)
        world.node.hardware.add_instance(0, f"{MEDIUM}@0", compute)

        world.until(lambda: world.node.annotation("status-gpu-0"), within=6)

        assert not world.node.offered(MEDIUM)


def test_a_slice_that_the_kubelet_has_forgotten_goes_to_no_second_pod():
    with installed([f"{ONE} {SMALL}@1 {SMALL}@2"]) as world:
        kubelet, old = world.node.kubelet, world.running(SMALL)
        world.node.order(f"{ONE} {SMALL}@1 {SMALL}@2")
        world.submit(SMALL)
        world.until(lambda: kubelet.manager.allocating)
        world.finish(old)
        kubelet.listed_pods()

        world.running(SMALL, 2)


def test_a_slice_that_the_kubelet_gives_to_a_pod_as_well_as_the_placeholder_stays():
    with installed([ONE]) as world:
        node = world.node
        node.order("")
        world.until(lambda: world.saw("admits reslice-placeholder"))
        node.kubelet.inherit(world.submit(SMALL), [node.hardware.uuid(0, ONE)])

        world.run(3)

        assert not node.hardware.attempts


def test_allocate_refuses_a_slice_that_left_the_offer_while_the_record_was_stored(monkeypatch):
    monkeypatch.setattr(Checkpoint, "allocate", lambda *_: asyncio.sleep(2))
    with installed([ONE]) as world:
        pod = world.submit(SMALL)
        world.run(0.5)
        world.node.hardware.raise_xid(0, 48, ONE)

        world.until(lambda: world.node.kubelet.refusals, within=2)

        [refusal] = world.node.kubelet.refusals
        assert (refusal.pod, "is not on offer" in refusal.cause) == (pod, True)


def test_a_slice_that_a_pod_holds_under_another_name_is_offered_only_after_that_pod():
    with World([ONE]) as world:
        node, uuid = world.node, world.node.hardware.uuid(0, ONE)
        holder = world.submit("whole")
        node.kubelet.inherit(holder, [uuid])
        world.install()
        require_left_alone(world)
        assert not node.offered(SMALL)
        pod = world.submit(SMALL)

        node.order(ONE)
        world.finish(holder)

        world.until(lambda: world.runs(pod))


def test_nothing_is_offered_or_destroyed_while_a_pods_device_cannot_be_told_from_the_others():
    with World([ONE]) as world:
        world.node.kubelet.inherit(world.submit("whole"), ["0:0"])
        world.install()
        world.node.order("")

        world.run(3)

        assert "no UUID" in world.node.annotation("status-other-plugin")
        assert not world.node.kubelet.manager.listed
        assert not world.node.hardware.attempts


@pytest.mark.parametrize("display_server", [False, True])
def test_a_whole_gpu_waits_for_a_force_deleted_pods_process_but_not_the_hosts(display_server):
    with installed(["whole"]) as world:
        if display_server:
            world.node.hardware.start_process(world.node.hardware.gpus[0].uuid)
            world.run(6)
        holder, heir = world.running("whole", cuda=True), world.submit("whole")

        world.delete(holder, force=True)

        assert 2 < world.until(lambda: world.runs(heir)) < 4


def test_a_host_process_that_began_under_a_pod_holds_up_the_next_only_for_a_while():
    with installed(["whole"]) as world:
        holder, heir = world.running("whole"), world.submit("whole")
        world.node.hardware.start_process(world.node.hardware.gpus[0].uuid)

        world.finish(holder)

        assert world.until(lambda: world.runs(heir), within=25) > 15


def test_a_slice_is_recalled_also_if_its_force_deleted_pod_was_never_listed():
    with installed([f"{SMALL}@0"]) as world:
        node, pod = world.node, world.submit(SMALL)
        world.until(lambda: world.saw(f"admits {pod}"))
        node.hardware.start_process(node.hardware.uuid(0, f"{SMALL}@0"))

        world.delete(pod, force=True)

        world.until(lambda: not node.offered(SMALL))
