"""How much of a shared device's memory each container may use."""

from collections import Counter
from collections.abc import Iterable, Sequence

from reslice.agent.deviceplugin.choosing.calls import request_of
from reslice.agent.deviceplugin.choosing.devices import Sizes, rule_of
from reslice.agent.state.offers import Offer, Offers
from reslice.agent.state.usage import Allowance, Grant, Holding
from reslice.model.hardware import Gpu
from reslice.model.pods import Pod
from reslice.model.shares import Rule, uuid_of


def allowances(
    pods: Iterable[Pod],
    holdings: Iterable[Holding],
    grants: Iterable[Grant],
    offers: Offers,
    rules: Sequence[Rule],
    gpus: Iterable[Gpu] = (),
) -> list[Allowance]:
    """Only the checkpoint knows of init containers."""
    live = {pod.uid: pod for pod in pods if not pod.placeholder}
    uids = {pod.key: uid for uid, pod in live.items()}
    listed = {
        Grant(uids[h.pod], h.resource, h.device_id, h.container) for h in holdings if h.pod in uids
    }
    # The list names no UID, so its line may be that of an earlier pod of the same name.
    granted = set(grants)
    known = {(grant.pod_uid, grant.container) for grant in granted}
    held = granted | {grant for grant in listed if (grant.pod_uid, grant.container) not in known}
    sizes = Sizes({gpu.index: gpu for gpu in gpus}, rules)

    def mebibytes(uid: str, container: str, offer: Offer, count: int) -> int:
        asked = request_of(live[uid], container, offer.resource)
        need = sizes.need(asked, offer) if asked and asked.shares == count else None
        return (need and need.mib) or count * offer.shape.mib

    counts = Counter((g.pod_uid, g.container, uuid_of(g.device_id), g.resource) for g in held)
    return [
        Allowance(
            uid,
            container,
            uuid,
            resource,
            mebibytes(uid, container, offer, count),
            rule_of(offer, rules),
        )
        for (uid, container, uuid, resource), count in sorted(counts.items())
        if uid in live and (offer := offers.get((resource, uuid))) and offer.shape.mib
    ]
