"""The NodeOverlay that the doctor prints."""

import json

import pytest

from reslice.cli.doctor.checks import examine
from tests.cli.doctor.test_checks import KARPENTER, facts
from tests.planning.gangs.gang_world import GangWorld
from tests.support.builders import node, pod, table


def promised(*objects, **fields):
    (finding,) = examine(facts(*objects, overlays=[], **fields))
    return finding.fix[0].document


def is_buildable(capacity, gpus, **fields):
    one_pod = pod("all", requests=capacity)
    return bool(GangWorld(node("n1", *gpus), one_pod, **fields).plan().placements)


@pytest.mark.parametrize("gpus", [1, 2, 8])
@pytest.mark.parametrize("geometries", [(), ("{1g.10gb: 7}", "{3g.40gb: 2}")])
def test_all_that_it_promises_can_be_built_at_once(gpus, geometries):
    fields = {"table": table("H100-80GB-HBM3", *geometries)} if geometries else {}

    capacity = promised(node("n1", *[""] * gpus, labels=KARPENTER), **fields)["spec"]["capacity"]

    assert is_buildable(capacity, [""] * gpus, **fields)
    assert gpus < 8 or len(capacity) == (len(geometries) or 6)


def test_a_profile_that_pods_wait_for_comes_first():
    overlay = promised(node("n1", "", labels=KARPENTER), pod("p", "7g.80gb"))

    assert overlay["spec"]["capacity"] == {"nvidia.com/mig-7g.80gb": "1"}


def test_one_that_promises_each_profile_the_whole_node_is_put_right():
    host = node("n1", "", labels=KARPENTER)
    overlay = promised(host)
    assert not examine(facts(host, overlays=[overlay]))
    sound, too_much = overlay["spec"]["capacity"], {"nvidia.com/mig-7g.80gb": "1"}
    overlay["spec"]["capacity"] = sound | too_much

    (finding,) = examine(facts(host, overlays=[overlay]))

    assert finding.code == "OverlayPromisesTooMuch"
    patch = json.loads(finding.fix[0].words[-1])
    assert patch == {"spec": {"capacity": sound | dict.fromkeys(too_much)}}
