"""Fetches what the images and the node are made of, once, into the user's cache."""

import asyncio
import os
import shutil
import sys
import zipfile

from reslice.sandbox.binaries import building, cache_directory
from tests.shipped.commands import run, run_confined, write
from tools.programs import install

CACHE = cache_directory() / "shipped"
_HOST_PACKAGES = {
    "buildah": ["buildah"],
    "debootstrap": ["debootstrap", "debian-archive-keyring"],
    "cc": ["gcc", "libc6-dev"],
    "openssl": ["openssl"],
}
_NODE_PACKAGES = "containerd runc containernetworking-plugins iptables iproute2 conntrack"
_UNATTENDED = {"DEBIAN_FRONTEND": "noninteractive", "TMPDIR": "/tmp"}


def cached(name, make):
    """Return the cache's folder of this name, which `make(folder)` fills if it is new."""
    with building(CACHE / name) as draft:
        if draft:
            make(draft)
    return CACHE / name


def install_host_programs():
    missing = [program for program in _HOST_PACKAGES if not shutil.which(program)]
    if packages := [package for program in missing for package in _HOST_PACKAGES[program]]:
        # The update fails if any one source does, which may be none that we need.
        script = 'apt-get update; apt-get -o DPkg::Lock::Timeout=600 install -y "$@"'
        arguments = "--no-install-recommends", *packages
        run("sh", "-c", script, "sh", *arguments, env=os.environ | _UNATTENDED)


def debian():
    """Return a minimal Debian 13, whose containerd is the first of Debian's to have CDI."""

    def make(root):
        packages = "--include=ca-certificates,netbase,tzdata"
        run_confined("debootstrap", "--variant=minbase", packages, "trixie", root)
        for litter in ("var/cache/apt/archives", "var/lib/apt/lists"):
            shutil.rmtree(root / litter)
            (root / litter).mkdir()

    return cached("debian-13", make)


def node_root():
    def make(root):
        run("cp", "-a", f"{debian()}/.", root)
        write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)  # Starts no service.
        shutil.copy("/etc/resolv.conf", root / "etc/resolv.conf")
        script = f"apt-get update; apt-get install -y --no-install-recommends {_NODE_PACKAGES}"
        run_confined("chroot", root, "sh", "-ec", script, env=os.environ | _UNATTENDED)

    return cached("node-root", make)


def python():
    """Return a Python that works once it is copied to /usr/local."""
    return cached("python-3.11", lambda to: _conda(to, "python 3.11.*", "pip", home="/usr/local"))


def kubernetes(version):
    """Return the folder of the programs of this minor version."""
    parts = [f"kubernetes-{part} {version}.*" for part in ("server", "node", "client")]
    return cached(f"kubernetes-{version}", lambda to: _conda(to, "etcd 3.4.*", *parts)) / "bin"


def nvml_headers():
    def make(folder):
        download = "download", "--no-deps", f"--dest={folder.parent}", "nvidia-nvml-dev==13.*"
        run(sys.executable, "-m", "pip", *download)
        with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
            (header,) = (name for name in wheel.namelist() if name.endswith("/nvml.h"))
            (folder / "nvml.h").write_bytes(wheel.read(header))

    return cached("nvml-13", make)


def _conda(prefix, *packages, home=None):
    asyncio.run(install(packages, prefix, home))
