"""The planner's two writes for DRA. Neither allocates or frees a device."""

import time
from functools import partial
from http import HTTPStatus

from reslice.kube.api import DRA, Api, ignoring
from reslice.model.dra.classes import profile_class
from reslice.model.names import GROUP
from reslice.model.neighbours.dra import DeviceClass, ResourceClaim
from reslice.model.records import Json
from reslice.planner.writer import Write
from reslice.planning.snapshot import Pods, Snapshot

ENDED_ANNOTATION = f"{GROUP}/pod-ended"
AGAIN_SECONDS = 30
_EXTENDED = "-extended-resources-"
"""In the name of the claim that the scheduler makes for a plain request."""


def missing_classes(snapshot: Snapshot) -> list[Json]:
    """Returns a class for each profile of a DRA node whose resource name has none.

    None while no class is known at all: they may not have been read yet.
    """
    grids = {gpu.grid for node in snapshot.nodes if node.status.dra for gpu in node.status.gpus}
    classes = [it for it in snapshot.dra if isinstance(it, DeviceClass)] if grids else ()
    # Without its feature gate, the API server drops a class's resource name.
    known = {name for it in classes for name in (it.name, it.spec.extended_resource_name)}
    profiles = sorted({name for grid in grids if grid and classes for name in grid.by_name})
    return [
        body
        for body in map(profile_class, profiles)
        if known.isdisjoint((body["metadata"]["name"], body["spec"]["extendedResourceName"]))
    ]


def outlived_claims(snapshot: Snapshot) -> list[ResourceClaim]:
    """Returns the claims of plain pods that have ended, which Kubernetes 1.34 leaves allocated."""
    if all(node.status.dra.reuses_init_devices for node in snapshot.nodes if node.status.dra):
        return []
    live = {pod.uid for pod in Pods.of(snapshot.pods) if pod.slices and not pod.finished}
    claims = (it for it in snapshot.dra if isinstance(it, ResourceClaim))
    plain = (it for it in claims if _EXTENDED in it.metadata.name and live.isdisjoint(it.consumers))
    return [claim for claim in plain if claim.held]


class DraWrites:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._touched_at: dict[str, float] = {}

    def writes(self, snapshot: Snapshot) -> dict[str, Write]:
        if not snapshot.dra:
            return {}
        horizon = time.monotonic() - AGAIN_SECONDS
        self._touched_at = {uid: at for uid, at in self._touched_at.items() if at > horizon}
        outlived = (
            it for it in outlived_claims(snapshot) if it.metadata.uid not in self._touched_at
        )
        return {f"ResourceClaim {it.name}": partial(self._touch, it) for it in outlived} | {
            f"DeviceClass {body['metadata']['name']}": partial(self._create, body)
            for body in missing_classes(snapshot)
        }

    async def _create(self, body: Json) -> None:
        with ignoring(HTTPStatus.CONFLICT):
            await self._api.create(f"{DRA}/deviceclasses", body)

    async def _touch(self, claim: ResourceClaim) -> None:
        """Change a claim, so that Kubernetes looks at it and frees it if its pod is done."""
        about = claim.metadata
        patch = {"metadata": {"annotations": {ENDED_ANNOTATION: f"{time.time():.0f}"}}}
        with ignoring(HTTPStatus.NOT_FOUND):
            await self._api.patch(
                f"{DRA}/namespaces/{about.namespace}/resourceclaims/{about.name}", patch
            )
        self._touched_at[about.uid] = time.monotonic()
