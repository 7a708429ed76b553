"""Carries a plan out: specs, nominations, evictions, Events and statuses."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial

from reslice.kube.api import Api
from reslice.kube.events import EventRecorder
from reslice.kube.informer import Informer
from reslice.model.annotations import Spec
from reslice.model.nodes import Node
from reslice.model.pods import Nomination, Pod
from reslice.model.policies import Condition, PolicyStatus
from reslice.model.records import Json
from reslice.model.sharing import SharingStatus
from reslice.planner.casualties import Casualties
from reslice.planner.changes import spec_changes
from reslice.planner.evicting import Evicting
from reslice.planner.notices import geometry_notice, mishap_notices, notices
from reslice.planner.patches import write_nomination, write_policy_status, write_spec
from reslice.planner.policy_status import geometry_condition, policy_statuses, unreadable
from reslice.planner.releasing import Releaser
from reslice.planner.settings import Settings
from reslice.planner.sharing_status import SharingReview
from reslice.planner.writer import Write, Writer
from reslice.planning.decisions import Plan, Victim
from reslice.planning.placing.nominations import nominations
from reslice.planning.snapshot import Snapshot

_log = logging.getLogger(__name__)


class Executor:
    """All that writes during one term. Nothing of it passes to the next."""

    def __init__(
        self,
        api: Api,
        reading: Api,
        tasks: asyncio.TaskGroup,
        wake: Callable[[], None],
        nodes: Informer[Node],
        pods: Informer[Pod],
        on_evicted: Callable[[Victim], None],
    ) -> None:
        """`api` ends with the term. `reading` does not, and is for watches."""
        self._api = api
        self._nodes = nodes
        self._pods = pods
        self._sharing_review = SharingReview()
        self._recorder = EventRecorder(api)
        self._casualties = Casualties(reading, api)
        self.writer = Writer(tasks, wake)
        self.releaser = Releaser(api, pods.update)
        self.evicting = Evicting(api, on_evicted)

    async def post_events(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for poster in self._recorder, self.evicting.recorder, self._casualties:
                tasks.create_task(poster.run())

    async def tell(
        self,
        settings: Settings,
        snapshot: Snapshot,
        decided: Plan,
        unwritten: set[str],
        mishaps: Mapping[str, Collection[str]],
    ) -> bool:
        """Returns whether the status of every policy is written."""
        geometries = settings.geometries
        geometry = geometry_condition(snapshot, geometries.error)
        about_table = (
            [geometry_notice(geometries.configmap, geometry)] if geometries.configmap else []
        )
        self._casualties.note_shared(
            {name for node in snapshot.nodes for name in node.spec.shared_resources}
        )
        self._recorder.record(
            [*notices(snapshot, decided, unwritten), *about_table],
            mishap_notices(snapshot, decided, mishaps),
        )
        return await self._write_statuses(settings, snapshot, decided, geometry)

    async def write_specs(self, snapshot: Snapshot, decided: Plan) -> set[str]:
        """Returns the nodes that are not written, or not yet."""

        async def write(node: Node, spec: Spec) -> None:
            self._nodes.update(await write_spec(self._api, node, spec))
            for fields, change in spec_changes(node.spec, spec):
                extra = {"node": node.name, **fields}
                _log.info("Plan %s, %s %s", spec.plan, node.name, change, extra=extra)

        writes: dict[str, Write] = {
            f"node {node.name}": partial(write, node, decided.specs[node.name])
            for node in snapshot.nodes
            if node.name in decided.specs
        }
        return {what.removeprefix("node ") for what in await self.writer.write(writes)}

    async def write_nominations(
        self, snapshot: Snapshot, decided: Plan, unwritten: set[str], nominate: bool
    ) -> None:
        async def write(pod: Pod, nomination: Nomination) -> None:
            self._pods.update(await write_nomination(self._api, pod, nomination))

        await self.writer.write(
            {
                f"pod {pod.key}": partial(write, pod, nomination)
                for pod, nomination in nominations(snapshot.pods, decided, nominate)
                if nomination.node not in unwritten
            }
        )

    async def _write_statuses(
        self, settings: Settings, snapshot: Snapshot, decided: Plan, geometry: Condition
    ) -> bool:
        partitioning, sharing = settings.partitioning, settings.sharing
        of_partitioning = policy_statuses(snapshot, decided, geometry) | {
            name: PolicyStatus(conditions=(unreadable(cause),))
            for name, cause in partitioning.unreadable.items()
        }
        of_sharing = self._sharing_review.statuses(snapshot, decided) | {
            name: SharingStatus(conditions=(unreadable(cause),))
            for name, cause in sharing.unreadable.items()
        }

        async def write(
            stored: dict[str, Json], name: str, status: PolicyStatus | SharingStatus
        ) -> None:
            stored[name] = await write_policy_status(self._api, stored[name], status)

        writes: dict[str, Write] = {
            f"{kind} {name}": partial(write, stored, name, status)
            for kind, stored, statuses in (
                ("policy", partitioning.stored, of_partitioning),
                ("sharing policy", sharing.stored, of_sharing),
            )
            for name, status in statuses.items()
        }
        return not await self.writer.write(writes)
