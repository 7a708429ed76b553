"""Carries a plan out: specs, nominations, gates and evictions, in that order.

Each patch has a precondition, so none rests on an outdated view.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

from reslice.kube.api import NODES, Api, pod_path
from reslice.kube.events import EventRecorder, Notice
from reslice.kube.gating import pinned, ungated
from reslice.model.annotations import Spec, encode_layout, spec_patch
from reslice.model.names import ASSIGNMENT_ANNOTATION, NOMINATION_ANNOTATION
from reslice.model.nodes import Node
from reslice.model.pods import Nomination, Pod, parse_pod
from reslice.model.records import Json
from reslice.planner.cluster import Cluster
from reslice.planner.dra import DraWrites
from reslice.planner.evicting import Evictions, post_eviction
from reslice.planner.notices import subject_of
from reslice.planner.writer import Write, Writer
from reslice.planning.decisions import Release, Victim
from reslice.planning.plan import Plan
from reslice.planning.snapshot import Snapshot

_log = logging.getLogger(__name__)


class Decision(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    nominations: Sequence[tuple[Pod, Nomination]]
    """Those that should change."""

    @property
    def has_writes(self) -> bool:
        plan = self.plan
        evicts = any(eviction.due for eviction in plan.evictions)
        return bool(plan.specs or self.nominations or plan.releases or evicts)


class Applier:
    def __init__(
        self, api: Api, writer: Writer, cluster: Cluster, on_evicted: Callable[[Victim], None]
    ) -> None:
        self._api = api
        self._writer = writer
        self._cluster = cluster
        self._dra = DraWrites(api)
        self.evictions = Evictions(api, on_evicted)
        self.releases = Releases(api, cluster.pods.update, self.evictions.recorder)

    def unwritable_nodes(self) -> dict[str, str]:
        """The nodes that the next plan should not count on, each with the cause."""
        causes = self._writer.begin_pass().items()
        return {what.removeprefix("node "): why for what, why in causes if what.startswith("node ")}

    async def apply(self, decision: Decision, unsettled: Set[str]) -> set[str]:
        """Returns the nodes whose spec is not written, or not yet. No pod is sent to those.

        `unsettled` is what `releases.unsettled` was when the snapshot was taken.
        """
        plan, write = decision.plan, self._writer.write
        failed = await write(self._spec_writes(decision))
        unwritten = {what.removeprefix("node ") for what in failed}
        await write(self._nomination_writes(decision, unwritten))
        await write(self.releases.writes(plan.releases, unwritten | unsettled))
        await write(self.evictions.writes(plan.evictions, unwritten))
        await write(self._dra.writes(decision.snapshot))
        return unwritten

    @property
    def next_pass_in(self) -> float:
        """Seconds until a write that has failed or is slow calls for another pass."""
        return min(self._writer.next_pass_in, self.evictions.next_pass_in)

    def _spec_writes(self, decision: Decision) -> dict[str, Write]:
        async def write(node: Node, spec: Spec) -> None:
            self._cluster.nodes.update(await write_spec(self._api, node, spec))
            for fields, change in spec_changes(node.spec, spec):
                extra = {"node": node.name, **fields}
                _log.info("Plan %s, %s %s", spec.plan, node.name, change, extra=extra)

        specs = decision.plan.specs
        nodes = [node for node in decision.snapshot.nodes if node.name in specs] if specs else []
        return {f"node {node.name}": partial(write, node, specs[node.name]) for node in nodes}

    def _nomination_writes(self, decision: Decision, unwritten: Set[str]) -> dict[str, Write]:
        async def write(pod: Pod, nomination: Nomination) -> None:
            self._cluster.pods.update(await write_nomination(self._api, pod, nomination))

        return {
            f"pod {pod.key}": partial(write, pod, nomination)
            for pod, nomination in decision.nominations
            if nomination.node not in unwritten
        }


async def write_spec(api: Api, node: Node, spec: Spec) -> Json:
    metadata = {"resourceVersion": node.version, "annotations": spec_patch(node.annotations, spec)}
    return await api.patch(f"{NODES}/{node.name}", {"metadata": metadata})


async def write_nomination(api: Api, pod: Pod, nomination: Nomination) -> Json:
    note = {NOMINATION_ANNOTATION: nomination.model_dump_json()}
    return await api.patch(
        f"{pod_path(pod.namespace, pod.name)}/status",
        {
            "metadata": {"resourceVersion": pod.version, "annotations": note},
            "status": {"nominatedNodeName": nomination.node},
        },
    )


def spec_changes(before: Spec, after: Spec) -> Iterator[tuple[Mapping[str, object], str]]:
    """The fields and words of a log line for each decision. Reservations show in pods' Events."""
    for gpu, layout in after.layouts.items():
        if layout != before.layouts.get(gpu):
            yield {"gpu": gpu, "reason": "Planned"}, f"GPU {gpu}: [{encode_layout(layout)}]"
    for gpu in sorted({*before.drains, *after.drains}):
        old, new = (encode_layout(spec.drains.get(gpu, ())) for spec in (before, after))
        if new != old:
            yield {"gpu": gpu, "reason": "Draining"}, f"GPU {gpu}: draining [{new}]"
    if after.sharing != before.sharing:
        rules = [f"{rule.policy} on GPUs {list(rule.gpus)}" for rule in after.sharing]
        yield {"reason": "Sharing"}, f"shares: {', '.join(rules) or 'none'}"


