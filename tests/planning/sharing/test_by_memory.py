"""Which GPU a request by memory and cores gets."""

import random
from copy import deepcopy

import pytest

from reslice.model.annotations import DeviceReport, DeviceStatus
from reslice.model.layouts import WHOLE, Slice
from reslice.model.names import ASSIGNMENT_ANNOTATION, PLACEHOLDER_LABEL
from reslice.model.pods import parse_pod
from tests.support.builders import (
    A100,
    H100,
    asking,
    node,
    placed,
    pod,
    policy,
    reasons,
    running,
    sharing,
    told,
)
from tests.support.gating import SHARED, GatedWorld, ask, asking_memory

pytestmark = pytest.mark.usefixtures("released_agent")

A100_80 = "NVIDIA A100-SXM4-80GB"
MEMORY = 40536
LARGE = "nvidia.com/mig-7g.80gb"


def shared_node(name="n1", gpus=1, model=A100, **options):
    traits = {index: {"memory_mib": MEMORY} for index in range(gpus)}
    return node(name, *["whole"] * gpus, model=model, traits=traits, **options)


def world_of(*nodes, carved=False, **terms):
    """Unless `carved`, only the SharingPolicy selects the nodes."""
    selector = {} if carved else {"nodeSelector": {"matchLabels": {"no": "node"}}}
    unit = {} if "shareMiB" in terms else {"replicas": 10}
    world = GatedWorld(policy(**selector), sharing(**unit | terms), *nodes or [shared_node()])
    world.settle()
    return world


def arrive(world, *asks, **options):
    """One pod for each ask, in turn. Returns what each got."""
    names = [f"p{len(world.pods) + number:02}" for number in range(len(asks))]
    for name, its_ask in zip(names, asks, strict=True):
        world.add(asking_memory(name, its_ask, **options))
        world.settle()
    return [world.devices(name) for name in names]


@pytest.mark.parametrize("carved", [False, True])
def test_two_halves_run_on_one_gpu(carved):
    world = world_of(carved=carved)
    assert arrive(world, *[ask(memory_percent=50)] * 2) == ["n1 0:whole"] * 2
    assert world.where("p01") == "n1"


def test_the_second_pod_of_20_gib_is_told_the_usable_size():
    world = world_of()
    assert arrive(world, *[ask(memory_mib=20480)] * 2) == ["n1 0:whole", None]
    assert told(world.run(3600)) == (
        "Full: No place for 20480 MiB (1 x nvidia.com/gpu.shared). Node n1 has room on 0 of 1 "
        "shared device, and the pod needs 1: GPU 0 has 20056 of 40536 usable MiB free."
    )
    assert world.is_gated("p01")
    world.delete("p00")
    world.settle()
    assert world.where("p01") == "n1"


def test_shares_of_memory_are_counted_in_their_unit():
    world = world_of(shareMiB=1024)
    assert arrive(world, *[ask(memory_mib=20480, shares=20)] * 2) == ["n1 0:whole", None]
    assert "GPU 0 has 19456 of 40536 usable MiB free" in told(world.plan())


@pytest.mark.parametrize(
    ("terms", "there", "last", "cause"),
    [
        ({"replicas": 2}, [0, 0], 0, "has 2 sharers, which is the limit"),
        ({"shareMiB": 1024}, [0] * 10, 0, "has 10 sharers, which is the limit"),
        ({}, [40, 30], 31, "has 70% of its cores reserved"),
        ({}, [40, 30], 30, None),
        ({}, [0], 100, "has 1 sharer, and the pod wants all of its cores"),
        ({}, [], 100, None),
        ({}, [100], 0, "has 100% of its cores reserved"),
        ({}, [99], 0, None),
    ],
)
def test_volcanos_fit_rules(terms, there, last, cause):
    world = world_of(**terms)
    asks = [ask(memory_mib=1000, cores=cores) for cores in (*there, last)]
    *first, final = arrive(world, *asks, volcano=True)
    assert all(first)
    assert (final is None) == bool(cause)
    assert not cause or f"GPU 0 {cause}." in told(world.plan())


