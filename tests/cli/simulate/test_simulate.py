import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks import referee
from reslice.cli.main import app
from reslice.cli.simulate import files as simulate_files
from reslice.cli.simulate import report as simulate_report

EXAMPLE = Path(__file__).parents[3] / "examples" / "trace.csv"
ONE_GPU = ["--nodes=1", "--gpus-per-node=1", "--model=H100-80GB"]
TRACE = """name,arrival_s,duration_s,profile,count
a,0,600,4g.40gb,1
b,0,600,1g.20gb,1
c,0,600,1g.10gb,1
"""


@pytest.fixture(autouse=True)
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text(TRACE)
    return Path("trace.csv")


def simulate(*arguments, trace="trace.csv"):
    return CliRunner().invoke(app, ["simulate", str(trace), *ONE_GPU, *arguments])


def test_the_report_sets_reslice_beside_whole_gpus_and_a_static_layout():
    done = simulate("--static=3g.40gb,1g.10gb")

    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.exit_code, done.stderr) == (0, "")
    assert {
        "3 pods on 1 node with 1 x H100-80GB",
        "reslice Whole GPUs Static layout",
        "Mean wait 0 s 10.0 min 0 s",
        "4g.40gb (1 pod) 0 s 0 s never",
        "Utilisation 86% 29% 29%",
        "Pods that never ran 0 0 1",
        "The static layout has no 1g.20gb: 1 pod got 3g.40gb instead.",
        "The static layout has no 4g.40gb: 1 pod never ran.",
        "Waits leave out pods that never ran, which flatters a column that ran fewer.",
    } <= set(lines)


def test_the_examples_log_passes_the_referee_and_agrees_with_the_json(capsys):
    cluster = ["--nodes=2", "--gpus-per-node=4"]

    done = simulate(*cluster, "--log=log.jsonl", "-o", "json", trace=EXAMPLE)

    assert referee.main([str(EXAMPLE), "log.jsonl", *cluster]) == 0
    report, judged = json.loads(done.stdout), json.loads(capsys.readouterr().out)
    assert report["reslice"]["wait_by_profile_s"] == judged["wait_by_profile_s"]
    assert report["reslice"]["wait_mean_s"] < report["whole_gpus"]["wait_mean_s"]


def test_a_trace_of_which_nothing_can_run_is_reported_and_drawn(trace):
    trace.write_text("name,arrival_s,duration_s,profile,count\nhuge,0,60,7g.80gb,2\n")

    done = simulate("--static=7g.80gb", "--plot=plot.svg", "-o", "json")

    report = json.loads(done.stdout)
    assert (report["reslice"]["unstarted"], report["reslice"]["wait_mean_s"]) == (1, None)
    assert report["notes"] == ["No node can hold all the slices of huge."]
    assert "1 never ran" in Path("plot.svg").read_text()


def test_the_plot_takes_its_format_from_its_name():
    assert simulate("--plot=plot.PNG").exit_code == 0
    assert Path("plot.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--log=trace.csv"], "would overwrite the trace"),
        (["--log=symlink.png"], "would overwrite the trace"),
        (["--plot=hardlink.png"], "would overwrite the trace"),
        (["--log=both.png", "--plot=./both.png"], "would overwrite the log"),
        (["--log=old.jsonl", "--plot=missing/plot.png"], "cannot be written: No such file"),
        (["--log=."], "cannot be written: Is a directory"),
        (["--plot=plot.txt"], "end the name with .png"),
        (["--model=H1000"], "no GPU model is called"),
        (["--model=A30"], "trace.csv: line 2: this GPU model has no profile '4g.40gb'"),
        (["--static=7g.80gb:2"], "does not fit"),
        (["--nodes=0"], "Invalid value"),
    ],
)
def test_a_mistake_stops_it_before_the_replay_and_changes_no_file(
    trace, monkeypatch, arguments, complaint
):
    monkeypatch.delattr(simulate_report, "replay")
    Path("symlink.png").symlink_to(trace)
    Path("hardlink.png").hardlink_to(trace)
    Path("old.jsonl").write_text("old")
    before = {path: path.read_text() for path in Path().iterdir()}

    done = simulate(*arguments)

    assert (done.exit_code, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert {path: path.read_text() for path in Path().iterdir()} == before


def test_a_missing_trace_or_extra_is_named(monkeypatch):
    monkeypatch.setattr(simulate_files, "find_spec", lambda name: None)

    assert "reslice[plot]" in simulate("--plot=plot.png").stderr
    assert "cannot read gone.csv: No such file" in simulate(trace="gone.csv").stderr


def test_progress_shows_on_a_terminal_and_leaves_the_json_alone():
    terminal, stderr = pty.openpty()
    command = [sys.executable, "-m", "reslice", "simulate", "trace.csv", *ONE_GPU, "-o", "json"]
    env = os.environ | {"TERM": "xterm"}
    shown = b""

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=env) as process:
        os.close(stderr)
        with os.fdopen(terminal, "rb", buffering=0) as screen, suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
        report = json.load(process.stdout)

    assert b"100%" in shown
    assert report["reslice"]["pods"] == 3


def test_ordered_or_dra_keeps_a_freed_slice_from_a_younger_pod_of_its_profile(trace):
    rows = ["first,0,20,4g.40gb", "large,1,100,7g.80gb", "second,2,100,4g.40gb"]
    trace.write_text("\n".join(["name,arrival_s,duration_s,profile", *rows]))

    def waits(*flags):
        report = json.loads(simulate("-o", "json", *flags).stdout)
        by_profile = report["reslice"]["wait_by_profile_s"]
        return report["ordered"], report["known_durations"], by_profile["7g.80gb"]

    assert waits() == (False, False, 119)
    assert waits("--ordered") == (True, False, 19)
    assert waits("--backend", "dra") == (False, False, 19)
    assert waits("--known-durations") == waits("--ordered", "--known-durations") == (True, True, 19)
