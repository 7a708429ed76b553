"""A machine's state in a directory, shared between processes that may be killed at any point."""

import fcntl
import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pynvml import NVML_ERROR_GPU_IS_LOST

from reslice.model.text import counted
from reslice.sandbox.driver.gpus import Gpu

Action = Literal["add_instance", "remove_instance", "reboot", "lose_gpu", "raise_xid"]

_VERSION_BYTES = 8


class Change(NamedTuple):
    """One attempt to change a GPU through NVML."""

    call: str
    gpu: int | None
    """None if the caller passed no handle."""
    instance: str | None
    """Such as `3g.40gb@4`. None for a mode switch, a bad handle or a bad profile id."""
    uuid: str | None
    """Of the MIG device concerned, if there is one; for a mode switch, of the GPU."""
    status: int
    """0 if it took effect, whatever the caller was told.

    For a mode switch that stays pending, the activation status.
    """
    time: float
    """When it ended, as `time.time()`."""


class Edit(NamedTuple):
    """Something that befell the hardware from outside NVML."""

    action: Action
    gpu: int | None
    """None for a reboot."""
    instance: str | None
    uuid: str | None
    """Of the instance's first MIG device, if it has one."""
    xid: int | None
    time: float


class Xid(NamedTuple):
    gpu: int
    resets: int
    code: int
    instance_id: int
    compute_id: int


@dataclass
class Trouble:
    """Something that a test has arranged for one NVML call, on one GPU or (None) on all."""

    call: str
    gpu: int | None
    seconds: float = 0
    hold: int = 0
    """Numbers the holds, so that a release is not missed when another hold follows at once."""
    status: int = 0
    times: int | None = None
    instance: str | None = None
    after_effect: bool = False


@dataclass
class State:
    gpus: list[Gpu]
    old_driver: bool
    driver_loaded: bool
    version: str | None = None
    troubles: list[Trouble] = field(default_factory=list)
    last_hold: int = 0
    last_pid: int = 2**22
    """Above every real pid, in case someone signals one."""
    log_bytes: int = 0
    """How much of the log counts, so that a change and its entry take effect together."""
    edit_bytes: int = 0
    xids: list[Xid] = field(default_factory=list)

    def troubles_of(self, call: str, gpu: int | None) -> list[Trouble]:
        return [t for t in self.troubles if t.call == call and t.gpu in (None, gpu)]

    def is_lost(self, gpu: int | None) -> bool:
        return gpu is not None and gpu < len(self.gpus) and self.gpus[gpu].lost

    def take_fault(self, call: str, gpu: int | None, instance: str | None = None) -> Trouble | None:
        """Use up one failure that was arranged for this instance, or (None) for any."""
        if self.is_lost(gpu):
            return Trouble(call, gpu, status=NVML_ERROR_GPU_IS_LOST)
        for fault in self.troubles_of(call, gpu):
            if fault.status and fault.instance == instance:
                if fault.times == 1:
                    self.troubles.remove(fault)
                elif fault.times:
                    fault.times -= 1
                return fault
        return None

    def gpu(self, index: int) -> Gpu:
        if not 0 <= index < len(self.gpus):
            raise ValueError(f"there is no GPU {index} among {counted(len(self.gpus), 'GPU')}")
        return self.gpus[index]


class Store:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # A mapped counter makes the check before each read free of system calls.
        with (directory / "version").open("r+b") as file:
            self._version = mmap.mmap(file.fileno(), _VERSION_BYTES)
        self._cached: tuple[bytes, State] | None = None

    @classmethod
    def create(cls, directory: Path, state: State) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "changes.jsonl").touch(exist_ok=False)
        (directory / "edits.jsonl").touch()
        _save(directory, state)
        (directory / "version").write_bytes(bytes(_VERSION_BYTES))

    def read(self) -> State:
        """The current state. Threads share it, so it must not be changed."""
        cached = self._cached
        if cached is None or cached[0] != self._version[:]:
            with self._locked("version", fcntl.LOCK_SH):
                cached = self._cached = (self._version[:], self._load())
        return cached[1]

    @contextmanager
    def edit(self) -> Iterator[State]:
        """A private copy of the state, saved unless the block raises. Never read or wait in it."""
        with self._locked("version", fcntl.LOCK_EX):
            state = self._load()
            yield state
            # The counter goes first: a kill in between then costs a reload, not a stale cache.
            self._version[:] = (int.from_bytes(self._version[:]) + 1).to_bytes(_VERSION_BYTES)
            _save(self._directory, state)

    def log(self, edited: State, change: Change) -> None:
        edited.log_bytes = self._append("changes.jsonl", edited.log_bytes, change)

    def log_edit(self, edited: State, edit: Edit) -> None:
        edited.edit_bytes = self._append("edits.jsonl", edited.edit_bytes, edit)

    def changes(self) -> list[Change]:
        return [Change(*row) for row in self._rows("changes.jsonl", self.read().log_bytes)]

    def edits(self) -> list[Edit]:
        return [Edit(*row) for row in self._rows("edits.jsonl", self.read().edit_bytes)]

    @contextmanager
    def present(self, mark: str) -> Iterator[None]:
        """Show that a caller waits or watches. A lock, which the kernel drops on a kill."""
        with self._locked(mark, fcntl.LOCK_SH):
            yield

    def is_present(self, mark: str) -> bool:
        # Under the main lock, or two askers would take each other for a caller.
        with self._locked("version", fcntl.LOCK_EX):
            try:
                with self._locked(mark, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    return False
            except BlockingIOError:
                return True

    @contextmanager
    def _locked(self, name: str, mode: int) -> Iterator[None]:
        # Opened afresh each time: flock excludes threads only if they do not share a descriptor.
        with (self._directory / name).open("ab") as file:
            fcntl.flock(file, mode)
            try:
                yield
            finally:
                # Closing alone would leave it locked by a child that was forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _append(self, log: str, size: int, row: Change | Edit) -> int:
        with (self._directory / log).open("r+b") as file:
            file.seek(size)
            return size + file.write(json.dumps(row).encode() + b"\n")

    def _rows(self, log: str, size: int) -> list[Any]:
        return list(map(json.loads, (self._directory / log).read_bytes()[:size].splitlines()))

    def _load(self) -> State:
        data = json.loads((self._directory / "state.json").read_bytes())
        data["gpus"] = [Gpu.decode(gpu) for gpu in data["gpus"]]
        data["troubles"] = [Trouble(**trouble) for trouble in data["troubles"]]
        data["xids"] = [Xid(*row) for row in data["xids"]]
        return State(**data)


def _save(directory: Path, state: State) -> None:
    draft = directory / "state.draft"
    draft.write_text(json.dumps(state, default=vars))
    draft.replace(directory / "state.json")
