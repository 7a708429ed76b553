"""Runs the doctor on a sandbox, and pastes what it prints into a shell."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.cli.saved import run


def findings(kubeconfig):
    """By code. The exit status must agree with them."""
    result = run("doctor", "--kubeconfig", kubeconfig, "-o", "json")
    found = json.loads(result.stdout)["findings"]
    assert result.exit_code == any(finding["severity"] == "blocker" for finding in found)
    return {finding["code"]: finding for finding in found}


def paste(plane, commands, kubeconfig=os.devnull):
    """A command that does not name its cluster gets `kubeconfig`."""
    assert commands
    path = os.pathsep.join([str(plane.binaries), str(Path(sys.executable).parent), os.defpath])
    env = os.environ | {"PATH": path, "HOME": str(plane.root), "KUBECONFIG": str(kubeconfig)}
    script = "\n".join(commands)
    done = subprocess.run(["sh", "-e"], input=script, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stderr}"
    return done.stdout
