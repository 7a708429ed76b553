"""GPUs that are kept from pods: by `--gpus`, by their fabric, or by their compute mode."""

import pynvml
import pytest

from reslice.agent.hardware.nvml import readiness
from reslice.agent.hardware.selection import EVERY_GPU, Selection
from reslice.model.hardware import decode_hardware
from tests.promises.world import LARGE, MEDIUM, SMALL, World, installed

SHARED = "nvidia.com/gpu.shared"
IN_PROGRESS = pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS
COMPLETED = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED


@pytest.fixture
def boot_id(tmp_path, monkeypatch):
    monkeypatch.setattr("reslice.agent.state.checkpoint.BOOT_ID", tmp_path / "boot_id")
    (tmp_path / "boot_id").write_text("first")
    return tmp_path / "boot_id"


def indices(node):
    return [gpu.index for gpu in decode_hardware(node.annotation("hardware"))]


def errors(node):
    return {k: v for k, v in node.raw["metadata"]["annotations"].items() if "error" in k}


@pytest.mark.parametrize("gpus", [Selection.parse("2"), Selection(frozenset(), {"gpu-n1-2"})])
def test_hidden_gpus_are_never_offered_changed_or_faulted_on(gpus):
    with installed(
        ["whole", f"{SMALL}@0", "whole"], mig_mode="Enable", agent={"gpus": gpus}
    ) as world:
        node = world.node
        assert world.places_of(world.running(LARGE)) == [f"n1 GPU 2 {LARGE}@0"]
        waiting = [world.submit(profile) for profile in ("whole", SMALL, MEDIUM)]
        node.hardware.machine.raise_xid(0, 79)
        node.hardware.machine.lose_gpu(1)
        assert not world.run(60, lambda: any(map(world.runs, waiting)))
        assert {attempt.gpu for attempt in node.hardware.attempts} == {2}
        assert (indices(node), errors(node), node.annotation("status-faults")) == ([2], {}, None)


def test_a_node_with_none_of_the_listed_gpus_offers_nothing():
    with installed(["whole"], mig_mode="Enable", agent={"gpus": Selection.parse("5")}) as world:
        world.run(30)
        assert (world.node.allocatable("whole"), world.node.hardware.attempts) == (0, [])
        assert world.saw("--gpus names 5")


def test_a_pod_keeps_a_gpu_that_becomes_hidden_and_nobody_gets_it_next():
    with installed([f"{LARGE}@0", f"{SMALL}@0"]) as world:
        node = world.node
        pod = world.running(LARGE, cuda=True)
        node.hardware.machine.raise_xid(0, 79)
        world.until(lambda: node.annotation("status-faults"))
        world.agent_options["gpus"] = Selection.parse("1")
        node.agent.stop()
        world.until(lambda: indices(node) == [1] and not errors(node), 30)
        assert (node.annotation("status-faults"), node.annotation("spec-gpu-0")) == (None, None)
        assert world.places_of(world.running(MEDIUM))[0].startswith("n1 GPU 1")
        assert world.runs(pod)
        world.finish(pod)
        heir = world.submit(LARGE)
        assert not world.run(30, lambda: world.runs(heir))
        assert node.hardware.layout(0) == f"{LARGE}@0"

        world.agent_options["gpus"] = EVERY_GPU
        node.agent.stop()
        world.until(lambda: world.runs(heir), 30)


@pytest.mark.parametrize("registers", [True, False])
def test_a_first_offer_waits_for_the_fabric_but_not_for_ever(registers):
    with World(["whole"]) as world:
        node = world.node
        node.hardware.machine.set_fabric(0, IN_PROGRESS)
        pod = world.install().submit("whole")
        assert not world.run(readiness.WAIT_SECONDS - 30, lambda: node.offered("whole"))
        assert "whole is not offered: Fabric Manager has not" in node.annotation("status-error-0")
        if registers:
            node.hardware.machine.set_fabric(0, COMPLETED)
        world.until(lambda: world.runs(pod) and not errors(node), 10 if registers else 40)


def test_the_fabric_is_awaited_again_after_a_reboot_but_not_after_a_restart(boot_id):
    with installed(["whole"]) as world:
        node = world.node
        node.hardware.machine.set_fabric(0, IN_PROGRESS)
        assert not world.run(20, lambda: not node.offered("whole"))
        node.agent.kill()
        world.run(5)
        assert (len(node.offered("whole")), errors(node)) == (1, {})

        boot_id.write_text("second")
        node.reboot()
        world.until(lambda: "Fabric" in (node.annotation("status-error-0") or ""), 30)
        pod = world.submit("whole")
        assert not world.run(60, lambda: node.offered("whole"))
        node.hardware.machine.set_fabric(0, COMPLETED)
        world.until(lambda: world.runs(pod))


@pytest.mark.parametrize("mig_mode", ["Enable", "Auto"])
def test_a_layout_that_a_reboot_has_wiped_is_restored_during_the_wait(boot_id, mig_mode):
    with installed(["whole"], mig_mode=mig_mode, forgets_mode=True) as world:
        node = world.node
        node.hardware.machine.set_fabric(0, COMPLETED)
        world.finish(world.running(SMALL))
        world.run(5)
        layout = node.hardware.layout(0)
        boot_id.write_text("second")
        node.reboot()
        world.until(lambda: "Fabric" in (node.annotation("status-error-0") or ""), 30)
        pod = world.submit(SMALL)
        assert not world.run(60, lambda: node.offered(SMALL))
        assert node.hardware.layout(0) == layout
        node.hardware.machine.set_fabric(0, COMPLETED)
        world.until(lambda: world.runs(pod), 30)


def test_shares_leave_the_offer_while_the_compute_mode_is_exclusive(tmp_path, monkeypatch):
    monkeypatch.setattr("reslice.agent.hardware.nvml.readiness.PROC", tmp_path)
    with installed(["whole", "whole"]) as world:
        node, machine = world.node, world.node.hardware.machine
        node.share({"gpus": [0, 1], "replicas": 2})
        world.until(lambda: node.allocatable(SHARED) == 4 and not world.placeholders(), 15)
        machine.set_compute_mode(0, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
        world.until(lambda: node.allocatable(SHARED) == 2 and errors(node))
        assert "EXCLUSIVE_PROCESS admits one process" in node.annotation("status-error-0")
        assert world.places_of(world.running(SHARED)) == ["n1 GPU 1 whole"]
        machine.set_compute_mode(0, pynvml.NVML_COMPUTEMODE_DEFAULT)
        world.until(lambda: node.allocatable(SHARED) == 4 and not errors(node))
