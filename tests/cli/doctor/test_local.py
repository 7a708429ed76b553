"""`doctor --local` on simulated GPUs, and the machine that its report loads as."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pynvml
import pytest

from reslice.model.families import families
from reslice.sandbox.driver import Machine, SimulatedGpu, wired
from reslice.sandbox.driver.boards import Board, GpuProfile, board_of
from reslice.sandbox.driver.library import COMMANDS, Library
from reslice.sandbox.driver.replica import read_inventory, replica_of
from tests.cli.saved import run

H100 = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0", "3g.40gb@4"])
NEVER_SEEN = Board(
    "NVIDIA Z9: #1",
    49152,
    False,
    False,
    [
        GpuProfile("1g.12gb", 0, 31, 1, 2, [0, 2, 4, 6], 4, 12032, 20),
        GpuProfile("8g.48gb", 5, 2, 8, 8, [0], 1, 48640, 160),
    ],
    "blackwell",
)


@contextmanager
def installed(machine):
    machine.install()
    try:
        yield
    finally:
        machine.uninstall()


def local(machine, *flags):
    with installed(machine):
        return run("doctor", "--local", *flags)


def codes(machine):
    report = json.loads(local(machine, "-o", "json").stdout)
    return {finding["code"]: finding["message"] for finding in report["findings"]}


def replica(report, folder):
    (folder / "report").write_text(report)
    return replica_of(read_inventory(folder / "report"), folder / "replica")


def first_board(machine):
    board = machine.gpu(0).board
    return board._replace(profiles=sorted(board.profiles))


def test_it_only_asks_and_names_nothing_that_identifies_the_machine(tmp_path, monkeypatch):
    gpus = wired("bridges", [H100, SimulatedGpu("A100-40GB", mig=False, vm="passthrough")])
    machine = Machine.create(tmp_path, gpus)
    machine.add_instance(0, "2g.20gb@2", "none")
    pid = machine.start_process(machine.instances(0)["1g.10gb@0"])
    before, calls, call = (tmp_path / "state.json").read_bytes(), [], Library.call
    monkeypatch.setattr(Library, "call", lambda *them: calls.append(them[1]) or call(*them))

    results = local(machine), local(machine, "-o", "json")

    assert machine.changes() == []
    assert (tmp_path / "state.json").read_bytes() == before
    assert "nvmlDeviceGetGpuInstances" in calls
    assert {name for name in calls if "Get" not in name} == {"nvmlInit", "nvmlShutdown"}
    assert COMMANDS.keys().isdisjoint(calls)
    secrets = machine.gpu_uuid(0)[4:], machine.instances(0)["1g.10gb@0"][4:], str(pid), ":00.0"
    for result in results:
        assert (result.exit_code, "3g.40gb@4" in result.stdout) == (0, True)
        assert [secret for secret in secrets if secret in result.stdout] == []
    assert "#   Fix: sudo nvidia-smi -mig 1 -i 1" in results[0].stdout


@pytest.mark.parametrize("family", [f for f in families() if f.profiles], ids=lambda f: f.family)
def test_every_shipped_model_matches_and_survives_the_round_trip(tmp_path, family):
    first = family.profiles[0]
    carved = SimulatedGpu(family.family, instances=[f"{first.name}@{first.starts[-1]}"])
    machine = Machine.create(tmp_path / "real", [carved, SimulatedGpu(family.family, mig=False)])

    report = local(machine).stdout

    assert "GeometryMatches" in report
    copy = replica(report, tmp_path)
    assert local(copy).stdout == report
    assert first_board(copy) == first_board(machine)
    assert list(copy.instances(0)) == carved.instances


@pytest.mark.parametrize("flags", [(), ("-o", "json")])
def test_an_unknown_model_and_every_odd_state_survive_the_round_trip(tmp_path, flags):
    gpus = [
        SimulatedGpu("", board=NEVER_SEEN, instances=["1g.12gb@6"]),
        SimulatedGpu.without_mig(),
        SimulatedGpu("A30", mig=False, vm="passthrough", switch_pending=True),
        SimulatedGpu("H100-80GB-SXM"),
        H100,
        H100,
    ]
    machine = Machine.create(tmp_path / "real", gpus, version="999.1")
    machine.add_instance(3, "3g.40gb@4", "partial")
    machine.add_instance(3, "1g.10gb@0", "none")
    machine.lose_gpu(4)
    machine.trouble.fail("nvmlDeviceGetGpuInstances", pynvml.NVML_ERROR_NO_PERMISSION, None, gpu=5)

    result = local(machine, *flags)

    assert (result.exit_code, "999.1" in result.stdout) == (1, True)
    assert set(codes(machine)) == {
        *("UnknownModel", "NoMig", "GeometryMatches"),
        *("SwitchPending", "SplitInstance", "GpuUnreadable", "NeedsRoot"),
    }
    copy = replica(f"```yaml\n{result.stdout}```\n", tmp_path)
    assert local(copy, *flags).stdout == result.stdout
    copy.remove_instance(0, "1g.12gb@6")
    copy.add_instance(0, "8g.48gb@0")
    with pytest.raises(ValueError, match="does not fit"):
        copy.add_instance(0, "1g.12gb@0")


def test_each_difference_from_the_shipped_table_is_named(tmp_path):
    board = board_of(SimulatedGpu("A30"))
    small, _, *rest = board.profiles
    odd = board._replace(profiles=[small._replace(starts=[0, 1], limit=2), *rest])

    found = codes(Machine.create(tmp_path, [SimulatedGpu("", board=odd)]))

    assert (
        "the driver lacks 1g.6gb+me; 1g.6gb has starts [0, 1], not [0, 1, 2, 3]; "
        "1g.6gb has limit 2, not 4."
    ) in found["GeometryDiffers"]


def test_profiles_that_an_old_driver_hides_are_not_taken_for_a_match(tmp_path):
    machine = Machine.create(tmp_path / "real", [SimulatedGpu("A30", mig=False)], old_driver=True)

    report = local(machine).stdout

    assert list(codes(machine)) == ["ProfilesNotListed"]
    assert local(replica(report, tmp_path)).stdout == report
    (tmp_path / "other").mkdir()
    with pytest.raises(ValueError, match="take the inventory with MIG on"):
        replica(report.replace("A30", "A31"), tmp_path / "other")


def test_a_missing_driver_is_an_error_with_the_likely_remedy(tmp_path):
    machine = Machine.create(tmp_path / "real", [H100], driver_loaded=False)

    unloaded, elsewhere = local(machine), local(machine, "--driver-root", tmp_path)

    assert (unloaded.exit_code, unloaded.stdout, elsewhere.exit_code) == (1, "", 1)
    assert "Driver Not Loaded" in unloaded.stderr
    assert "--driver-root /run/nvidia/driver" in unloaded.stderr
    assert "in no library folder" in elsewhere.stderr


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("inventory: 1", "inventory: 2", "inventory: Input should be 1"),
        ("board: 0", "board: 3", "board 3, which is not listed"),
        ("index: 0", "index: 1", "numbered from 0"),
        ("3g.40gb@4", "3g.40gb@0", "does not fit beside 1g.10gb@0"),
        ("hopper", "turnip", "no architecture 'turnip'"),
        ("  profiles:", "  profiled:", "profiled: Extra inputs"),
        ("gpus:", "gpus: [", "while parsing"),
    ],
)
def test_a_damaged_report_is_refused_with_the_cause(tmp_path, old, new, complaint):
    report = local(Machine.create(tmp_path / "real", [H100])).stdout

    with pytest.raises(ValueError, match=complaint):
        replica(report.replace(old, new), tmp_path)


def test_the_documented_command_runs_on_a_report(tmp_path):
    report = local(Machine.create(tmp_path / "real", [H100])).stdout
    (tmp_path / "gpus.yaml").write_text(report.replace(" ", "\xa0"), encoding="utf-16")

    def on(name):
        command = ["-m", "reslice.sandbox.driver", tmp_path / name, "reslice", "doctor", "--local"]
        return subprocess.run([sys.executable, *command], capture_output=True, text=True)

    missing = on("missing.yaml")
    assert on("gpus.yaml").stdout == report
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
