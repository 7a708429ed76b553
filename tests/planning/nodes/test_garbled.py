"""Whichever annotation of a busy node is garbled or lost, the other nodes are planned for."""

import pytest

from reslice.model.names import GROUP
from tests.support.builders import asking, node, placed, pod, policy, sharing
from tests.support.gating import SHARED, GatedWorld, ask, asking_memory, gated

SMALL = "1g.10gb"
HERE = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}


def busy():
    first = node("n1", "", "whole", "whole", labels=HERE["nodeSelector"])
    world = GatedWorld(first, policy(), sharing(shareMiB=1024, devices={"gpus": [1]}))
    world.add(
        asking_memory("slice", ask(f"nvidia.com/mig-{SMALL}", memory_mib=9000)),
        asking_memory("share", ask(memory_mib=4096, shares=4)),
        asking("plain-share", SHARED),
        asking("whole", "nvidia.com/gpu"),
        pod("plain", "2g.20gb"),
    )
    world.settle()
    assert all(world.where(name) == "n1" for name in world.pods)
    world.add(gated("high", "7g.80gb", priority=9, **HERE), pod("carved-for", "3g.40gb", **HERE))
    world.write()
    world.add(node("n2", ""), pod("elsewhere", "7g.80gb"))
    return world


KEYS = [key for key in busy().nodes["n1"]["metadata"]["annotations"] if key.startswith(GROUP)]


@pytest.mark.parametrize("text", [None, "", "{}", "[]", "1g.10gb@0,1g.10gb@0=", "9:whole"])
@pytest.mark.parametrize("key", KEYS)
def test_the_plan_goes_on(key, text):
    world = busy()
    notes = world.nodes["n1"]["metadata"]["annotations"]
    del notes[key]
    notes |= {} if text is None else {key: text}

    decided = world.plan()

    assert placed(decided)["elsewhere"].startswith("n2")
    assert all(it.message for it in decided.waiting)
