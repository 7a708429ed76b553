"""What users read: the Event of a waiting pod, and a policy's status."""

import pytest

from reslice.planner.policy_status import geometry_condition, policy_statuses
from tests.support.builders import A30, H100, World, node, pod, policy, table, told

POOL_A = {"matchLabels": {"pool": "a"}}
RIVAL = {"status-other-plugin": "pod kube-system/nvidia-device-plugin-x"}
NO_DRIVER = {"status-error": "the NVIDIA driver is not loaded"}
ON_OFFER = "On offer: 1g.6gb, 1g.6gb+me, 2g.12gb, 2g.12gb+me, 4g.24gb."
NO_GEOMETRY = "no geometry in ConfigMap reslice-geometries allows it"

WAITS = {
    "no node selected": (
        World(node("n1", ""), policy(nodeSelector=POOL_A), pod("p", "1g.10gb", "1g.10gb")),
        "NoManagedNode: Nothing carves 2 x 1g.10gb: no PartitionPolicy selects a GPU node.",
    ),
    "typo": (
        World(node("n1", "", model=A30), pod("p", "1g.5gb+me")),
        "UnknownProfile: No GPU on 1 managed node has the profile 1g.5gb+me. "
        f"Did you mean nvidia.com/mig-1g.6gb.me? {ON_OFFER}",
    ),
    "perhaps on a node that is down": (
        World(node("n1", "", model=A30), node("n2", notes=NO_DRIVER), pod("p", "huge")),
        f"UnknownProfile: No GPU on 2 managed nodes has the profile huge. {ON_OFFER} "
        "1 node unavailable, such as n2: the NVIDIA driver is not loaded.",
    ),
    "no MIG": (
        World(node("n1", "whole", model="NVIDIA L4"), pod("p", "1g.10gb")),
        "UnknownProfile: No place for 1g.10gb. Node n1 has 1 x NVIDIA L4, without MIG support.",
    ),
    "no agent": (
        World(node("n1"), pod("p", "1g.10gb")),
        "NodeUnavailable: No place for 1g.10gb. "
        "Node n1 is unavailable: no agent has reported its GPUs.",
    ),
    "another plugin, whose pod is not named": (
        World(node("n1", "", notes=RIVAL), pod("p", "1g.10gb")),
        "NodeUnavailable: No place for 1g.10gb. "
        "Node n1 is unavailable: another GPU device plugin serves it.",
    ),
    "too large": (
        World(node("n1", "", "whole", ""), policy(gpus=[0, 1]), pod("p", *["7g.80gb"] * 3)),
        "TooLarge: No place for 3 x 7g.80gb. "
        "Node n1 could not hold that even if empty: policy default covers 2 GPUs there.",
    ),
    "MIG off under Keep": (
        World(node("n1", "whole", "whole"), pod("p", "1g.10gb")),
        "MigOff: No place for 1g.10gb. "
        "Node n1 has MIG off on 2 of 2 GPUs; set migMode: Enable in policy default.",
    ),
    "MIG off under Enable": (
        World(node("n1", "whole=team/a"), policy(migMode="Enable"), pod("p", "1g.10gb")),
        "MigOff: No place for 1g.10gb. "
        "Node n1 has MIG off on 1 of 1 GPU; it is turned on once a GPU is idle.",
    ),
    "no good table": (
        World(node("n1", ""), pod("p", "1g.10gb"), table=None),
        "GeometryInvalid: No place for 1g.10gb. Node n1 is left as it is until ConfigMap "
        "reslice-geometries is valid; see policy default.",
    ),
    "never allowed": (
        World(node("n1", ""), pod("p", "7g.80gb"), table=table(H100, "{1g.10gb: 7}")),
        f"GeometryForbids: No place for 7g.80gb. Node n1 could hold that, but {NO_GEOMETRY}.",
    ),
    "not allowed beside what runs": (
        World(
            node("n1", "", "3g.40gb@4=team/a"),
            pod("p", "7g.80gb", "1g.10gb"),
            table=table(H100, "{1g.10gb: 7}", "{3g.40gb: 2}", "{7g.80gb: 1}"),
        ),
        "GeometryForbids: No place for 1g.10gb, 7g.80gb. "
        f"Node n1 has room on GPU 1, but {NO_GEOMETRY} beside 3g.40gb@4.",
    ),
    "full": (
        World(node("n1", "4g.40gb@0=team/a,2g.20gb@4=secret/b"), pod("p", "3g.40gb")),
        "Full: No place for 3g.40gb. Node n1 has 2 slots and 1 compute slice free, and the pod "
        "needs 4 and 3. In the way: 2g.20gb@4 on GPU 0 (a pod of another namespace).",
    ),
    "media engines taken": (
        World(node("n1", "1g.10gb+me@6=secret/b"), pod("p", "1g.10gb+me")),
        "Full: No place for 1g.10gb+me. Node n1 has 7 slots and 6 compute slices free, and the pod "
        "needs 1 and 1, but a GPU holds at most 1 of 1g.10gb+me. "
        "In the way: 1g.10gb+me@6 on GPU 0 (a pod of another namespace).",
    ),
    "fragmented, among other nodes": (
        World(
            node("n1", "7g.80gb@0=used"),
            node("n2", "1g.10gb@3=team/a"),
            node("n3", "", unschedulable=True),
            node("n4", "", model=A30),
            pod("p", "4g.40gb"),
        ),
        "Fragmented: No place for 4g.40gb. Node n2 has 7 slots and 6 compute slices free, and the "
        "pod needs 4 and 4, but not in that shape. In the way: 1g.10gb@3 on GPU 0 (pod a). "
        "Of 4 managed nodes: 1 fragmented, 1 full, 1 ruled out by cordon, "
        "1 without the profile.",
    ),
}