def test_reserved_memory_belongs_to_no_pod():
    world = world_of(reservedMiB=536)
    assert arrive(world, ask(memory_mib=40001)) == [None]
    assert told(world.plan()).startswith("TooLarge: ")
    assert "is too small, with 40000 usable MiB" in told(world.plan())


def test_binpack_takes_the_gpu_and_the_node_with_the_most_reserved():
    world = world_of(shared_node("n1", 2), shared_node("n2", 2), placement="Pack")
    sizes = [20000, 30000, 35000, 5000, 5000, 10000]
    assert arrive(world, *(ask(memory_mib=mib) for mib in sizes)) == [
        *("n1 0:whole", "n1 1:whole", "n2 0:whole"),
        *("n2 0:whole", "n1 1:whole", "n1 0:whole"),
    ]


def test_spread_takes_the_gpu_with_the_fewest_sharers_whatever_they_reserve():
    world = world_of(shared_node("n1", 2), shared_node("n2"))
    sizes = [30000, 1000, 1000, 1000, 1000]
    assert arrive(world, *(ask(memory_mib=mib) for mib in sizes)) == [
        *("n1 0:whole", "n1 1:whole", "n2 0:whole"),
        *("n1 0:whole", "n1 1:whole"),
    ]


@pytest.mark.parametrize("unit", [{"replicas": 10}, {"shareMiB": 1024}])
def test_several_gpus_are_different_ones(unit):
    world = world_of(shared_node(gpus=2), **unit)
    two, three = (ask(count=count, memory_mib=1024) for count in (2, 3))
    assert arrive(world, two, three) == ["n1 0:whole 1:whole", None]
    assert "has room on 2 of 2 shared devices, and the pod needs 3" in told(world.plan())


def test_a_pods_containers_count_against_each_other():
    world = world_of(shared_node(gpus=2), placement="Pack")
    asks = [
        ask(container=name, memory_mib=mib)
        for name, mib in zip("abc", (30000, 20000, 9000), strict=True)
    ]
    world.add(asking_memory("p", *asks))
    world.settle()
    seats = parse_pod(world.pods["p"]).assignment.devices
    assert [(s.container, s.uuid) for s in seats] == [
        *(("a", "GPU-n1-0"), ("b", "GPU-n1-1"), ("c", "GPU-n1-0"))
    ]


@pytest.mark.parametrize("percents", [(50, 50, 100), (30, 30, 70, 70), (40, 40, 20, 100)])
def test_containers_that_spreading_would_leave_no_room_for_are_packed(percents):
    world = world_of(shared_node(gpus=2))
    asks = (ask(container=f"c{at}", memory_percent=p) for at, p in enumerate(percents))
    world.add(asking_memory("p", *asks))
    world.settle()
    assert world.where("p") == "n1"


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ({"types": ["h100"]}, "n2 0:whole"),
        ({"types": ["A10"]}, "n1 0:whole"),
        ({"not_types": ["V100", "a100"]}, "n2 0:whole"),
        ({"types": ["A100"], "not_types": ["A100"]}, "n1 0:whole"),
        ({"uuids": ["GPU-n1-1"]}, "n1 1:whole"),
        ({"not_uuids": ["GPU-n1-0"]}, "n1 1:whole"),
        ({"uuids": ["GPU-n1-1"], "not_uuids": ["GPU-n1-1"]}, None),
    ],
)
def test_types_and_uuids_select_gpus(gpus, expected):
    world = world_of(shared_node("n1", 2), shared_node("n2", model=H100))
    assert arrive(world, ask(memory_mib=1000), gpus=gpus) == [expected]
    assert expected or reasons(world.plan()) == {"p00": "GpuFiltered"}


def test_a_plain_pods_time_slice_counts_with_its_allowance():
    world = world_of(replicas=4)
    world.add(asking("plain", SHARED))
    world.settle()
    assert arrive(world, ask(memory_mib=30403), ask(memory_mib=30402)) == [None, "n1 0:whole"]


