"""The node's containers, and how much memory each may use."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reslice.agent.metering.processes import Origin
from reslice.agent.state.usage import Allowance
from reslice.kube.events import Subject
from reslice.model.names import MEMORY_LIMIT_ANNOTATION
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.shares import MAX_MEBIBYTES, Enforcement, Rule
from reslice.model.text import quoted

_STATUSES = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_STATIC_UID = "kubernetes.io/config.mirror"
_LONGEST_QUANTITY = 40


class Container(NamedTuple):
    """One run of it: a restart makes another."""

    pod: Subject
    name: str
    origin: Origin


class Limit(NamedTuple):
    mib: int
    resource: str
    rule: Rule | None
    remark: str = ""
    """What became of the pod's annotation."""

    @property
    def kills(self) -> bool:
        return self.rule is not None and self.rule.enforcement == Enforcement.KILL


Limits = dict[tuple[Container, str], Limit]
"""By container and device UUID."""


def running_in(pod: Json) -> Iterator[Container]:
    metadata = pod["metadata"]
    subject = Subject("Pod", metadata["namespace"], metadata["name"], metadata["uid"])
    uid = _annotation(pod, _STATIC_UID) or subject.uid
    for status in (s for key in _STATUSES for s in pod.get("status", {}).get(key) or ()):
        if "running" in (status.get("state") or {}):
            container_id = status.get("containerID", "").rpartition("://")[2]
            yield Container(subject, status["name"], Origin(uid, container_id))


def limits_of(pods: Iterable[Json], allowances: Iterable[Allowance]) -> Limits:
    granted: dict[tuple[str, str], list[Allowance]] = {}
    for allowance in allowances:
        if allowance.mib:  # Otherwise the device's memory is unknown.
            granted.setdefault((allowance.pod_uid, allowance.container), []).append(allowance)
    return {
        (container, allowance.uuid): _limit(allowance, _annotation(pod, MEMORY_LIMIT_ANNOTATION))
        for pod in pods
        for container in running_in(pod)
        for uid in {container.pod.uid, container.origin.pod_uid}
        for allowance in granted.get((uid, container.name), ())
    }


def _annotation(pod: Json, key: str) -> str | None:
    value: str | None = (pod["metadata"].get("annotations") or {}).get(key)
    return value


def _limit(allowance: Allowance, written: str | None) -> Limit:
    rule = allowance.rule
    limit = Limit(allowance.mib, allowance.resource, rule)
    if written is None or rule is None:
        return limit
    if not rule.allow_overcommit:
        cause = f"SharingPolicy {rule.policy} does not set allowOvercommit"
    elif (mib := _mebibytes(written)) is None:
        cause = f"{quoted(written)} is not a quantity such as 12Gi"
    elif mib < allowance.mib:
        cause = f"{quoted(written)} is less than the allowance"
    else:
        return limit._replace(mib=mib, remark=f"{MEMORY_LIMIT_ANNOTATION} sets that allowance.")
    return limit._replace(remark=f"{MEMORY_LIMIT_ANNOTATION} is ignored: {cause}.")


def _mebibytes(text: str) -> int | None:
    if len(text) > _LONGEST_QUANTITY:
        return None
    try:
        return min(amounts({"memory": text.strip()})["memory"] >> 20, MAX_MEBIBYTES)
    except ValueError:
        return None
