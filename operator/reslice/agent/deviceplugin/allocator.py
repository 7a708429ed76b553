"""The kubelet's calls for a container: which devices, how it gets them, and when it may start."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence, Set
from typing import NoReturn

import grpc

from reslice.agent.deviceplugin.callers import CallFacts, RefusalError
from reslice.agent.deviceplugin.choosing.by_memory import Commitments, Inventory, commitments
from reslice.agent.deviceplugin.choosing.calls import ContainerCall
from reslice.agent.deviceplugin.choosing.devices import flaw
from reslice.agent.deviceplugin.choosing.steering import (
    Request,
    for_placeholder,
    sparing,
    with_room_for,
)
from reslice.agent.deviceplugin.plugin import Plugin
from reslice.agent.deviceplugin.response import response_for
from reslice.agent.runtime.limits import ALLOWANCE_VARIABLE, limit_variables
from reslice.agent.state.offers import OfferState
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.timing import sleep_until_set
from reslice.model.shares import uuid_of

VACATING_SECONDS = 0.5
PRE_START_SECONDS = 25
"""Below the kubelet's deadline, so that the pod is told the cause."""

_log = logging.getLogger(__name__)


class CallError(Exception):
    """Has the code and the cause with which the kubelet's call fails."""


class Allocator:
    """Serves one resource. The kubelet admits no other pod while it waits for an answer."""

    def __init__(
        self, plugin: Plugin, resource: str, prepare_start: Callable[[Set[str]], Awaitable[None]]
    ) -> None:
        """`prepare_start` has the kubelet hold back a container on these UUIDs, if it must."""
        self._prepare_start = prepare_start
        self._plugin = plugin
        self._resource = resource
        self._advised: dict[frozenset[str], CallFacts] = {}
        """For the `Allocate` that follows, in which it is too late to ask the kubelet safely."""

    async def GetPreferredAllocation(
        self, request: messages.PreferredAllocationRequest
    ) -> messages.PreferredAllocationResponse:
        self._advised = {}
        response = messages.PreferredAllocationResponse()
        with self._refusing():
            for container in request.container_requests:
                available, required = (
                    container.available_deviceIDs,
                    container.must_include_deviceIDs,
                )
                asked = Request(set(available), list(required), container.allocation_size)
                facts = await self._facts(asked.size)
                await self._plugin.listing.begin_allocation()
                ids = await self._choose(asked, facts)
                self._advised[frozenset(ids)] = facts
                response.container_responses.add(deviceIDs=ids)
        return response

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except RefusalError as error:
            self._plugin.listing.end_allocation()
            self._refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

    def _refuse(self, code: grpc.StatusCode, cause: str) -> NoReturn:
        """The kubelet tells the pod the cause, in its status or in an Event."""
        _log.warning("Refusing a container its %s: %s", self._resource, cause)
        self._plugin.wake()
        raise CallError(code, cause)

    async def _facts(self, size: int) -> CallFacts:
        offers, gpus = self._plugin.listed(self._resource), self._plugin.guide.gpus
        models = {gpus[o.place.gpu].model for o in offers if o.place.gpu in gpus}
        are_alike = len(models) <= 1 and len({o.place.instance.profile for o in offers}) <= 1
        matters = not are_alike or any(offer.shape.size > 1 for offer in offers)
        callers, given = self._plugin.callers, self._plugin.checkpoint.admitting
        facts = await callers.facts(self._resource, size, matters=matters)
        resources = {resource for resource, _ in self._plugin.offers}
        return facts._replace(turn=await callers.turn(self._resource, size, resources, given))

    def _inventory(self, facts: CallFacts) -> Inventory:
        offers, guide = self._plugin.listed(self._resource), self._plugin.guide
        own = facts.caller.key if facts.caller else None
        others = (call for call in facts.calls if call.key != own)
        promised, taken = commitments(others, facts.grants, offers, guide.sizes)
        due = Commitments({*promised, *facts.reserved}, taken)
        # An ended pod's slice counts as free, or a plain pod would be sent to a promised one.
        records = self._plugin.checkpoint.allocations
        given = [id_ for id_ in self._plugin.given if records[id_].pod not in facts.ended]
        return Inventory(offers, guide, due, given)

    async def _choose(self, request: Request, facts: CallFacts) -> list[str]:
        plugin, inventory = self._plugin, self._inventory(facts)
        if caller := facts.caller:
            ids = inventory.choose(caller, request)
            if len(ids) == request.size:
                return ids
            if caller.entitlement:
                raise _refusal(caller, inventory.shortage(caller.entitlement, request.available))
        ids = for_placeholder(plugin.listed(self._resource), request, plugin.given)
        if ids and (not self._flaw(ids) or await self._is_placeholder(ids)):
            return ids
        room = request.size
        if not request.required and any(o.shape.by_memory for o in plugin.listed(self._resource)):
            # An init container's shares are handed on, so they decide the device for its pod.
            room = facts.arriving[0] if len(facts.arriving) == 1 else room
        terms = (
            inventory.spared,
            plugin.listed(self._resource),
            request,
            plugin.guide,
            inventory.given,
        )
        return (room > request.size and with_room_for(room, *terms)) or sparing(*terms)

    async def _is_placeholder(self, ids: Collection[str]) -> bool:
        """Only the placeholder may have several time slices of one device, since it needs all."""
        draining = (
            o for o in self._plugin.listed(self._resource) if o.state is OfferState.DRAINING
        )
        if set(ids) != {id_ for offer in draining for id_ in offer.ids}:
            return False
        requests = await self._plugin.callers.arriving(self._resource)
        return requests is not None and all(count < len(ids) for count in requests)

    def _flaw(self, ids: Collection[str]) -> str | None:
        offers = {offer.address.uuid: offer for offer in self._plugin.listed(self._resource)}
        return flaw(ids, offers, self._plugin.guide.rules)

    async def Allocate(self, request: messages.AllocateRequest) -> messages.AllocateResponse:
        wanted = [list(container.devices_ids) for container in request.container_requests]
        ids = [id_ for container in wanted for id_ in container]
        advised, self._advised = self._advised, {}
        with self._refusing():
            known = [await self._check(each, advised.get(frozenset(each))) for each in wanted]
        self._require_offered(ids)
        self._plugin.note_allocation(self._resource, ids)
        self._plugin.wake()
        for each, facts in zip(wanted, known, strict=True):
            if facts.turn:
                self._plugin.checkpoint.note_grants(facts.turn.grants(self._resource, each))
        await self._plugin.checkpoint.allocate(self._resource, ids)
        # Again, after the wait: success for an ID that is unlisted by now crashes the kubelet.
        self._require_offered(ids)
        self._plugin.listing.end_allocation()
        for caller in (facts.caller for facts in known if facts.caller):
            self._plugin.callers.note_served(caller, self._resource)
        response = messages.AllocateResponse(container_responses=map(self._response, wanted, known))
        await self._plugin.listing.begin_allocation()
        await self._prepare_start(set(map(uuid_of, ids)))
        self._require_offered(ids)
        self._plugin.listing.end_allocation()
        return response

    async def _check(self, ids: Sequence[str], facts: CallFacts | None) -> CallFacts:
        """Returns what is known of the container that they are for.

        The kubelet asks for no advice if an init container's devices, or a NUMA node's, just do.
        """
        facts = facts or await self._facts(len(ids))
        self._require_offered(ids)
        if (caller := facts.caller) and caller.entitlement:
            if cause := self._inventory(facts).flaw(caller.entitlement, ids):
                raise _refusal(caller, cause)
        elif (cause := self._flaw(ids)) and not await self._is_placeholder(ids):
            raise RefusalError(cause)
        return facts

    def _response(self, ids: Sequence[str], facts: CallFacts) -> messages.ContainerAllocateResponse:
        own = [(self._resource, uuid_of(id_)) for id_ in ids]
        response = self._response_for(own, facts.caller)
        if turn := facts.turn:
            response.envs.clear()
            if turn.is_last:
                earlier = sorted((g.resource, uuid_of(g.device_id)) for g in turn.earlier)
                response.envs.update(self._response_for([*earlier, *own], facts.caller).envs)
        return response

    def _response_for(
        self, keys: Sequence[tuple[str, str]], caller: ContainerCall | None
    ) -> messages.ContainerAllocateResponse:
        """`keys` has the resource and UUID of each ID."""
        counts = Counter(key for key in keys if key in self._plugin.offers)
        offers = [self._plugin.offers[key] for key in counts]
        if any(offer.shape.shares for offer in offers):
            offers.sort(key=lambda offer: (offer.place.gpu, offer.place.instance.start))
        response = response_for(self._plugin.delivery.prepared([o.address.uuid for o in offers]))
        due, sizes = caller.entitlement if caller else None, self._plugin.guide.sizes
        asked = due.request if due and not due.request.plain else None
        needs = [sizes.need(asked, o) if asked and o.shape.shares else None for o in offers]
        response.envs.update(limit_variables(needs))
        mebibytes = [
            (need and need.mib) or offer.shape.mib * counts[offer.resource, offer.address.uuid]
            for offer, need in zip(offers, needs, strict=True)
            if offer.shape.shares
        ]
        if mebibytes and all(mebibytes):
            response.envs[ALLOWANCE_VARIABLE] = ",".join(map(str, mebibytes))
        return response

    async def PreStartContainer(
        self, request: messages.PreStartContainerRequest
    ) -> messages.PreStartContainerResponse:
        """Hold a container back until it can use its devices.

        Unlike in `Allocate`, waiting here holds up no other pod, and a refusal is retried.
        """
        deadline = time.monotonic() + PRE_START_SECONDS
        uuids = set(map(uuid_of, request.devices_ids))
        while cause := await self._holdup(uuids):
            if time.monotonic() > deadline:
                self._refuse(grpc.StatusCode.UNAVAILABLE, cause)
            await sleep_until_set(self._plugin.lingering.changed, VACATING_SECONDS)
            if self._plugin.lingering.awaited(uuids):
                self._plugin.wake()
        return messages.PreStartContainerResponse()

    async def _holdup(self, uuids: Collection[str]) -> str | None:
        # The kubelet hands a force-deleted pod's device on while its process still runs.
        if waiting := self._plugin.lingering.awaited(uuids):
            return f"an earlier process may still run in {', '.join(waiting)}"
        return (await self._plugin.delivery.prepare_again()).of(uuids)

    def _require_offered(self, ids: Sequence[str]) -> None:
        offered = {id_ for o in self._plugin.listed(self._resource) if o.healthy for id_ in o.ids}
        for id_ in ids:
            if id_ not in offered:
                message = f"{id_} is not on offer as {self._resource}"
                self._refuse(grpc.StatusCode.FAILED_PRECONDITION, message)


def _refusal(caller: ContainerCall, cause: str) -> RefusalError:
    return RefusalError(f"container {caller.container} of {caller.pod.key}: {cause}")
