"""The file in which the real kubelet keeps its grants. This one writes it only for plugins."""

import json
from collections.abc import Iterable
from pathlib import Path

from reslice.sandbox.kubelet.workloads import Workload


def write_checkpoint(directory: Path, workloads: Iterable[Workload]) -> None:
    entries = [
        {
            "PodUID": workload.pod["metadata"]["uid"],
            "ContainerName": grant.container,
            "ResourceName": grant.resource,
            "DeviceIDs": {"-1": sorted(grant.ids)},
        }
        for workload in workloads
        for grant in workload.grants
    ]
    draft = directory / ".checkpoint"
    draft.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    draft.replace(directory / "kubelet_internal_checkpoint")
