"""The other processes of the checks: our CUDA program, and an MPS daemon of our own."""

import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from reslice.cli.selftest import cuda

MPS_CONTROL = "nvidia-cuda-mps-control"
ANSWER_SECONDS = 60


class SkippedError(Exception):
    """The machine lacks what a check needs."""


class FailedError(Exception):
    pass


class Program:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        assert process.stdout
        self.pid, self._input, self._output = process.pid, process.stdin, process.stdout

    def multiply(self) -> None:
        self._input.write(b"\n")
        self.await_ready()

    def await_ready(self) -> None:
        if not select.select([self._output], [], [], ANSWER_SECONDS)[0]:
            raise FailedError(f"the CUDA program has not answered in {ANSWER_SECONDS} s")
        line = self._output.readline().decode(errors="replace").strip()
        if line == cuda.NO_LIBRARY:
            raise SkippedError(line)
        if line != cuda.READY:
            raise FailedError(line or "the CUDA program has crashed")


@dataclass(frozen=True)
class Launcher:
    """Starts programs that see one device, and no MPS daemon but one in `pipes`."""

    uuid: str
    pipes: Path
    libraries: Path | None

    @property
    def _environment(self) -> dict[str, str]:
        inherited = {name: v for name, v in os.environ.items() if not name.startswith("CUDA_")}
        folders = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY")
        ours = {"CUDA_VISIBLE_DEVICES": self.uuid, "CUDA_CACHE_DISABLE": "1"}
        return inherited | ours | dict.fromkeys(folders, str(self.pipes))

    @contextmanager
    def program(self, mib: int) -> Iterator[Program]:
        """Yields once the program holds its memory."""
        folder = [str(self.libraries)] if self.libraries else []
        command = [sys.executable, "-m", cuda.__name__, str(mib), *folder]
        process = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
        )
        try:
            program = Program(process)
            program.await_ready()
            yield program
        finally:
            try:
                process.communicate(timeout=ANSWER_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    @contextmanager
    def mps_daemon(self) -> Iterator[Callable[[str], str]]:
        """Yields a function that sends the daemon a command, and returns its answer."""
        run = partial(subprocess.run, env=self._environment, timeout=ANSWER_SECONDS)

        def control(command: str) -> str:
            done = run([MPS_CONTROL], input=f"{command}\n", capture_output=True, text=True)
            return str(done.stdout).strip()

        try:
            # The daemon would keep a pipe of ours open.
            quiet = subprocess.DEVNULL
            if status := run(
                [MPS_CONTROL, "-d"], stdin=quiet, stdout=quiet, stderr=quiet
            ).returncode:
                raise FailedError(f"{MPS_CONTROL} -d exited with status {status}")
            yield control
        finally:
            control("quit")
