"""The observer blames a preemption only where it can show the room, and then it does."""

import pytest

from tests.chaos.evidence import (
    CREATE_COMPUTE,
    PARTS,
    WHOLE,
    WHOLE_GPU,
    Change,
    Fault,
    Run,
    Terms,
)
from tests.chaos.test_observer import PROFILE, pod, switch, verdict

NEEDLESS = "pods preempted needlessly"


def carved(instance, gpu=0):
    return Change("n", CREATE_COMPUTE, gpu, instance, f"MIG-{gpu}-{instance}", 0, 2)


def holder(instance, at=95, **fields):
    profile = instance.partition("@")[0]
    return pod(instance, at, (f"MIG-0-{instance}",), **{"profile": profile, **fields})


def preempted(*others, victim=(), preemptor=(), changes=(), **rest):
    """At 100, with a 3g.40gb in the first half of GPU 0. The preemptor gets that slice."""
    runs = {"main": Run(12, 101, ("MIG-a",))}
    low = pod("low", **{"runs": runs, "preempted": 100, "ended": 102} | dict(victim))
    times = {"submitted": 99.8, "created": 99.9, "released": 99.9}
    high = pod("high", 104, **{"priority": 1, **times} | dict(preemptor))
    slices = [carved(other.name) for other in others if "@" in other.name]
    return verdict(low, high, *others, changes=[*slices, *changes], **rest)


def waiting(priority):
    return pod("waits", 200, priority=priority, submitted=90, released=199)


@pytest.mark.parametrize(
    ("found", "is_needless"),
    [
        pytest.param(preempted(), True, id="half of the GPU is free"),
        pytest.param(preempted(holder("1g.10gb@6")), False, id="a pod is in the way"),
        pytest.param(preempted(holder("1g.10gb@6", 80)), True, id="it has long gone"),
        pytest.param(preempted(holder("1g.10gb@6", 88)), False, id="it has just gone"),
        pytest.param(preempted(holder("1g.10gb@6", 110, submitted=90)), False, id="it is coming"),
        pytest.param(preempted(holder("1g.10gb@6", 110, submitted=105)), True, id="it comes later"),
        pytest.param(preempted(waiting(1)), False, id="an equal may have been promised the room"),
        pytest.param(preempted(waiting(0)), True, id="only a lesser pod waits"),
        pytest.param(preempted(preemptor={"gpu": "GPU-0"}), False, id="it names its GPU"),
        pytest.param(preempted(preemptor={"count": 2}), False, id="it asks for two"),
        pytest.param(
            preempted(holder("1g.10gb@6"), changes=[carved("7g.80gb@0", 1)]),
            True,
            id="an idle slice could give way",
        ),
        pytest.param(
            preempted(terms=[Terms(0, PARTS, [0], [PROFILE], 2)]), False, id="the profile is shared"
        ),
        pytest.param(
            preempted(
                holder("1g.10gb@6"),
                victim={"preemption_seen": 101.2},
                preemptor={"released": 101.1},
            ),
            False,
            id="the watch brought the release late",
        ),
        pytest.param(
            preempted(
                holder("1g.10gb@6"),
                victim={"preemption_seen": 101.2},
                preemptor={"released": 101.3},
            ),
            True,
            id="the other pod was still gated",
        ),
        pytest.param(
            preempted(holder("1g.10gb@6"), preemptor={"priority": 0}), True, id="nobody outranks it"
        ),
    ],
)
def test_a_preemption_is_needless_if_a_slice_could_have_been_carved(found, is_needless):
    assert len(found.violations[NEEDLESS]) == is_needless


@pytest.mark.parametrize("resource", [WHOLE_GPU, PARTS])
@pytest.mark.parametrize(
    ("changes", "faults", "is_needless"),
    [
        ([], [], True),
        ([switch(50, 1)], [], True),
        ([switch(95, 1)], [], False),
        ([], [Fault("mig-mode", None, 95, over=99)], False),
    ],
)
def test_an_idle_gpu_is_room_if_its_mode_may_be_switched(resource, changes, faults, is_needless):
    found = preempted(
        victim={"profile": resource},
        preemptor={"profile": resource},
        changes=[carved("7g.80gb@0", 1), *changes],
        faults=faults,
        terms=[Terms(0, PARTS, [1], [WHOLE], 2)] if resource == PARTS else [],
    )
    assert len(found.violations[NEEDLESS]) == is_needless


@pytest.mark.parametrize(
    ("fault", "excused"),
    [
        (Fault("webhooks-outage", None, 98, over=101), True),
        (Fault("planners-outage", None, 60, over=101), True),
        (Fault("container-kill", "n", 90, over=95), True),
        (Fault("nvml-hang", "n", 90, over=104), True),
        (Fault("container-kill", "other", 90, over=95), False),
        (Fault("container-kill", "n", 70, over=75), False),
        (Fault("container-kill", "n", 102, over=105), False),
        (Fault("agent-kill", "n", 98, over=101), False),
        (Fault("agent-freeze", "n", 98, over=110), False),
        (Fault("planner-kill", None, 90, over=110), False),
        (Fault("webhook-kill", None, 98, over=101), False),
    ],
    ids=lambda it: f"{it.kind}-{it.node}-{it.start}" if isinstance(it, Fault) else "",
)
def test_only_the_listed_causes_excuse_a_needless_preemption(fault, excused):
    found = preempted(faults=[fault])
    assert len(found.violations[NEEDLESS]) != excused
    assert found.lost == ({fault.kind: 1} if excused else {})
