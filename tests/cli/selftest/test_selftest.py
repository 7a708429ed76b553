"""`reslice selftest` on the simulator, with stand-ins for CUDA."""

import json
import os
import re
import shutil
from pathlib import Path

import pynvml
import pytest

from reslice.cli.selftest import checks, workloads
from reslice.sandbox.driver import Machine, SimulatedGpu, wired
from reslice.sandbox.driver.library import Library
from reslice.sandbox.driver.replica import read_inventory
from tests.cli.doctor.test_local import installed
from tests.cli.saved import run
from tests.cli.selftest import stand_ins
from tests.cli.selftest.replay import differences

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="builds a shared library")

WHOLE = SimulatedGpu("H100-80GB-SXM", mig=False)
CARVED = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0", "3g.40gb@4"])
RECORDS = sorted(Path(__file__).parent.glob("records/*.json"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    stand_ins.build(folder := tmp_path_factory.mktemp("cuda"))
    return folder


@pytest.fixture
def selftest(built, tmp_path, monkeypatch):
    """The stand-ins come first on both paths, so that no real GPU is touched."""
    (tmp_path / "programs").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(built))
    monkeypatch.setenv("PATH", str(built))
    monkeypatch.setenv("PROGRAMS", str(tmp_path / "programs"))
    monkeypatch.setenv("MPS_LOG", str(tmp_path / "mps"))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(workloads, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(checks, "EVENT_WAIT_MS", 20)

    def selftest(machine, *flags, prepare=lambda: None):
        with installed(machine), stand_ins.mirrored(machine, tmp_path / "programs"):
            prepare()
            return run("selftest", *flags)

    return selftest


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path / "machine", wired("bridges", [WHOLE, CARVED]))


def results(result):
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def shortfalls(result):
    found = results(result).items()
    return {name: f"{c['outcome']}: {c['reason']}" for name, c in found if "reason" in c}


def mps_log(tmp_path):
    return [line.split() for line in (tmp_path / "mps").read_text().splitlines()]


def test_every_check_passes_and_nothing_is_changed_or_left(selftest, machine, tmp_path):
    samples = []
    result = selftest(machine, prepare=lambda: samples.append(stand_ins.add_gpm(machine)))
    assert (result.exit_code, shortfalls(result)) == (0, {})
    facts = {name: check["facts"] for name, check in results(result).items()}
    assert list(facts) == ["inventory", "reopening", "events", "process", "utilisation", "mps"]
    assert facts["reopening"]["times"] == 100
    assert facts["events"]["waitOf20TookMs"] >= 20
    assert (facts["process"]["hasItsOwnPid"], facts["process"]["listedMib"]) == (True, 2448)
    assert [facts["utilisation"][load]["SM_UTIL"] for load in ("idle", "busy")] == [0, 97]
    assert facts["utilisation"]["busy"]["DRAM_BW_UTIL"] is None
    assert facts["mps"]["refusal"] == "cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY"

    assert (machine.changes(), samples) == ([], [[]])
    (folder,) = {Path(folder) for _, folder in mps_log(tmp_path)}
    assert (folder.exists(), mps_log(tmp_path)[-1][0]) == (False, "quit")
    assert not any(Path("/proc", f.stem).exists() for f in (tmp_path / "programs").iterdir())


def test_the_record_identifies_nothing_and_replays_without_a_difference(
    selftest, machine, tmp_path
):
    pid = machine.start_process(machine.instances(1)["1g.10gb@0"])
    record = selftest(machine).stdout
    assert not re.search(rf"GPU-|MIG-|0000:|{pid}|{tmp_path}", record)
    calls = {(call["name"], call.get("gpu")): call for call in json.loads(record)["calls"]}
    assert calls["nvmlDeviceGetFieldValues", 1]["answer"] == [
        {"nvmlReturn": 0, "value": {"uiVal": 0}}
    ]
    assert {("nvmlDeviceGetNvLinkState", 0), ("nvmlGpuInstanceGetInfo", 1)} <= calls.keys()
    assert differences(record, tmp_path / "replica") == []
    (tmp_path / "record.json").write_text(record)
    assert len(read_inventory(tmp_path / "record.json").gpus) == 2


def test_a_replay_shows_another_error_and_another_answer(selftest, machine, tmp_path):
    machine.trouble.fail("nvmlDeviceGetMinorNumber", pynvml.NVML_ERROR_NO_PERMISSION, None, gpu=0)
    record = json.loads(selftest(machine).stdout)
    (count,) = (c for c in record["calls"] if c["name"] == "nvmlDeviceGetMaxMigDeviceCount")
    count["answer"] = 8
    assert differences(json.dumps(record), tmp_path / "replica") == [
        "GPU 0 nvmlDeviceGetMinorNumber[]: ['Insufficient Permissions'], simulated ['answered']",
        "GPU 1 nvmlDeviceGetMaxMigDeviceCount[]: ['8'], simulated ['7']",
    ]


def test_the_simulator_answers_as_each_recorded_machine_did(selftest, tmp_path):
    """Beside those in records/, one of the simulator's own with an old driver."""
    gpus = [SimulatedGpu("A100-40GB", mig=False, vm="passthrough"), SimulatedGpu.without_mig()]
    own = selftest(Machine.create(tmp_path / "old", gpus, old_driver=True)).stdout
    for name, record in {"own": own, **{file.stem: file.read_text() for file in RECORDS}}.items():
        assert differences(record, tmp_path / name) == [], name


def test_under_mig_only_an_idle_slice_is_used(selftest, machine, tmp_path):
    machine.start_process(machine.instances(1)["1g.10gb@0"])
    assert shortfalls(selftest(machine, "--gpu=1")) == {"utilisation": "skipped: MIG is on"}
    used = {file.read_text().split()[0] for file in (tmp_path / "programs").glob("*[0-9]")}
    assert used == {machine.instances(1)["3g.40gb@4"]}


@pytest.mark.parametrize(("kind", "skips"), [("compute", 3), ("mps", 3), ("graphics", 0)])
def test_a_gpu_on_which_another_program_computes_is_left_alone(selftest, machine, kind, skips):
    machine.start_process(machine.gpu_uuid(0), kind)
    result = selftest(machine)
    reason = "skipped: GPU 0 has no device that is known to be idle"
    assert (result.exit_code, list(shortfalls(result).values())) == (0, [reason] * skips)


def test_what_the_machine_lacks_is_skipped_with_the_reason(selftest, machine, monkeypatch):
    folder = machine.directory / "empty"
    folder.mkdir()
    (folder / "libcuda.so.1").touch()  # The loader goes no further than a broken one.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.setenv("PATH", str(folder))
    machine.trouble.fail("nvmlDeviceRegisterEvents", pynvml.NVML_ERROR_NOT_SUPPORTED, None)
    result = selftest(machine)
    assert result.exit_code == 0
    assert shortfalls(result) == {
        "events": "skipped: Not Supported",
        "process": "skipped: libcuda.so.1 cannot be loaded",
        "utilisation": "skipped: libcuda.so.1 cannot be loaded",
        "mps": "skipped: nvidia-cuda-mps-control is not installed",
    }


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("start", "nvidia-cuda-mps-control -d exited with status 1"),
        ("server", "the program has not become a client of the daemon"),
        ("limit", "a client with a limit of 1536 MiB got 2048"),
    ],
)
def test_a_failing_mps_daemon_is_quit_too(selftest, machine, tmp_path, monkeypatch, flaw, reason):
    monkeypatch.setenv("MPS_FLAW", flaw)
    result = selftest(machine)
    assert (result.exit_code, shortfalls(result)) == (1, {"mps": f"failed: {reason}"})
    assert mps_log(tmp_path)[-1][0] == "quit"


