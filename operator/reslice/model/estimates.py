"""Estimates the status of a node on which no agent has reported.

The GPUs come from the labels of GPU Feature Discovery. The layouts come from `status-gpu-*`
annotations where there are any, and are otherwise estimated from counts.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count as counting
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.buildable import Profiles, buildable
from reslice.model.families import families, family_of, model_key
from reslice.model.hardware import MAX_GPUS, Gpu
from reslice.model.layouts import WHOLE, Grid, Instance, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU, profile_of, resource_of
from reslice.model.text import counted, listed, printable, quoted

PRODUCT_LABEL = "nvidia.com/gpu.product"
COUNT_LABEL = "nvidia.com/gpu.count"
MEMORY_LABEL = "nvidia.com/gpu.memory"
PACKING_STEPS = 5000


class Estimate(NamedTuple):
    node: Node
    estimated: bool = False
    """The layouts are a guess."""
    warning: str | None = None


class _Devices(NamedTuple):
    """The devices of one kind on a node."""

    total: int
    holders: list[str]
    """One pod for each device in use."""


class _UnknowableError(Exception):
    pass


def estimate(node: Node, bound: Sequence[Pod]) -> Estimate:
    """Fill in the node's status. `bound` are the pods that hold its resources."""
    if node.status.gpus or node.status.error:
        return Estimate(node)
    if not node.labels.get(PRODUCT_LABEL):
        offers = any(n and name.startswith("nvidia.com/") for name, n in node.allocatable.items())
        has_gpus = node.has_gpus or node.status.states or offers
        return Estimate(node, warning=f"it has no label {PRODUCT_LABEL}" if has_gpus else None)
    try:
        return _from_labels(node, bound)
    except _UnknowableError as error:
        status = replace(node.status, error=str(error))
        return Estimate(replace(node, status=status))


def _from_labels(node: Node, bound: Sequence[Pod]) -> Estimate:
    model, single, grid = _product(node.labels[PRODUCT_LABEL])
    memory = _memory_mib(node, model, single)
    if grid is None and _looks_like_mig(node, single):
        raise _UnknowableError(_unknown(model))
    if annotated := node.status.states.keys() | node.status.gpu_errors.keys():
        labelled = 0 if single else _number(node, COUNT_LABEL)
        gpus = _gpus(model, memory, grid, max(labelled, max(annotated) + 1))
        return Estimate(replace(node, status=replace(node.status, gpus=gpus)))
    if grid is None:
        gpus = _gpus(model, memory, None, _number(node, COUNT_LABEL) or 1)
        devices = _devices(node, bound, WHOLE_GPU, len(gpus))
        holders = _spread({WHOLE.profile: devices}, [[WHOLE]] * len(gpus))
        states = {gpu: {WHOLE: State.USED if held else State.FREE} for gpu, held in holders.items()}
        doubt = None if "nvidia.com/mig.capable" in node.labels else _unknown(model)
        status = replace(node.status, gpus=gpus, states=states, holders=holders)
        return Estimate(replace(node, status=status), warning=doubt)
    if single:
        by_profile, packing, wholes = _single_strategy(node, bound, grid, single)
    else:
        by_profile, packing, wholes = _mixed_strategy(node, bound, grid)
    layouts = [in_order(buildable(grid)[profiles]) for profiles in packing] + [[WHOLE]] * wholes
    holders = _spread(by_profile, layouts)
    status = replace(
        node.status,
        gpus=_gpus(model, memory, grid, len(layouts)),
        holders=holders,
        states={
            gpu: {i: State.USED if i in holders[gpu] else State.FREE for i in layout}
            for gpu, layout in enumerate(layouts)
        },
    )
    return Estimate(replace(node, status=status), estimated=True)


def split_product(label: str) -> tuple[str, str]:
    """The model in a product label, and the profile that the `single` strategy adds to it."""
    model, _, single = printable(label, 100).strip().removesuffix("-SHARED").partition("-MIG-")
    return model, single


@lru_cache(maxsize=256)
def _product(label: str) -> tuple[str, str, Grid | None]:
    model, single = split_product(label)
    family = family_of(model)
    return model, single, family.grid if family and family.profiles else None


