"""Keeps the node's ResourceSlices as they should be.

Each write makes the scheduler try every waiting pod again, so only what differs is written. The
kubelet deletes them when it restarts, and when no plugin has been registered for 30 s.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from reslice.kube.api import DRA, Api, ApiError
from reslice.kube.informer import Informer
from reslice.model.dra import DRIVER
from reslice.model.dra.devices import Version
from reslice.model.dra.slices import SPLIT_FROM
from reslice.model.names import GROUP
from reslice.model.nodes import Node
from reslice.model.records import Json

SLICES = f"{DRA}/resourceslices"
OURS = f"{GROUP}/gpu"
"""A label, since NVIDIA's own driver publishes under the same name."""
UNSEEN_SECONDS = 1
"""If the watch has not shown a ResourceSlice by then, it has been deleted again."""


class _Written(NamedTuple):
    spec: Json
    """Without the generation."""
    generation: int
    version: int
    at: float


class Pools:
    def __init__(self, api: Api, node: str, wake: Callable[[], None]) -> None:
        self.drops_counters = False
        """The API server lacks the feature gate DRAPartitionableDevices."""
        self._api, self._node = api, node
        self._selector = {
            "fieldSelector": f"spec.nodeName={node},spec.driver={DRIVER}",
            "labelSelector": OURS,
        }
        self._watched = Informer(api, SLICES, _name_and_version, wake, **self._selector)
        self._written: dict[str, _Written] | None = None
        self._is_split: bool | None = None

    async def run(self) -> None:
        await self._watched.run(self._note_break)

    async def is_split(self) -> bool:
        """Whether counters and devices go in separate ResourceSlices."""
        if self._is_split is None:
            about = await self._api.get("/version")
            # An API server that emulates an older release validates as that one did.
            minor = about.get("emulationMinor") or about["minor"]
            self._is_split = (Version.parse(f"1.{minor}") or SPLIT_FROM) >= SPLIT_FROM
        return self._is_split

    async def publish(self, node: Node, pools: Mapping[int, Sequence[Json]]) -> None:
        """`pools` has the specs of each GPU's ResourceSlices. All others of ours are deleted."""
        if self._written is None:
            self._written = {
                raw["metadata"]["name"]: _Written({}, raw["spec"]["pool"]["generation"], 0, 0)
                for raw in await self._api.list(SLICES, **self._selector)
            }
        written, versions = self._written, dict(self._watched.values())
        named = {
            gpu: {f"{self._node}-reslice-{gpu}-{part}": spec for part, spec in enumerate(specs)}
            for gpu, specs in pools.items()
        }
        writes = []
        for gpu, specs in named.items():
            old = {name: written[name] for name in specs if name in written}
            changed = [
                name for name, spec in specs.items() if name not in old or old[name].spec != spec
            ]
            # The scheduler ignores a pool until all of its newest generation are there.
            generation = max((it.generation for it in old.values()), default=0)
            generation += len(changed) > 1 or not old
            writes += [
                self._write(node, gpu, name, spec, generation)
                for name, spec in specs.items()
                if name in changed
                or old[name].generation != generation
                or self._was_altered(old[name], versions.get(name))
            ]
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                self._is_split = None  # The cluster may have been upgraded.
                raise outcome
        for name in written.keys() - {name for specs in named.values() for name in specs}:
            await self._api.delete(f"{SLICES}/{name}")
            del written[name]

    def _was_altered(self, written: _Written, watched: int | None) -> bool:
        if watched is not None:
            return watched > written.version
        return self._watched.synced and time.monotonic() > written.at + UNSEEN_SECONDS

    async def _write(self, node: Node, gpu: int, name: str, spec: Json, generation: int) -> None:
        assert self._written is not None
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
        metadata = {"name": name, "labels": {OURS: str(gpu)}, "ownerReferences": [owner]}
        whole = {"devices": None, "sharedCounters": None} | spec
        body = {
            "metadata": metadata,
            "spec": whole | {"pool": spec["pool"] | {"generation": generation}},
        }
        # A request that gets no answer may still have been carried out.
        self._written[name] = _Written({}, generation, 0, 0)
        try:
            stored = await self._api.patch(f"{SLICES}/{name}", body)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            stored = await self._api.create(SLICES, body)
        if "sharedCounters" in spec:
            self.drops_counters = not stored["spec"].get("sharedCounters")
        version = int(stored["metadata"]["resourceVersion"])
        self._written[name] = _Written(spec, generation, version, time.monotonic())

    def _note_break(self) -> None:
        self._is_split = None


def _name_and_version(raw: Json) -> tuple[str, int]:
    return raw["metadata"]["name"], int(raw["metadata"]["resourceVersion"])
