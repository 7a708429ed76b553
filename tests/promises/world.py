"""The real planner and agents among the models, and what a test can do to them."""

import contextlib
import contextvars
import json
import logging
import os
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pynvml

from reslice.agent.deviceplugin.relay import PluginRelay
from reslice.agent.handlers import AgentOptions, build_agent
from reslice.agent.runtime.delivery import Delivery
from reslice.kube.api import POLICIES, SHARING_POLICIES, ApiError
from reslice.kube.lease import Lease
from reslice.kube.timing import Liveness
from reslice.model.names import PLANNER_LEASE
from reslice.planner.reconcile import Planner
from tests.promises import promises
from tests.promises.daemon import Daemon, wake_on_events
from tests.promises.devicemanager import Connection, Sockets, linked
from tests.promises.hardware import CardReader, Hardware, Nvml, resource
from tests.promises.kubelet import Kubelet
from tests.promises.processes import CURRENT, Blocking, Loop, Process
from tests.promises.scheduler import Scheduler, requests_of
from tests.support.apiserver import EPOCH, ApiServer, is_finished, is_placeholder

SMALL, MEDIUM, LARGE = "1g.6gb", "2g.12gb", "4g.24gb"
TRACE_LINES = 400
_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
"""A disk's file system flushes each file that replaces another, as the driver's state does."""


class Node:
    def __init__(self, world, name, layouts, tick_seconds, forgets_mode):
        self._world, self.name = world, name
        room = {"pods": "110"}
        status = {"capacity": room, "allocatable": room, "nodeInfo": {"bootID": "boot-0"}}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}, "annotations": {}}
        world.api.create("nodes", {"metadata": metadata, "spec": {}, "status": status})
        directory = world.directory / name
        self.state_file = directory / "state/state.json"
        self.state_lock = None
        self.keeper = self._relay = None
        self.hardware = Hardware(world.loop, name, directory / "gpus", layouts, forgets_mode)
        self.kubelet = Kubelet(
            world.api, world.scheduler, self.hardware, directory / "kubelet", tick_seconds
        )
        self.agent = Daemon(world, f"{name} agent", self.run_agent)

    @property
    def raw(self):
        return self._world.api.get("nodes", self.name)

    def annotation(self, key):
        return self.raw["metadata"]["annotations"].get(f"reslice.dev/{key}")

    def annotate(self, key, value):
        self._world.note("test", f"sets {key} of {self.name} to {value!r}")
        patch = {"metadata": {"annotations": {f"reslice.dev/{key}": value}}}
        self._world.api.patch("nodes", self.name, patch)

    def order(self, *layouts, drain=None):
        """Write a spec in the place of the planner, which is stopped: it would know better."""
        self._world.planner.restart_seconds = None
        self._world.planner.kill()
        spec = {f"spec-gpu-{gpu}": layout.replace(" ", ",") for gpu, layout in enumerate(layouts)}
        spec |= {"spec-drain-0": drain, "spec-plan": f"by-hand-{self._world.api.version}"}
        self._world.note("test", f"orders {spec}")
        annotations = {f"reslice.dev/{key}": value for key, value in spec.items()}
        self._world.api.patch("nodes", self.name, {"metadata": {"annotations": annotations}})

    def share(self, *rules):
        """Like `order`, in the place of the planner."""
        self._world.planner.restart_seconds = None
        self._world.planner.kill()
        stored = json.dumps([{"policy": "p", "gpus": [0]} | rule for rule in rules])
        self.annotate("spec-sharing", stored if rules else None)

    def allocatable(self, profile):
        return int(self.raw["status"]["allocatable"].get(resource(profile), 0))

    def offered(self, profile):
        return self.kubelet.manager.healthy(resource(profile))

    def spoil_state(self, content=None):
        self._world.note("test", f"replaces the state of {self.name} with {content!r}")
        self.state_file.unlink(missing_ok=True)
        if content is not None and self.state_file.parent.exists():
            self.state_file.write_text(content)

    def reboot(self, seconds=5, new_uuids=False):
        self._world.note("test", f"reboots {self.name}")
        self.agent.kill()
        self.hardware.reboot(new_uuids)
        self.kubelet.reboot(seconds)

    def separate_keeper(self):
        """From the next agent on, `agent` is only its process, and no longer its container."""
        self.keeper = Process(self._world.loop, f"{self.name} keeper")
        self._relay = PluginRelay(Sockets(self.kubelet.manager, self.keeper))

    async def run_agent(self, process):
        self.hardware.connect(process)
        if not self.keeper:
            process.on_death.append(self.kubelet.manager.interrupt)
        relay = self._relay or PluginRelay(Sockets(self.kubelet.manager, process))
        its_end, link = linked(self.keeper or process, process)
        (self.keeper or process).spawn(relay.run(its_end))
        process.spawn(link.run())
        client, kubelet = self._world.connect(process), Connection(self.kubelet, process)
        self.state_file.parent.mkdir(exist_ok=True)
        options = AgentOptions(
            self.name, self.kubelet.manager.directory, self.state_file.parent, Delivery(), "never"
        )
        options = replace(options, **self._world.agent_options)
        process.liveness = Liveness()
        agent = build_agent(client, kubelet, link, process.liveness, options)
        process.before_stop = agent.backend.prepare_stop
        await agent.run(self.state_lock)


