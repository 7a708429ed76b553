"""A mig-parted file: named configs, each of which gives every GPU of a node one layout."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from reslice.model.families import Family, families, family_of
from reslice.model.hardware import MAX_GPUS
from reslice.model.profiles import PROFILE_PATTERN
from reslice.model.records import Json
from reslice.model.shares import GpuIndex
from reslice.model.tables import Geometry
from reslice.model.text import quoted

LABEL = "nvidia.com/mig.config"
ALL_GPUS = tuple(range(MAX_GPUS))
_FILTER = re.compile(r"0x([0-9A-F]{8})(?::0x([0-9A-F]{8}))?", re.IGNORECASE)

PCI_DEVICES = {
    "A30": "20B7",
    "A100-40GB": "20B0 20B1 20F1",
    "A100-80GB": "20B2 20B5",
    "A800-40GB": "20F6 20BD",
    "A800-80GB": "20F3 20F5",
    "H100-80GB-SXM": "2330",
    "H100-80GB-PCIe": "2331",
    "H800-80GB": "2322 2324",
    "H100-NVL-94GB": "2321 233A",
    "GH200-96GB": "2342 233D",
    "H20-96GB": "2329",
    "H20-3e-141GB": "232C",
    "H200-141GB": "2335 233B",
    "GH200-144GB": "2348",
    "B200-180GB": "2901",
    "GB200-186GB": "2941",
    "B300-269GB": "3182",
    "GB300-278GB": "31C2",
    "RTX-PRO-6000-Blackwell": "2BB1 2BB4 2BB5",
    "RTX-PRO-5000-Blackwell": "2BB3",
    "RTX-PRO-4500-Blackwell": "2C31",
}

OTHER_PROFILES = {"GB200-186GB": {"1g.24gb", "3g.95gb", "4g.95gb", "7g.189gb"}}
"""Some boards of these families have more memory, and so other profiles, under the same model."""

_FAMILY_NAMES = {f"0x{i}10DE": name for name, ids in PCI_DEVICES.items() for i in ids.split()}


class _Strict(BaseModel):
    """mig-parted refuses unknown keys too."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-")
    )


class Entry(_Strict):
    device_filter: tuple[str, ...] = Field(default=(), max_length=256)
    devices: tuple[GpuIndex, ...]
    mig_enabled: bool
    mig_devices: dict[str, Annotated[int, Field(ge=0, le=999)]] | None = None

    @field_validator("device_filter", mode="before")
    @classmethod
    def _filters(cls, value: Any) -> list[str]:
        texts = value if isinstance(value, list) else [value] if value else []
        return [_canonical(str(text)) for text in texts]

    @field_validator("devices", mode="before")
    @classmethod
    def _indices(cls, value: Any) -> Any:
        if value != "all" and not isinstance(value, list):
            raise ValueError("expected all, or a list of indices such as [0, 1]")
        return ALL_GPUS if value == "all" else value

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.mig_devices and not self.mig_enabled:
            raise ValueError("it has mig-devices although mig-enabled is false")
        return self

    @cached_property
    def geometry(self) -> Geometry | None:
        """None if MIG is off."""
        counts = Counter[str]()
        for name, count in (self.mig_devices or {}).items():
            counts[name.replace("gb.", "gb+")] += count
        return Geometry(tuple(sorted((+counts).items()))) if self.mig_enabled else None

    def matches(self, board: str) -> bool:
        return not self.device_filter or board.startswith(self.device_filter)


def _canonical(text: str) -> str:
    if not (match := _FILTER.fullmatch(text.strip())):
        raise ValueError(f"{quoted(text)} is not a PCI ID such as 0x20B010DE")
    return ":".join(f"0x{part.upper()}" for part in match.groups() if part)


class _File(_Strict):
    version: Literal["v1"]
    mig_configs: dict[str, Annotated[list[Entry], Field(min_length=1, max_length=256)]] = Field(
        min_length=1, max_length=1024
    )


class Outcome(NamedTuple):
    """What a config makes of a node with one kind of board."""

    board: str
    """As a filter names it. Empty: any that none names."""
    layouts: dict[int, Geometry]
    """Of the GPUs in MIG mode."""

    @property
    def family(self) -> Family | None:
        return family_of_board(self.board)

    @property
    def profiles(self) -> set[str]:
        return {profile for layout in set(self.layouts.values()) for profile, _ in layout.counts}


@dataclass(frozen=True)
class Config:
    outcomes: tuple[Outcome, ...]

    def joined(self, other: "Config") -> "Config":
        """The MIG manager writes a file for each node, in which one name suits its own boards."""
        return Config((*self.outcomes, *(o for o in other.outcomes if o not in self.outcomes)))

    @property
    def mig_gpus(self) -> tuple[int, ...] | None:
        """The GPUs that it puts in MIG mode. None if that depends on the board."""
        choices = {tuple(outcome.layouts) for outcome in self.outcomes}
        return choices.pop() if len(choices) == 1 else None

    @property
    def ready(self) -> dict[str, int] | None:
        """Its slices on a node, where `all` counts as one GPU. None if the board decides."""
        choices = {_slices(outcome) for outcome in self.outcomes}
        return dict(choices.pop()) if len(choices) == 1 else None

    def families_of(self, outcome: Outcome) -> list[Family]:
        if outcome.board:
            return [outcome.family] if outcome.family else []
        named = {other.family.family for other in self.outcomes if other.family}
        return [family for family in families() if family.family not in named]

    def uniform(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """What the `single` strategy could offer: each profile, with its models if several."""
        outcomes = [outcome for outcome in self.outcomes if outcome.profiles]
        is_one = len({profile for outcome in outcomes for profile in outcome.profiles}) == 1
        models: dict[str, dict[str, None]] = {}
        for outcome in outcomes:
            profile, *others = outcome.profiles
            if not others and is_profile(profile):
                names = (f.models for f in self.families_of(outcome) if profile in f.grid.by_name)
                models.setdefault(profile, {}).update(dict.fromkeys(sum(names, ())))
        for profile, its_models in models.items():
            if is_one or its_models:
                yield profile, () if is_one else tuple(its_models)


def _slices(outcome: Outcome) -> tuple[tuple[str, int], ...]:
    is_open_ended = ALL_GPUS[-1] in outcome.layouts
    layouts = set(outcome.layouts.values()) if is_open_ended else outcome.layouts.values()
    total = sum((Counter(dict(layout.counts)) for layout in layouts), Counter[str]())
    return tuple(sorted(entry for entry in total.items() if is_profile(entry[0])))


def is_profile(name: str) -> bool:
    return bool(re.fullmatch(PROFILE_PATTERN, name))


def parse(raw: Json) -> dict[str, Config]:
    configs = _File.model_validate(raw).mig_configs
    return {name: Config(tuple(_outcomes(entries))) for name, entries in configs.items()}


def _outcomes(entries: list[Entry]) -> Iterator[Outcome]:
    """A later entry overrides an earlier one."""
    for board in dict.fromkeys(name for entry in entries for name in entry.device_filter or ("",)):
        last = {i: e.geometry for e in entries if e.matches(board) for i in e.devices}
        yield Outcome(board, {i: last_one for i, last_one in sorted(last.items()) if last_one})


def family_of_board(board: str) -> Family | None:
    """`board` is a PCI ID such as 0x20B010DE, with or without a subsystem's."""
    name = _FAMILY_NAMES.get(board.partition(":")[0])
    return family_of(name) if name else None
