"""The cluster that a command works on: that of saved files, or else the live one."""

import gc
import time
from collections.abc import Sequence
from pathlib import Path

from reslice.cli.inputs.cluster import Cluster, cluster_of
from reslice.cli.inputs.files import files_in, name_of, objects_in, opened
from reslice.cli.inputs.intake import Intake
from reslice.cli.inputs.inventory import Inventory
from reslice.model.policies import MigMode
from reslice.planning.collector import collector_paused


def load(
    files: Sequence[Path] | None,
    kubeconfig: Path | None,
    context: str | None,
    mig_mode: str,
    pod_name: str | None = None,
) -> Cluster:
    """`mig_mode` is that of the policy to assume. The pod `pod_name` is read even if finished."""
    with collector_paused():
        inventory = _saved(files) if files else _live(kubeconfig, context, pod_name)
        cluster = cluster_of(inventory, MigMode(mig_mode), None if files else time.time())
        gc.freeze()  # Or the next collection would walk all that was read.
    return cluster


def _saved(files: Sequence[Path]) -> Inventory:
    intake = Intake()
    for path in files_in(files):
        with opened(path) as text:
            source = name_of(path)
            for raw in objects_in(text):
                intake.add(raw, source)
    return intake.inventory


def _live(kubeconfig: Path | None, context: str | None, pod_name: str | None) -> Inventory:
    # Not at the top: the client is slow to import, and files do without it.
    import asyncio

    from reslice.cli.inputs.connection import connected
    from reslice.cli.inputs.live import WITHOUT_CLUSTER, read_cluster

    async def read() -> Inventory:
        async with connected(kubeconfig, context, WITHOUT_CLUSTER) as connection:
            return await read_cluster(connection, pod_name)

    return asyncio.run(read())
