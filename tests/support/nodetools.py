"""Finds the programs that a real node needs, or unpacks the distribution's without root."""

import functools
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

from reslice.sandbox.binaries import building, cache_directory

PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr", "runc", "busybox")
PACKAGES = ("containerd", "runc", "busybox-static")
NAMESPACES = ("unshare", "--user", "--map-root-user", "--mount", "--net", "--ipc", "--uts",
              "--pid", "--fork", "--kill-child", "--mount-proc")  # fmt: skip
INSTALL = "Install containerd, runc and a statically linked busybox, and put them on PATH."


class NoRealNode(Exception):
    """This machine cannot run a real kubelet. The message says what would change that."""


@functools.cache
def node_path() -> str:
    """Return a PATH that has all PROGRAMS, on a machine that lets us use them."""
    _run(
        [*NAMESPACES, "true"],
        "A real node needs Linux, util-linux and unprivileged user namespaces. On Ubuntu: "
        "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0",
    )
    path = os.environ["PATH"]
    if not _missing(path):
        return path
    unpacked = cache_directory() / "node-tools"
    with building(unpacked) as draft:
        if draft:
            unpack_packages(draft, PACKAGES, INSTALL)
    path = os.pathsep.join([*(str(unpacked / d) for d in ("usr/bin", "usr/sbin", "bin")), path])
    if missing := _missing(path):
        raise NoRealNode(f"{unpacked} lacks {', '.join(missing)}. {INSTALL}")
    return path


@functools.cache
def node_path_with_cdi() -> str:
    """The same, with a containerd that has CDI. Debian 13's also runs on Debian 12."""
    path = node_path()
    version = _run([shutil.which("containerd", path=path), "--version"], INSTALL).split()[2]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= (1, 7):
        return path
    unpacked, advice = (
        cache_directory() / "containerd-trixie",
        "Put containerd 1.7 or newer on PATH.",
    )
    with building(unpacked) as draft:
        if draft:
            unpack_packages(draft, ["containerd"], advice, _trixie_source(advice))
    return os.pathsep.join([str(unpacked / "usr/bin"), path])


def _trixie_source(advice: str) -> str:
    """From the mirror that this machine has for Debian 12."""
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]
    if not (mirror := re.search(r"^bookworm (\S+)$", _run(listing, advice), re.MULTILINE)):
        raise NoRealNode(advice)
    return f"deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror[1]} trixie main"


def _missing(path: str) -> list[str]:
    found = {name: shutil.which(name, path=path) for name in PROGRAMS}
    return [
        name
        for name, program in found.items()
        if not program or (name == "busybox" and not _is_static(Path(program)))
    ]


def _is_static(program: Path) -> bool:
    """Whether a 64-bit ELF file names no loader (PT_INTERP): our image has none to offer."""
    elf = program.read_bytes()
    if not elf.startswith(b"\x7fELF\x02"):
        return False
    table, size, count = struct.unpack_from("=Q14xHH", elf, 32)
    return all(struct.unpack_from("=I", elf, table + i * size) != (3,) for i in range(count))


def unpack_packages(target: Path, packages, advice: str, source: str = "") -> None:
    """`source` is a line of sources.list, to use in place of the machine's own."""
    scratch = target.parent
    (scratch / "lists/partial").mkdir(parents=True)
    # The machine's own lists may be empty or stale, and only root may refresh them. Its hooks
    # are for the machine's lists and cache, so they must not run for ours.
    (scratch / "apt.conf").write_text(
        f'Dir::State::Lists "{scratch}/lists"; Dir::Cache "{scratch}";\n'
        "#clear APT::Update::Pre-Invoke;\n"
        "#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    apt = ["apt-get", "--quiet", "--config-file", scratch / "apt.conf"]
    if source:
        (scratch / "sources.list").write_text(source)
        apt += [f"-oDir::Etc::SourceList={scratch}/sources.list", "-oDir::Etc::SourceParts=-"]
    _run([*apt, "update"], advice)
    _run([*apt, "download", *packages], advice, cwd=scratch)
    for package in scratch.glob("*.deb"):
        _run(["dpkg-deb", "--extract", package, target], advice)


def _run(argv, advice: str, cwd: Path | None = None) -> str:
    try:
        return subprocess.run(argv, cwd=cwd, check=True, capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise NoRealNode(f"{advice} (There is no {argv[0]}.)") from None
    except subprocess.CalledProcessError as error:
        raise NoRealNode(f"{advice} ({argv[0]} said: {error.stderr.strip()})") from None