@pytest.mark.parametrize("carved", [False, True])
@pytest.mark.parametrize("stage", ["released", "bound"])
def test_a_pod_keeps_its_memory_before_the_agent_counts_it_and_across_a_restart(stage, carved):
    world = world_of(carved=carved)
    world.picky.add("slow")
    world.add(asking_memory("slow", ask(memory_mib=30000)))
    world.run(3600)
    if stage == "bound":
        world.bind("slow", "n1")
    world.fields.clear()
    assert arrive(world, ask(memory_mib=20000), priority=100) == [None]
    assert reasons(world.plan()).get("slow") == ("SliceNotTaken" if stage == "released" else None)
    writes = world.writes
    world.run(3600)
    assert world.writes == writes


def test_a_released_pod_whose_gpu_fails_gets_another_of_its_node():
    world = world_of(shared_node(gpus=2), carved=True)
    world.picky.add("slow")
    world.add(asking_memory("slow", ask(memory_mib=30000)))
    world.settle()
    world.fault("n1", 0)
    world.settle()
    assert world.devices("slow") == "n1 1:whole"


def test_a_pod_is_not_released_before_the_agent_offers_the_shares():
    world = GatedWorld(sharing(replicas=4), shared_node(), asking_memory("a", ask(memory_mib=1000)))
    world.write()
    world.write()
    assert world.is_gated("a")
    world.settle()
    assert world.where("a") == "n1"


def test_a_pod_whose_policy_is_gone_is_told_so():
    world = GatedWorld(shared_node(), asking_memory("a", ask(memory_mib=1000)))
    assert reasons(world.run(3600)) == {"a": "NotShared"}
    assert world.is_gated("a")


def test_a_slice_is_carved_for_shares_and_its_cores_are_those_of_the_whole_gpu():
    world = world_of(node("n1", ""), carved=True, devices={"profiles": ["1g.10gb", "3g.40gb"]})
    got = arrive(world, ask(memory_mib=2000, cores=20), *[ask(memory_mib=2000, cores=20)] * 2)
    assert got[:2] == ["n1 0:3g.40gb@4"] * 2
    assert got[2] == "n1 0:3g.40gb@0"


def test_a_slice_is_carved_only_on_a_gpu_where_it_holds_the_request():
    world = GatedWorld(node("a", "", model=A100_80), node("b", "", ""))
    small = ask("nvidia.com/mig-1g.10gb", memory_mib=9900)
    assert arrive(world, small, gpus={"not_uuids": ["GPU-b-0"]}) == ["b 1:1g.10gb@6"]
    assert world.where("p00") == "b"


def naming(name, gpu):
    return asking_memory(name, ask(LARGE, memory_mib=75000), gpus={"uuids": [f"GPU-n1-{gpu}"]})


def choosy(*others, gpu=0):
    """Pod `a` accepts only one of two GPUs, whose slices are free."""
    world = GatedWorld(node("n1", "7g.80gb@0", "7g.80gb@0"), naming("a", gpu), *others)
    world.nodes["n1"]["status"]["allocatable"][LARGE] = "2"
    return world


@pytest.mark.parametrize(
    "other",
    [
        pod("bound", "7g.80gb", nodeName="n1"),
        pod("waiting", "7g.80gb"),
        pod(
            "reslice-system/p",
            "7g.80gb",
            nodeName="n1",
            metadata={"labels": {PLACEHOLDER_LABEL: ""}},
        ),
        pod("small", "1g.10gb"),
    ],
    ids=["bound", "placed", "placeholder", "withdrawal"],
)
@pytest.mark.parametrize("gpu", [0, 1])
def test_a_pod_that_names_its_gpu_is_not_released_into_a_race_for_its_profile(gpu, other):
    world = choosy(deepcopy(other), gpu=gpu)
    world.write()
    assert world.is_gated("a")
    world.pods.pop(other["metadata"]["name"])
    world.settle()
    assert not world.is_gated("a")


