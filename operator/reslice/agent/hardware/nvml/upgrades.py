"""Tells when the NVIDIA driver has been upgraded under a running agent.

A process cannot swap a library that it has loaded, so the agent ends and is started again.
"""

from pathlib import Path

import pynvml

from reslice.agent.hardware import LibraryReplacedError
from reslice.agent.hardware.nvml.calls import nvml

MISMATCH = (
    "its library and its kernel module are of different versions, "
    "as after an upgrade that awaits a reboot"
)
_MAPS = Path("/proc/self/maps")


class Opener:
    """Calls nvmlInit, and judges whether a restart could cure a mismatch of versions.

    A host's packages can be newer than its loaded module for weeks. A new agent gets the same
    error there, and must stay to report it. So a mismatch ends the agent only if something has
    changed since the library first answered: the answer, or the library's file.
    """

    def __init__(self) -> None:
        self._first: tuple[bool, set[str]] | None = None

    def open(self) -> None:
        """Blocks. Raises LibraryReplacedError if a restart may help, else NVMLError or OSError."""
        try:
            nvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                raise
            if error.value != pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
                self._first = self._first or (False, set())
                raise
            now = True, loaded_files()
            self._first = self._first or now
            if now != self._first:
                raise LibraryReplacedError("the loaded NVML no longer fits its module") from error
            raise OSError(MISMATCH) from error
        self._first = False, set()


def loaded_files() -> set[str]:
    """The paths of this process's NVML. The kernel adds "(deleted)" to one that was replaced."""
    try:
        lines = _MAPS.read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {line.split(maxsplit=5)[-1] for line in lines if "/libnvidia-ml.so" in line}
