"""Kueue's resource transformations for a cluster's GPUs. A quota for each profile would bring
the static layout back, so every request counts as its memory."""

import re
from collections.abc import Iterator

import yaml

from reslice.cli.errors import InputError
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance
from reslice.model.records import Json
from reslice.model.requests import OWN_PREFIX
from reslice.model.shares import Rule, shape_of
from reslice.model.text import quoted
from reslice.planning.sharing.policies import SharingIndex
from reslice.planning.snapshot import Snapshot

_RESOURCE = re.compile(
    r"([a-z0-9]([a-z0-9.-]*[a-z0-9])?/)?[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII
)


def configuration(snapshot: Snapshot, output: str) -> str:
    if not _RESOURCE.fullmatch(output):
        raise InputError(f"{quoted(output)} is not a resource name such as example.com/gpu-memory")
    sharing, sizes = SharingIndex(snapshot.sharing), dict[str, set[int]]()
    for node in snapshot.nodes:
        for gpu in node.status.gpus:
            for resource, mib in _sizes(gpu, sharing.of(node).rules):
                sizes.setdefault(resource, set()).add(mib)
    if not sizes:
        raise InputError("no node with GPUs of a known model was found")
    rows = [_replacing(name, {output: _quantity(max(sizes[name]))}) for name in sorted(sizes)]
    # Kueue reads a Job's template, which the webhook has not translated.
    by_memory = _replacing(f"{OWN_PREFIX}memory", {output: "1"})
    rows.append(by_memory | {"multiplyBy": f"{OWN_PREFIX}count"})
    rows += [_replacing(f"{OWN_PREFIX}{name}", {}) for name in ("cores", "count")]
    notes = [f"Give each ClusterQueue a nominalQuota of {output}, such as 640Gi."] + [
        f"{name} is {_quantity(min(mib))} to {_quantity(max(mib))} here, and counts as the most."
        for name, mib in sorted(sizes.items())
        if len(mib) > 1
    ]
    document = {"resources": {"transformations": rows}}
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=200)
    return "".join(f"# {note}\n" for note in notes) + text


def _sizes(gpu: Gpu, rules: tuple[Rule, ...]) -> Iterator[tuple[str, int]]:
    """Yields each resource under which the GPU can be asked for, with the MiB of one unit.

    Devices count by the size in their name, so that a GPU's slices add up to no more than it.
    """
    profiles = gpu.grid.profiles if gpu.grid else ()
    named = {Instance(it.name, 0): int(it.name.split(".")[1].partition("gb")[0]) for it in profiles}
    whole = max(named.values(), default=0) or -(-gpu.memory_mib // 1024)
    for instance, gib in (named | {WHOLE: whole}).items():
        shape = shape_of(rules, gpu, instance)
        if mib := shape.mib if shape.by_memory else gib * 1024 // max(shape.shares, 1):
            yield shape.resource, mib


def _replacing(resource: str, outputs: Json) -> Json:
    return {"input": resource, "strategy": "Replace", "outputs": outputs}


def _quantity(mib: int) -> str:
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"
