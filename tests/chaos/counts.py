"""Part of the observer: how much a run has changed."""

import re
from collections import defaultdict
from collections.abc import Sequence

from tests.chaos.evidence import CREATE, DESTROY, SWITCH, Change, Report


def changes_made(changes: Sequence[Change], reports: Sequence[Report]) -> dict[str, int]:
    return {
        "repartitions": repartitions(changes),
        "switches": sum(change.call == SWITCH and not change.status for change in changes),
        "reshapes": reshapes(reports),
    }


def repartitions(changes: Sequence[Change]) -> int:
    """Destroys on one GPU count as one repartition until an instance is created there."""
    count, last = 0, {}
    for change in changes:
        if change.call in (CREATE, DESTROY) and not change.status:
            count += change.call == DESTROY and last.get((change.node, change.gpu)) != DESTROY
            last[change.node, change.gpu] = change.call
    return count


def reshapes(reports: Sequence[Report]) -> int:
    """A device stays, and gets another name or number of shares. Only the agent tells of that."""
    count, annotations, shapes = 0, defaultdict(dict), {}
    for node, news in reports:
        annotations[node] |= news
        keys = (key for key in news if key.startswith(("status-gpu-", "status-shares-")))
        for gpu in {key.rpartition("-")[2] for key in keys}:
            tallies = labelled(annotations[node].get(f"status-shares-{gpu}"))
            now = {
                device: re.sub(r":\d+/", ":", tallies.get(device, ""))
                for device in labelled(annotations[node].get(f"status-gpu-{gpu}"))
            }
            before = shapes.get((node, gpu), {})
            count += sum(before[device] != now[device] for device in before.keys() & now.keys())
            shapes[node, gpu] = now
    return count


def labelled(annotation: str | None) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in (annotation or "").split(",") if "=" in entry)
