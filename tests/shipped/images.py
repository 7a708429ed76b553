"""Builds the unchanged Dockerfile with buildah, on stand-ins for the images that it pulls.

No container registry is needed: each base is Debian 13, and the Go stage yields standins/ctk.py.
"""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.shipped import downloads
from tests.shipped.commands import run, run_confined, write
from tools import ROOT

REPOSITORY = "registry.example.com/reslice"
RELEASED_COMMIT = "fd18ed5"
PAUSE = "localhost/pause:1"
STANDINS = Path(__file__).with_name("standins")

_UBUNTU = "docker.io/library/ubuntu:24.04"
_PYTHON = "docker.io/library/python:3.11-slim-trixie"
_GOLANG = "docker.io/library/golang:1-trixie"
_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_GO = "#!/bin/sh -e\ninstall -D /usr/local/bin/ctk.py /go/bin/nvidia-ctk\n"
# The released Dockerfile has no lock, and must not get libraries that came after it.
_RELEASED_CONSTRAINTS = "kopf<2\nkubernetes<38\nprotobuf<8\npydantic<3\n"
_KEPT_BUILDS = 4


@dataclass(frozen=True)
class Release:
    """A source tree, and the image that its Dockerfile gives."""

    source: Path
    tag: str
    archive: Path


def working_tree():
    return _build(ROOT, "working-tree")


def released():
    def extract(folder):
        run("git", "-C", ROOT, "archive", f"--output={folder.parent}/tar", RELEASED_COMMIT)
        run("tar", "-xf", folder.parent / "tar", "-C", folder)

    source = downloads.cached(f"source-{RELEASED_COMMIT}", extract)
    return _build(source, RELEASED_COMMIT, _RELEASED_CONSTRAINTS)


def pod_archives():
    """Return the images that every node needs: the sandbox's, and that of the examples."""
    return [_bases() / "pause.tar", _bases() / "ubuntu.tar"]


class _Buildah:
    """Keeps its images in a scratch folder, apart from the machine's own."""

    def __init__(self, scratch):
        self.scratch = scratch

    def __call__(self, *argv):
        store = f"--root={self.scratch}/images", f"--runroot={self.scratch}/run"
        env = os.environ | {"TMPDIR": str(self.scratch)}
        return run_confined("buildah", *store, "--storage-driver=overlay", *argv, env=env)

    def derive(self, name, base, copies, *config):
        container = self("from", "--pull-never", base).strip()
        for source, target in copies.items():
            self("copy", container, source, target)
        self("config", f"--env=PATH={_PATH}", *config, container)
        self("commit", "--rm", "--quiet", container, name)

    def save(self, name, archive):
        self("push", "--quiet", name, f"docker-archive:{archive}:{name}")


def _bases():
    def make(folder):
        buildah = _Buildah(folder.parent)
        buildah.derive(_UBUNTU, "scratch", {downloads.debian(): "/"})
        buildah.derive(_PYTHON, _UBUNTU, {downloads.python(): "/usr/local"})
        # As PID 1, sleep would ignore the signal that stops it.
        pause = '--entrypoint=["sh", "-c", "trap exit TERM; sleep infinity & wait"]'
        buildah.derive(PAUSE, _UBUNTU, {}, pause)
        for name, file in {_UBUNTU: "ubuntu", _PYTHON: "python", PAUSE: "pause"}.items():
            buildah.save(name, folder / f"{file}.tar")

    return downloads.cached("bases", make)


def _build(source, tag, constraints=""):
    def make(folder):
        scratch = folder.parent
        buildah = _Buildah(scratch)
        buildah("pull", "--quiet", f"docker-archive:{_bases()}/python.tar")
        write(scratch / "go", _GO, 0o755)
        programs = dict.fromkeys((scratch / "go", STANDINS / "ctk.py"), "/usr/local/bin/")
        buildah.derive(_GOLANG, _PYTHON, programs)
        flags = "--isolation=chroot", "--pull-never", *_pip_mounts(scratch, constraints)
        buildah("build", *flags, f"--tag={REPOSITORY}:{tag}", source)
        buildah.save(f"{REPOSITORY}:{tag}", folder / "image.tar")

    folder = downloads.cached(f"builds/{tag}-{_fingerprint(source)}", make)
    folder.touch()
    builds = [archive.parent for archive in folder.parent.glob("*/image.tar")]
    for stale in sorted(builds, key=os.path.getmtime)[:-_KEPT_BUILDS]:
        shutil.rmtree(stale)
    return Release(source, tag, folder / "image.tar")


def _pip_mounts(scratch, constraints):
    """Return flags that have pip trust what the host trusts, and leave nothing in the image."""
    folder = scratch / "pip"
    write(folder / "constraints.txt", constraints)
    shutil.copy(os.environ.get("PIP_CERT", "/etc/ssl/certs/ca-certificates.crt"), folder / "ca.crt")
    settings = "cert = /etc/pip/ca.crt\nconstraint = /etc/pip/constraints.txt\ntimeout = 180\n"
    write(folder / "pip.conf", f"[global]\n{settings}")
    return f"--volume={folder}:/etc/pip:ro", f"--volume={folder}/pip.conf:/etc/pip.conf:ro"


def _fingerprint(source):
    """Return a hash of all that goes into the image."""
    context = re.findall(r"^!(.+)$", (source / ".dockerignore").read_text(), re.MULTILINE)
    files = [Path(__file__), STANDINS / "ctk.py", source / "Dockerfile"]
    files += [file for name in context for file in (source / name, *(source / name).rglob("*"))]
    digest = hashlib.sha256()
    for file in sorted(files):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(bytes(file) + file.read_bytes())
    return digest.hexdigest()[:16]
