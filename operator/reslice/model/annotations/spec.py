"""The annotations that the planner writes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from reslice.model import limits
from reslice.model.annotations.instances import decode_layout, encode_layout
from reslice.model.annotations.keys import (
    PREFIX,
    keys_of,
    one_line,
    patch,
    prefixed,
    read,
    read_per_gpu,
)
from reslice.model.layouts import Layout
from reslice.model.names import SCALE_DOWN_DISABLED
from reslice.model.records import Record
from reslice.model.reservations import (
    Cooldown,
    Reservation,
    decode_reservations,
    encode_reservations,
    storable,
)
from reslice.model.shares import RULES, Rule
from reslice.model.text import printable

_BUSY = f"{PREFIX}spec-busy"
_SPEC_KEY = re.compile(
    r"spec-((gpu|drain)-.*|busy|plan|policy|reservations|sharing|shared-resources)"
)


class Management(Record):
    """The policy under which a node is served."""

    name: str
    mig_mode: str


@dataclass(frozen=True, slots=True)
class Spec:
    """What the planner wants of a node."""

    plan: str | None = None
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    management: Management | None = None
    reservations: tuple[Reservation, ...] = ()
    garbled: Mapping[int, str] = field(default_factory=dict)
    """Why a GPU's layout could not be read."""
    drains: Mapping[int, Layout] = field(default_factory=dict)
    """Instances to stop offering although pods hold them, so that they are not handed on."""
    untidy: bool = False
    """Some annotation says nothing that could be read, so it should be rewritten or removed."""
    sharing: tuple[Rule, ...] = ()
    """The first that covers a device applies to it."""
    shared_resources: tuple[str, ...] = ()
    """The names under which the agent may offer shares. Its admission policy reads them."""
    sharing_garbled: str | None = None
    cooldowns: tuple[Cooldown, ...] = ()
    busy: bool = False
    """The planner has told the Cluster Autoscaler not to remove the node."""

    def __post_init__(self) -> None:
        # Not on encoding: a spec that differs from its stored form would be written for ever.
        if self.reservations or self.cooldowns:
            reservations, cooldowns = storable(self.reservations, self.cooldowns)
            object.__setattr__(self, "reservations", reservations)
            object.__setattr__(self, "cooldowns", cooldowns)


def encode_spec(spec: Spec) -> dict[str, str]:
    rows: list[Reservation | Cooldown] = [*spec.reservations, *spec.cooldowns]
    sharing = RULES.dump_json(spec.sharing, exclude_defaults=True) if spec.sharing else b""
    return prefixed(
        {
            "spec-plan": spec.plan,
            "spec-busy": "true" if spec.busy else None,
            "spec-policy": spec.management.model_dump_json() if spec.management else None,
            "spec-reservations": encode_reservations(rows) if rows else None,
            "spec-sharing": sharing.decode() or None,
            "spec-shared-resources": ",".join(spec.shared_resources) or None,
            **{f"spec-gpu-{gpu}": encode_layout(layout) for gpu, layout in spec.layouts.items()},
            **{f"spec-drain-{gpu}": encode_layout(layout) for gpu, layout in spec.drains.items()},
        }
    )


def decode_spec(annotations: Mapping[str, str]) -> Spec:
    layouts, garbled = read_per_gpu(annotations, "spec-gpu", decode_layout, limits.MAX_LAYOUT)
    # Safety rests on none of these, and the planner writes them again.
    management, _ = read(
        annotations, "spec-policy", Management.model_validate_json, limits.MAX_POLICY
    )
    rows, _ = read(annotations, "spec-reservations", decode_reservations)
    reservations, cooldowns = rows or ((), ())
    drains, _ = read_per_gpu(annotations, "spec-drain", decode_layout, limits.MAX_LAYOUT)
    plan = one_line(annotations.get(PREFIX + "spec-plan"), limits.MAX_PLAN_ID)
    plan_is_clean = plan is not None and plan == annotations[PREFIX + "spec-plan"]
    understood = len(layouts) + len(drains) + plan_is_clean + bool(management)
    understood += bool(reservations or cooldowns) + (_BUSY in annotations)
    sharing, cause = read(annotations, "spec-sharing", RULES.validate_json, limits.MAX_SHARING)
    names, _ = read(annotations, "spec-shared-resources", _names, limits.MAX_SHARING)
    untidy = understood + bool(sharing) + bool(names) < len(keys_of(annotations, _SPEC_KEY))
    return Spec(
        plan,
        layouts,
        management,
        reservations,
        garbled,
        drains,
        untidy,
        sharing or (),
        names or (),
        cause,
        cooldowns,
        _BUSY in annotations,
    )


def _names(text: str) -> tuple[str, ...]:
    return tuple(printable(name) for name in text.split(",") if name)


def spec_patch(current: Mapping[str, str], spec: Spec) -> dict[str, str | None]:
    """The merge patch that makes a Node's annotations say `spec`. Empty if they do."""
    changes = patch(current, encode_spec(spec), _SPEC_KEY)
    return changes | ({SCALE_DOWN_DISABLED: changes[_BUSY]} if _BUSY in changes else {})
