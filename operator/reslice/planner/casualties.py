"""Pods that a kubelet refused, as after a reboot, and that no controller will replace."""

import asyncio
import re
import time

from reslice.kube.api import PODS, Api, last_write
from reslice.kube.events import Announcer, Notice
from reslice.kube.mirror import Mirror
from reslice.model.pods import parse_pod
from reslice.model.records import Json
from reslice.model.text import printable
from reslice.planner.notices import subject_of

RECENT_SECONDS = 50 * 60
"""Less than an Event lives, so that a restart finds the Event still there, or says nothing."""
_REFUSAL = re.compile("SharingPolicy|time slice")


async def report_casualties(api: Api, writing: Api) -> None:
    """Apart from planning, which therefore never waits for a long list of failed pods."""
    announcer = Announcer(writing)
    failed: Mirror[Notice] = Mirror(
        api,
        PODS,
        lambda raw: casualty_notice(raw, time.time()),
        lambda: announcer.announce(failed.values()),
        fieldSelector="status.phase=Failed",
    )
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(announcer.run())
        await failed.run()


def casualty_notice(raw: Json, now: float) -> Notice | None:
    metadata, reason = raw["metadata"], raw["status"].get("reason", "")
    if not reason.startswith(("UnexpectedAdmissionError", "OutOf")) or any(
        owner.get("controller") for owner in metadata.get("ownerReferences", ())
    ):
        return None
    pod = parse_pod(raw)
    # A refused pod's status does not say when it was refused.
    if (last_write(raw) or pod.created) < now - RECENT_SECONDS:
        return None
    asks_for_gpus = any(name.startswith("nvidia.com/") for name in pod.requests)
    # Shares go by any name, but a refusal by our agent names its policy or its devices.
    is_ours = asks_for_gpus or _REFUSAL.search(raw["status"].get("message", ""))
    if not is_ours or pod.placeholder or pod.terminating:
        return None
    message = (
        f"Node {pod.node} refused this pod ({printable(reason)}), and it will never start."
        " It has no controller, so nothing will replace it: delete it and create it again."
    )
    return Notice(subject_of(pod), "NotReplaced", message, once=True)
