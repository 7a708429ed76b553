"""The release workflow, as far as it can be checked outside GitHub."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.support.kubectl import ROOT
from tools.programs import program

WORKFLOW = ROOT / ".github/workflows/release.yaml"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def run_step(name, path, **variables):
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"].values()
    (script,) = (it["run"] for job in jobs for it in job["steps"] if it.get("name") == name)
    env = variables | {"PATH": f"{path}:{os.defpath}"}
    return subprocess.run(
        ["bash", "-ec", script], env=env, cwd=ROOT, capture_output=True, text=True
    )


def test_the_linter_passes_it():
    # Else the result would depend on which other linters this machine has.
    command = [program("actionlint"), "-shellcheck=", "-pyflakes=", WORKFLOW]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("tag", "status"), [(f"v{VERSION}", 0), (f"v{VERSION}1", 1)])
def test_only_the_tag_of_this_version_is_released(tag, status):
    done = run_step("The tag names this version", Path(sys.executable).parent, GITHUB_REF_NAME=tag)
    assert done.returncode == status, done.stderr


def test_the_image_is_named_after_the_repository_with_the_manifests_tag(tmp_path):
    for name in ("python", "helm", "docker"):
        (tmp_path / name).symlink_to("/bin/echo")
    variables = {"GITHUB_REPOSITORY": "Owner/Fork", "GITHUB_ENV": str(tmp_path / "env")}

    done = run_step("Build", tmp_path, GITHUB_REF_NAME=f"v{VERSION}", **variables)

    for arch in ("amd64", "arm64"):
        image = f"ghcr.io/owner/fork:{VERSION}-{arch}"
        assert f"build --tag {image} --platform linux/{arch} " in done.stdout
        assert f"--platform linux/{arch} {image} geometries" in done.stdout
    assert (tmp_path / "env").read_text() == f"IMAGE=ghcr.io/owner/fork:{VERSION}\n"


def test_one_name_is_published_for_both_architectures(tmp_path):
    for name in ("docker", "gh"):
        (tmp_path / name).symlink_to("/bin/echo")

    done = run_step("Publish", tmp_path, IMAGE="fork:1")

    assert done.stdout.splitlines()[1:4] == [
        "push fork:1-amd64",
        "push fork:1-arm64",
        "buildx imagetools create --tag fork:1 fork:1-amd64 fork:1-arm64",
    ]
