"""One node with one slice, on which an agent and a pod race again and again. No planner runs."""

import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from reslice.agent.deviceplugin.placeholder import placeholder_selector
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import OUR_PODS, stage_on

PROFILE = "1g.10gb"
SLICE = f"{PROFILE}@0"
USUAL_TICK, FAST_TICK = 10, 0.2
"""Seconds between the kubelet's status writes, each of which undoes a lowered allocatable."""

POD_WON, AGENT_WON = "pod won", "agent won"


def run_races(plane, trials, *, nodes, tick, seed=0):
    """Run each race `trials[race]` times, on real kubelets side by side, and count its outcomes.

    An outcome other than POD_WON and AGENT_WON is what the kubelet said of a pod that failed.
    """
    rounds = range(max(trials.values()))
    heats = [(race, number) for number in rounds for race in trials if number < trials[race]]
    outcomes = {race: Counter() for race in trials}
    waiting, counting = iter(heats), threading.Lock()

    def work(stage):
        track = Track(stage, real=True, tick=tick)
        for race, number in waiting:
            outcome = track.run(race, f"{seed}/{race.__name__}/{number}")
            with counting:
                outcomes[race][outcome] += 1

    with ExitStack() as stack, ThreadPoolExecutor(nodes) as pool:
        list(pool.map(work, [stack.enter_context(stage_on(plane)) for _ in range(nodes)]))
    return outcomes


def failures(outcomes):
    return {text: n for text, n in outcomes.items() if text not in (POD_WON, AGENT_WON)}


class Track:
    def __init__(self, stage, *, real, tick=FAST_TICK):
        self.stage = stage
        self.client = stage.client
        gpu = SimulatedGpu("H100-80GB-SXM", instances=[SLICE])
        self.node = stage.add_node(gpu, real=real, status_seconds=tick)
        self._numbers = itertools.count()
        self.reset()

    def run(self, race, seed):
        """`race(track, dice)` starts both sides, and returns its pod's name."""
        outcome = self._outcome(race(self, random.Random(seed)))
        self.reset()
        return outcome

    def reset(self):
        """Leave the slice idle and on offer, with no pod around."""
        self.client.delete(self.stage.pods_path, gracePeriodSeconds=0)
        self.order(SLICE, spec_drain_0=None)
        self.node.await_done()
        self.node.await_annotation("status-gpu-0", f"{SLICE}=free")
        wait_until(lambda: not self.placeholders(), "the placeholder to go")
        self.node.await_allocatable({f"mig-{PROFILE}": 1})

    def name(self, role):
        return f"{self.stage.namespace}-{role}-{next(self._numbers)}"

    def order(self, layout, **annotations):
        self.node.annotate(spec_gpu_0=layout, spec_plan=self.name("plan"), **annotations)

    def withdraw(self):
        self.order("")

    def drain(self):
        self.order("", spec_drain_0=SLICE)

    def submit(self, role="racer", labels=None, **spec):
        name = self.name(role)
        selector = {"kubernetes.io/hostname": self.node.name, **(labels or {})}
        self.stage.submit(name, PROFILE, nodeSelector=selector, **spec)
        return name

    def submit_refused(self):
        """A pod that the scheduler has turned down, and a function that makes it try again."""
        labels = {"welcomes": self.name("label")}
        pod = self.submit(labels=labels)
        self.await_refusal(pod)
        return pod, lambda: self.node.patch({"metadata": {"labels": labels}})

    def await_refusal(self, pod):
        wait_until(lambda: is_refused(self.stage.pod(pod)), f"the scheduler to refuse {pod}")

    def placeholders(self):
        ours = placeholder_selector(self.node.name)
        return self.client.get(OUR_PODS, labelSelector=ours)["items"]

    def await_withdrawal_begun(self):
        """Or made pointless, by a pod that has the slice."""
        here = f"spec.nodeName={self.node.name}"
        wait_until(
            lambda: (
                self.placeholders()
                or not self._slice()
                or self.client.get(self.stage.pods_path, fieldSelector=here)["items"]
            ),
            "the withdrawal to begin",
        )

    def is_withdrawn(self):
        return not self._slice() and not self.placeholders()

    def _slice(self):
        return self.node.machine.instances(0).get(SLICE)

    def _outcome(self, pod):
        wait_until(lambda: self._has_arrived(pod) or self.is_withdrawn(), "either side to win")
        entrants = [pod]
        if not self._has_arrived(pod):
            # A scheduler that still believes in the slice gives it to one of the two.
            entrants.append(self.submit("straggler"))
        for name in reversed(entrants):
            self._await_verdict(name)
        statuses = [self.stage.pod(name)["status"] for name in entrants]
        if failed := [s.get("message") for s in statuses if s["phase"] == "Failed"]:
            return f"FAILED: {failed[0]}"
        winners = [name for name in entrants if self._has_arrived(name)]
        for name in winners:
            assert self.node.devices(name) == [self._slice()], f"{name} lost its slice"
        return POD_WON if winners else AGENT_WON

    def _await_verdict(self, pod):
        wait_until(
            lambda: is_refused(self.stage.pod(pod)) or self._has_arrived(pod),
            f"{pod} to run, fail or be refused",
        )

    def _has_arrived(self, pod):
        return self.stage.pod(pod)["status"]["phase"] != "Pending"


def is_refused(pod):
    conditions = pod["status"].get("conditions", ())
    return any((c["type"], c["status"]) == ("PodScheduled", "False") for c in conditions)
