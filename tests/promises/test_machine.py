"""Any mix of pods and faults keeps the promises.

For a longer hunt: RESLICE_MACHINE_EXAMPLES=2000 RESLICE_MACHINE_SEED=7 pytest --timeout=0 ...
"""

import contextlib
import itertools
import os
from collections import Counter

import pynvml
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.promises import hardware as calls
from tests.promises import promises
from tests.promises.world import LARGE, MEDIUM, SMALL, World

EXAMPLES = int(os.environ.get("RESLICE_MACHINE_EXAMPLES", 12))
SEED = int(os.environ.get("RESLICE_MACHINE_SEED", 0))


def one_of(*values):
    return st.sampled_from(values)


LAYOUT = one_of(
    "1g.6gb@0 1g.6gb@1 1g.6gb@2 1g.6gb@3",
    "1g.6gb@0 1g.6gb@1 2g.12gb@2",
    "2g.12gb@0 2g.12gb@2",
    "4g.24gb@0",
    "",
    "whole",
)
ASK = one_of((SMALL, 1), (MEDIUM, 1), (LARGE, 1), (SMALL, 2), (SMALL, 1), (MEDIUM, 1), ("whole", 1))
PAUSE = one_of(0, 0.01, 0.03, 0.1, 0.3, 1, 2, 4)
TRAFFIC = one_of("add", "replace", "clear", "clear", None)
THEN = st.tuples(TRAFFIC, ASK, st.booleans(), PAUSE, one_of(False, False, True))
"""What users do right after a step, so that the next fault mostly meets work in progress."""
SPAN = one_of(0.2, 1, 3, 8, 40)
PICK = one_of(*range(12))
GPU = one_of(0, 1)
WHO = one_of("agent", "planner")
COMMANDS = calls.CREATE, calls.CREATE_COMPUTE, calls.DESTROY, calls.DESTROY_COMPUTE, calls.SET_MODE
CALL = one_of(*COMMANDS, calls.READ, calls.LIST_PROCESSES)
ERROR = one_of(
    pynvml.NVML_ERROR_IN_USE, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES, pynvml.NVML_ERROR_UNKNOWN
)
ANNOTATION = one_of(
    *("spec-gpu-0", "spec-gpu-1", "spec-drain-0", "spec-plan", "spec-reservations", "spec-policy"),
    *("status-gpu-0", "status-gpu-1", "status-holders-0", "status-plan", "hardware"),
)
SCRAWL = one_of(None, "", "\x1b[2J?", "4g.24gb@0", "1g.6gb@0,1g.6gb@1", "4g.24gb@0=free", "whole")

