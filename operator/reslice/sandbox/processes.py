"""Child processes that cannot outlive their parent, and waiting on conditions."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from reslice.sandbox.binaries import SandboxError

T = TypeVar("T")

# The guard kills the child's process group when its pipe closes, as it does however we die.
# PR_SET_PDEATHSIG would miss grandchildren, and fire when the starting *thread* ends.
_GUARD = 'read group || exit; read _; kill -s KILL -- "-$group"'
# The child reports to the guard itself, so there is no moment at which it runs unguarded.
_LAUNCH = 'echo $$ >&0; exec "$@" </dev/null'
# Inside a pod, these would lead a child to the surrounding cluster.
_IN_CLUSTER = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT")


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Poll until `condition` returns something truthy, and return that.

    An OSError (a missing file, a closed port, an ApiError) counts as "not yet".
    """
    deadline = time.monotonic() + timeout
    while True:
        cause = ""
        try:
            if result := condition():
                return result
        except OSError as error:
            cause = f" Last error: {error}"
        if time.monotonic() > deadline:
            raise SandboxError(f"Waited {timeout:g} s in vain for {what}.{cause}")
        time.sleep(0.05)


def tail(log: Path, lines: int = 30) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])


def _parent_of(pid: int) -> int | None:
    """None once all threads of the process have ended."""
    try:
        state, parent, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if (state, rest[15]) == (b"Z", b"1") else int(parent)


class Process:
    """A child whose output is appended to `log`. `env` adds to our own environment.

    It has its own session, so that Ctrl-C reaches only us and we stop things in order.
    """

    def __init__(
        self, argv: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        inherited = {name: value for name, value in os.environ.items() if name not in _IN_CLUSTER}
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._child = self._launch(argv, {**inherited, **(env or {})})
        self.pid = self._child.pid

    def _launch(
        self, argv: Sequence[str | Path], env: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as output:
            return subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCH, "sh", *argv],
                stdin=self._guard.stdin,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def returncode(self) -> int | None:
        """None while it runs."""
        if self._child.poll() is not None:
            self.stop()  # Its ID is free for reuse, so the guard must not fire later.
        return self._child.returncode

    def wait_until(self, condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
        """Like `wait_until`, but give up if the process exits, and show the end of its log."""

        def while_alive() -> T | None:
            if (status := self.returncode) is not None:
                raise SandboxError(f"Waited for {what}, but the process ended (status {status}).")
            return condition()

        try:
            return wait_until(while_alive, what, timeout)
        except SandboxError as error:
            raise SandboxError(f"{error}\nThe end of {self.log.name}:\n{tail(self.log)}") from None

    def children(self) -> list[int]:
        """The IDs of its own children that have not ended, such as a keeper's agent."""
        pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        return [pid for pid in pids if _parent_of(pid) == self.pid]

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """Freezes it for the length of the block."""
        os.kill(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def stop(self, grace: float = 0) -> int:
        """Kill it and its descendants; return its status. With `grace`, try SIGTERM that long."""
        if grace:
            self._child.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(grace)
        assert self._guard.stdin
        children = [] if self._guard.stdin.closed else self.children()
        self._guard.stdin.close()
        self._guard.wait()
        # They may hold a lock that the next process needs.
        wait_until(lambda: all(_parent_of(pid) is None for pid in children), "its children to end")
        return self._child.wait()
