"""From which nodes a pod's volumes can be reached. A kind that was not read rules nothing out."""

from collections.abc import Iterable, Iterator

from reslice.model.pods import Pod
from reslice.model.selectors import NodeTerm, Selector
from reslice.model.storage import ZONE_LABELS, StorageClass, Volume, VolumeClaim
from reslice.planning.bitsets import union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.filters.objections import Objection, saying

# No claim is named, so that the replicas of a StatefulSet can share one verdict.
_NO_AFFINITY = saying("does not match the node affinity of one of the pod's volumes")
_OTHER_ZONE = saying("is outside the zone of one of the pod's volumes")


class Volumes:
    def __init__(
        self,
        candidates: NodeSets,
        claims: Iterable[VolumeClaim] | None,
        volumes: Iterable[Volume] | None,
        classes: Iterable[StorageClass] | None,
    ) -> None:
        self._candidates = candidates
        self._claims = {(claim.namespace, claim.name): claim for claim in claims or ()}
        self._volumes = {volume.name: volume for volume in volumes or ()}
        self._knows_claims, self._knows_volumes = claims is not None, volumes is not None
        self._classes = None if classes is None else {each.name: each for each in classes}
        self._reach: dict[tuple[tuple[NodeTerm, ...] | None, Selector], list[Objection]] = {}

    def problem(self, pod: Pod) -> str | None:
        """The claim that keeps the pod off every node, and why, as "claim data, which ..."."""
        for name in pod.claims if self._knows_claims else ():
            if problem := self._problem_of(pod, name):
                return f"claim {name}, which {problem}"
        return None

    def _problem_of(self, pod: Pod, name: str) -> str | None:
        claim, is_ephemeral = self._claims.get((pod.namespace, name)), name in pod.ephemeral_claims
        if claim is None:
            return (
                "has yet to be made for its ephemeral volume" if is_ephemeral else "does not exist"
            )
        if claim.problem:
            return claim.problem
        if is_ephemeral and claim.owner != pod.uid:
            return "was not made for this pod's ephemeral volume"
        if claim.volume and self._knows_volumes and claim.volume not in self._volumes:
            return f"is bound to the missing volume {claim.volume}"
        if claim.pending_class and self._classes is not None:
            if not (its_class := self._classes.get(claim.pending_class)):
                return f"is not bound, and names the missing StorageClass {claim.pending_class}"
            return None if its_class.waits_for_pod else "is not bound"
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

    def _claims_of(self, pod: Pod) -> list[VolumeClaim]:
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