reached = Counter()


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = None
        self.broken = []

    @initialize(
        layouts=st.tuples(LAYOUT, LAYOUT),
        other=one_of(None, "alive", "dead", "frozen", "garbled"),
        mig_mode=one_of("Keep", "Enable"),
        tick_seconds=one_of(10, 0.5),
        forgets_mode=st.booleans(),
        planners=one_of(1, 2),
        checkpoint=st.booleans(),
    )
    def install(self, layouts, other, checkpoint, **options):
        nodes = [layouts, ["2g.12gb@0"]] if other else [layouts]
        mig_mode = options["mig_mode"]
        self.world = world = World(*nodes, **options)
        self.node, self.hardware = world.node, world.node.hardware
        self.node.kubelet.manager.keeps_checkpoint = checkpoint
        with self.telling():
            world.install()
            if mig_mode != "Enable" or "whole" not in layouts:
                promises.require(promises.installing_changes_no_gpu, world)
        if other not in (None, "alive"):
            self.broken = [second := world.nodes[1]]
            second.agent.restart_seconds = None
            second.agent.kill() if other == "dead" else second.agent.process.freeze()
            if other == "garbled":
                second.annotate("hardware", "{")

    @contextlib.contextmanager
    def telling(self):
        try:
            yield
        except Exception as error:
            error.add_note(self.world.story())
            self.world.close()
            self.world = None
            raise

    def run(self, seconds, until=lambda: False):
        with self.telling():
            self.world.run(seconds, until)

    def go_on(self, traffic, ask, cuda, pause, heal):
        """Without healing now and then, faults would pile up until nothing moves."""
        world = self.world
        for name in list(world.pods())[: {"replace": 1, "clear": None}.get(traffic, 0)]:
            world.finish(name) if world.runs(name) else world.delete(name)
        if traffic:
            world.submit(*ask, cuda=cuda)
        self.run(pause)
        if heal:
            world.heal(but=self.broken)

    def daemon(self, who):
        return self.node.agent if who == "agent" else self.world.planner

    def teardown(self):
        if (world := self.world) is None:
            return
        with self.telling():
            world.settle(self.broken)
            reached.update(milestones(world))
            for daemon in (*world.planners, self.node.agent):
                daemon.restart_seconds = None
                daemon.stop()
            world.run(6)
            promises.require(promises.uninstalling_blocks_no_pod, world, self.node)
        world.close()

    # Users

    @rule(ask=ASK, cuda=st.booleans(), init=one_of(False, False, True), then=THEN)
    def submit(self, ask, cuda, init, then):
        self.world.submit(*ask, cuda=cuda, init=init)
        self.go_on(*then)

    @rule(first=ASK, second=ASK, gap=one_of(0, 0.02, 0.03, 0.04, 0.05, 0.07, 0.3), then=THEN)
    def race(self, first, second, gap, then):
        self.world.submit(*first, node="n1")
        self.run(gap)
        self.world.submit(*second, cuda=True)
        self.go_on(*then)

    @rule(pick=PICK, how=one_of("exit", "delete", "force"), then=THEN)
    def end_pod(self, pick, how, then):
        if name := chosen(self.world.pods(), pick):
            if how != "exit" or not self.world.runs(name):
                self.world.delete(name, force=how == "force")
            else:
                self.world.finish(name)
        self.go_on(*then)

    @rule(ask=ASK, pick=PICK, then=THEN)
    def list_during_allocate(self, ask, pick, then):
        """As a monitoring agent might, just after a pod's end."""
        world, kubelet = self.world, self.node.kubelet
        world.submit(*ask)
        self.run(1, lambda: kubelet.manager.allocating)
        if name := chosen(filter(world.runs, world.pods()), pick):
            world.finish(name)
            kubelet.listed_pods()
        self.go_on(*then)

    @rule(seconds=one_of(0.05, 0.5, 2, 6, 20, 40))
    def wait(self, seconds):
        self.run(seconds)

    # The product's processes

    @rule(who=WHO, effect=one_of(*range(1, 20)), after=st.booleans(), down=SPAN, ask=ASK)
    def kill_in_mid_work(self, who, effect, after, down, ask):
        daemon = self.daemon(who)
        daemon.restart_seconds = down
        daemon.process.kill_at(effect, after)
        self.go_on("clear", ask, False, 0, False)
        self.run(2, lambda: not daemon.alive)

    @rule(who=WHO, how=one_of("kill", "stop", "freeze"), span=SPAN, then=THEN)
    def signal(self, who, how, span, then):
        daemon = self.daemon(who)
        daemon.restart_seconds = span
        daemon.process.freeze(span) if how == "freeze" else getattr(daemon, how)()
        self.go_on(*then)

    @rule(content=one_of(None, "", '{"version": 1, "allocations": 7}'), kill=st.booleans())
    def spoil_state(self, content, kill):
        self.node.spoil_state(content)
        if kill:
            self.node.agent.kill()

    # Kubernetes

    @rule(span=SPAN, then=THEN)
    def stall_scheduler(self, span, then):
        self.world.scheduler.process.freeze(span)
        self.go_on(*then)

    @rule(ask=ASK, span=SPAN, then=THEN)
    def hold_binds(self, ask, span, then):
        self.world.note("scheduler", f"holds binds for {span} s")
        self.world.scheduler.hold_binds()
        self.world.later(span, self.world.scheduler.release_binds)
        self.world.submit(*ask)
        self.go_on(*then)

    @rule(who=one_of("planner", "n1 agent", "kubelet", "scheduler"), seconds=one_of(0, 0.1, 0.8, 4))
    def lag(self, who, seconds):
        self.world.note("api", f"watches of {who} lag by {seconds} s")
        for watcher in ("scheduler's nodes", "scheduler's pods") if who == "scheduler" else (who,):
            self.world.api.lag[watcher] = seconds
        self.world.api.stir()

    @rule(span=SPAN, then=THEN)
    def api_outage(self, span, then):
        self.world.api.set_down(True)
        self.world.later(span, self.world.api.set_down, False)
        self.go_on(*then)

    @rule(who=one_of("planner", "n1 agent"), count=one_of(1, 2, 4), expire=st.booleans())
    def lose_answers(self, who, count, expire):
        self.world.note("api", f"will lose {count} answers to {who}, {expire=}")
        self.world.api.lost_answers[who] = count
        if expire:
            self.world.api.expire_watches()

    @rule(span=SPAN, then=THEN)
    def silence_pod_resources(self, span, then):
        self.world.note("n1 kubelet", f"lists no pods for {span} s")
        self.node.kubelet.answers_list = False
        self.world.later(span, setattr, self.node.kubelet, "answers_list", True)
        self.go_on(*then)

    @rule(span=SPAN)
    def refuse_placeholders(self, span):
        self.world.api.refuses_placeholders = True
        self.world.later(span, setattr, self.world.api, "refuses_placeholders", False)

    @rule(span=one_of(0.2, 1, 3), then=THEN)
    def restart_kubelet(self, span, then):
        self.node.kubelet.restart(span)
        self.go_on(*then)

    @rule(key=ANNOTATION, value=SCRAWL, then=THEN)
    def garble(self, key, value, then):
        self.node.annotate(key, value)
        self.go_on(*then)

    # Hardware

    @rule(call=CALL, gpu=GPU, error=ERROR, times=one_of(1, 3, None), after=st.booleans(), ask=ASK)
    def fail_nvml(self, call, gpu, error, times, after, ask):
        details = {"after_effect": after} if call in COMMANDS else {}
        self.hardware.fail(call, gpu, error, times, **details)
        self.go_on("clear", ask, False, 2, False)

    @rule(call=CALL, gpu=GPU, span=SPAN, ask=ASK)
    def hang_nvml(self, call, gpu, span, ask):
        self.hardware.hang(call, gpu)
        self.world.later(2 * span, self.hardware.heal)
        self.go_on("clear", ask, False, min(span, 12), False)

    @rule(what=one_of(31, 48, 48, 79, "lost"), pick=PICK, then=THEN)
    def break_hardware(self, what, pick, then):
        if device := chosen(self.hardware.devices().values(), pick):
            if what == "lost":
                self.hardware.lose(device.gpu)
            elif self.hardware.machine.is_watched(device.gpu):
                whole = what == 79 or device.instance == "whole"
                self.hardware.raise_xid(device.gpu, what, None if whole else device.instance)
        self.go_on(*then)

    @rule(new_uuids=st.booleans(), span=one_of(0.2, 3), then=THEN)
    def reboot(self, new_uuids, span, then):
        self.node.reboot(span, new_uuids)
        self.go_on(*then)

    @rule(gpu=GPU, start=one_of(0, 2), compute=one_of("full", "none", "partial"), then=THEN)
    def add_instance(self, gpu, start, compute, then):
        with contextlib.suppress(ValueError):
            self.hardware.add_instance(gpu, f"{MEDIUM}@{start}", compute)
        self.go_on(*then)

    @rule(pick=PICK, then=THEN)
    def remove_instance(self, pick, then):
        if device := chosen(self.hardware.devices().values(), pick):
            with contextlib.suppress(ValueError):
                self.hardware.remove_instance(device.gpu, device.instance)
        self.go_on(*then)

    @rule(pick=PICK, span=one_of(1, 8, 40, 200), then=THEN)
    def squat(self, pick, span, then):
        if uuid := chosen(self.hardware.devices(), pick):
            self.hardware.start_process(uuid)
            self.world.later(span, self.hardware.end_processes)
        self.go_on(*then)


