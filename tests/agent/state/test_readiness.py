"""The fabric and the compute mode, from the simulated driver to the causes by place."""

import pynvml
import pytest
from pynvml import NVML_COMPUTEMODE_DEFAULT as DEFAULT
from pynvml import NVML_COMPUTEMODE_EXCLUSIVE_PROCESS as EXCLUSIVE
from pynvml import NVML_COMPUTEMODE_PROHIBITED as PROHIBITED
from pynvml import NVML_GPU_FABRIC_STATE_COMPLETED as COMPLETED
from pynvml import NVML_GPU_FABRIC_STATE_IN_PROGRESS as IN_PROGRESS
from pynvml import NVML_GPU_FABRIC_STATE_NOT_STARTED as NOT_STARTED

from reslice.agent.hardware.nvml import readiness
from reslice.agent.state.node import NodeState, devices_of
from reslice.agent.state.offers import next_offers, unready
from reslice.agent.state.usage import Allocation, Usage
from reslice.model.shares import Rule
from reslice.sandbox.driver import SimulatedGpu
from tests.agent.hardware.conftest import boot, driver  # noqa: F401
from tests.agent.hardware.test_nvml import HALVES, UNKNOWN, read, remove_symbols
from tests.sandbox.test_driver import A100, H100

# ruff: noqa: F811 (fixtures)

WHOLE, GPU = SimulatedGpu(H100, mig=False), "nvidia.com/gpu"
WAITS = "Fabric Manager has not registered the GPU with the NVSwitch fabric yet"


def causes(driver, *offered, offers=None, replicas=None, held=(), **options):
    rules = (Rule(policy="p", gpus=(0,), replicas=replicas),) if replicas else ()
    usage = Usage((), {uuid: Allocation(resource=GPU) for uuid in held})
    found = unready(NodeState(read(driver), usage, rules=rules), offers or {}, offered, **options)
    return {f"{place.gpu} {place.instance}": cause for place, cause in found.items()}


@pytest.fixture
def proc(tmp_path, monkeypatch):
    proc = tmp_path / "proc"
    (proc / "self/ns").mkdir(parents=True)
    (proc / "self/ns/pid").symlink_to(readiness.HOST_PID_NAMESPACE)
    (proc / "7").mkdir()  # It has just ended.
    (proc / "8").mkdir()
    (proc / "8/comm").write_text("nvidia-persiste\n")
    monkeypatch.setattr(readiness, "PROC", proc)
    return proc


@pytest.mark.parametrize("old_driver", [False, True])
@pytest.mark.parametrize("state", [NOT_STARTED, IN_PROGRESS])
def test_whole_gpus_and_slices_wait_for_the_fabric(boot, driver, state, old_driver):
    machine = boot(WHOLE, HALVES, WHOLE, SimulatedGpu(A100, mig=False), old_driver=old_driver)
    machine.set_fabric(0, state)
    machine.set_fabric(1, state)
    assert causes(driver) == dict.fromkeys(["0 whole", "1 3g.40gb@0", "1 3g.40gb@4"], WAITS)
    machine.set_fabric(1, COMPLETED)
    assert causes(driver) == {"0 whole": WAITS}


def test_a_failed_registration_is_named_and_the_wait_is_bounded(boot, driver, monkeypatch, caplog):
    now = [1000.0]
    monkeypatch.setattr(readiness, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    boot(WHOLE).set_fabric(0, COMPLETED, pynvml.NVML_ERROR_TIMEOUT)
    cause = "the GPU could not join the NVSwitch fabric: Timeout"
    for seconds, expected in [(0, [cause]), (299, [cause]), (1, []), (1, [])]:
        now[0] += seconds
        assert list(causes(driver).values()) == expected
    assert caplog.messages == [f"GPU 0 waits no longer than 300 s: {cause}"]


def test_the_fabric_takes_back_nothing_that_is_offered_or_held(boot, driver):
    machine = boot(WHOLE)
    machine.set_fabric(0, IN_PROGRESS)
    uuid, devices = machine.gpu_uuid(0), devices_of(read(driver))
    assert causes(driver, offers=next_offers({}, devices, ())) == {}
    assert causes(driver, (GPU, uuid)) == {}
    assert causes(driver, held=[uuid]) == {}
    assert causes(driver, offers=next_offers({}, devices, [devices[0].place])) == {"0 whole": WAITS}


@pytest.mark.parametrize("call", ["nvmlDeviceGetGpuFabricInfo", "nvmlDeviceGetComputeMode"])
def test_a_passing_error_changes_no_cause(boot, driver, call):
    machine = boot(WHOLE, WHOLE)
    machine.set_fabric(0, IN_PROGRESS)
    machine.set_compute_mode(1, PROHIBITED)
    before = causes(driver)
    machine.trouble.fail(call, UNKNOWN, None)
    assert (len(before), causes(driver)) == (2, before)


def test_a_library_without_these_queries_holds_nothing_back(boot, driver):
    boot(WHOLE).set_fabric(0, IN_PROGRESS)
    remove_symbols("nvmlDeviceGet(GpuFabricInfo|ComputeMode).*")
    assert (read(driver)[0].error, causes(driver)) == (None, {})


@pytest.mark.parametrize(
    ("mode", "replicas", "named"),
    [
        (DEFAULT, 4, None),
        (EXCLUSIVE, None, None),
        (EXCLUSIVE, 1, None),
        (EXCLUSIVE, 4, "it has 4 shares, but with no MPS daemon in sight"),
        (PROHIBITED, None, "PROHIBITED admits no CUDA program; `nvidia-smi -i 0 -c DEFAULT`"),
        (PROHIBITED, 4, "PROHIBITED"),
    ],
)
def test_a_compute_mode_holds_back_only_what_cannot_work(boot, driver, proc, mode, replicas, named):
    boot(WHOLE).set_compute_mode(0, mode)
    found = list(causes(driver, replicas=replicas).values())
    assert [named in cause for cause in found] == ([True] if named else [])


def test_a_slices_own_compute_mode_counts(boot, driver):
    boot(HALVES).set_compute_mode(0, PROHIBITED)
    assert list(causes(driver)) == ["0 3g.40gb@0", "0 3g.40gb@4"]


def test_an_mps_daemon_makes_the_shares_usable_and_may_restart(boot, driver, proc, monkeypatch):
    boot(WHOLE).set_compute_mode(0, EXCLUSIVE)
    (proc / "7/comm").write_text("nvidia-cuda-mps-control"[:15] + "\n")
    assert causes(driver, replicas=4) == {}
    (proc / "7/comm").unlink()
    assert causes(driver, replicas=4) == {}
    monkeypatch.setattr(readiness, "RESTART_SECONDS", 0)
    assert list(causes(driver, replicas=4, has_mounts=True)) == ["0 whole"]


def test_without_the_hosts_processes_a_mount_is_taken_for_the_daemons(boot, driver, proc):
    boot(WHOLE).set_compute_mode(0, EXCLUSIVE)
    (proc / "self/ns/pid").unlink()
    (proc / "self/ns/pid").symlink_to("pid:[4026532000]")
    assert causes(driver, replicas=4, has_mounts=True) == {}
    assert list(causes(driver, replicas=4)) == ["0 whole"]