def _memory_mib(node: Node, model: str, single: str) -> int:
    """0 if unknown. Under the `single` strategy, the label tells of a slice."""
    labelled = node.labels.get(MEMORY_LABEL, "").strip()
    if not single and re.fullmatch("[1-9][0-9]{0,6}", labelled):
        return int(labelled)
    return _usual_memory_mib(model)


@lru_cache(maxsize=256)
def _usual_memory_mib(model: str) -> int:
    family = family_of(model)
    return (family and family.memory_mib) or 0


def _looks_like_mig(node: Node, single: str) -> bool:
    return (
        bool(single)
        or node.labels.get("nvidia.com/mig.capable") == "true"
        or any(WHOLE not in states for states in node.status.states.values())
        or any(n and name.startswith(MIG_PREFIX) for name, n in node.allocatable.items())
    )


@lru_cache(maxsize=256)
def _unknown(model: str) -> str:
    known = {model_key(m): m for family in families() if family.profiles for m in family.models}
    nearest = difflib.get_close_matches(model_key(model), known, n=1)
    hint = f" (the nearest known model is {known[nearest[0]]})" if nearest else ""
    return f"no MIG profiles are known for the model {quoted(model)}{hint}"


@lru_cache(maxsize=256)
def _gpus(model: str, memory: int, grid: Grid | None, count: int) -> tuple[Gpu, ...]:
    return tuple(Gpu(index, "", model, memory, grid) for index in range(_checked_count(count)))


def _checked_count(count: int) -> int:
    if count > MAX_GPUS:
        raise _UnknowableError(f"it claims {count} GPUs, and a node has at most {MAX_GPUS}")
    return count


def _number(node: Node, label: str) -> int:
    text = node.labels.get(label, "").strip() or "0"
    if not re.fullmatch("[0-9]{1,6}", text):
        raise _UnknowableError(f"its label {label} is {quoted(text)}, not a count")
    return int(text)


