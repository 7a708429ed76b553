"""The ResourceClaims that a pod names."""

from typing import NamedTuple

from reslice.model.pod_object import PodSpec, PodStatus

EXTENDED = ""
"""Stands for the claim that the scheduler makes for a pod's plain requests."""


class PodClaim(NamedTuple):
    name: str
    """By which the pod's containers refer to it."""
    claim: str
    """The ResourceClaim's name. Empty until one has been made from the template."""
    template: str = ""

    @property
    def is_own(self) -> bool:
        """Whether it is made for this very pod, so that no other shares it."""
        return bool(self.template) or self.name == EXTENDED


def claims_of(spec: PodSpec, status: PodStatus) -> tuple[PodClaim, ...]:
    made = {it.name: it.resource_claim_name for it in status.resource_claim_statuses or ()}
    claims = [
        PodClaim(
            it.name,
            it.resource_claim_name or made.get(it.name) or "",
            it.resource_claim_template_name or "",
        )
        for it in spec.resource_claims or ()
        if made.get(it.name, True)  # A status without a name says that it needs none.
    ]
    if extended := status.extended_resource_claim_status:
        claims.append(PodClaim(EXTENDED, extended.resource_claim_name or ""))
    return tuple(claims)
