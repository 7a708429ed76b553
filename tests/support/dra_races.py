"""A small pod races with the change of its GPU for a large one that waits. No planner runs."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.claims import of_profile
from tests.support.dra import dra_stage
from tests.support.track import AGENT_WON, POD_WON, is_refused

SMALL, LARGE = "1g.10gb", "7g.80gb"

_SCHEDULER = threading.Lock()


def run_dra_races(plane, trials, *, nodes, seed=0):
    """Counts the outcomes. One other than POD_WON and AGENT_WON says what went wrong."""
    numbers, outcomes = iter(range(trials)), []

    def work(stage):
        track = _Track(stage)
        outcomes.extend(track.run(number, random.Random(f"{seed}/{number}")) for number in numbers)

    with ExitStack() as stack, ThreadPoolExecutor(nodes) as pool:
        list(pool.map(work, [stack.enter_context(dra_stage(plane)) for _ in range(nodes)]))
    return Counter(outcomes)


class _Track:
    def __init__(self, stage):
        self.stage, self._plans = stage, itertools.count()
        self.node = stage.add_dra_node(SimulatedGpu("H100-80GB-SXM"))

    def run(self, number, dice):
        """Trials take turns in plain requests and claims, and in a scheduler that stalls."""
        stage, is_plain, stalls = self.stage, number & 1, number & 2
        small, large = f"small-{number}", f"large-{number}"
        self._order(SMALL)
        stage.await_opened(self.node, f"{SMALL}@0 on GPU 0")
        self._submit(large, LARGE, is_plain)
        wait_until(lambda: is_refused(stage.pod(large)), "the large pod to wait")
        # The sleeps are seeded offsets: no outcome is slept for.
        if stalls:
            with _SCHEDULER:
                self._submit(small, SMALL, is_plain)
                time.sleep(dice.uniform(0, 0.03))
                with stage.plane.scheduler.stalled():
                    self._order(LARGE)
                    time.sleep(dice.uniform(0, 1))
        else:
            self._order(LARGE)
            time.sleep(dice.uniform(0, 0.3) * dice.random())
            self._submit(small, SMALL, is_plain)
        outcome = self._outcome(small, large)
        stage.client.delete(stage.pods_path, gracePeriodSeconds=0)
        return outcome

    def _order(self, profile):
        self.node.annotate(spec_gpu_0=f"{profile}@0", spec_plan=f"plan-{next(self._plans)}")

    def _submit(self, name, profile, is_plain):
        spec = {"nodeSelector": {"kubernetes.io/hostname": self.node.name}}
        if is_plain:
            self.stage.submit(name, profile, **spec)
        else:
            self.stage.claim_for(name, of_profile(profile), spec=spec)

    def _outcome(self, small, large):
        stage = self.stage
        winner = wait_until(
            lambda: next(filter(stage.is_running, (small, large)), None), "a winner"
        )
        loser, profile = (large, SMALL) if winner == small else (small, LARGE)

        def verdict():
            pod = stage.pod(loser)
            return "bound" if "nodeName" in pod["spec"] else is_refused(pod) and "refused"

        if wait_until(verdict, f"{loser} to be bound or refused") == "bound":
            return "FAILED: two pods are bound for overlapping devices"
        if stage.given(self.node, winner) != [f"{profile}@0 on GPU 0"]:
            return "FAILED: the winner lacks its device"
        return POD_WON if winner == small else AGENT_WON
