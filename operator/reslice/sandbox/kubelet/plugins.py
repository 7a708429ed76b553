"""The kubelet's side of the device plugin protocol: who is registered, and what they list."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from reslice.kube.protos import deviceplugin_pb2 as api
from reslice.kube.protos import deviceplugin_pb2_grpc as rpc

GRACE_SECONDS = 300  # How long the devices of a plugin that is gone still count in capacity.
_EXTENDED_RESOURCE = re.compile(
    r"(?!requests\.|.*kubernetes\.io/)"
    r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?/[A-Za-z0-9]([-.\w]{0,61}[A-Za-z0-9])?"
)


class Count(NamedTuple):
    capacity: int
    allocatable: int


@dataclass(frozen=True)
class Listing:
    listed: frozenset[str] = frozenset()
    healthy: frozenset[str] = frozenset()
    expires: float = float("inf")

    def count(self) -> Count:
        return Count(len(self.listed) if time.monotonic() < self.expires else 0, len(self.healthy))


@dataclass(frozen=True)
class Connection:
    channel: grpc.Channel = field(repr=False)
    stub: Any
    has_preferences: bool
    requires_pre_start: bool


class Plugins(rpc.RegistrationServicer):
    """`known` are resource names from before a restart: they start with no devices."""

    def __init__(self, directory: Path, known: Iterable[str], log: Callable[[str], None]) -> None:
        self.directory = directory
        self._log = log
        self._lock = threading.Lock()
        self._listings = dict.fromkeys(known, Listing())
        self._latest: dict[str, Connection] = {}
        self._channels: set[grpc.Channel] = set()
        self._closed = False

    def listings(self) -> Mapping[str, Listing]:
        with self._lock:
            return dict(self._listings)

    def connection(self, resource: str) -> Connection:
        return self._latest[resource]

    def close(self) -> None:
        """Hang up on every plugin, which also ends an admission that waits for one."""
        with self._lock:
            self._closed = True
            channels = list(self._channels)
        for channel in channels:
            channel.close()

    def Register(self, request: api.RegisterRequest, context: grpc.ServicerContext) -> api.Empty:
        resource = request.resource_name
        if request.version != "v1beta1":
            message = f'requested API version "{request.version}" is not supported by kubelet'
            context.abort(grpc.StatusCode.UNKNOWN, message)
        if not _EXTENDED_RESOURCE.fullmatch(resource):
            context.abort(grpc.StatusCode.UNKNOWN, f'the ResourceName "{resource}" is invalid')
        # A shared pool would carry an earlier connection's back-off over to this one.
        channel = grpc.insecure_channel(
            f"unix://{self.directory}/{request.endpoint}", [("grpc.use_local_subchannel_pool", 1)]
        )
        stub = rpc.DevicePluginStub(channel)
        try:
            # The real one asks too, and ignores the options in the request.
            options = stub.GetDevicePluginOptions(api.Empty(), timeout=10, wait_for_ready=True)
        except grpc.RpcError as error:
            channel.close()
            context.abort(grpc.StatusCode.UNKNOWN, f"failed to get device plugin options: {error}")
        with self._lock:
            if self._closed:
                channel.close()
                context.abort(grpc.StatusCode.UNAVAILABLE, "the kubelet is stopping")
            self._channels.add(channel)
            connection = Connection(
                channel,
                stub,
                options.get_preferred_allocation_available,
                options.pre_start_required,
            )
            self._latest[resource] = connection
        threading.Thread(target=self._follow, args=(resource, connection), daemon=True).start()
        return api.Empty()

    def _follow(self, resource: str, connection: Connection) -> None:
        with suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed already.
            for update in connection.stub.ListAndWatch(api.Empty()):
                listed = frozenset(device.ID for device in update.devices)
                healthy = frozenset(d.ID for d in update.devices if d.health == "Healthy")
                with self._lock:
                    self._listings[resource] = Listing(listed, healthy)
                    self._log(f"{resource}: {len(healthy)} of {len(listed)} devices are healthy")
        with self._lock:
            if self._closed:
                return
            self._log(f"{resource}: the plugin disconnected")
            self._listings[resource] = replace(
                self._listings.get(resource, Listing()),
                healthy=frozenset(),
                expires=time.monotonic() + GRACE_SECONDS,
            )
            # The real one hangs up by resource name, so a plugin's end cuts off its successor.
            ended = {connection.channel, self._latest[resource].channel}
            self._channels -= ended
        for channel in ended:
            channel.close()
