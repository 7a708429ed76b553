"""A Meter on two simulated A100s and a carved H100, with real processes and a clock to turn."""

import asyncio
import time
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from reslice.agent.hardware.nvml.card import Card
from reslice.agent.metering.meter import Meter
from reslice.agent.state.usage import Allowance
from reslice.model.shares import Rule
from reslice.sandbox.driver import SimulatedGpu
from tests.agent.metering.host import cgroup_of, raw_pod, uid_of

GIB = 1024
SHARED = "nvidia.com/gpu.shared"
REPORT = Rule(policy="notebooks", gpus=(0, 1), shareMiB=GIB)
KILL = Rule(policy="notebooks", gpus=(0, 1), shareMiB=GIB, enforcement="Kill")
AT_ONCE = KILL.model_copy(update={"grace_period_seconds": 0})
PASS_SECONDS = 5


def series(text, name):
    families = text_string_to_metric_families(text)
    return [s for family in families for s in family.samples if s.name == f"reslice_{name}"]


class WatchedMeter(Meter):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.done = asyncio.Event()

    async def measure(self):
        await super().measure()
        self.done.set()


class Node:
    def __init__(self, host, boot):
        whole = SimulatedGpu("A100-80GB", mig=False)
        self.machine = boot(whole, whole, SimulatedGpu("H100-80GB-SXM", instances=["3g.40gb@4"]))
        self.uuids = [*map(self.machine.gpu_uuid, (0, 1)), self.machine.instances(2)["3g.40gb@4"]]
        self.host = host
        self.pods, self.allowances, self.events = {}, [], []
        self.meter = WatchedMeter(self, "node-a")
        self._skipped = 0
        self._runner = asyncio.Runner()
        self._task = self._runner.get_loop().create_task(self.meter.run())

    def clock(self):
        return 1000.0 + self._skipped

    def since_boot(self, clock):
        """Processes grow older in the time that is skipped."""
        return time.clock_gettime_ns(clock) / 1e9 + self._skipped

    def skip(self, seconds):
        self._skipped += seconds

    async def create(self, _, event):
        self.events.append(event)

    def pod(self, name, gib=None, rule=KILL, gpu=0, **options):
        self.pods[name] = raw_pod(name, **options)
        if gib:
            self.allow(name, "main", gib, rule, gpu)

    def allow(self, pod, container, gib, rule=KILL, gpu=0):
        allowance = Allowance(uid_of(pod), container, self.uuids[gpu], SHARED, gib * GIB, rule)
        self.allowances.append(allowance)

    def set_rule(self, rule):
        self.allowances = [allowance._replace(rule=rule) for allowance in self.allowances]

    def process(self, pod, gib, gpu=0, container="main", path=None, **options):
        child = self.host.start(path or cgroup_of(pod, container), **options)
        self.machine.start_process(self.uuids[gpu], pid=child.pid, memory_mib=gib and gib * GIB)
        return child

    def resize(self, child, gib):
        self.machine.set_process_memory(child.pid, gib * GIB)

    def read(self):
        now = self.clock()
        return {gpu: replace(Card(gpu).read(), begun_at=now) for gpu in range(3)}

    def note(self, readings):
        self.meter.note(readings, list(self.pods.values()), lambda: self.allowances)

    def look(self, readings=None):
        """One pass, and all that metering makes of it."""
        self._runner.run(self._look(readings or self.read()))

    async def _look(self, readings):
        self.meter.done.clear()
        self.note(readings)
        await self.meter.done.wait()
        for _ in range(5):  # The recorders' turn.
            await asyncio.sleep(0)

    def live(self, seconds):
        """Passes at an idle agent's pace, on figures that stay as they are."""
        readings = self.read()
        for _ in range(seconds // PASS_SECONDS):
            self.skip(PASS_SECONDS)
            self.look({gpu: replace(r, begun_at=self.clock()) for gpu, r in readings.items()})

    def told(self, reason="GpuMemoryExceeded"):
        events = (event for event in self.events if event["reason"] == reason)
        return [(event["involvedObject"]["name"], event["message"]) for event in events]

    def metric(self, name, *labels):
        samples = series(self.meter.exporter.render().decode(), name)
        return {" ".join(s.labels[label] for label in labels): s.value for s in samples}

    def gib_used(self):
        used = self.metric("container_gpu_memory_bytes", "pod", "container", "gpu")
        return {key: value / 2**30 for key, value in used.items()}

    def close(self):
        self._runner.close()