@pytest.mark.parametrize("admitted", [False, True])
@pytest.mark.parametrize("gpu", [0, 1])
def test_a_bound_pods_slice_is_promised_to_no_other_before_the_agent_names_it(gpu, admitted):
    world = choosy(gpu=gpu)
    world.write()
    world.comply()
    world.write()
    world.bind("a", "n1", admitted=admitted)
    world.add(naming("second", gpu))
    for _ in range(2):  # The second plan no longer has the first pod's reservation to go by.
        assert world.write().placements == ()
    assert world.is_gated("second")


def beside_an_unreported_holder():
    """The plain pod has one of the two slices, and the planner guesses that it is GPU 0's."""
    world = choosy(pod("plain", "7g.80gb"), gpu=1)
    world.bind("plain", "n1", admitted=True)
    world.write()
    world.comply()
    assert world.is_gated("a")
    return world


@pytest.mark.parametrize(("taken", "is_gated"), [(0, False), (1, True)])
def test_a_pod_that_names_its_gpu_waits_to_hear_which_slice_a_new_pod_took(taken, is_gated):
    world = beside_an_unreported_holder()
    world.hold("n1", taken, "7g.80gb@0", "team/plain")
    world.write()
    assert world.is_gated("a") == is_gated


def test_it_does_not_wait_for_ever_for_a_pod_whose_slice_has_vanished():
    world = beside_an_unreported_holder()
    world.pods["plain"]["status"]["phase"] = "Running"  # An agent that can say so, now does.
    world.run(60)
    assert not world.is_gated("a")


def beside_a_new_sharer(*gpus, replicas=2, admitted=True):
    """Old pods hold shares of these GPUs, and the agent has not said which one `plain` got."""
    world = world_of(shared_node(gpus=2), replicas=replicas)
    for number, gpu in enumerate(gpus):
        world.add(asking(f"old-{number}", SHARED))
        world.bind(f"old-{number}", "n1", admitted=True)
        world.share(f"team/old-{number}", "n1", Slice(gpu, WHOLE))
    world.run(60)
    world.add(asking("plain", SHARED), asking_memory("a", ask(memory_mib=1000)))
    world.bind("plain", "n1", admitted=admitted)
    return world


@pytest.mark.parametrize("admitted", [False, True])
@pytest.mark.parametrize("taken", [0, 1])
def test_a_last_share_is_assigned_only_once_it_is_known_what_a_new_pod_took(taken, admitted):
    world = beside_a_new_sharer(0, 1, admitted=admitted)
    world.run(10)
    assert world.is_gated("a")

    world.bind("plain", "n1", admitted=True)
    world.share("team/plain", "n1", Slice(taken, WHOLE))
    world.run(3)
    assert world.devices("a") == f"n1 {1 - taken}:whole"


def test_a_new_pod_delays_no_share_of_a_device_that_has_room_for_both():
    world = beside_a_new_sharer(0, 1, replicas=4)
    world.write_twice()
    assert not world.is_gated("a")


def test_an_ended_pod_in_the_count_does_not_pass_for_a_new_one(released_agent):
    world = beside_a_new_sharer(0, 0, 1)
    del world.pods["old-0"]
    decided = world.write_twice()
    assert (len(decided.placements), world.is_gated("a")) == (1, True)
    assert not released_agent or decided.review_at <= world.now + 3


def test_a_last_share_is_assigned_at_once_if_the_agent_names_the_new_pod(released_agent):
    world = beside_a_new_sharer(0, 1)
    world.share("team/plain", "n1", Slice(0, WHOLE))
    world.write_twice()
    assert world.is_gated("a") == released_agent


def test_no_time_makes_up_for_a_pod_that_the_agent_does_not_account_for(released_agent):
    world = beside_a_new_sharer(0, 1)
    world.run(120)
    assert world.is_gated("a") != released_agent


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_stream_of_plain_pods_keeps_no_gate_shut_while_there_is_room_for_both(is_bound):
    world = world_of(replicas=10)
    for number in range(5):
        world.add(
            asking(f"plain-{number}", SHARED), asking_memory(f"a-{number}", ask(memory_mib=100))
        )
        if is_bound:
            world.bind(f"plain-{number}", "n1")
        world.write_twice()
        assert not world.is_gated(f"a-{number}")
        world.delete(f"plain-{number}")


