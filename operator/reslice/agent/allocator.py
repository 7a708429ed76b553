"""The kubelet's calls for a container: which devices, how it gets them, and when it may start."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import grpc

from reslice.agent.offers import OfferState
from reslice.agent.packing import flaw
from reslice.agent.steering import Request, for_placeholder, preferred, with_room_for
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.waking import sleep_until_set
from reslice.model.shares import uuid_of

if TYPE_CHECKING:
    from reslice.agent.plugin import Plugin

ALLOWANCE_VARIABLE = "RESLICE_GPU_MEMORY_MIB"
VACATING_SECONDS = 0.5
PRE_START_SECONDS = 25
"""Below the kubelet's deadline, so that the pod is told the cause."""

Context = grpc.aio.ServicerContext[Any, Any]


class Allocator:
    """While it answers, every new pod on the node waits. Only shares can need the API server."""

    def __init__(self, plugin: "Plugin", resource: str) -> None:
        self._plugin = plugin
        self._resource = resource

    async def GetPreferredAllocation(
        self, request: messages.PreferredAllocationRequest, _: Context
    ) -> messages.PreferredAllocationResponse:
        await self._plugin.listing.begin_allocation()
        response = messages.PreferredAllocationResponse()
        for container in request.container_requests:
            available, required = container.available_deviceIDs, container.must_include_deviceIDs
            wish = Request(set(available), list(required), container.allocation_size)
            response.container_responses.add(deviceIDs=await self._choose(wish))
        return response

    async def _choose(self, request: Request) -> list[str]:
        plugin = self._plugin
        ids = for_placeholder(plugin.listed(self._resource), request, plugin.given)
        if ids and (not self._flaw(ids) or await self._is_placeholder(ids)):
            return ids
        room = request.size
        if not request.required and any(o.shape.by_memory for o in plugin.listed(self._resource)):
            # An init container's shares are handed on, so they decide the device for its pod.
            requests = await plugin.arriving(self._resource) or [room]
            room = requests[0] if len(requests) == 1 else room
        terms = plugin.listed(self._resource), request, plugin.guide, plugin.given
        return (room > request.size and with_room_for(room, *terms)) or preferred(*terms)

    async def _is_placeholder(self, ids: Collection[str]) -> bool:
        """It takes all the time slices of a device, which no other pod may be given."""
        draining = (
            o for o in self._plugin.listed(self._resource) if o.state is OfferState.DRAINING
        )
        if set(ids) != {id_ for offer in draining for id_ in offer.ids}:
            return False
        requests = await self._plugin.arriving(self._resource)
        return requests is not None and all(count < len(ids) for count in requests)

    def _flaw(self, ids: Collection[str]) -> str | None:
        offers = {offer.address.uuid: offer for offer in self._plugin.listed(self._resource)}
        return flaw(ids, offers, self._plugin.guide.rules)

    async def Allocate(
        self, request: messages.AllocateRequest, context: Context
    ) -> messages.AllocateResponse:
        wanted = [list(container.devices_ids) for container in request.container_requests]
        ids = [id_ for container in wanted for id_ in container]
        await self._require_offered(ids, context)
        if cause := next(filter(None, map(self._flaw, wanted)), None):
            if not await self._is_placeholder(ids):
                self._plugin.listing.end_allocation()
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, cause)
            await self._require_offered(ids, context)
        self._plugin.note_allocation(self._resource, ids)
        self._plugin.wake()  # First, so that no pass judges the new record by an older pod list.
        await self._plugin.ledger.allocate(self._resource, ids)
        # Again, after the wait: success for an ID that is unlisted by now crashes the kubelet.
        await self._require_offered(ids, context)
        self._plugin.listing.end_allocation()
        try:
            return messages.AllocateResponse(container_responses=map(self._response, wanted))
        except OSError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _response(self, ids: Sequence[str]) -> messages.ContainerAllocateResponse:
        counts = Counter(map(uuid_of, ids))
        offers = [self._plugin.offers[self._resource, uuid] for uuid in counts]
        if any(offer.shape.shares for offer in offers):
            offers.sort(key=lambda offer: (offer.place.gpu, offer.place.instance.start))
        response = self._plugin.delivery.response([offer.address for offer in offers])
        if all(offer.shape.mib for offer in offers):
            mebibytes = (offer.shape.mib * counts[offer.address.uuid] for offer in offers)
            response.envs[ALLOWANCE_VARIABLE] = ",".join(map(str, mebibytes))
        return response

    async def PreStartContainer(
        self, request: messages.PreStartContainerRequest, context: Context
    ) -> messages.PreStartContainerResponse:
        """The kubelet hands a force-deleted pod's device on while its process still runs.

        Unlike in `Allocate`, waiting here holds up no other pod, and a refusal is retried.
        """
        deadline = time.monotonic() + PRE_START_SECONDS
        while waiting := self._plugin.vacancy.awaited(map(uuid_of, request.devices_ids)):
            if time.monotonic() > deadline:
                message = f"an earlier process may still run in {', '.join(waiting)}"
                await context.abort(grpc.StatusCode.UNAVAILABLE, message)
            await sleep_until_set(self._plugin.vacancy.changed, VACATING_SECONDS)
            self._plugin.wake()
        return messages.PreStartContainerResponse()

    async def _require_offered(self, ids: list[str], context: Context) -> None:
        offered = {id_ for o in self._plugin.listed(self._resource) if o.healthy for id_ in o.ids}
        for id_ in ids:
            if id_ not in offered:
                message = f"{id_} is not on offer as {self._resource}"
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
