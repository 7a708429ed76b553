"""A GPU as the ResourceSlices of one pool.

Every placement is listed, and consumes the counters of the slots that it covers. Only an *open* one
has attributes, so no DeviceClass selects a *closed* one. If the scheduler allocates a device just
as it closes, its counters still keep every device in its way from being allocated too.
"""

from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from reslice.model.dra import DRIVER
from reslice.model.dra.descriptions import Description
from reslice.model.dra.devices import Attribute, Version, device_name, device_of, pool_name
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Instance, Slice, in_order
from reslice.model.profiles import variant
from reslice.model.records import Json

SPLIT_FROM = Version(1, 35, 0)
"""From this release, a ResourceSlice holds either devices or counters. Before, it needs both."""
MOST_DEVICES = 64
"""In one such ResourceSlice, if they consume counters."""

# With a `profile`, a selector that tests it before the type is false, and not an error.
_CLOSED = {"type": {"string": "closed"}, "profile": {"string": ""}}


def slice_specs(
    node: str, gpu: Gpu, description: Description, opened: Collection[Instance], *, is_split: bool
) -> list[Json]:
    """Returns each one's `spec`, without the pool's generation."""
    totals, consumed = counters_of(gpu.grid or Grid())
    counter_set, devices = f"gpu-{gpu.index}", []
    for instance, counters in consumed.items():
        device: Json = {"name": device_name(Slice(gpu.index, instance)), "attributes": _CLOSED}
        if instance in opened and (shown := device_of(gpu, description, instance.profile)):
            device["attributes"] = {name: _typed(value) for name, value in shown.attributes}
            device["capacity"] = _values(dict(shown.capacity))
        if counters:
            device["consumesCounters"] = [
                {"counterSet": counter_set, "counters": _values(counters)}
            ]
        devices.append(device)
    shared = {"sharedCounters": [{"name": counter_set, "counters": _values(totals)}]}
    parts: list[Json] = [{"devices": devices}]
    if totals and is_split:
        starts = range(0, len(devices), MOST_DEVICES)
        parts = [*({"devices": devices[at : at + MOST_DEVICES]} for at in starts), shared]
    elif totals:
        parts[0] |= shared
    pool = {"name": pool_name(node, gpu.index), "resourceSliceCount": len(parts)}
    return [{"driver": DRIVER, "nodeName": node, "pool": pool, **part} for part in parts]


@lru_cache(maxsize=64)
def counters_of(grid: Grid) -> tuple[dict[str, int], dict[Instance, dict[str, int]]]:
    """Returns the counters, and what each placement consumes. They admit what `Grid.flaw` does."""
    slots = {f"memory-slice-{slot}": 1 for slot in range(grid.width)}
    totals, consumed = dict(slots), {WHOLE: slots}
    variants = Counter(variant(name) for name in grid.by_name)
    for instance in in_order(grid.masks):
        profile, kind = grid.by_name[instance.profile], variant(instance.profile)
        own = {name: 1 for slot, name in enumerate(slots) if grid.masks[instance] >> slot & 1}
        if kind in ("+me", "+me.all"):
            own["media"] = totals["media"] = 1
        if variants["+me.all"] and kind != "-me":
            totals["engines"] = grid.width
            own["engines"] = grid.width if kind == "+me.all" else 1
        if profile.limit < len(profile.starts) and not (profile.limit == 1 and "media" in own):
            name = f"profile-{grid.profiles.index(profile)}"
            own[name], totals[name] = 1, profile.limit
        consumed[instance] = own
    return totals, consumed


def _typed(value: Attribute) -> Json:
    if isinstance(value, Version):
        return {"version": str(value)}
    return {"string" if isinstance(value, str) else "int": value}


def _values(amounts: dict[str, int]) -> Json:
    return {name: {"value": _quantity(amount)} for name, amount in amounts.items()}


def _quantity(amount: int) -> str:
    return f"{amount >> 20}Mi" if amount and not amount % 2**20 else str(amount)
