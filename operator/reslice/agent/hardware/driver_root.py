"""The folder that holds NVIDIA's driver: its NVML library and its device nodes."""

import contextlib
import ctypes
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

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


def provide_capability_nodes(
    root: Path, proc: Path, gpu_minor: int, gpu_instance_id: int, compute_instance_id: int
) -> list[str]:
    """Name a slice's two capability nodes, after making sure that they exist below `root`.

    NVML creates them only in its caller's own /dev, which the container runtime never sees.
    """
    instance = proc / f"driver/nvidia/capabilities/gpu{gpu_minor}/mig/gi{gpu_instance_id}"
    (major,) = _numbers(proc / "devices", r"(\d+) nvidia-caps$")
    paths = []
    for access in (instance / "access", instance / f"ci{compute_instance_id}/access"):
        minor, mode = _numbers(access, r"DeviceFileMinor: (\d+)", r"DeviceFileMode: (\d+)")
        path = f"dev/nvidia-caps/nvidia-cap{minor}"
        _make_node(root / path, major, minor, mode)
        paths.append(f"/{path}")
    return paths


def _numbers(file: Path, *patterns: str) -> Iterator[int]:
    text = file.read_text()
    for pattern in patterns:
        if not (match := re.search(pattern, text, re.MULTILINE)):
            raise OSError(f"{file} has no line that matches '{pattern}'")
        yield int(match[1])


def _make_node(node: Path, major: int, minor: int, mode: int) -> None:
    number = os.makedev(major, minor)
    # The major number can change when the kernel module is loaded again.
    if node.is_char_device() and node.stat().st_rdev != number:
        node.unlink()
    if not node.exists():
        node.parent.mkdir(exist_ok=True)
        try:
            os.mknod(node, stat.S_IFCHR | mode, number)
        except OSError as error:
            raise OSError(f"cannot create {node}: {error.strerror}") from error
