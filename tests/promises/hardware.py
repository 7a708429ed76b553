"""A node's simulated GPUs in virtual time, and the truth about what was done to them."""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pynvml

from reslice.agent.hardware.nvml.card import Card
from reslice.sandbox.driver import Machine, SimulatedGpu
from reslice.sandbox.driver.library import COMMANDS, Library, gpu_concerned
from tests.promises.processes import CURRENT, Blocking

COMMAND_SECONDS = 0.1
CREATE = "nvmlDeviceCreateGpuInstanceWithPlacement"
CREATE_COMPUTE = "nvmlGpuInstanceCreateComputeInstance"
DESTROY = "nvmlGpuInstanceDestroy"
DESTROY_COMPUTE = "nvmlComputeInstanceDestroy"
SET_MODE = "nvmlDeviceSetMigMode"
READ = "nvmlDeviceGetMigMode"
LIST_PROCESSES = "nvmlDeviceGetComputeRunningProcesses"
WHOLE = "nvidia.com/gpu"


def resource(profile):
    """A resource's name may have no plus sign."""
    if "/" in profile:
        return profile
    return WHOLE if profile == "whole" else f"nvidia.com/mig-{profile.replace('+', '.')}"


class Device(NamedTuple):
    """What a pod could use: a whole GPU, or an instance that one compute instance fills."""

    gpu: int
    instance: str
    resource: str


class Attempt(NamedTuple):
    """One line of the driver's log, with who used the device just before."""

    time: float
    call: str
    gpu: int
    instance: str | None
    status: int
    users: list[str]


class Work(NamedTuple):
    owner: str
    uuid: str
    since: float


@dataclass
class Trouble:
    call: str
    gpu: int
    since: float
    status: int = 0
    """0 for a hang."""
    times: int | None = None
    callers: int = 0
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Nvml:
    """Stands in `pynvml.nvmlLib`, and passes each call to the machine of the calling agent."""

    def __getattr__(self, symbol):
        name = re.sub(r"(_v\d|V|WithFlags)$", "", symbol)
        return lambda *arguments: CURRENT.get().nvml(symbol, name, arguments)


class CardReader(NamedTuple):
    """Stands in for the `Card` of a periodic reading, which takes over a hundred calls of NVML.

    While the driver answers faithfully, a GPU that has not changed gives its last reading again.
    """

    index: int

    def read(self):
        return CURRENT.get().read_gpu(self.index)