def test_a_pod_on_its_way_to_another_gpu_delays_no_last_share():
    world = world_of(shared_node(gpus=2))
    world.add(asking_memory("first", ask(memory_mib=1000, cores=100)))
    world.write_twice()
    world.bind("first", "n1")
    for number in range(9):
        world.add(running(f"old-{number}", "n1", requests={SHARED: "1"}))
        world.share(f"team/old-{number}", "n1", Slice(1, WHOLE))
    world.now += 60
    world.add(asking_memory("a", ask(memory_mib=1000)))
    world.write_twice()
    assert (world.devices("first"), world.devices("a")) == ("n1 0:whole", "n1 1:whole")


def placeholder(resource, node_name="n1"):
    metadata = {"labels": {PLACEHOLDER_LABEL: ""}}
    return asking("reslice-system/p", resource, 10, nodeName=node_name, metadata=metadata)


def test_no_pod_is_released_to_shares_that_a_placeholder_may_still_hold():
    """As when a SharingPolicy is deleted and comes back: the shares keep their IDs."""
    world = world_of(shared_node(gpus=2))
    world.add(placeholder(SHARED))
    assert arrive(world, ask(memory_mib=1000)) == [None]
    del world.pods["p"]
    world.settle()
    assert world.where("p01") == "n1"


@pytest.mark.parametrize("other", [placeholder(LARGE), placeholder(SHARED, "n2")])
def test_a_placeholder_for_other_devices_keeps_no_pod_from_its_shares(other):
    world = world_of()
    world.add(other)
    assert arrive(world, ask(memory_mib=1000)) == ["n1 0:whole"]


def test_a_pod_gets_shares_of_a_doomed_slice_only_once_the_agent_has_spared_it():
    world = world_of(node("n1", "7g.80gb@0"), carved=True, devices={"profiles": ["7g.80gb"]})
    world.add(pod("small", "1g.10gb"))
    world.write()
    assert "7g.80gb" not in world.note("n1", "spec-gpu-0")
    world.delete("small")
    world.add(asking_memory("a", ask(memory_mib=1000)))
    for _ in range(2):
        world.write()
        assert (world.note("n1", "spec-gpu-0"), world.is_gated("a")) == ("7g.80gb@0", True)
    world.settle()
    assert (world.where("a"), world.destroyed) == ("n1", [])


def test_a_gated_pod_is_not_blamed_for_a_slice_that_the_scheduler_could_not_see():
    world = choosy()
    world.nodes["n1"]["status"]["allocatable"][LARGE] = "0"
    world.run(300)
    assert world.is_gated("a")
    world.nodes["n1"]["status"]["allocatable"][LARGE] = "2"
    world.settle()
    assert world.where("a") == "n1"


def test_a_released_pod_that_names_its_gpu_keeps_its_slice_however_long_it_takes():
    world = choosy()
    world.picky.add("a")
    world.run(300)
    world.add(*(pod(f"small-{n}", "1g.10gb") for n in range(8)))
    world.run(300)
    assert world.note("n1", "status-gpu-0") == "7g.80gb@0=free"


def test_the_record_follows_a_pod_that_got_another_slice_like_its_own():
    world = GatedWorld(node("n1", "1g.10gb@0,1g.10gb@1"))
    world.add(asking_memory("a", ask("nvidia.com/mig-1g.10gb", memory_mib=1000)))
    world.write()
    other = "1g.10gb@1" if world.devices("a").endswith("@0") else "1g.10gb@0"
    world.bind("a", "n1", admitted=True)
    world.hold("n1", 0, other, "team/a")
    world.settle()
    assert world.devices("a") == f"n1 0:{other}"


def test_a_forged_record_reserves_no_more_than_the_request():
    world = world_of(shared_node(gpus=2))
    arrive(world, ask(memory_mib=40000))
    notes = world.pods["p00"]["metadata"]["annotations"]
    more = ',{"container":"main","gpu":1,"uuid":"GPU-n1-1"}]}'
    notes[ASSIGNMENT_ANNOTATION] = notes[ASSIGNMENT_ANNOTATION].removesuffix("]}") + more
    assert arrive(world, ask(memory_mib=40000)) == ["n1 1:whole"]