@pytest.mark.parametrize("case", WAITS)
def test_a_waiting_pod_is_told_why(case):
    world, expected = WAITS[case]
    assert told(world.plan()) == expected


def test_a_pod_is_told_that_no_policy_exists():
    world = World(node("n1", ""), pod("p", "1g.10gb"))
    world.policies.clear()
    assert told(world.plan()).endswith("Nothing carves 1g.10gb: no PartitionPolicy exists.")


def test_like_pods_of_two_namespaces_are_each_told_only_of_their_own():
    pods = pod("team/p", "7g.80gb"), pod("other/q", "7g.80gb")
    decided = World(node("n1", "1g.10gb@0=team/a"), *pods).plan()
    named = {waiting.pod.name: "(pod a)" in waiting.message for waiting in decided.waiting}
    assert named == {"p": True, "q": False}


def statuses(world, error=None):
    snapshot = world.snapshot()
    return policy_statuses(snapshot, world.plan(), geometry_condition(snapshot, error))


def shown(status, kind):
    (condition,) = (condition for condition in status.conditions if condition.type == kind)
    return f"{condition.status} {condition.reason}: {condition.message}"


READY = {
    "True Managing: Managing 3 GPUs on 2 nodes.": [node("n1", "", ""), node("n2", "")],
    "True Managing: Managing 2 GPUs on 1 node. MIG is off on 1.": [node("n1", "", "whole")],
    "False NoNodes: The selector matches no GPU node.": [
        node("n1", ""),
        policy(nodeSelector=POOL_A),
    ],
    "False NodeProblem: 1 of 2 nodes: n2: the NVIDIA driver is not loaded": [
        node("n1", ""),
        node("n2", notes=NO_DRIVER),
    ],
    "False NodeProblem: 1 of 1 node: n1: another GPU device plugin serves it: "
    "pod kube-system/nvidia-device-plugin-x": [node("n1", "", notes=RIVAL)],
    "False NoMigGpus: The policy covers no GPU with MIG support. Its nodes have 1 x NVIDIA L4.": [
        node("n1", "whole", model="NVIDIA L4"),
        policy(migMode="Enable"),
    ],
    "True NoMigGpus: The policy covers no GPU with MIG support. Its nodes have 1 x NVIDIA L4. "
    "They are offered uncarved.": [node("n1", "whole", model="NVIDIA L4")],
    "False NoMigGpus: The policy covers no GPU with MIG support at the indices 2. "
    "Its nodes have 2 x NVIDIA A30.": [node("n1", "", "", model=A30), policy(gpus=[2])],
    "False UnknownProfile: keepReady names 1g.5gb; "
    "the GPUs have 1g.6gb, 1g.6gb+me, 2g.12gb, 2g.12gb+me, 4g.24gb.": [
        node("n1", "", model=A30),
        policy(keepReady={"1g.5gb": 1}),
    ],
}


