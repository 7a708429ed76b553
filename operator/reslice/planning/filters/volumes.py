"""From which nodes a pod's volumes can be reached. What is unknown rules nothing out."""

from collections.abc import Iterable, Iterator

from reslice.model.pods import Pod
from reslice.model.selectors import NodeTerm, Selector
from reslice.model.storage import ZONE_LABELS, Claim, Volume
from reslice.planning.bitsets import union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.filters.objections import Objection, saying

# No claim is named, so that the replicas of a StatefulSet can share one verdict.
_NO_AFFINITY = saying("does not match the node affinity of one of the pod's volumes")
_OTHER_ZONE = saying("is outside the zone of one of the pod's volumes")


class Volumes:
    def __init__(
        self, candidates: NodeSets, claims: Iterable[Claim], volumes: Iterable[Volume]
    ) -> None:
        self._candidates = candidates
        self._claims = {(claim.namespace, claim.name): claim for claim in claims}
        self._volumes = {volume.name: volume for volume in volumes}
        self._reach: dict[tuple[tuple[NodeTerm, ...] | None, Selector], list[Objection]] = {}

    def problem(self, pod: Pod) -> str | None:
        """What keeps the pod off every node."""
        for claim in self._claims_of(pod):
            if claim.problem:
                return f"cannot mount the pod's claim {claim.name}, which {claim.problem}"
        return None

    def objections(self, pod: Pod) -> Iterator[Objection]:
        for claim in self._claims_of(pod):
            if volume := self._volumes.get(claim.volume or ""):
                key = volume.node_affinity, volume.zones
                if key not in self._reach:
                    self._reach[key] = [
                        Objection("volume", nodes, describe)
                        for nodes, describe in (
                            (self._unmatched(volume.node_affinity), _NO_AFFINITY),
                            (self._outside(volume.zones), _OTHER_ZONE),
                        )
                        if nodes
                    ]
                yield from self._reach[key]

    def _claims_of(self, pod: Pod) -> list[Claim]:
        return [claim for name in pod.claims if (claim := self._claims.get((pod.namespace, name)))]

    def _unmatched(self, terms: tuple[NodeTerm, ...] | None) -> int:
        if terms is None:
            return 0
        # The scheduler gives this check only the node's labels, so `matchFields` always holds.
        nodes = self._candidates
        return nodes.all ^ union(nodes.selected(term.labels) for term in terms if any(term))

    def _outside(self, zones: Selector) -> int:
        if not zones:
            return 0
        nodes, inside = self._candidates, self._candidates.all
        for zone in zones:
            stand_in = nodes.meeting(zone._replace(key=ZONE_LABELS[zone.key]))
            inside &= nodes.meeting(zone) | stand_in & ~nodes.having(zone.key)
        # A node with no zone label at all counts as being in every zone.
        return union(map(nodes.having, ZONE_LABELS)) & ~inside
