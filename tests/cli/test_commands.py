import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer

from reslice.cli.main import app

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands


def reslice(*arguments, stdin="", **env):
    return subprocess.run(
        [sys.executable, "-m", "reslice", *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | {"KUBECONFIG": "/nonexistent", "COLUMNS": "200"} | env,
    )


def test_every_flag_has_its_variable():
    params = [param for command in COMMANDS.values() for param in command.params]
    options = [param for param in params if param.param_type_name == "option"]

    assert options
    for option in options:
        assert option.envvar == "RESLICE_" + option.opts[0][2:].upper().replace("-", "_")


def test_the_manifests_set_only_variables_that_exist():
    known = {option.envvar for command in COMMANDS.values() for option in command.params}
    text = "".join(path.read_text() for path in (ROOT / "manifests").rglob("*.yaml"))

    assert {"RESLICE_NODE"} <= set(re.findall(r"RESLICE_\w+", text)) <= known


@pytest.mark.parametrize(
    ("arguments", "env", "status", "complaint"),
    [
        (["planner"], {}, 2, "cannot find a cluster; set KUBECONFIG"),
        (["planner"], {"KUBECONFIG": os.devnull}, 2, "cannot find a cluster"),
        (["planner"], {"KUBECONFIG": __file__}, 2, "cannot find a cluster"),
        (["planner", "--probe-address=8080"], {}, 2, "expected HOST:PORT"),
        (["agent"], {}, 2, "--node"),
        (["agent", "--node=n"], {"RESLICE_DEVICE_LIST_STRATEGY": "cdi"}, 2, "choose from envvar"),
        (["agent", "--node=n", "--ignore-xids=13;31"], {}, 2, "expected numbers"),
        (["plan"], {}, 2, "or name saved files with -f"),
        (["plan"], {"RESLICE_FILENAME": "/nonexistent"}, 2, "/nonexistent: No such file"),
        (["explain"], {}, 2, "POD"),
        (["demo", "--binaries=/nonexistent"], {}, 1, "kube-apiserver"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, env, status, complaint):
    done = reslice(*arguments, **env)

    assert done.returncode == status
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def test_help_loads_no_heavy_library():
    done = reslice("--help", PYTHONPROFILEIMPORTTIME="1")

    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"aiohttp", "grpc", "kopf", "kubernetes", "pydantic", "yaml"}
    assert not loaded & {"asyncio", "rich"}


def test_standard_input_can_be_a_pipe():
    saved = (ROOT / "examples/cluster/nodes.yaml").read_text()

    done = reslice("plan", "-f", "-", "-f", ROOT / "examples/pod.yaml", stdin=saved)

    assert "1 of 1 waiting pod would be served" in done.stdout


def test_the_wheel_carries_its_data(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        f"--directory={tmp_path}",
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = """
from reslice.model.data import data_folder
from reslice.model.families import family_of
assert family_of("A30").grid.width == 4
for name in ("crds", "examples", "geometries", "manifests"):
    print(next(data_folder(name).rglob("*.yaml")))
"""

    found = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )

    assert [Path(line).is_relative_to(tmp_path) for line in found.splitlines()] == [True] * 4
