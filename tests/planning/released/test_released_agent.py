"""This planner on what the released agent and planner really wrote. See `record.py`."""

import json
from dataclasses import replace
from pathlib import Path

from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.model.sharing import parse_sharing
from reslice.planning.plan import plan
from reslice.planning.retries import NO_RETRIES
from reslice.planning.snapshot import Snapshot
from tests.support.builders import placed
from tests.support.gating import ask, asking_memory

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def plans(name, seconds, *more_pods, writes=False):
    """One plan for each of these seconds after the recorded moment. The agent reports no more."""
    moment, retries = RECORDED[name], NO_RETRIES
    nodes = tuple(map(parse_node, moment["nodes"]))
    assert all(node.status.gpus and node.status.devices is None for node in nodes)
    for second in seconds:
        snapshot = Snapshot(
            now=moment["now"] + second,
            nodes=nodes,
            pods=tuple(map(parse_pod, (*moment["pods"], *more_pods))),
            policies=tuple(map(parse_policy, moment["partitionpolicies"])),
            sharing=tuple(map(parse_sharing, moment["sharingpolicies"])),
            retries=retries,
        )
        decided = plan(snapshot)
        retries = decided.retries
        if writes:
            nodes = tuple(replace(it, spec=decided.specs.get(it.name, it.spec)) for it in nodes)
        yield decided


def test_nothing_is_evicted_until_the_count_shows_the_drain():
    assert [it.evictions[0].due for it in plans("drain asked", [0, 2, 10, 40])] == [False] * 4
    assert [it.evictions[0].due for it in plans("count lowered", [0, 1, 2])] == [False, False, True]


def test_a_pod_leaves_the_gpu_on_which_its_carve_fails():
    places = [placed(it)["4g-1"] for it in plans("create failed", [0, 2, 3])]
    assert places == ["n1 0:4g.24gb@0", "n1 0:4g.24gb@0", "n1 1:4g.24gb@0"]


def test_a_last_share_is_assigned_only_once_the_agent_has_counted_a_new_pod():
    gated = asking_memory("a", ask(memory_mib=1000))
    uncounted = plans("sharer bound", [0, 1, 3, 60], gated, writes=True)
    assert not any(it.releases for it in uncounted)

    _, early, late = plans("sharer counted", [0, 1, 3], gated, writes=True)
    (device,) = late.releases[0].assignment.devices
    notes = RECORDED["sharer counted"]["nodes"][0]["metadata"]["annotations"]
    assert not early.releases
    assert notes[f"reslice.dev/status-shares-{device.gpu}"].endswith(":1/2")
