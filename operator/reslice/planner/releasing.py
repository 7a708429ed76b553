"""Removes our gate from pods, and records their devices on them."""

import logging
from collections.abc import Callable, Collection, Iterable
from functools import partial

from reslice.kube.api import Api, pod_path
from reslice.kube.gating import pinned, ungated
from reslice.model.names import ASSIGNMENT_ANNOTATION
from reslice.model.pods import Pod, parse_pod
from reslice.model.records import Json
from reslice.planner.writer import Write
from reslice.planning.decisions import Release

_log = logging.getLogger(__name__)


class Releaser:
    def __init__(self, api: Api, take_in: Callable[[Json], None]) -> None:
        self._api = api
        self._take_in = take_in
        self._assigning: dict[str, str] = {}

    @property
    def unsettled(self) -> set[str]:
        """The nodes on which an assignment may land that a snapshot of this moment lacks."""
        return set(self._assigning.values())

    def writes(self, releases: Iterable[Release], shunned: Collection[str]) -> dict[str, Write]:
        return {
            f"pod {release.pod.key}": partial(self._write, release)
            for release in releases
            if release.node not in shunned
        }

    async def _write(self, release: Release) -> None:
        pod, assignment = release.pod, release.assignment
        if assignment:
            self._assigning[pod.uid] = assignment.node
        try:
            # Our own nomination has changed its version, so the precondition is a new one.
            raw = await self._api.get(path := pod_path(pod.namespace, pod.name))
            if _essence(parse_pod(raw)) == _essence(pod):
                raw = await self._api.patch(path, ungated(raw, *_changes(release, raw)))
                verb = "Released" if pod.has_our_gate else "Reassigned"
                where = f" on {release.node}" if release.node else ""
                fields = {"pod": pod.key, "node": release.node, "reason": verb}
                _log.info("%s pod %s: %s%s", verb, pod.key, release.cause, where, extra=fields)
            self._take_in(raw)
        finally:
            self._assigning.pop(pod.uid, None)


def _essence(pod: Pod) -> tuple[object, ...]:
    """What the plan relied on."""
    return pod.uid, pod.node, pod.constraints, pod.has_our_gate, pod.terminating, pod.assignment


def _changes(release: Release, raw: Json) -> tuple[Json | None, Json | None]:
    """To the annotations, and to the spec."""
    if not (assignment := release.assignment):
        return None, None
    note = {ASSIGNMENT_ANNOTATION: assignment.model_dump_json()}
    return note, pinned(raw["spec"], assignment.node) if release.pod.has_our_gate else None
