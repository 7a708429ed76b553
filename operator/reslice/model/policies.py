"""PartitionPolicy. The CRD is generated from these classes, docstrings included."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from reslice.model.durations import seconds_of
from reslice.model.hardware import MAX_GPUS
from reslice.model.profiles import PROFILE_PATTERN, checked_profile
from reslice.model.records import Json, Record
from reslice.model.selectors import Selector, selector_from

_LABEL_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?{_LABEL_NAME}$"

LabelValue = Annotated[str, Field(max_length=63, pattern=f"^({_LABEL_NAME})?$")]


def server_rule(rule: str, message: str) -> dict[str, Any]:
    """A check that the API server runs."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message}]}


class MigMode(StrEnum):
    KEEP = "Keep"
    ENABLE = "Enable"
    AUTO = "Auto"


class EvictionMode(StrEnum):
    NEVER = "Never"
    PREEMPT = "Preempt"
    DEFRAGMENT = "Defragment"


class LabelRequirement(
    Record,
    json_schema_extra=server_rule(
        "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
        "In and NotIn need values; Exists and DoesNotExist take none",
    ),
):
    """A condition on one label."""

    key: str = Field(max_length=317, pattern=_LABEL_KEY)
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to the values."""
    values: tuple[LabelValue, ...] = Field(default=(), max_length=1024)
    """The values for In and NotIn."""


class NodeSelector(Record):
    match_labels: dict[str, LabelValue] = Field(
        default={},
        max_length=64,
        json_schema_extra=server_rule(
            f"self.all(key, key.matches('{_LABEL_KEY}'))", "keys must be label keys"
        ),
    )
    """Labels that a node must have."""
    match_expressions: tuple[LabelRequirement, ...] = Field(default=(), max_length=64)
    """Conditions that a node's labels must all meet."""

    @cached_property
    def requirements(self) -> Selector:
        return selector_from(self.match_labels, (e.model_dump() for e in self.match_expressions))


class PolicySpec(Record):
    node_selector: NodeSelector = NodeSelector()
    """The nodes to manage; by default, every GPU node. Where several policies select a node, the
    oldest applies."""
    gpus: tuple[Annotated[int, Field(ge=0, lt=MAX_GPUS)], ...] | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_GPUS,
        json_schema_extra={"x-kubernetes-list-type": "set"},
    )
    """The indices of the GPUs that may be changed; by default, all. The others are still offered
    to pods as they are."""
    dry_run: bool = False
    """Report what would change, in Events and in this policy's status, and change nothing."""
    mig_mode: MigMode = MigMode.KEEP
    """Keep chooses no new MIG mode, but turns MIG back on where a reboot turned it off. Enable
    turns MIG on for each GPU once it is idle. Auto turns it on and off, as pods ask."""
    keep_ready: dict[
        Annotated[str, AfterValidator(checked_profile)], Annotated[int, Field(ge=0, le=512)]
    ] = Field(
        default={},
        max_length=32,
        json_schema_extra=server_rule(
            f"self.all(key, key.matches('^{PROFILE_PATTERN}$'))",
            "keys must be profile names such as 1g.10gb or 1g.10gb+me",
        ),
    )
    """Idle slices to have ready on each node, by profile. Waiting pods outrank them."""
    ordered: bool = False
    """Also decide which waiting pod goes next. This needs the webhook, which gates GPU pods."""
    eviction: EvictionMode = EvictionMode.NEVER
    """Preempt evicts pods of lower priority to open a place. Defragment also moves pods that have
    the annotation reslice.dev/movable."""

    def covers(self, gpu: int) -> bool:
        return self.gpus is None or gpu in self.gpus


class Condition(Record):
    """One aspect of the policy's state."""

    type: str
    """The aspect, such as Ready or Overlapped."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one stable word."""
    message: str
    """The cause, for people."""
    last_transition_time: str = Field(default="", json_schema_extra={"format": "date-time"})
    """When the status last changed."""


Conditions = Annotated[
    tuple[Condition, ...],
    Field(
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    ),
]


def condition(kind: str, holds: bool, reason: str, message: str) -> Condition:
    return Condition(type=kind, status="True" if holds else "False", reason=reason, message=message)


class PolicyStatus(Record):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    nodes: int | None = None
    """How many nodes this policy manages."""
    gpus: int | None = None
    """How many GPUs with MIG support it covers on them."""
    would_change: tuple[str, ...] | None = None
    """Under dryRun, the first changes that would be made."""
    conditions: Conditions = ()
    """Whether the policy works, and if not, why."""


class PartitionPolicy(Record):
    """Says which GPUs reslice may carve into MIG slices. A node that no policy of either
    kind selects is only observed."""

    spec: PolicySpec = PolicySpec()
    """What may be carved. Every field is optional."""
    status: PolicyStatus | None = None
    """What the planner makes of the policy."""


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    created: float
    spec: PolicySpec


def name_and_creation(raw: Json) -> tuple[str, float]:
    metadata = raw["metadata"]
    return metadata["name"], seconds_of(metadata["creationTimestamp"])


def parse_policy(raw: Json) -> Policy:
    return Policy(*name_and_creation(raw), PolicySpec.model_validate(raw.get("spec") or {}))
