"""How much of a shared device's memory each container may use."""

from typing import NamedTuple

from reslice.model.shares import Rule


class Allowance(NamedTuple):
    pod_uid: str
    container: str
    uuid: str
    resource: str
    mib: int
    rule: Rule | None
    """None if no policy shares the device under this name any more."""
