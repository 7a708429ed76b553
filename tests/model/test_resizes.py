"""What a pod counts for while it is being resized."""

import pytest

from reslice.model.pods import parse_pod
from tests.support.builders import World, node, placed, pod, reasons
from tests.support.resizing import INFEASIBLE, RESIZES, cpu, granted, resizing, with_pod_level


def whole_pod(asked, allocated, applied, *conditions, **more):
    spec, status = with_pod_level(asked, *resizing(1, 1, 1, *conditions))
    return spec | more, status | granted(allocated, applied)


OTHER_RELEASES = {
    "status.resize infeasible": (resizing(99, 2, 2, resize="Infeasible"), 2000),
    "status.resize proposed": (resizing(4, 2, 2, resize="Proposed"), 4000),
    "status.resize deferred": (resizing(4, 2, 2, resize="Deferred"), 4000),
    "status.resize in progress": (resizing(1, 1, 2, resize="InProgress"), 2000),
    "whole pod growing": (whole_pod(4, 2, 2), 4000),
    "whole pod shrinking": (whole_pod(2, 2, 4), 4000),
    "whole pod infeasible": (whole_pod(99, 3, 2, INFEASIBLE), 3000),
    "whole pod with overhead": (whole_pod(2, 3, 3, overhead=cpu(1)), 3000),
}
"""What the scheduler of the tests is too new or too old for."""
CASES = RESIZES | OTHER_RELEASES


def requests_of(spec, status):
    return parse_pod({"metadata": {"name": "p"}, "spec": spec, "status": status}).requests


@pytest.mark.parametrize("state", CASES)
def test_each_state_counts_as_for_the_scheduler(state):
    parts, millicores = CASES[state]
    assert requests_of(*parts) == {"cpu": millicores, "pods": 1}


def test_memory_is_resized_too_and_devices_never_are():
    spec, status = resizing(99, 2, 2, INFEASIBLE)
    spec["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": "1", "memory": "9Gi"}
    status["containerStatuses"][0]["allocatedResources"]["memory"] = "1Gi"

    assert requests_of(spec, status) == {
        "cpu": 2000,
        "memory": 2**30,
        "nvidia.com/gpu": 1,
        "pods": 1,
    }


@pytest.mark.parametrize(("state", "fits"), [("infeasible", True), ("shrinking proposed", False)])
def test_a_slice_is_carved_only_if_the_resized_neighbour_leaves_room(state, fits):
    (spec, status), _ = RESIZES[state]
    neighbour = pod("neighbour", nodeName="n1", status=status, **spec)
    waiting = pod("p", "1g.10gb", requests=cpu(2 if fits else 3))

    decided = World(node("n1", "", cpu=4), neighbour, waiting).plan()

    assert bool(placed(decided)) == fits
    assert reasons(decided) == ({} if fits else {"p": "NodeFiltered"})