class World(contextlib.ExitStack):
    """Promises 1 to 3 are checked whenever time passes. A failure shows the trace."""

    def __init__(
        self, *nodes, mig_mode="Keep", tick_seconds=10, forgets_mode=False, planners=1, agent=()
    ):
        """Each node is a list of its GPUs' layouts, such as `["1g.6gb@0 2g.12gb@2", "whole"]`."""
        super().__init__()
        self.trace, self.errors = [], []
        self.agent_options = dict(agent)
        """Fields of `AgentOptions`, for each agent that starts from now on."""
        self._checked = 0
        self._mig_mode = mig_mode
        self._names = Counter()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir=_MEMORY)))
        self.loop = Loop(self.note)
        self.loop.set_exception_handler(
            lambda _, context: self.errors.append(context.get("exception") or context)
        )
        self._divert()
        self.callback(self.loop.shut_down)
        self.api = ApiServer(self.loop.time, self.note)
        self.api.demands_preconditions = False
        self.api.meddle = lambda _: CURRENT.get().require_life()
        self.writes = []
        """The product's but for its Lease, also those that were refused or changed nothing."""
        self.scheduler = Scheduler(self.loop, self.api)
        self.nodes = [
            Node(self, f"n{number}", layouts, tick_seconds, forgets_mode)
            for number, layouts in enumerate(nodes, 1)
        ]
        self.node = self.nodes[0]
        names = ["planner", "planner 2"][:planners]
        self.planners = [Daemon(self, name, self._run_planner) for name in names]

    def __exit__(self, kind, error, traceback):
        if error:
            error.add_note(self.story())
        return super().__exit__(kind, error, traceback)

    def _divert(self):
        def fsync(_):
            CURRENT.get().effect("write state.json")

        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.note(CURRENT.get().name, f"logs: {record.getMessage()}")
        for patch in (
            mock.patch.object(pynvml, "nvmlLib", Nvml()),
            mock.patch.dict(pynvml._nvmlGetFunctionPointer_cache, clear=True),
            mock.patch("reslice.agent.hardware.nvml.worker.in_thread", Blocking.call),
            mock.patch("reslice.agent.hardware.nvml.driver.in_thread", Blocking.call),
            mock.patch("reslice.agent.hardware.nvml.worker.Card", CardReader),
            mock.patch("os.fsync", fsync),
            mock.patch("reslice.model.backoff.random", random.Random(0)),
            mock.patch.multiple(logging.getLogger("reslice"), handlers=[handler], propagate=False),
        ):
            self.enter_context(patch)

    def connect(self, process):
        """Returns a client whose writes are side effects, at which the process can be killed."""

        def commit(request, write):
            def noted():
                self.writes.append(request._replace(at=self.loop.now))
                self.note(process.name, _gist(request))
                try:
                    return write()
                except ApiError as error:
                    self.note("api", f"{error.status}: {error}")
                    raise

            if request.kind == "leases":
                return write()
            return process.effect(f"{request.method} {request.path}", noted)

        return self.api.api(process.name, commit)

    async def _run_planner(self, process):
        client, liveness = self.connect(process), Liveness()
        lease = Lease(client, PLANNER_LEASE, process.name, liveness)
        planner = Planner(client, liveness, nominate=True, term=lease.term)
        for path in POLICIES, SHARING_POLICIES:
            process.spawn(wake_on_events(client, path, planner.settings_changed))
        renewing = process.spawn(lease.run(planner.wake))
        try:
            await planner.run()
        finally:
            renewing.cancel()
            await lease.release()

    @property
    def planner(self):
        """The one that holds the Lease, or else the first."""
        spec = self.api.objects["leases"].get(PLANNER_LEASE, {}).get("spec", {})
        holders = (p for p in self.planners if p.name == spec.get("holderIdentity"))
        return next(holders, self.planners[0])

    def note(self, who, what):
        self.trace.append((self.loop.now, who, what))

    def saw(self, phrase):
        return any(phrase in what for _, _, what in self.trace)

    def story(self):
        lines = (
            f"{at - 1000:9.3f}  {who:11} {what}" for at, who, what in self.trace[-TRACE_LINES:]
        )
        return "\n".join(lines)

    def install(self):
        for daemon in (*self.planners, *(node.agent for node in self.nodes)):
            daemon.start()
        self.run(0.5)
        spec = {"migMode": self._mig_mode}
        self.api.create("partitionpolicies", {"metadata": {"name": "default"}, "spec": spec})
        self.run(1.5)
        return self

    # Time

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""

        def checked():
            if self.errors:
                raise AssertionError(f"a task crashed: {self.errors[0]!r}") from (
                    self.errors[0] if isinstance(self.errors[0], BaseException) else None
                )
            if self._checked < len(self.trace):
                self._checked = len(self.trace)
                promises.check_safety(self)
            return until()

        clocks = {"monotonic": self.loop.time, "time": lambda: EPOCH + self.loop.now}
        with mock.patch.multiple("time", **clocks):
            return self.loop.advance(seconds, checked)

    def until(self, condition, within=10):
        """Returns for how long it waited."""
        began = self.loop.now
        assert self.run(within, condition), f"that did not happen within {within} s"
        return self.loop.now - began

    def later(self, seconds, action, *arguments):
        self.loop.call_later(seconds, action, *arguments, context=contextvars.Context())

    # Pods

    def submit(self, profile, count=1, *, cuda=False, init=False, node=None, notes=None):
        stem = profile.partition(".")[0]
        self._names[stem] += 1
        name = f"{stem}-{self._names[stem]}"
        self.note("test", f"submits {name}: {count} x {profile}, {cuda=} {init=} {node=}")
        asking = [{"name": "gpu", "resources": {"limits": {resource(profile): str(count)}}}]
        spec = {"containers": asking}
        if init:
            spec = {"initContainers": asking, "containers": [{"name": "main"}]}
        if node:
            spec["nodeSelector"] = {"kubernetes.io/hostname": node}
        metadata = {"name": name, "labels": {"cuda": str(cuda).lower()}}
        metadata |= {"annotations": notes} if notes else {}
        self.api.create("pods", {"metadata": metadata, "spec": spec}, "team")
        return name

    def running(self, *arguments, **options):
        """Submit a pod, and wait until it has started."""
        name = self.submit(*arguments, **options)
        self.until(lambda: self.runs(name))
        return name

    def finish(self, name):
        for node in self.nodes:
            node.kubelet.finish(name)

    def delete(self, name, force=False):
        self.note("test", f"deletes {name}, {force=}")
        self.api.delete("pods", name, force)

    def runs(self, name):
        return any(name in n.kubelet.pods and n.kubelet.pods[name].started for n in self.nodes)

    def places_of(self, name):
        """Such as `["n1 GPU 0 2g.12gb@2"]`."""
        return [
            f"{node.name} GPU {device.gpu} {device.instance}"
            for node in self.nodes
            for uuid, device in node.hardware.devices().items()
            if name in node.kubelet.holders_of(uuid)
        ]

    def pods(self):
        pods = self.api.objects["pods"].items()
        return {name: p for name, p in pods if not is_placeholder(p) and not is_finished(p)}

    def placeholders(self):
        pods = self.api.objects["pods"].items()
        return {name: p for name, p in pods if is_placeholder(p) and not is_finished(p)}

    def events(self, name):
        """Reason and message of each Event about the pod or node, the last written last."""
        events = self.api.objects["events"].values()
        ours = (event for event in events if event["involvedObject"]["name"] == name)
        in_order = sorted(ours, key=lambda event: int(event["metadata"]["resourceVersion"]))
        return {event["reason"]: event["message"] for event in in_order}

    # Recovery

    def heal(self, but=()):
        """End every passing fault. Hardware faults, outsiders and the nodes in `but` stay."""
        self.note("test", "heals")
        api = self.api
        api.refuses_placeholders = False
        api.lag.clear()
        api.lost_answers.clear()
        api.set_down(False)
        self.scheduler.release_binds()
        healed = [node for node in self.nodes if node not in but]
        for node in healed:
            node.hardware.heal()
            node.kubelet.answers_list = True
        for daemon in (*self.planners, *(node.agent for node in healed)):
            daemon.restart_seconds = 1
            daemon.start()
            daemon.process.fuse = None
            daemon.process.thaw()
        self.scheduler.process.thaw()

    def settle(self, broken=(), quiet=promises.QUIET_SECONDS):
        self.heal(but=broken)
        self.run(min(quiet, 5))
        with polling_every(5):
            promises.check_recovery(self, broken, quiet)


@contextlib.contextmanager
def polling_every(seconds):
    """For long waits in which no kubelet restarts and no XID comes: those polls are their cost."""
    with (
        mock.patch("reslice.agent.deviceplugin.relay.WATCH_SECONDS", seconds),
        mock.patch("reslice.agent.hardware.nvml.driver.POLL_SECONDS", seconds),
    ):
        yield


def _gist(request):
    """A write, as a line of the trace."""
    head, body = f"{request.method} {request.kind} {request.name} ", request.body
    if body is None or request.kind in ("partitionpolicies", "sharingpolicies"):
        return head
    if request.kind == "events":
        return head + f"{body.get('reason', '')}: {body['message']}"
    if "containers" in body.get("spec", ()):
        return head + str(requests_of(body))
    notes = body.get("metadata", {}).get("annotations", {})
    shown = {k: v for k, v in notes.items() if not k.endswith(("/hardware", "/status-seal"))}
    shown |= body.get("metadata", {}).get("labels", {})
    shown |= body.get("status", {}).get("allocatable", {})
    return head + " ".join(f"{key.rpartition('/')[2]}=[{value}]" for key, value in shown.items())


@contextlib.contextmanager
def installed(*nodes, **options):
    with World(*nodes, **options) as world:
        yield world.install()
