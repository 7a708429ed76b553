"""The agent as kopf runs it: what it is made of, what starts, and what ends it."""

import asyncio
import socket
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kopf
from prometheus_client import Counter

from reslice.agent.backend import Backend
from reslice.agent.changing.changes import Changes
from reslice.agent.changing.pausing import Pausing
from reslice.agent.cluster import Cluster
from reslice.agent.deviceplugin.backend import DevicePlugin
from reslice.agent.deviceplugin.kubelet import Kubelet
from reslice.agent.deviceplugin.remains import Remains
from reslice.agent.dra.backend import DraDriver
from reslice.agent.hardware.nvml.driver import Driver
from reslice.agent.hardware.selection import EVERY_GPU, Selection
from reslice.agent.keeper import Heartbeat, Inheritance, SharedLock
from reslice.agent.link import Link
from reslice.agent.metering.meter import Meter
from reslice.agent.reconcile import Agent
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.standby import Standby
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.locks import StateLock
from reslice.kube.api import Api
from reslice.kube.hosting import Host, hosted
from reslice.kube.timing import Liveness
from reslice.model.xids import HARMLESS_XIDS

registry = kopf.OperatorRegistry()


@dataclass(frozen=True, slots=True)
class AgentOptions:
    node: str
    kubelet_dir: Path
    state_dir: Path
    delivery: Delivery
    placeholder_image: str
    ignored_xids: Container[int] = HARMLESS_XIDS
    metrics_address: str | None = None
    gpus: Selection = EVERY_GPU
    pause_clients: bool = True
    reload_dcgm_exporter: bool = True
    serves_dra: bool = False


@dataclass(frozen=True)
class Process:
    """The handlers' `memo`."""

    host: Host
    agent: Agent
    lock: StateLock
    heartbeat: Heartbeat


@kopf.on.startup(registry=registry)
async def start(memo: Process, **_: Any) -> None:
    memo.host.start(memo.agent.run(memo.lock))  # It watches its Node and pods: see cluster.py.
    memo.host.start(memo.heartbeat.await_stop())


@kopf.on.login(registry=registry)
async def login(memo: Process, **_: Any) -> kopf.ConnectionInfo:
    return await memo.host.login()


@kopf.on.probe(id="loop", registry=registry)
async def probe(memo: Process, **_: Any) -> str:
    if memo.heartbeat.keeper_hangs:
        raise kopf.PermanentError("the keeper does not answer")
    return memo.host.check_loop()


@kopf.on.cleanup(registry=registry)
async def stop(memo: Process, **_: Any) -> None:
    """As its loop ends, the agent takes the devices off offer and lets a standby have the lock."""
    await memo.agent.backend.prepare_stop()
    await memo.host.stop()


async def run_agent(
    options: AgentOptions,
    inheritance: Inheritance,
    probe_address: str | None,
    *,
    standby: bool = False,
) -> None:
    async with hosted(probe_address) as host:
        kubelet = Kubelet(options.kubelet_dir)
        lock = SharedLock(options.state_dir, kubelet.plugin_dir)
        lock.inherit(inheritance)
        if not standby:
            lock.take()
        keeper = Link(*await asyncio.open_connection(sock=socket.socket(fileno=inheritance.link)))
        agent = build_agent(host.api, kubelet, keeper, host.liveness, options)
        text, metrics = "Agents that the keeper has replaced.", agent.meter.exporter.registry
        Counter("reslice_agent_restarts", text, registry=metrics).inc(inheritance.restarts)
        heartbeat = Heartbeat(inheritance, host.liveness)
        # It begins before kopf, which therefore neither ends it nor waits for it.
        listening = asyncio.create_task(keeper.run())
        await host.run(registry, Process(host, agent, lock, heartbeat))
        listening.cancel()


def build_agent(
    api: Api, kubelet: Kubelet, keeper: Link, liveness: Liveness, options: AgentOptions
) -> Agent:
    """The one place that chooses the hardware and the back end."""
    node, state_dir, delivery = options.node, options.state_dir, options.delivery
    woken = asyncio.Event()
    cluster = Cluster(api, node, woken.set)

    def wake() -> None:
        cluster.expect_news()
        woken.set()

    delivery.common_edits.wake = wake
    checkpoint = Checkpoint(state_dir, delivery.settings.kernel_root)
    describing_from = delivery.settings.kernel_root if options.serves_dra else None
    hardware = Driver(delivery.load_library, wake, options.gpus, describing_from)
    backend: Backend
    if options.serves_dra:
        clear = Remains(cluster, kubelet).clear
        backend = DraDriver(cluster, options.kubelet_dir, keeper, checkpoint, delivery, wake, clear)
    else:
        image = options.placeholder_image
        backend = DevicePlugin(
            cluster, kubelet, keeper, checkpoint, delivery, image, wake, hardware.read
        )
    meter = Meter(api, node, options.metrics_address, reloads_dcgm=options.reload_dcgm_exporter)
    meter.exporter.registry.register(hardware)
    return Agent(
        cluster=cluster,
        hardware=hardware,
        backend=backend,
        delivery=delivery,
        checkpoint=checkpoint,
        changes=Changes(cluster, hardware, backend),
        pausing=Pausing(api, node, state_dir, enabled=options.pause_clients),
        standby=Standby(hardware, delivery, cluster, liveness, state_dir),
        meter=meter,
        liveness=liveness,
        woken=woken,
        ignored_xids=options.ignored_xids,
    )
