"""Credential plugins that talk to their user, under a command and under a daemon."""

import json
import os
import pty
import subprocess
import sys

import pytest

VERSION = "client.authentication.k8s.io/v1"
ANSWER = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": "%s"}})
PROMPTING = (
    f"""echo "Code? $KUBERNETES_EXEC_INFO" >&2; read code; printf '{ANSWER}' "${{code:-none}}" """
)
COMMAND = """
from reslice.cli.inputs.connection import connected
async def main():
    async with connected(None, None) as client:
        print(client.configuration.api_key["BearerToken"])
"""
DAEMON = """
from reslice.kube.kubeconfig import load_configuration
async def main():
    print((await load_configuration()).api_key["BearerToken"])
"""


@pytest.fixture
def log_in(tmp_path):
    def start(script, stdin, program=COMMAND, **fields):
        plugin = {"apiVersion": VERSION, "command": "sh", "args": ["-c", script], **fields}
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://unused.invalid"}}],
            "users": [{"name": "c", "user": {"exec": plugin}}],
        }
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        return subprocess.Popen(
            [sys.executable, "-c", f"{program}\nimport asyncio; asyncio.run(main())"],
            env=os.environ | {"KUBECONFIG": str(tmp_path / "config")},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.mark.timeout(60)
@pytest.mark.parametrize("program", [COMMAND, DAEMON], ids=["command", "daemon"])
def test_a_prompt_shows_before_it_is_answered_also_when_the_output_is_piped(log_in, program):
    keyboard, terminal = pty.openpty()
    with (
        os.fdopen(terminal, "rb"),
        log_in(PROMPTING, terminal, program) as process,
        os.fdopen(keyboard, "wb", buffering=0) as keys,
    ):
        prompt, _, info = process.stderr.readline().partition(" ")
        assert (prompt, json.loads(info)["spec"]) == ("Code?", {"interactive": True})
        keys.write(b"1234\n")
        assert process.communicate() == ("Bearer 1234\n", "")


def test_a_plugin_gets_its_variables(log_in):
    variables = [{"name": "PROFILE", "value": "team"}]
    process = log_in(f"""printf '{ANSWER}' "$PROFILE" """, subprocess.DEVNULL, env=variables)
    assert process.communicate() == ("Bearer team\n", "")


def test_a_plugin_that_is_never_interactive_takes_none_of_the_input(log_in):
    process = log_in(PROMPTING, subprocess.PIPE, interactiveMode="Never")
    output, errors = process.communicate("meant for another\n")
    assert (output, '"interactive": false' in errors) == ("Bearer none\n", True)


@pytest.mark.parametrize(
    ("script", "fields", "first_line"),
    [
        ("echo 'Run login first.' >&2; exit 3", {}, "Run login first."),
        (PROMPTING, {"interactiveMode": "Always"}, "needs a terminal"),
        ("echo secret", {}, "gave no ExecCredential"),
    ],
    ids=["fails", "no terminal", "garbled"],
)
def test_a_failure_is_told_in_plain_text(log_in, script, fields, first_line):
    output, errors = log_in(script, subprocess.DEVNULL, **fields).communicate()
    assert first_line in errors.splitlines()[0]
    assert "plugin 'sh' has failed" in errors
    assert (output, "b'" in errors, "secret" in errors) == ("", False, False)
