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

from tests.cli.saved import as_json, complaint

ROOT = Path(__file__).parents[2]
RESLICE = [sys.executable, "-m", "reslice"]
CLUSTER = ["-f", str(ROOT / "examples/cluster")]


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


def test_a_namespace_narrows_the_pods_that_are_listed_and_not_the_plan():
    whole, narrow = as_json("plan", *CLUSTER), as_json("plan", *CLUSTER, "-n", "serving")

    assert [placed["pod"] for placed in narrow["placements"]] == ["serving/ocr", "serving/rank"]
    assert (len(whole["waiting"]), narrow["waiting"]) == (1, [])
    assert narrow["changes"] == whole["changes"]


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_closed_pipe_ends_a_command_in_silence(form):
    reader, writer = os.pipe()
    os.close(reader)

    with os.fdopen(writer) as pipe:
        command = [*RESLICE, "plan", *CLUSTER, "-o", form]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)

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


def on_a_terminal(**env):
    ours, theirs = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    shown = b""
    command = [*RESLICE, "plan", *CLUSTER]
    with subprocess.Popen(command, stdout=theirs, env=plain | {"TERM": "xterm"} | env):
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
