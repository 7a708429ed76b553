"""What a SharingPolicy's status says."""

from dataclasses import replace

import pytest

from reslice.model.sharing import parse_sharing
from reslice.planner.sharing_status import SharingReview
from tests.planning.explain.test_messages import shown
from tests.support.builders import World, node, policy, sharing

SHARED = "nvidia.com/gpu.shared"
ELSEWHERE = {"matchLabels": {"pool": "other"}}
UNMANAGED = policy(nodeSelector=ELSEWHERE)
FOUR = sharing(replicas=4)
SMALL = sharing(replicas=2, devices={"profiles": ["1g.10gb"]})
MIG_ON = (
    "MIG is on for 1 selected GPU (n1 GPU 0). Share slices with devices.profiles, or turn it off."
)
NOT_CARVED = (
    "False NotCarved: No PartitionPolicy carves 1g.10gb on 1 selected GPU (n1 GPU 0). "
    "One must cover the GPU, and MIG must be on or migMode be Enable or Auto."
)


def status(world, name="shared"):
    return SharingReview().statuses(world.snapshot(), world.plan())[name]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        (
            [node("n1", "whole", "whole"), node("n2", "whole"), FOUR, UNMANAGED],
            f"True Sharing: Sharing 3 GPUs on 2 nodes as {SHARED}.",
        ),
        (
            [node("n1", "whole"), sharing(replicas=4, nodeSelector=ELSEWHERE)],
            "False NoNodes: The selector matches no GPU node.",
        ),
        (
            [node("n1", "whole"), sharing(replicas=4, devices={"gpus": [1]})],
            "False NoDevices: No GPU matches spec.devices. "
            "Its nodes have 1 x NVIDIA H100 80GB HBM3.",
        ),
        (
            [node("n1", "whole", model="NVIDIA L4"), SMALL],
            "False UnknownProfile: devices.profiles names 1g.10gb; the GPUs have no MIG support.",
        ),
        ([node("n1", ""), FOUR], f"False MigOn: {MIG_ON}"),
        (
            [node("n1", "", "whole"), FOUR],
            f"True Sharing: Sharing 1 GPU on 1 node as {SHARED}. {MIG_ON}",
        ),
        (
            [node("n1", ""), FOUR, policy(migMode="Auto")],
            f"True Sharing: Sharing 0 GPUs on 1 node as {SHARED}. More follow as pods ask.",
        ),
        (
            [node("n1", "1g.10gb@0,1g.10gb@1,3g.40gb@4"), SMALL, UNMANAGED],
            f"True Sharing: Sharing 2 slices on 1 node as {SHARED}.",
        ),
        (
            [node("n1", ""), SMALL],
            f"True Sharing: Sharing 0 slices on 1 node as {SHARED}. More follow as pods ask.",
        ),
        ([node("n1", ""), SMALL, UNMANAGED], NOT_CARVED),
        ([node("n1", ""), SMALL, policy(dryRun=True)], NOT_CARVED),
        ([node("n1", ""), SMALL, policy(gpus=[1])], NOT_CARVED),
        ([node("n1", "whole"), SMALL], NOT_CARVED),
        (
            [node("n1", "whole"), FOUR, sharing("old", age=9999, replicas=2)],
            "False Overlapped: An older policy has devices of 1 node: n1 (policy old).",
        ),
        (
            [node("n1", "whole"), node("n2", "whole"), sharing(shareMiB=1)],
            f"False TooManyShares: Refused on n1, n2: its list of {SHARED} would take 5.5 MiB, "
            "and the kubelet accepts 4; shareMiB: 128 fits.",
        ),
        (
            [node("n1", "whole"), node("n2", notes={"status-error": "no driver"}), FOUR, UNMANAGED],
            "False NodeProblem: 1 of 2 nodes: n2: no driver",
        ),
        *(
            ([node("n1", "whole", notes=notes), FOUR, partition], f"False NodeProblem: {message}")
            for partition in (policy(), policy(dryRun=True), UNMANAGED)
            for notes, message in [
                ({"status-error-0": "lost"}, "1 of 1 node: n1: GPU 0: lost"),
                (
                    {"status-other-plugin": "pod x"},
                    "1 of 1 node: n1: another GPU device plugin serves it: pod x",
                ),
            ]
        ),
    ],
)
def test_a_policy_says_whether_it_is_ready(objects, expected):
    assert shown(status(World(*objects)), "Ready") == expected


def test_only_the_devices_that_a_policy_has_won_are_counted():
    older = sharing("old", age=9999, replicas=2, devices={"gpus": [0]})
    world = World(node("n1", "whole", "whole", "whole", ""), node("n2", "whole"), FOUR, older)
    ours, theirs = status(world), status(world, "old")

    assert [(s.nodes, s.devices, s.shares) for s in (ours, theirs)] == [(1, 2, 8), (2, 2, 4)]
    assert shown(ours, "Ready").startswith("True Sharing")
    assert shown(ours, "Overlapped").endswith("of 2 nodes: n1 (policy old), n2 (policy old).")
    assert shown(theirs, "Overlapped").startswith("False NoOverlap")


def test_a_refused_edit_says_that_the_former_terms_hold():
    world = World(node("n1", "whole"), FOUR)
    world.settle()
    world.add(sharing(shareMiB=1))
    refused = status(world)
    assert shown(refused, "Ready").endswith("Its former terms stay in force on 1 node.")
    assert refused.shares == 4


@pytest.mark.parametrize(
    ("tallies", "awaited"),
    [
        ({0: f"{SHARED}:1/4"}, None),
        ({}, "n1 GPU 0"),
        ({0: f"{SHARED}:1/2"}, "n1 GPU 0"),
        ({0: "a.b/c:1/4"}, "n1 GPU 0"),
        ({0: f"{SHARED}:0/4", 1: f"{SHARED}:1/4"}, "n1 GPU 1"),
    ],
    ids=["in shape", "still whole", "other unit", "other name", "no longer selected"],
)
def test_devices_in_another_shape_are_named(tallies, awaited):
    notes = {f"status-shares-{gpu}": f"whole={tally}" for gpu, tally in tallies.items()}
    first = sharing(replicas=4, devices={"gpus": [0]})
    said = shown(status(World(node("n1", "whole", "whole", notes=notes), first)), "Reshaping")
    assert said.startswith(
        f"True AwaitingDevices: The new shape is still to come for 1 device: {awaited}."
        if awaited
        else "False UpToDate"
    )


def test_what_is_remembered_of_a_node_lasts_only_while_it_and_the_policies_do():
    world, review = World(node("n1", "whole"), FOUR), SharingReview()
    first, decided = world.snapshot(), world.plan()
    edited = replace(first, sharing=(parse_sharing(sharing(replicas=8)),))
    grown = replace(edited, nodes=World(node("n1", "whole", "whole")).snapshot().nodes)

    found = [review.statuses(s, decided)["shared"].shares for s in (first, first, edited, grown)]

    assert found == [4, 4, 8, 16]