def test_a_cuda_error_and_a_leak_fail_their_checks(selftest, machine, monkeypatch):
    def leak(self, init=Library._init):
        leaked.append(os.open(os.devnull, os.O_RDONLY))
        init(self)

    leaked = []
    monkeypatch.setattr(Library, "_init", leak)
    monkeypatch.setenv("NO_FABRIC", "1")
    found = shortfalls(selftest(machine))
    for descriptor in leaked:
        os.close(descriptor)
    assert re.fullmatch(r"failed: 100 rounds have left \d+ files open", found.pop("reopening"))
    assert found == dict.fromkeys(["process", "utilisation", "mps"], "failed: cuInit: 802")


def test_a_process_or_a_load_that_nvml_misses_fails(selftest, machine, monkeypatch):
    monkeypatch.setattr(workloads, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(machine, "start_process", lambda *_, **__: None)
    monkeypatch.setattr(machine, "set_utilisation", lambda *_: None)
    assert shortfalls(selftest(machine)) == {
        "process": "failed: NVML does not list the process after 0 s",
        "utilisation": "failed: the figure gpu does not rise under load",
    }


def test_an_absent_gpu_or_driver_is_named(selftest, machine, tmp_path):
    assert "there is no GPU 2 among 2 GPUs" in selftest(machine, "--gpu=2").stderr
    unloaded = Machine.create(tmp_path / "unloaded", [WHOLE], driver_loaded=False)
    assert "cannot use the NVIDIA driver: Driver Not Loaded" in selftest(unloaded).stderr
