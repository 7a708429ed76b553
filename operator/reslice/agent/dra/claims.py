"""The ResourceClaims of the node's pods.

Claims cannot be watched by node, and every agent would otherwise hear of the whole cluster's. An
allocation does not change while a pod has it, so each is read once for each pod.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from reslice.kube.api import DRA, Api, ignoring
from reslice.model.layouts import Slice
from reslice.model.neighbours import RESOURCE_CLAIMS
from reslice.model.neighbours.dra import ResourceClaim, Result, refusal_of
from reslice.model.pods import Pod
from reslice.model.records import Json

_log = logging.getLogger(__name__)


class Claim(NamedTuple):
    """One that has been allocated devices of our driver's name."""

    uid: str
    name: str
    results: Sequence[Result]
    places: Sequence[Slice]
    """One for each result. Empty if another driver has named any of them."""
    refusal: str | None
    """What its configuration asks for that is not implemented."""
    pods: Sequence[Pod] = ()

    @property
    def held(self) -> list[Slice]:
        """Its devices, but for those to which it only has an administrator's access."""
        pairs = zip(self.places, self.results, strict=False)
        return [place for place, result in pairs if not result.admin_access]


class NodeClaims:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self._node = api, node
        self._known: dict[str, dict[str, Claim | None]] = {}
        """By a pod's UID and its claim's name. None for one that is for other drivers."""

    async def of(self, pods: Iterable[Pod]) -> Mapping[str, Claim]:
        """Returns the claims by UID. Raises ApiError."""
        asking = [pod for pod in pods if pod.resource_claims or pod.slices]
        await asyncio.gather(*map(self._read, asking))
        self._known = {pod.uid: self._known[pod.uid] for pod in asking}
        claims: dict[str, Claim] = {}
        for pod in asking:
            for claim in filter(None, self._known[pod.uid].values()):
                others = claims[claim.uid].pods if claim.uid in claims else ()
                claims[claim.uid] = claim._replace(pods=(*others, pod))
        return claims

    async def _read(self, pod: Pod) -> None:
        path, found = f"{DRA}/namespaces/{pod.namespace}/resourceclaims", []
        names = {it.claim for it in pod.resource_claims}
        # A client that is older than these fields of a pod's status drops them as it writes.
        is_nameless = "" in names or (pod.slices and all(it.name for it in pod.resource_claims))
        if is_nameless and pod.uid not in self._known:
            found = await self._api.list(path)
        for name in names - {"", *self._known.get(pod.uid, ())}:
            with ignoring(HTTPStatus.NOT_FOUND):
                found.append(await self._api.get(f"{path}/{name}"))
        known = self._known.setdefault(pod.uid, {})
        for raw in found:
            # The kubelet prepares no claim that is not reserved for the pod.
            if any(it["uid"] == pod.uid for it in raw.get("status", {}).get("reservedFor", ())):
                known[raw["metadata"]["name"]] = self._ours(raw)

    def _ours(self, raw: Json) -> Claim | None:
        try:
            claim = RESOURCE_CLAIMS.parse(raw)
        except ValueError as error:
            _log.warning("Ignoring the claim %s: %s", raw["metadata"]["name"], error)
            return None
        assert isinstance(claim, ResourceClaim)
        if not (claim.status.allocation and (results := claim.results)):
            return None
        places = [at[1] for it in results if (at := it.location) and at[0] == self._node]
        return Claim(
            claim.metadata.uid,
            claim.metadata.name,
            results,
            places if len(places) == len(results) else (),
            refusal_of(claim.status.allocation.devices.config),
        )
