"""Whether anyone listens on a socket. A process that was killed leaves its file behind."""

import contextlib
import socket
from pathlib import Path


def answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            with contextlib.suppress(BlockingIOError):  # It listens, but its queue is full.
                probe.connect(str(path))
        except OSError:
            return False
        return True