class Releases:
    """Removes our gate from pods, records their devices on them, and evicts the stranded."""

    def __init__(self, api: Api, take_in: Callable[[Json], None], recorder: EventRecorder) -> None:
        self._api = api
        self._recorder = recorder
        self._take_in = take_in
        self._assigning: dict[str, str] = {}

    @property
    def unsettled(self) -> set[str]:
        """The nodes on which an assignment may land that a snapshot of this moment lacks."""
        return set(self._assigning.values())

    def writes(self, releases: Iterable[Release], avoided: Collection[str]) -> dict[str, Write]:
        return {
            f"pod {release.pod.key}": partial(
                self._evict if release.evicts else self._write, release
            )
            for release in releases
            if release.node not in avoided
        }

    async def _write(self, release: Release) -> None:
        pod, assignment = release.pod, release.assignment
        if assignment:
            self._assigning[pod.uid] = assignment.node
        try:
            # Our own nomination has changed its version, so the precondition is a new one.
            raw = await self._api.get(path := pod_path(pod.namespace, pod.name))
            if _relied_on(parse_pod(raw)) == _relied_on(pod):
                raw = await self._api.patch(path, ungated(raw, *_release_changes(release, raw)))
                verb = "Released" if pod.has_our_gate else "Reassigned"
                where = f" on {release.node}" if release.node else ""
                fields = {"pod": pod.key, "node": release.node, "reason": verb}
                _log.info("%s pod %s: %s%s", verb, pod.key, release.cause, where, extra=fields)
            self._take_in(raw)
        finally:
            self._assigning.pop(pod.uid, None)

    async def _evict(self, release: Release) -> None:
        """A pod that has been bound after all has another version."""
        pod = release.pod
        unchanged = {"uid": pod.uid, "resourceVersion": pod.version}
        await post_eviction(self._api, pod, {"preconditions": unchanged})
        fields = {"pod": pod.key, "reason": "Evicted"}
        _log.info("Evicted pod %s. %s", pod.key, release.cause, extra=fields)
        self._recorder.record((), [Notice(subject_of(pod), "Evicted", release.cause)])


def _relied_on(pod: Pod) -> tuple[object, ...]:
    """What of a pod the plan has relied on."""
    return pod.uid, pod.node, pod.constraints, pod.has_our_gate, pod.terminating, pod.assignment


def _release_changes(release: Release, raw: Json) -> tuple[Json | None, Json | None]:
    """To the annotations, and to the spec."""
    if not (assignment := release.assignment):
        return None, None
    note = {ASSIGNMENT_ANNOTATION: assignment.model_dump_json()}
    return note, pinned(raw["spec"], assignment.node) if release.pins else None
