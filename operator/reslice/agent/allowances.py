"""How much of a shared device's memory each container may use."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reslice.agent.offers import Offers
from reslice.agent.packing import rule_of
from reslice.agent.usage import Grant, Holding
from reslice.model.pods import Pod
from reslice.model.shares import Rule, uuid_of


class Allowance(NamedTuple):
    pod_uid: str
    container: str
    uuid: str
    resource: str
    mib: int
    rule: Rule | None
    """None if no policy shares the device under this name any more."""


def allowances(
    pods: Iterable[Pod],
    holdings: Iterable[Holding],
    grants: Iterable[Grant],
    offers: Offers,
    rules: Sequence[Rule],
) -> list[Allowance]:
    """Only the checkpoint knows of init containers."""
    uids = {pod.key: pod.uid for pod in pods if not pod.placeholder}
    listed = {
        Grant(uids[h.pod], h.resource, h.device_id, h.container) for h in holdings if h.pod in uids
    }
    # The list names no UID, so its line may be that of an earlier pod of the same name.
    granted = set(grants)
    known = {(grant.pod_uid, grant.container) for grant in granted}
    held = granted | {grant for grant in listed if (grant.pod_uid, grant.container) not in known}
    live = set(uids.values())
    counts = Counter((g.pod_uid, g.container, uuid_of(g.device_id), g.resource) for g in held)
    return [
        Allowance(uid, container, uuid, resource, count * offer.shape.mib, rule_of(offer, rules))
        for (uid, container, uuid, resource), count in sorted(counts.items())
        if uid in live and (offer := offers.get((resource, uuid))) and offer.shape.mib
    ]
