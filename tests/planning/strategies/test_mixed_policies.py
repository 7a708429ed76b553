"""An ordered policy beside one that is not."""

from tests.support.builders import node, pod, policy
from tests.support.gating import GatedWorld, gated


def test_a_gated_pod_gets_its_hold_behind_a_like_pod_that_may_be_bound_elsewhere():
    world = GatedWorld(
        policy("ordered", ordered=True, nodeSelector={"matchLabels": {"pool": "a"}}),
        policy("plain", nodeSelector={"matchLabels": {"pool": "b"}}),
        node("n1", "3g.40gb@4=team/x", labels={"pool": "a"}),
        node("n2", "3g.40gb@4=team/y", labels={"pool": "b"}),
        pod("ungated", "7g.80gb", age=20),
        gated("gated", "7g.80gb", age=10),
    )
    assert [(hold.pod.name, hold.node) for hold in world.plan().holds] == [("gated", "n1")]
