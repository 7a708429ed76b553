"""The placeholder: a pod that takes idle devices out of the scheduler's hands, and never starts.

A bind in flight is invisible in the API, and a pod bound to a vanished slice fails for good.
Only the scheduler knows what it has promised, so it is made to promise the devices to us.
"""

import asyncio
import hashlib
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from http import HTTPStatus

from reslice.agent.cluster import OUR_PODS, Cluster, View, verdict_on
from reslice.agent.state.usage import PLACEHOLDER_PREFIX
from reslice.kube.api import ApiError
from reslice.model.names import NAMESPACE, PLACEHOLDER_LABEL, PLACEHOLDER_PRIORITY_CLASS
from reslice.model.pods import Pod, parse_pod
from reslice.model.profiles import MIG_PREFIX
from reslice.model.records import Json

NO_DEVICE = f"{MIG_PREFIX}none"
"""What a scheduler probe asks for, and no node has."""
ANSWER_SECONDS = 2
POLL_SECONDS = 0.05
MOST_SCHEDULERS = 4
"""That are sent a probe. Any user can make up names."""


def _node_tag(node: str) -> str:
    """A node's name can be too long for a label."""
    return hashlib.sha256(node.encode()).hexdigest()[:16]


def placeholder_selector(node: str) -> str:
    return f"{PLACEHOLDER_LABEL}={_node_tag(node)}"