def _devices(node: Node, bound: Sequence[Pod], resource: str, unlisted: int) -> _Devices:
    """Time slicing lists each device several times, and hands out the least used one first."""
    names = (resource, f"{resource}.shared")
    amounts = [node.allocatable[name] for name in names if name in node.allocatable]
    replicas = _number(node, f"{resource}.replicas") or 1
    total = -(-sum(amounts) // replicas) if amounts else unlisted
    asked = ((pod, pod.requests.get(name)) for name in names for pod in bound)
    holders = [key for pod, n in asked if n for key in [pod.key] * min(n, 1000)]
    return _Devices(max(total, -(-len(holders) // replicas)), holders)


def _single_strategy(
    node: Node, bound: Sequence[Pod], grid: Grid, suffix: str
) -> tuple[dict[str, _Devices], Sequence[Profiles], int]:
    """Every GPU is full of one profile, and the count and `nvidia.com/gpu` mean slices."""
    spelled = re.sub("[.+]", "", suffix)
    profile = next((p for p in grid.by_name if re.sub("[.+]", "", p) == spelled), None)
    if profile is None:
        raise _UnknowableError(f"its label {PRODUCT_LABEL} names no profile: {quoted(suffix)}")
    labelled = _number(node, COUNT_LABEL)
    devices = _devices(node, bound, WHOLE_GPU, labelled)
    gpus = _checked_count(-(-max(labelled, devices.total) // grid.by_name[profile].limit))
    return {profile: devices}, _pack(grid, ((profile, devices.total),), gpus or 1) or [], 0


def _mixed_strategy(
    node: Node, bound: Sequence[Pod], grid: Grid
) -> tuple[dict[str, _Devices], Sequence[Profiles], int]:
    """GPUs that are not offered whole are in MIG mode, even if they have no slice."""
    named = {name for name, n in node.allocatable.items() if n}
    named.update(resource_of(profile) for pod in bound for profile in pod.slices)
    named.update(label.removesuffix(".count") for label in node.labels if label.endswith(".count"))
    by_profile = {
        profile: _devices(node, bound, resource, _number(node, f"{resource}.count"))
        for resource in sorted({name.removesuffix(".shared") for name in named})
        if (profile := profile_of(resource))
    }
    counts = tuple(
        (profile, devices.total) for profile, devices in by_profile.items() if devices.total
    )
    gpus = _checked_count(_number(node, COUNT_LABEL))
    switched_off = node.labels.get("nvidia.com/mig.config") == "all-disabled"
    whole = by_profile[WHOLE.profile] = _devices(
        node, bound, WHOLE_GPU, gpus if switched_off else 0
    )
    if not gpus and not counts and not whole.total:
        raise _UnknowableError(f"it has no label {COUNT_LABEL}")
    most = gpus or MAX_GPUS
    # Stale or typed figures may offer a GPU both whole and in slices. The slices win.
    for in_mig_mode in range(max(gpus - whole.total, 0), most + 1):
        if (packing := _pack(grid, counts, in_mig_mode)) is not None:
            return by_profile, packing, gpus - in_mig_mode if gpus else _checked_count(whole.total)
    slices = listed(f"{count} x {printable(profile, 40)}" for profile, count in counts)
    raise _UnknowableError(f"its slices ({slices}) do not fit on {counted(most, 'such GPU')}")


@lru_cache(maxsize=4096)
def _pack(grid: Grid, counts: tuple[tuple[str, int], ...], gpus: int) -> Sequence[Profiles] | None:
    """Share slices out among GPUs: alike if that works, as mig-parted does, or else tightly."""
    if any(profile not in grid.by_name for profile, _ in counts):
        return None
    if sum(grid.by_name[p].size * count for p, count in counts) > grid.width * gpus:
        return None
    if not counts:
        return [()] * gpus
    alike = tuple(sorted(profile for profile, count in counts for _ in range(count // gpus)))
    if all(count % gpus == 0 for _, count in counts) and alike in buildable(grid):
        return [alike] * gpus
    return _pack_tightly(grid, Counter(dict(counts)), gpus)


def _pack_tightly(grid: Grid, slices: Counter[str], gpus: int) -> list[Profiles] | None:
    steps = counting()
    dead_ends = set()

    def fill(left: Counter[str], gpus: int) -> list[Profiles] | None:
        state = (gpus, *sorted(left.items()))
        if not left:
            return [()] * gpus
        if state in dead_ends or next(steps) > PACKING_STEPS:
            return None
        if sum(grid.by_name[p].size * count for p, count in left.items()) <= grid.width * gpus:
            for profiles, taken in _fillings(grid, left):
                if (rest := fill(left - taken, gpus - 1)) is not None:
                    return [profiles, *rest]
        dead_ends.add(state)
        return None

    return fill(slices, gpus)


def _fillings(grid: Grid, left: Counter[str]) -> Iterator[tuple[Profiles, Counter[str]]]:
    """The ways to fill the GPU that takes the largest slice left, fullest first."""
    largest = max(left, key=lambda profile: (grid.by_name[profile].size, profile))
    for profiles, taken in _holding(grid, frozenset(left), largest):
        if all(count <= left[profile] for profile, count in taken.items()):
            yield profiles, taken


@lru_cache(maxsize=1024)
def _holding(grid: Grid, among: frozenset[str], one: str) -> list[tuple[Profiles, Counter[str]]]:
    found = [names for names in buildable(grid) if one in names and among.issuperset(names)]
    found.sort(key=lambda names: (-sum(grid.by_name[p].size for p in names), len(names), names))
    return [(names, Counter(names)) for names in found]


def _spread(
    by_profile: Mapping[str, _Devices], layouts: Sequence[Sequence[Instance]]
) -> dict[int, dict[Instance, str]]:
    """Nothing tells which slice a pod has. Taking the GPUs in turn promises least."""
    places: dict[str, list[tuple[int, int, Instance]]] = {}
    for gpu, layout in enumerate(layouts):
        for position, instance in enumerate(layout):
            places.setdefault(instance.profile, []).append((position, gpu, instance))
    holders: dict[int, dict[Instance, str]] = {gpu: {} for gpu in range(len(layouts))}
    for profile, found in places.items():
        for (_, gpu, instance), pod in zip(
            sorted(found), by_profile[profile].holders, strict=False
        ):
            holders[gpu][instance] = pod
    return holders
