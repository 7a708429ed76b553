"""Finds NVIDIA's driver, and other files, below a folder that stands for the host's root."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LIBRARY = "libnvidia-ml.so.1"
STANDARD_FOLDERS = (
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
)
"""Where nvidia-ctk finds the driver's libraries unaided."""
GKE_DRIVER = Path("/home/kubernetes/bin/nvidia")
_OTHER_FOLDERS = (
    "usr/local/lib",  # Talos
    "usr/local/glibc/usr/lib",  # Talos before 1.13
    "usr/lib/nvidia/tesla",  # Bottlerocket
    "usr/lib/aarch64-linux-gnu/nvidia",  # Jetson
    f"{GKE_DRIVER}/lib64",
    "usr/lib",
)
_ELF_32_BIT = b"\x7fELF\x01"
_MAX_LINKS = 40


def load_library(driver_root: Path | None) -> None:
    """Load NVML from below the root, so that pynvml's later load by soname finds it.

    Putting the root's library folder on LD_LIBRARY_PATH instead would swap our glibc too.
    """
    if driver_root is not None:
        ctypes.CDLL(str(find_library(driver_root)))


def find_library(driver_root: Path) -> Path:
    """Find NVML where the root's own linker would, or where a known platform keeps it."""
    for folder in _library_folders(driver_root):
        library = resolve(driver_root, f"{folder}/{LIBRARY}")
        if library.is_file():
            with library.open("rb") as file:
                if file.read(len(_ELF_32_BIT)) != _ELF_32_BIT:
                    return library
    raise FileNotFoundError(
        f"{LIBRARY} is in no library folder below {driver_root}: "
        "the NVIDIA driver is not installed yet, or --driver-root is wrong"
    )


def _library_folders(root: Path) -> Iterator[str]:
    cached = re.findall(rb"\0(/[^\0]*)/libnvidia-ml\.so\.1(?=\0)", _read(root, "/etc/ld.so.cache"))
    yield from map(os.fsdecode, cached)
    yield from _configured_folders(root, Path("/etc/ld.so.conf"), set())
    yield from STANDARD_FOLDERS
    yield from _OTHER_FOLDERS


def _configured_folders(root: Path, file: Path, included: set[Path]) -> Iterator[str]:
    """The folders that an ld.so.conf names. `included` ends a file that includes itself."""
    included.add(resolve(root, file))
    for line in os.fsdecode(_read(root, file)).splitlines():
        match line.partition("#")[0].split():
            case ["include", *patterns]:
                for pattern in (file.parent / each for each in patterns):
                    for found in sorted(resolve(root, pattern.parent).glob(pattern.name)):
                        if resolve(root, other := pattern.parent / found.name) not in included:
                            yield from _configured_folders(root, other, included)
            case folders:
                yield from folders


def _read(root: Path, path: str | Path) -> bytes:
    with contextlib.suppress(OSError):
        return resolve(root, path).read_bytes()
    return b""


def resolve(root: Path, path: str | Path) -> Path:
    """Follow links as a process chrooted into `root` would.

    On strings: a pass resolves hundreds of paths, and Path's operators would take most of its time.
    """
    here: list[str] = []
    ahead, links = str(path).split("/")[::-1], 0
    while ahead:
        if (part := ahead.pop()) == "..":
            del here[-1:]
        elif part not in ("", "."):
            try:
                target = os.readlink("/".join([str(root), *here, part]))  # noqa: PTH115
            except OSError:
                here.append(part)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(f"{root / str(path).lstrip('/')} is a loop of symbolic links")
            here = [] if target.startswith("/") else here
            ahead += target.split("/")[::-1]
    return root / "/".join(here)


class Root(NamedTuple):
    """A folder that the agent sees at one path and the host at another."""

    seen: Path
    on_host: Path = Path("/")

    def find(self, path: str | Path) -> Path:
        """Where the agent sees a path of this root. Absolute links stay inside the root."""
        return resolve(self.seen, path)

    def has(self, path: str | Path) -> bool:
        return self.find(path).exists()

    def text(self, path: str | Path) -> str:
        """A file's content, or nothing if it is absent."""
        file = self.find(path)
        return file.read_text(errors="replace") if file.is_file() else ""

    def glob(self, pattern: str) -> list[str]:
        """The paths that match. Only the last part may have wildcards."""
        path = Path(pattern)
        return sorted(str(path.parent / it.name) for it in self.find(path.parent).glob(path.name))

    def host_path(self, path: str | Path) -> str:
        return f"{str(self.on_host).rstrip('/')}/{str(path).lstrip('/')}"

    def below(self, path: Path) -> "Root":
        return Root(self.find(path), Path(self.host_path(path)))