def chosen(among, pick):
    among = list(among)
    return among[pick % len(among)] if among else None


def milestones(world):
    """What a run came to, so that none can pass by standing idle."""
    phrases = {
        "destroys": f"{calls.DESTROY} on",
        "mode switches": f"{calls.SET_MODE} on",
        "kills between NVML calls": ": nvml",
        "kills at an API write": ": PATCH /api",
        "refused placeholders": "403: exceeded quota",
        "conflicts": "409: nodes",
        "hung calls": "hangs on GPU",
        "failed calls": "-> 999",
        "drains": "spec-drain-",
        "force-deleted holders": "which was force-deleted",
        "starts": "starts 1g",
        "sharers": "starts nvidia",
        "reshapes": "POST pods  {'nvidia.com/gpu.shared'",
    }
    for _, _, line in world.trace:
        yield from (name for name, phrase in phrases.items() if phrase in line)
    writes = [
        (at, line)
        for at, who, line in world.trace
        if who == "n1 agent" and line.startswith(("POST pods", "DELETE pods"))
    ]
    for (made_at, made), (then_at, then) in itertools.pairwise(writes):
        is_guard = made.startswith("POST") and "mig-none" not in made
        if is_guard and then.startswith("DELETE") and then_at - made_at < 1:
            yield "lost races"


def explore(machine, examples, monkeypatch):
    reached.clear()
    limits = settings(
        max_examples=examples,
        stateful_step_count=60,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        # Shrinking takes minutes, and the trace reads well without it.
        phases=[
            Phase.generate,
            *([Phase.shrink] if "RESLICE_MACHINE_SHRINK" in os.environ else []),
        ],
        report_multiple_bugs=False,
    )
    # Hypothesis also draws constants from whichever of our modules happen to be imported.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)

    run_state_machine_as_test(seed(SEED)(machine), settings=limits)
    return reached.keys()


def test_no_mix_of_pods_and_faults_breaks_a_promise(monkeypatch):
    seen = explore(Promises, EXAMPLES, monkeypatch)

    assert {"destroys", "starts", "mode switches", "lost races"} <= seen