def pinned_to(node: str) -> Json:
    only_here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"nodeSelectorTerms": [only_here]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def placeholder_pod(node: str, node_uid: str, counts: Mapping[str, int], image: str) -> Json:
    return {
        "metadata": {
            "generateName": PLACEHOLDER_PREFIX,
            "namespace": NAMESPACE,
            "labels": {PLACEHOLDER_LABEL: _node_tag(node)},
            # With the deadline below, this ends a placeholder whose agent never comes back.
            "ownerReferences": [
                {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid}
            ],
        },
        "spec": {
            # Never nodeName: that would bypass the scheduler, which is the one to be asked.
            "affinity": pinned_to(node),
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": PLACEHOLDER_PRIORITY_CLASS,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 120,
            # Not 0: the scheduler would forget the pod before the kubelet does.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # Or admission would copy the account's. No Secret can have this name.
            "imagePullSecrets": [{"name": "reslice_cannot_exist"}],
            "volumes": [{"name": "absent", "configMap": {"name": "reslice-never-create-this"}}],
            "containers": [
                {
                    "name": "placeholder",
                    "image": image,
                    "imagePullPolicy": "Never",
                    "resources": {"limits": dict(counts)},
                    "volumeMounts": [{"name": "absent", "mountPath": "/absent"}],
                    "securityContext": {
                        "allowPrivilegeEscalation": False,
                        "capabilities": {"drop": ["ALL"]},
                        "readOnlyRootFilesystem": True,
                        "runAsNonRoot": True,
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                }
            ],
        },
    }


def _holdup(placeholder: Json) -> str:
    """Why a placeholder has no devices, in the words of the scheduler or the kubelet."""
    said = placeholder.get("status", {}).get("message") or verdict_on(placeholder)
    waiting_for = "the kubelet" if placeholder["spec"].get("nodeName") else "the scheduler"
    return said or f"{waiting_for} has not answered"


def lacks(verdict: str, resources: Collection[str]) -> bool:
    """Only kube-scheduler's words count. Others list what any node lacks, or never answer."""
    return "nodes are available" in verdict and any(
        f"Insufficient {resource}" in verdict for resource in resources
    )


class Placeholders:
    """This node's placeholder pods, the scheduler probes among them.

    The watch on the node's pods shows only those that are bound, so the others are listed.
    """

    def __init__(self, cluster: Cluster, image: str) -> None:
        self._api, self._node = cluster.api, cluster.node
        self._image = image
        self._node_uid = ""
        self._known: list[Pod] = []
        self._may_know_all = False
        """False at the start, and from a write until the next list: its answer can be lost."""

    @property
    def guards(self) -> list[Pod]:
        """Those that ask for real devices."""
        return [pod for pod in self._known if NO_DEVICE not in pod.requests]

    @property
    def probes(self) -> list[Pod]:
        return [pod for pod in self._known if NO_DEVICE in pod.requests]

    async def follow(self, view: View) -> None:
        """Lists them, unless the view shows just those that are known."""
        self._node_uid, tag = view.node.uid, _node_tag(self._node)
        ours = (p for p in view.pods if p.placeholder and p.labels[PLACEHOLDER_LABEL] == tag)
        seen, known = ({(p.uid, p.node) for p in pods} for pods in (ours, self._known))
        if seen != known or not self._may_know_all:
            await self.read()

    async def read(self) -> list[Json]:
        """Another node's agent could copy our label, but may not pin a pod to this node."""
        found = await self._api.list(OUR_PODS, labelSelector=placeholder_selector(self._node))
        ours = [pod for pod in found if pod["spec"].get("affinity") == pinned_to(self._node)]
        self._known, self._may_know_all = list(map(parse_pod, ours)), True
        return ours

    async def verdicts(self) -> dict[str, str]:
        """By name, what its scheduler has said of each. Empty until it has."""
        return {pod["metadata"]["name"]: verdict_on(pod) for pod in await self.read()}

    async def holdup(self, name: str) -> str:
        ours = (pod for pod in await self.read() if pod["metadata"]["name"] == name)
        return next(map(_holdup, ours), "it was deleted")

    async def create(self, counts: Mapping[str, int], scheduler: str | None = None) -> str:
        self._may_know_all = False
        body = placeholder_pod(self._node, self._node_uid, counts, self._image)
        if scheduler:
            body["spec"]["schedulerName"] = scheduler
        return str((await self._api.create(OUR_PODS, body))["metadata"]["name"])

    async def create_probe(
        self, counts: Mapping[str, int], scheduler: str | None = None
    ) -> str | None:
        """Creates one that fits nowhere. Returns None if a quota or a policy refuses it."""
        try:
            return await self.create({**counts, NO_DEVICE: 1}, scheduler)
        except ApiError as error:
            if not HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return None

    async def promised_by(self, schedulers: Collection[str], counts: Mapping[str, int]) -> set[str]:
        """Those of these schedulers that refuse a probe because the devices are not free."""
        asked = {n: each for each in schedulers if (n := await self.create_probe(counts, each))}
        deadline = time.monotonic() + ANSWER_SECONDS
        verdicts: dict[str, str] = {}
        while asked and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            found = await self.verdicts()
            verdicts = {scheduler: found.get(name, "") for name, scheduler in asked.items()}
            # A lack is waited out, since the scheduler may have yet to see a higher count.
            if all(verdict and not lacks(verdict, counts) for verdict in verdicts.values()):
                break
        for name in asked:
            await self.delete(name)
        return {scheduler for scheduler, verdict in verdicts.items() if lacks(verdict, counts)}

    async def delete(self, name: str) -> None:
        knew_all, self._may_know_all = self._may_know_all, False
        await self._api.delete(f"{OUR_PODS}/{name}")
        self._may_know_all = knew_all
        # Only a pod that a kubelet has yet to end outlasts its deletion.
        self._known = [
            replace(pod, terminating=True) if pod.name == name else pod
            for pod in self._known
            if pod.name != name or (pod.node and not pod.finished)
        ]


class SchedulerProbe:
    """Finds out whether the scheduler is awake, by a placeholder that it can only refuse.

    A scheduler that wakes from a stall takes in Nodes and pods in any order. It could see a device
    become free before it sees the lower count, and bind a pod to that device.
    """

    def __init__(self, placeholders: Placeholders) -> None:
        self.awake_since = -math.inf
        """The scheduler has run after this time."""
        self._placeholders = placeholders
        self._name: str | None = None
        self._asked_at = -math.inf

    @property
    def is_awaited(self) -> bool:
        return self._name is not None

    async def ask(self) -> None:
        if self._name is None:
            self._asked_at = time.monotonic()
            self._name = await self._placeholders.create_probe({})
            if self._name is None:
                # A quota with room for one pod must not keep that placeholder there for good.
                self.awake_since = self._asked_at

    async def listen(self, awaited_elsewhere: Collection[str]) -> None:
        """Takes note of an answer, and deletes the probes that are done, a crash's too."""
        self._hear()
        for pod in self._placeholders.probes:
            if pod.name != self._name and pod.name not in awaited_elsewhere:
                await self._placeholders.delete(pod.name)

    async def is_answered(self) -> bool:
        """Waits a little for the answer."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            await self._placeholders.read()
            self._hear()
            if self._name is None or time.monotonic() > deadline:
                return self.awake_since >= self._asked_at
            await asyncio.sleep(POLL_SECONDS)

    def _hear(self) -> None:
        ours = next((pod for pod in self._placeholders.probes if pod.name == self._name), None)
        if ours and ours.unschedulable:
            self.awake_since = self._asked_at
        if ours is None or ours.unschedulable:
            self._name = None