def test_a_wish_that_does_not_match_the_limits_is_ignored():
    copied = asking_memory("a", ask(memory_mib=1000))
    copied["spec"] = pod("a", "1g.10gb")["spec"]
    assert parse_pod(copied).memory_request is None


@pytest.mark.parametrize("seed", range(12))
def test_no_gpu_is_overcommitted_however_the_actors_interleave(seed):
    rng = random.Random(seed)
    terms = {"replicas": 4, "placement": rng.choice(["Pack", "Spread"])}
    world = world_of(shared_node("n1", 2), shared_node("n2"), carved=seed % 2, **terms)

    def submit():
        cores, count = rng.choice([0, 0, 30, 60, 100]), rng.choice([1, 1, 2])
        wanted = ask(memory_mib=rng.randrange(1, 30000), cores=cores, count=count)
        world.add(asking_memory(f"p{rng.random()}", wanted, priority=rng.randrange(3)))

    def end():
        if bound := [name for name in world.pods if world.where(name)]:
            world.delete(rng.choice(bound))

    def wait():
        world.now += rng.choice([1, 30])

    for _ in range(120):
        rng.choice(
            [submit, end, wait, world.write, world.write, world.schedule, world.fields.clear]
        )()
        needs = {}
        for subject in map(parse_pod, world.pods.values()):
            for seat in subject.assignment.devices if subject.assignment else ():
                assert seat.place.instance == WHOLE
                needs.setdefault(seat.uuid, []).append(subject.memory_request.containers[0])
        for asks in needs.values():
            assert len(asks) <= (1 if any(a.cores == 100 for a in asks) else 4)
            assert sum(a.memory_mib for a in asks) <= MEMORY
            assert sum(a.cores for a in asks) <= 100
    for _ in range(len(world.pods)):
        world.run(60)
        end()
    assert world.pods == {}


@pytest.mark.parametrize(
    ("terms", "sized", "cause"),
    [
        ({"shareMiB": 1024}, {}, "has shares of 1024 MiB"),
        ({"shareMiB": 512}, {"shares": 4}, "has shares of 512 MiB"),
        ({"replicas": 10}, {"shares": 4}, "is not shared by memory"),
    ],
)
def test_a_request_is_not_seated_on_shares_of_another_unit(terms, sized, cause):
    world = world_of(**terms)
    assert arrive(world, ask(memory_mib=4096, **sized)) == [None]
    message = told(world.run(3600))
    assert message.startswith("TooLarge: ")
    assert f"GPU 0 {cause}, and the pod was sized for other shares" in message


def test_shares_of_memory_are_not_taken_for_whole_gpus_of_the_same_name():
    world = GatedWorld(shared_node(gpus=4))
    world.add(asking_memory("a", ask("nvidia.com/gpu", memory_mib=4096, shares=4)))
    decided = world.run(3600)
    assert world.is_gated("a")
    assert told(decided).startswith("TooLarge: ")


def bound_without_a_record(world, name, its_ask, gpu=None):
    """As after `reslice release`. With `gpu`, the agent has given it that one."""
    world.add(asking_memory(name, its_ask))
    del world.pods[name]["spec"]["schedulingGates"]
    world.bind(name, "n1", admitted=gpu is not None)
    if gpu is not None:
        world.share(f"team/{name}", "n1", Slice(gpu, WHOLE))


def test_the_memory_of_a_pod_that_was_bound_without_a_record_is_counted():
    world = world_of(shared_node(gpus=2), placement="Pack")
    assert arrive(world, ask(memory_mib=1000)) == ["n1 0:whole"]
    bound_without_a_record(world, "stray", ask(memory_mib=30000), gpu=1)
    sizes = [39536, 10537, 10536]
    assert arrive(world, *(ask(memory_mib=mib) for mib in sizes)) == [
        *("n1 0:whole", None, "n1 1:whole")
    ]


