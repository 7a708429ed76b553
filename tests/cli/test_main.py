"""What someone who is used to kubectl expects of every command."""

import os
import pty
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cli.saved import as_json, complaint, run

ROOT = Path(__file__).parents[2]
RESLICE = [sys.executable, "-m", "reslice"]
CLUSTER = ["-f", str(ROOT / "examples/cluster")]
PLAN = ["plan", *CLUSTER]
SIMULATE = ["simulate", "--nodes=1", "--gpus-per-node=1", "--model=A30", "/dev/stdin"]
TRACE = b"name,arrival_s,duration_s,profile\na,0,1,1g.6gb\n"


@pytest.fixture(autouse=True)
def _buffered(monkeypatch):
    """As for a user, so that a write can fail as late as the exit."""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


@pytest.fixture
def installed(tmp_path):
    """The environment of a user who has the project's programs, as pip would write them."""
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    for name, target in scripts.items():
        module, function = target.split(":")
        text = f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n"
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("reslice ex", "explain"),
        ("reslice --context c ex", "explain"),
        ("reslice plan --kube", "--kubeconfig"),
        ("reslice plan -o j", "json"),
    ],
)
def test_bash_completes(installed, words, offered):
    script = f"""source <(reslice completion bash)
        COMP_WORDS=({words}); COMP_CWORD={words.count(" ")}
        _reslice_completion reslice; echo "${{COMPREPLY[@]}}" """

    said = subprocess.check_output(["bash", "-c", script], env=installed, text=True)

    assert said.split() == [offered]


def test_kubectl_runs_and_completes_the_plugin(installed, binaries):
    def kubectl(*arguments):
        return subprocess.check_output([binaries / "kubectl", *arguments], env=installed, text=True)

    assert kubectl("reslice", "plan", "-h").startswith("Usage: kubectl reslice plan")
    assert kubectl("__complete", "reslice", "plan", "-o", "").split() == ["text", "json", ":0"]


def test_kubectls_flags_may_come_before_the_command():
    said = complaint("--context=c", "-n", "elsewhere", "explain", "finetune", *CLUSTER)

    assert "in namespace 'elsewhere'" in said


@pytest.mark.parametrize(
    "words",
    [
        ["plan", "-n=serving", "-o=json", "=".join(CLUSTER)],
        ["-n=serving", *PLAN, "-ojson"],
        ["-nserving", *PLAN, "--output=json"],
    ],
)
def test_a_flag_may_be_spelt_as_for_kubectl(words):
    assert run(*words).stdout == run(*PLAN, "-n", "serving", "-o", "json").stdout != ""


def test_an_alias_with_kubectls_flags_runs_every_command_but_misleads_no_daemon():
    alias = "--context", "c", "-n", "ml"

    assert run(*alias, "geometries").stdout.startswith("FAMILY")
    assert "Commands:" in run(*alias, "--help").stdout
    assert "cannot find a cluster" in complaint(*alias, "doctor")
    assert "No such option: --context" in complaint(*alias, "planner")


@pytest.mark.parametrize("command", [["plan"], ["status"], ["explain", "a"], ["release"]])
@pytest.mark.parametrize("name", ["", "a,b"])
def test_what_is_no_namespace_is_refused(command, name):
    assert "is not a namespace's name" in complaint(*command, "-n", name)


def test_help_cuts_no_summary_short():
    assert "...\n" not in run("--help").stdout.partition("Commands:")[2]


def test_a_namespace_narrows_the_pods_that_are_listed_and_not_the_plan():
    whole, narrow = as_json("plan", *CLUSTER), as_json("plan", *CLUSTER, "-n", "serving")

    assert [placed["pod"] for placed in narrow["placements"]] == ["serving/ocr", "serving/rank"]
    assert (len(whole["waiting"]), narrow["waiting"]) == (1, [])
    assert narrow["changes"] == whole["changes"]


@pytest.mark.parametrize("words", [PLAN, [*PLAN, "-o", "json"], SIMULATE])
def test_a_closed_pipe_ends_a_command_in_silence(words):
    reader, writer = os.pipe()
    os.close(reader)

    with os.fdopen(writer) as pipe:
        done = subprocess.run([*RESLICE, *words], input=TRACE, stdout=pipe, stderr=subprocess.PIPE)

    assert (done.returncode, done.stderr) == (141, b"")


def test_a_full_disk_is_named():
    with Path("/dev/full").open("w") as full:
        command = [*RESLICE, "completion", "zsh"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)

    assert (done.returncode, done.stderr) == (1, "reslice: [Errno 28] No space left on device\n")


def test_ctrl_c_ends_a_command_in_silence(tmp_path):
    os.mkfifo(slow := tmp_path / "slow.yaml")
    process = subprocess.Popen(
        [*RESLICE, "plan", "-f", slow],
        stderr=subprocess.PIPE,
        # A job in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    with slow.open("w"):
        process.send_signal(signal.SIGINT)
        _, said = process.communicate()

    assert (process.returncode, said) == (130, b"")


def on_a_terminal(words=PLAN, **env):
    ours, theirs = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    shown = b""
    env = plain | {"TERM": "xterm"} | env
    with subprocess.Popen([*RESLICE, *words], stdin=subprocess.PIPE, stdout=theirs, env=env) as it:
        it.stdin.write(TRACE)
        it.stdin.close()
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown


def test_only_a_terminal_gets_colours_and_no_color_turns_them_off():
    green, plain = b"\x1b[32m", on_a_terminal(NO_COLOR="1")

    assert green in on_a_terminal()
    assert b"before" in plain
    assert b"\x1b" not in plain
    assert b"\x1b" not in subprocess.check_output([*RESLICE, "plan", *CLUSTER])


def test_no_color_also_holds_for_tables():
    shown = on_a_terminal(SIMULATE, NO_COLOR="1")

    assert b"Mean wait" in shown
    assert b"\x1b" not in shown
