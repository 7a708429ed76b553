"""What the agent remembers on disk: that it serves this node, and what it has allocated."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from reslice.agent.usage import Allocation
from reslice.model.records import Record, cause_of

_log = logging.getLogger(__name__)


class _Stored(Record):
    version: Literal[1] = 1
    serving: bool = False
    allocations: dict[str, Allocation] = {}  # noqa: RUF012 (pydantic copies defaults)


def lock_state(directory: Path) -> None:
    """Keep a second agent off the node for as long as this process lives."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(f"another agent is using {directory}") from None


class Ledger:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory / "state.json"
        self._stored = self._load()
        self.serving = self._stored.serving
        self.allocations = dict(self._stored.allocations)
        self._writing = asyncio.Lock()

    async def start_serving(self) -> None:
        self.serving = True
        await self._save()

    async def allocate(self, resource: str, uuids: Iterable[str]) -> None:
        self.allocations = self.allocations | {u: Allocation(resource=resource) for u in uuids}
        await self._save()

    async def revise(
        self, before: Mapping[str, Allocation], after: Mapping[str, Allocation]
    ) -> None:
        """Replace `before` with `after`, keeping whatever was allocated in between."""
        since = {uuid: a for uuid, a in self.allocations.items() if a is not before.get(uuid)}
        self.allocations = {**after, **since}
        await self._save()

    def _load(self) -> _Stored:
        try:
            return _Stored.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return _Stored()
        except ValueError as error:
            # The kubelet's list rebuilds the record, and the placeholder guards what it omits.
            kept = self._path.replace(self._path.with_suffix(".unreadable"))
            _log.error("Starting with no state; the old file is %s: %s", kept, cause_of(error))
            return _Stored()

    async def _save(self) -> None:
        async with self._writing:
            wanted = _Stored(serving=self.serving, allocations=self.allocations)
            if wanted == self._stored:
                return
            try:
                await asyncio.to_thread(self._write, wanted.model_dump_json())
                self._stored = wanted
            except OSError as error:
                # Refusing `Allocate` would fail the pod for good. Memory serves until a restart.
                _log.error("Cannot save %s: %s", self._path, error)

    def _write(self, text: str) -> None:
        draft = self._path.with_suffix(".new")
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