class Hardware:
    """A30s: with 4 slots and 5 profiles, they fill and fragment quickly."""

    def __init__(self, loop, name, directory, layouts, forgets_mode):
        self.loop, self.name = loop, name
        gpus = [SimulatedGpu("A30", mig=layout != "whole") for layout in layouts]
        self.machine = Machine.create(directory, gpus)
        self._store = self.machine.store
        with self._store.edit() as state:
            for gpu in state.gpus:
                gpu.uuid = f"GPU-{name}-{gpu.index}"  # By default it follows the directory.
                if forgets_mode:
                    hopper = {"mode_survives_reboot": False, "mode_change_needs_reset": False}
                    gpu.board = gpu.board._replace(architecture="hopper", **hopper)
        for gpu, layout in enumerate(layouts):
            for instance in layout.replace("whole", "").split():
                self.machine.add_instance(gpu, instance)
        self.holders_of = lambda uuid: []
        self.on_vanish = lambda uuids: None
        self.attempts = []
        self._libraries, self._readings = {}, {}
        self.work = {}
        self.troubles = []
        self.delays = {}
        """By call: for how long its answer is on its way, for each GPU in turn."""
        self.delayed = Counter()
        self.vanished = {}
        """By UUID: when it was removed from outside."""
        self.faulty = set()
        """GPU and instance (None: all of it) that were lost, or hit by an XID that matters."""
        self.foreign = set()
        """GPU and instance that an outsider has made, and the agent has not touched since."""
        self.misread = {}
        """By GPU: the last trouble that spoilt a reading, and when."""

    @property
    def gpus(self):
        return self._store.read().gpus

    def devices(self):
        found = {}
        for gpu in self.gpus:
            if not gpu.mig:
                found[gpu.uuid] = Device(gpu.index, "whole", WHOLE)
            for device in gpu.devices:
                profile = device.parent.profile
                if device.profile.slices == profile.slices:
                    name = resource(profile.name)
                    found[device.uuid] = Device(gpu.index, str(device.parent), name)
        return found

    def layout(self, gpu):
        return " ".join(self.machine.instances(gpu)) if self.gpus[gpu].mig else "whole"

    def uuid(self, gpu, instance):
        return next(u for u, d in self.devices().items() if (d.gpu, d.instance) == (gpu, instance))

    def is_faulty(self, gpu, instance):
        return bool({(gpu, None), (gpu, instance)} & self.faulty)

    def done(self, call):
        return [a for a in self.attempts if a.call == call and not a.status]

    def _note(self, text):
        self.loop.note(f"{self.name} GPUs", text)

    # Before the agent starts

    def pass_through(self):
        """To a virtual machine, which cannot reset them."""
        with self._store.edit() as state:
            for gpu in state.gpus:
                gpu.vm = "passthrough"

    # From outside

    def start_process(self, uuid, owner="an outsider"):
        self._note(f"{owner} starts a process in {uuid}")
        pid = self.machine.start_process(uuid)
        self.work[pid] = Work(owner, uuid, self.loop.now)
        return pid

    def end_processes(self, owner="an outsider"):
        for pid in [pid for pid, work in self.work.items() if work.owner == owner]:
            self._note(f"the process of {owner} in {self.work.pop(pid).uuid} ends")
            self.machine.end_process(pid)

    def add_instance(self, gpu, instance, compute="full"):
        self.machine.add_instance(gpu, instance, compute)
        self.foreign.add((gpu, instance))
        self._note(f"an outsider adds {instance} ({compute}) to GPU {gpu}")

    def remove_instance(self, gpu, instance):
        before = self.devices()
        self.machine.remove_instance(gpu, instance)
        self._note(f"an outsider removes {instance} from GPU {gpu}")
        self.faulty.discard((gpu, instance))
        self._vanish(before)

    def raise_xid(self, gpu, xid, instance=None):
        self._note(f"XID {xid} on GPU {gpu} {instance or ''}")
        self.machine.raise_xid(gpu, xid, instance)
        if xid != 31:
            self.faulty.add((gpu, instance))

    def leave_pending(self, gpu):
        self._note(f"an outsider leaves a switch pending on GPU {gpu}")
        with self._store.edit() as state:
            state.gpus[gpu].pending_mig = not state.gpus[gpu].mig

    def reset(self, gpu):
        self._note(f"an outsider resets GPU {gpu}")
        before = self.devices()
        with self._store.edit() as state:
            state.gpus[gpu].reboot(new_uuids=False)
        self._vanish(before)

    def lose(self, gpu):
        self._note(f"GPU {gpu} is lost")
        self.machine.lose_gpu(gpu)
        self.faulty.add((gpu, None))

    def reboot(self, new_uuids):
        before = self.devices()
        self.heal()
        self.machine.reboot(new_uuids)
        self.work.clear()
        self.faulty.clear()
        self._vanish(before)

    def _vanish(self, before):
        gone = before.keys() - self.devices().keys()
        self.vanished |= dict.fromkeys(gone, self.loop.now)
        self.on_vanish(gone)

    def fail(self, call, gpu, status, times=None, **details):
        self._note(f"{call} on GPU {gpu} will fail with {status}, {times=} {details}")
        if call in COMMANDS:
            self.machine.trouble.fail(call, status, times, gpu, **details)
        else:
            self.troubles.append(Trouble(call, gpu, self.loop.now, status, times))

    def hang(self, call, gpu):
        self._note(f"{call} on GPU {gpu} will hang")
        self.troubles.append(Trouble(call, gpu, self.loop.now))
        return self.troubles[-1]

    def heal(self):
        self._note("NVML is healed")
        self.machine.trouble.heal()
        self.delays.clear()
        while self.troubles:
            self.troubles.pop().over.set()

    # From the agent

    def connect(self, process):
        library = self._libraries[process] = Library(self._store)
        process.nvml = partial(self._call, process, library)
        process.read_gpu = partial(self._read_gpu, library)
        process.on_death.append(library.event_sets.free_all)

    def _read_gpu(self, library, index):
        CURRENT.get().require_life()
        state = self._store.read()
        if self.troubles or self.delays or state.troubles or not library.is_open:
            return Card(index).read()
        known, reading = self._readings.get(index, (None, None))
        if known != state.gpus[index]:
            reading = Card(index).read()
            self._readings[index] = state.gpus[index], reading
        return reading

    def _call(self, process, library, symbol, name, arguments):
        process.require_life()
        if self.troubles and (status := self._suffer(name, gpu_concerned(name, arguments))):
            return status
        call = partial(getattr(library, symbol), *arguments)
        if name in self.delays:
            return self._delayed(name, gpu_concerned(name, arguments) or 0, call)
        if name not in COMMANDS:
            return call()
        Blocking.current().pause(partial(asyncio.sleep, COMMAND_SECONDS))
        if name == SET_MODE and (gpu := gpu_concerned(name, arguments)) is not None:
            call = partial(self._beside_other_agents, process, gpu, call)
        return process.effect(name, partial(self._command, call))

    def _beside_other_agents(self, process, gpu, call):
        """One that has NVML open blocks a reset, like any client."""
        others = (lib for p, lib in self._libraries.items() if p.alive and p is not process)
        if self.gpus[gpu].client or not any(library.is_open for library in others):
            return call()
        self.machine.attach_client(gpu)
        try:
            return call()
        finally:
            self.machine.detach_client(gpu)

    def _delayed(self, name, gpu, call):
        Blocking.current().commit()
        self.delayed[name] += 1
        status, delays = call(), self.delays[name]
        Blocking.current().pause(partial(asyncio.sleep, delays[gpu % len(delays)]))
        return status

    def _suffer(self, name, gpu):
        for trouble in [t for t in self.troubles if (t.call, t.gpu) == (name, gpu)]:
            Blocking.current().commit()
            trouble.callers += 1
            self.misread[gpu] = trouble, self.loop.now
            if not trouble.status:
                self._note(f"{name} hangs on GPU {gpu}")
                Blocking.current().pause(trouble.over.wait)
                self.misread[gpu] = trouble, self.loop.now
                continue
            if trouble.callers == trouble.times:
                self.troubles.remove(trouble)
            return trouble.status
        return pynvml.NVML_SUCCESS

    def _command(self, call):
        status = call()
        change = self.machine.changes()[-1]
        users = []
        if change.call in (DESTROY, DESTROY_COMPUTE, SET_MODE):
            users = self.holders_of(change.uuid)
            # A process may start between any check and the call. The driver then refuses.
            seen = Blocking.current().began if change.status else self.loop.now
            users += [
                w.owner for w in self.work.values() if w.uuid == change.uuid and w.since < seen
            ]
        if not change.status:
            self.vanished.pop(change.uuid, None)
            self.foreign.discard((change.gpu, change.instance))
            if change.call == DESTROY:
                self.faulty.discard((change.gpu, change.instance))
        what = change.call, change.gpu, change.instance, change.status
        self.attempts.append(Attempt(self.loop.now, *what, users))
        self._note("{} on GPU {} {} -> {}".format(*what) + f" {change.uuid or ''}")
        return status