@pytest.mark.parametrize("expected", READY)
def test_a_policy_says_whether_it_is_ready(expected):
    assert shown(statuses(World(*READY[expected]))["default"], "Ready") == expected


def test_a_dry_run_lists_its_changes():
    world = World(node("n1", "whole", "", notes=RIVAL), policy(dryRun=True, migMode="Enable"))
    status = statuses(world)["default"]
    assert shown(status, "Ready") == "True DryRun: Dry run: 1 of 2 GPUs would change."
    assert (status.nodes, status.gpus, status.would_change) == (1, 2, ("n1 GPU 0: turn MIG on",))


def test_the_loser_of_an_overlap_says_who_won_where():
    nodes = node("n1", "", labels={"pool": "a"}), node("n2", "")
    policies = policy("old", age=9, nodeSelector=POOL_A), policy("mid", age=8), policy("new", age=7)
    found = statuses(World(*nodes, *policies))
    assert shown(found["old"], "Overlapped").startswith("False NoOverlap")
    assert shown(found["mid"], "Overlapped") == (
        "True OlderPolicy: An older policy applies on 1 node: n1 (policy old)."
    )
    assert shown(found["mid"], "Ready") == "True Managing: Managing 1 GPU on 1 node."
    assert shown(found["new"], "Ready") == (
        "False Overlapped: An older policy applies on 2 nodes: n1 (policy old), n2 (policy mid)."
    )


def test_a_broken_edit_leaves_the_policy_ready_only_if_a_good_table_is_known():
    error = "key a.yaml, line 3: the entry lacks models"
    status = statuses(World(node("n1", "")), error)["default"]
    assert shown(status, "Ready").startswith("True")
    assert shown(status, "GeometryValid") == (
        f"False GeometryInvalid: {error}. The last good table stays in force."
    )
    status = statuses(World(node("n1", ""), table=None), error)["default"]
    assert shown(status, "Ready") == (
        f"False GeometryInvalid: {error}. No good table is known, so layouts stay as they are."
    )


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ("{3g.20gb: 1}", "it has no profile 3g.20gb"),
        ("{3g.40gb: 3}", "that takes 12 slots of 8"),
        ("{1g.10gb: 8}", "no placements hold these together"),
    ],
)
def test_a_geometry_that_cannot_be_built_is_skipped_by_name_and_allows_nothing(geometry, cause):
    pods = pod("a", "3g.40gb"), pod("b", "1g.10gb"), pod("c", "7g.80gb")
    world = World(node("n1", ""), *pods, table=table(H100, geometry, "{7g.79gb: 1}"))
    assert shown(statuses(world)["default"], "GeometryValid") == (
        f"True GeometrySkipped: key table.yaml, line 2: skipped {geometry}, "
        f"which the {H100} cannot build: {cause}"
    )
    assert [placement.pod.name for placement in world.plan().placements] == ["c"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("A30", "The table restricts 1 GPU model."),
        ("H100", "the model 'H100' matches no GPU in this cluster and no known one"),
    ],
)
def test_a_model_is_queried_only_if_nobody_has_heard_of_it(model, message):
    world = World(node("n1", ""), table=table(model, "{1g.6gb: 4}"))
    assert geometry_condition(world.snapshot(), None).message == message
