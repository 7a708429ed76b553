"""Instances at their placements, and which sets of them a GPU can hold."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from reslice.model.profiles import WHOLE_GPU, Profile, checked_profile, resource_of, variant
from reslice.model.text import listed, quoted


class Instance(NamedTuple):
    profile: str
    start: int

    def __str__(self) -> str:
        return "whole" if self == WHOLE else f"{self.profile}@{self.start}"

    @property
    def resource(self) -> str:
        return WHOLE_GPU if self == WHOLE else resource_of(self.profile)

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "Instance":
        if text.strip() == "whole":
            return WHOLE
        profile, _, start = text.strip().partition("@")
        if not (start.isascii() and start.isdigit() and len(start) <= 3):
            raise ValueError(f"{quoted(text)} is not an instance such as 3g.40gb@4")
        return Instance(checked_profile(profile), int(start))


WHOLE = Instance("whole", 0)
"""The only instance of a GPU whose MIG mode is off. Replacing it is a mode switch."""

Layout = frozenset[Instance]


class Slice(NamedTuple):
    """An instance on one GPU of a node."""

    gpu: int
    instance: Instance

    def __str__(self) -> str:
        return f"{self.instance} on GPU {self.gpu}"


def in_order(instances: Iterable[Instance]) -> list[Instance]:
    return sorted(instances, key=lambda instance: (instance.start, instance.profile))


@dataclass(frozen=True)
class Grid:
    """What one GPU model can hold. Widths differ (4, 8, 12), so nothing assumes one."""

    profiles: tuple[Profile, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.profiles)

    @cached_property
    def by_name(self) -> Mapping[str, Profile]:
        return {profile.name: profile for profile in self.profiles}

    @cached_property
    def masks(self) -> Mapping[Instance, int]:
        """Every placement, with one bit for each slot that it covers."""
        return {
            Instance(profile.name, start): ((1 << profile.size) - 1) << start
            for profile in self.profiles
            for start in profile.starts
        }

    @cached_property
    def width(self) -> int:
        return max((mask.bit_length() for mask in self.masks.values()), default=0)

    def placements(self, profile: str) -> list[Instance]:
        known = self.by_name.get(profile)
        return [Instance(profile, start) for start in known.starts] if known else []

    def occupied(self, layout: Iterable[Instance]) -> int:
        mask = 0
        for instance in layout:
            mask |= self.masks[instance]
        return mask

    def in_way(self, instance: Instance, layout: Layout) -> Layout:
        return frozenset(other for other in layout if self.masks[other] & self.masks[instance])

    def flaw(self, layout: Collection[Instance]) -> str | None:
        """Say why the hardware cannot build this layout, or None if it can."""
        taken = 0
        for instance in in_order(layout):
            if instance.profile not in self.by_name:
                return f"this GPU has no profile {instance.profile}"
            if instance not in self.masks:
                starts = listed(self.by_name[instance.profile].starts)
                return f"{instance} is no placement: {instance.profile} starts at {starts}"
            if taken & self.masks[instance]:
                return f"{instance} overlaps another instance"
            taken |= self.masks[instance]
        for profile, count in Counter(instance.profile for instance in layout).items():
            if count > self.by_name[profile].limit:
                return f"a GPU holds at most {self.by_name[profile].limit} of {profile}"
        return _media_flaw([variant(instance.profile) for instance in layout])

    def arrangements(
        self, profiles: tuple[str, ...], beside: Layout = frozenset()
    ) -> Iterator[Layout]:
        """Yield the buildable layouts that add one instance for each of `profiles`."""
        if not profiles:
            yield beside
            return
        # Instances of one profile are added left to right, or 7 of them would take 7! tries.
        last = max((i.start for i in beside if i.profile == profiles[0]), default=-1)
        for instance in self.placements(profiles[0]):
            if instance.start > last and not self.flaw(beside | {instance}):
                yield from self.arrangements(profiles[1:], beside | {instance})


def _media_flaw(variants: list[str]) -> str | None:
    if variants.count("+me") + variants.count("+me.all") > 1:
        return "only one instance per GPU can have the media engines"
    if "+me.all" in variants and variants.count("-me") < len(variants) - 1:
        return "a +me.all instance shares its GPU only with -me instances"
    return None
