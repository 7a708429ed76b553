"""Random clusters, judged by our filters and by the real kube-scheduler.

RESLICE_TEST_SEEDS=100:200 tries other seeds; give pytest --timeout=0 for many.
"""

import os
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from reslice.model.pods import parse_pod
from tests.planning.filters.court import PASSED, REASONS, UNTALLIED, court
from tests.planning.filters.helpers import filters_for, positions
from tests.planning.filters.scenes import WIDGET, Scene

pytestmark = pytest.mark.cluster

SEEDS = range(*map(int, os.environ.get("RESLICE_TEST_SEEDS", "0:8").split(":")))
HEARINGS = 3
"""The scheduler's caches may lag behind a change. A real disagreement outlasts that."""
SCHEDULERS_LABEL = {"not ready": "taint", "node selector": "node affinity"}
USES = {
    "cordon": lambda pod: True,
    "not ready": lambda pod: True,
    "taint": lambda pod: True,
    "node selector": lambda pod: pod.constraints.node_selector,
    "node affinity": lambda pod: pod.constraints.node_affinity,
    "host port": lambda pod: pod.constraints.ports,
    **{
        resource: lambda pod, resource=resource: resource in pod.requests
        for resource in ("pods", "cpu", "memory", "ephemeral-storage", WIDGET)
    },
    "volume": lambda pod: pod.claims,
    "topology spread": lambda pod: pod.constraints.spread,
    "pod affinity": lambda pod: pod.constraints.affinity,
    "pod anti-affinity": lambda pod: pod.constraints.anti_affinity,
}


class Trial:
    """One scene. `whole` judges every node, and `part` only some, as when few are managed."""

    def __init__(self, judge, scene, seen):
        self.judge, self.scene, self.seen = judge, scene, seen
        self.waiting = [(raw, parse_pod(judge.add(raw, dryRun="All"))) for raw in scene.waiting]
        for raw, pod in self.waiting:  # Typed by hand, it must mean what the server makes of it.
            typed = parse_pod(raw).constraints
            assert replace(typed, tolerations=pod.constraints.tolerations) == pod.constraints
        cluster = judge.read()
        cluster["pods"] += [pod for _, pod in self.waiting]
        # Another test may have left nodes on the plane. They come last, and are never chosen.
        self.nodes = sorted(cluster["nodes"], key=lambda node: node.name not in scene.names)
        self.managed = (1 << len(scene.names) - 2) - 1
        self.whole = filters_for(self.nodes, **cluster)
        self.part = filters_for(self.nodes[: self.managed.bit_length()], **cluster)

    def place_some(self):
        """Assume pods in the filters, and bind them on the cluster."""
        before = {pod.key: self.whole.allowed(pod) for _, pod in self.waiting}
        for raw, pod in self.waiting[::2]:
            if allowed := self.part.allowed(pod):
                position = self.scene.random.choice(positions(allowed))
                self.whole.assume(pod, position)
                self.part.assume(pod, position)
                self.judge.add(
                    raw | {"spec": raw["spec"] | {"nodeName": self.nodes[position].name}}
                )
                self.waiting.remove((raw, pod))
        for _, pod in self.waiting:
            if self.whole.allowed(pod) & ~before[pod.key]:
                self.seen["opened by assume"] += 1
            for rejection in self.whole.rejections(pod):
                if rejection.nodes & before[pod.key]:
                    self.seen[f"{rejection.filter} closed by assume"] += 1

    def compare(self):
        disputed = self.waiting
        for _ in range(HEARINGS):
            cases = {(pod.key, "free"): (raw, None) for raw, pod in disputed} | {
                (pod.key, "barred"): (raw, self._refused(pod))
                for raw, pod in disputed
                if self.whole.allowed(pod)
            }
            tallies = defaultdict(Counter, zip(cases, self.judge.hear(cases.values()), strict=True))
            differences = [
                ((raw, pod), text)
                for raw, pod in disputed
                if (
                    text := self._difference(
                        pod, tallies[pod.key, "free"], tallies[pod.key, "barred"]
                    )
                )
            ]
            disputed = [case for case, _ in differences]
            self.seen["heard again"] += len(disputed)
            if not disputed:
                break
        if differences:
            lines = (f"{difference}\n{raw}" for (raw, _), difference in differences)
            pytest.fail("\n".join([f"Seed {self.scene.seed}:", *lines]))
        for _, pod in self.waiting:
            self._record(pod)

    def _refused(self, pod):
        allowed = {self.nodes[position].name for position in positions(self.whole.allowed(pod))}
        return [name for name in self.scene.names if name not in allowed]

    def _difference(self, pod, free, barred):
        """If as many nodes pass among all as among ours, the two sets are the same."""
        allowed = self.whole.allowed(pod)
        assert self.part.allowed(pod) == allowed & self.managed
        ours = Counter({PASSED: allowed.bit_count()})
        for rejection in self.whole.rejections(pod):
            label = SCHEDULERS_LABEL.get(rejection.filter, rejection.filter)
            if label in REASONS.values():
                ours[label] += rejection.nodes.bit_count()
        agreed = (
            barred[PASSED] == len(self.scene.names) - len(self._refused(pod))
            and free[PASSED] == ours[PASSED]
            and (UNTALLIED in free or free == ours)
        )
        return None if agreed else f"ours {ours}, theirs {free}, among ours {barred[PASSED]} passed"

    def _record(self, pod):
        self.seen["verdicts"] += len(self.scene.names)
        self.seen.update(f"{rejection.filter} refused" for rejection in self.whole.rejections(pod))
        if self.whole.allowed(pod):
            self.seen.update(f"{label} passed" for label, uses in USES.items() if uses(pod))


def test_every_pod_gets_the_schedulers_verdict_on_every_node(plane):
    seen = Counter()
    with court(plane) as judge:
        for seed in SEEDS:
            scene = Scene(seed)
            with judge.staging(scene):
                trial = Trial(judge, scene, seen)
                trial.compare()
                trial.place_some()
                trial.compare()
    print(dict(sorted(seen.items())))
    movable = ("cpu", "pods", "host port", "topology spread", "pod affinity", "pod anti-affinity")
    expected = {
        *(f"{label} {outcome}" for label in USES for outcome in ("passed", "refused")),
        *(f"{label} closed by assume" for label in movable),
        "opened by assume",
    }
    assert not expected - {*seen}