def test_such_a_pod_counts_on_each_gpu_that_it_may_have():
    world = world_of(shared_node(gpus=2))
    bound_without_a_record(world, "stray", ask(memory_mib=30000))
    assert arrive(world, ask(memory_mib=20000)) == [None]
    world.bind("stray", "n1", admitted=True)
    world.share("team/stray", "n1", Slice(0, WHOLE))
    world.settle()
    assert world.devices("p01") == "n1 1:whole"


@pytest.mark.parametrize(("names_holders", "got"), [(True, "n1 1:whole"), (False, None)])
def test_beside_another_sharer_only_the_agents_word_tells_which_gpu_it_has(names_holders, got):
    world = world_of(shared_node(gpus=2), placement="Pack")
    assert arrive(world, ask(memory_mib=1000)) == ["n1 0:whole"]
    bound_without_a_record(world, "stray", ask(memory_mib=30000), gpu=0)
    holders = {raw["metadata"]["uid"]: 1 for raw in world.pods.values()}
    report = DeviceReport.of({Slice(0, WHOLE): DeviceStatus("used", holders)})
    world.report("n1", devices=report if names_holders else None)
    world.add(asking_memory("large", ask(memory_mib=40000)))

    assert placed(world.plan()).get("large") == got


def pinned_to_a_node_that_is(fate, controller):
    world = world_of(shared_node("n1"), shared_node("n2"))
    world.picky.add("slow")
    world.add(asking_memory("slow", ask(memory_mib=1000)))
    owners = [{"kind": controller, "controller": True}] if controller else []
    world.pods["slow"]["metadata"]["ownerReferences"] = owners
    world.settle()
    if fate == "gone":
        del world.nodes["n1"]
    elif fate == "not ready":
        world.nodes["n1"]["status"]["conditions"][0]["status"] = "Unknown"
    elif fate == "cordoned":
        world.nodes["n1"]["spec"]["unschedulable"] = True
    elif fate == "unavailable":
        world.report("n1", error="no driver")
    return world


@pytest.mark.parametrize(
    ("fate", "controller"), [("gone", None), ("not ready", None), ("cordoned", "ReplicaSet")]
)
def test_a_pod_that_is_pinned_to_a_lost_node_is_evicted(fate, controller):
    world = pinned_to_a_node_that_is(fate, controller)
    world.settle()
    assert "slow" not in world.pods
    assert world.causes["slow"].startswith(f"It was pinned to node n1, which is {fate}")


@pytest.mark.parametrize(
    ("fate", "controller"), [("cordoned", None), ("unavailable", None), ("unavailable", "Job")]
)
def test_a_pod_whose_node_may_take_it_yet_is_told_and_kept(fate, controller):
    message = told(pinned_to_a_node_that_is(fate, controller).run(29 if controller else 600))
    assert message.startswith(f"NodeUnavailable: It was pinned to node n1, which is {fate}")
    assert "delete the pod" in message


def test_a_request_that_any_like_slice_would_serve_is_not_pinned_and_outlives_its_node():
    world = GatedWorld(node("n1", ""), node("n2", ""))
    world.picky.add("slow")
    world.add(asking_memory("slow", ask(LARGE, memory_mib=60000)))
    world.settle()
    assert world.devices("slow") == "n1 0:7g.80gb@0"
    del world.nodes["n1"]
    world.picky.clear()
    world.run(60)
    assert (world.where("slow"), world.devices("slow")) == ("n2", "n2 0:7g.80gb@0")


def test_a_record_that_cannot_be_made_right_is_not_written_again_and_again():
    twins = node("n1", "7g.80gb@0=team/a", "", traits={0: {"uuid": "GPU-x"}, 1: {"uuid": "GPU-x"}})
    world = GatedWorld(twins, asking_memory("a", ask(LARGE, memory_mib=60000)))
    del world.pods["a"]["spec"]["schedulingGates"]
    world.bind("a", "n1", admitted=True)
    assert len(world.write().releases) == 1
    assert world.plan().releases == ()
