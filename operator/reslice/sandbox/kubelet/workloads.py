"""A pod on the node: the devices it was given, and the timetable that replaces its containers.

A container that runs `sleep N` or `sh -c "sleep N"` ends after N seconds, unless it would be
restarted. Any other init container ends at once, and any other container runs until deletion.
"""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from reslice.kube.protos.dra_pb2 import Claim
from reslice.model.records import Json
from reslice.sandbox.kubelet.devicemanager import Grant

_SLEEP = re.compile(r"(?:\S*sh -c )?(?:\S*/)?sleep (\d+(?:\.\d+)?|inf|infinity)([smhd]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Run(NamedTuple):
    start: float
    end: float


NEVER = Run(math.inf, math.inf)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def containers(spec: Json) -> list[Json]:
    """All of them, in the order in which they get devices and start."""
    return [*spec.get("initContainers", ()), *spec["containers"]]


def is_one_off(container: Json, spec: Json) -> bool:
    """Whether it is an init container and no sidecar."""
    return container not in spec["containers"] and container.get("restartPolicy") != "Always"


def run_of(container: Json, spec: Json, start: float) -> Run:
    if is_one_off(container, spec):
        return Run(start, start + _duration(container, otherwise=0))
    if container.get("restartPolicy", spec["restartPolicy"]) == "Always":
        return Run(start, math.inf)
    return Run(start, start + _duration(container, otherwise=math.inf))


def _duration(container: Json, otherwise: float) -> float:
    command = " ".join([*container.get("command", ()), *container.get("args", ())])
    sleep = _SLEEP.fullmatch(command.strip())
    return float(sleep[1]) * _UNITS[sleep[2]] if sleep else otherwise


@dataclass
class Workload:
    """Outlives a kubelet restart, as containers and the device checkpoint do.

    Only the kubelet's main loop writes to it. Other threads read, so fields are replaced whole.
    """

    pod: Json
    arrived: float = field(default_factory=time.time)
    grants: tuple[Grant, ...] = ()
    claims: tuple[Claim, ...] = ()  # Once they are prepared.
    claim_variables: Mapping[str, str] = field(default_factory=dict)
    runs: Mapping[str, Run] = field(default_factory=dict)  # Of those that have started.
    outcome: Json | None = None  # The final phase, reason and message. Frees the devices.
    killed: bool = False  # By a reboot, and it may not be restarted.
    due: float = 0  # When the main loop must look at it next.

    @property
    def spec(self) -> Json:
        spec: Json = self.pod["spec"]
        return spec

    def started(self, container: str) -> bool:
        return self.runs.get(container, NEVER).start <= time.time()

    def running(self, container: str) -> bool:
        run = self.runs.get(container, NEVER)
        return run.start <= time.time() < run.end

    def next_to_start(self, now: float) -> Json | None:
        for container in containers(self.spec):
            if container["name"] not in self.runs:
                return container
            if is_one_off(container, self.spec) and self.runs[container["name"]].end > now:
                break
        return None

    def start(self, container: Json, now: float) -> None:
        self.runs = {**self.runs, container["name"]: run_of(container, self.spec, now)}

    def lose_containers(self, now: float) -> None:
        if self.spec["restartPolicy"] == "Never":
            self.killed = bool(self.runs)
            self._cut_runs(now)
        else:
            self.runs = {}
        self.due = 0

    def completed(self, now: float) -> bool:
        return all(self.runs.get(c["name"], NEVER).end <= now for c in self.spec["containers"])

    def next_change(self, now: float) -> float:
        return min((run.end for run in self.runs.values() if run.end > now), default=math.inf)

    def end(self, now: float, phase: str, **explanation: str) -> None:
        self._cut_runs(now)
        self.outcome = {"phase": phase, **explanation}

    def phase(self, now: float) -> str:
        if self.outcome:
            return str(self.outcome["phase"])
        first = self.runs.get(self.spec["containers"][0]["name"], NEVER)
        return "Running" if first.start <= now else "Pending"

    def environment(self, container: str) -> dict[str, str]:
        """The pod's own variables win over a plugin's."""
        own = next(c for c in containers(self.spec) if c["name"] == container).get("env", ())
        granted = (grant.envs for grant in self.grants if grant.container == container)
        given = *granted, self.claim_variables
        return {name: value for envs in given for name, value in envs.items()} | {
            entry["name"]: entry.get("value", "") for entry in own if "valueFrom" not in entry
        }

    def status(self, now: float) -> Json:
        """A strategic merge patch for the pod's status."""
        init = [self._container_status(c, now) for c in self.spec.get("initContainers", ())]
        main = [self._container_status(c, now) for c in self.spec["containers"]]
        ready = all(status["ready"] for status in main)
        conditions = {
            "Initialized": all(status["ready"] for status in init),
            "ContainersReady": ready,
            "Ready": ready,
        }
        return {
            "phase": self.phase(now),
            "startTime": timestamp(self.arrived),
            "conditions": [
                {"type": kind, "status": str(holds), "lastTransitionTime": timestamp(now)}
                for kind, holds in conditions.items()
            ],
            "initContainerStatuses": init,
            "containerStatuses": main,
            **(self.outcome or {}),
        }

    def _cut_runs(self, now: float) -> None:
        self.runs = {name: Run(run.start, min(run.end, now)) for name, run in self.runs.items()}

    def _container_status(self, container: Json, now: float) -> Json:
        start, end = self.runs.get(container["name"], NEVER)
        running = start <= now < end
        state: Json
        if now < start:
            state = {"waiting": {"reason": "PodInitializing" if self.runs else "ContainerCreating"}}
        elif running:
            state = {"running": {"startedAt": timestamp(start)}}
        else:
            times = {"startedAt": timestamp(start), "finishedAt": timestamp(end)}
            state = {"terminated": {"exitCode": 0, "reason": "Completed", **times}}
        return {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "restartCount": 0,
            "started": running,
            "ready": end <= now if is_one_off(container, self.spec) else running,
            "state": state,
        }
