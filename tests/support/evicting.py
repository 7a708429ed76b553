"""Pods that can be evicted, and a world with the Eviction API and a controller."""

from copy import deepcopy
from dataclasses import replace

from reslice.model.budgets import parse_budget
from reslice.model.pods import parse_pod
from reslice.model.selectors import selects
from reslice.planner.evicting import AGAIN_SECONDS
from tests.support.builders import REFUSED, _stamp, pod, running
from tests.support.gating import GatedWorld


def owned(kind="ReplicaSet", movable=True, **labels):
    """Metadata."""
    return {
        "ownerReferences": [{"kind": kind, "controller": True}] if kind else [],
        "annotations": {"reslice.dev/movable": "true"} if movable else {},
        "labels": labels,
    }


def movable(key, node_name, *profiles, **options):
    return running(key, node_name, *profiles, **{"metadata": owned(), **options})


def urgent(key, *profiles, **options):
    return pod(key, *profiles, **{"priority": 100, **options})


def budget(allowed, name="budget", namespace="team", **labels):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"selector": {"matchLabels": labels}},
        "status": {"disruptionsAllowed": allowed},
    }


def victims(decided):
    """By the name of the pod that they go for."""
    return {e.pod.name: [victim.pod.name for victim in e.remaining] for e in decided.evictions}


class EvictingWorld(GatedWorld):
    """An evicted pod ends after `grace` seconds. If it has a controller, it is replaced at once."""

    def __init__(self, *objects, grace=10, **snapshot_fields):
        self.grace = grace
        self.budgets = {}
        self.protected = set()
        """Pods whose eviction is refused, whatever the budgets show."""
        self.stuck = set()
        """Pods that outlive their grace period."""
        self.evicted = []
        """The time, the victim, and the pod that it went for."""
        self._ends = {}
        super().__init__(*objects, **snapshot_fields)

    @property
    def gone(self):
        return [name for _, name, _ in self.evicted]

    def add(self, *objects):
        budgets = [raw for raw in objects if raw["kind"] == "PodDisruptionBudget"]
        self.budgets |= {raw["metadata"]["name"]: raw for raw in budgets}
        super().add(*(raw for raw in objects if raw not in budgets))

    def snapshot(self):
        snapshot, budgets = super().snapshot(), tuple(map(parse_budget, self.budgets.values()))
        return snapshot if "budgets" in self.fields else replace(snapshot, budgets=budgets)

    def write(self):
        for name in [name for name, end in self._ends.items() if end <= self.now]:
            del self._ends[name]
            if name not in self.stuck:
                self.delete(name)
        decided = super().write()
        retries = [
            self.now + AGAIN_SECONDS
            for e in decided.evictions
            if e.due and not all(self._evict(victim.pod, e.pod) for victim in e.remaining)
        ]
        wake = filter(None, [decided.review_at, *self._ends.values(), *retries])
        return replace(decided, review_at=min(wake, default=None))

    def terminate(self, name, seconds):
        self._ends[name] = self.now + seconds
        self.pods[name]["metadata"]["deletionTimestamp"] = _stamp(self.now + seconds)

    def _evict(self, victim, beneficiary):
        covering = [
            raw["status"]
            for raw in self.budgets.values()
            if (b := parse_budget(raw)).namespace == victim.namespace
            and selects(b.selector, victim.labels)
        ]
        if victim.name in self.protected or not all(s["disruptionsAllowed"] for s in covering):
            self.fields["refusals"] = self.fields.get("refusals", {}) | {victim.uid: "status 429"}
            return False
        for status in covering:
            status["disruptionsAllowed"] -= 1
        self.evicted.append((self.now, victim.name, beneficiary.name))
        if self.pods[victim.name]["metadata"].get("ownerReferences"):
            self._replace(victim.name)
        self.terminate(victim.name, self.grace)
        return True

    def _replace(self, name):
        raw = deepcopy(self.pods[name])
        fresh = {"name": f"{name}+", "uid": f"{parse_pod(raw).uid}+"}
        raw["metadata"] |= fresh | {"creationTimestamp": _stamp(self.now)}
        raw["metadata"].get("annotations", {}).pop("reslice.dev/nomination", None)
        del raw["spec"]["nodeName"]
        raw["status"] = {"phase": "Pending", "conditions": [REFUSED]}
        self.add(raw)
        if name in self.picky:
            self.picky.add(fresh["name"])
