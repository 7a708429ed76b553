"""What holds for every plan where GPUs are whole, carved and shared side by side."""

import json
from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from reslice.model.layouts import WHOLE, Slice
from reslice.model.shares import shape_of
from reslice.planning.nodes.modes import SETTLING_SECONDS
from reslice.planning.plan import PlanCache, plan
from tests.planning import oracle
from tests.planning.test_properties import seeded
from tests.support.builders import A30, World, node, pod, policy, sharing

NAMES = ["nvidia.com/gpu", "nvidia.com/mig-1g.6gb", "nvidia.com/mig-1g.6gb.shared", "a.io/part"]
NATIVE = ["nvidia.com/gpu", "nvidia.com/mig-1g.6gb", "nvidia.com/mig-2g.12gb"]
GPUS = ["whole", "whole", "", "1g.6gb@0", "2g.12gb@0,1g.6gb@3", "4g.24gb@0"]
GPUS += ["whole=used", "whole=team/{}", "1g.6gb@1=team/{},2g.12gb@2", "2g.12gb@2=used"]


@st.composite
def clusters(draw, resources=NAMES, mixes=True):
    """As JSON, since a World changes its objects."""
    objects = []
    for name in ("n1", "n2")[: draw(st.integers(1, 2))]:
        gpus = draw(st.lists(st.sampled_from(GPUS), min_size=1, max_size=3))
        gpus = [text.format(f"holder-{name}-{index}") for index, text in enumerate(gpus)]
        traits = {draw(st.integers(0, 5)): {"switch_needs_reboot": True}}
        objects.append(node(name, *gpus, model=A30, traits=traits))
    mode = draw(st.sampled_from(["Auto", "Auto", "Auto", "Keep", "Enable"]))
    ready = draw(st.sampled_from([{}, {}, {"1g.6gb": 1}]))
    objects.append(policy(migMode=mode, keepReady=ready))
    names = draw(st.lists(st.sampled_from(resources), max_size=2, unique=True))
    for number, name in enumerate(names):
        devices = draw(st.sampled_from([{}, {"profiles": ["1g.6gb"]}, {"profiles": ["2g.12gb"]}]))
        devices = devices | draw(st.sampled_from([{}, {"gpus": [0]}]))
        unit = draw(st.sampled_from([{"replicas": 1}, {"replicas": 3}, {"shareMiB": 2048}]))
        objects.append(sharing(f"s{number}", resourceName=name, devices=devices, **unit))
    amounts = st.sampled_from([1, 1, 1, 2, 4])
    requests = st.dictionaries(
        st.sampled_from(NATIVE + 2 * names), amounts, min_size=1, max_size=1 + mixes
    )
    for number in range(draw(st.integers(1, 7))):
        objects.append(pod(f"p{number}", requests=draw(requests), priority=draw(st.integers(0, 1))))
    return json.dumps(objects)


@seeded(100)
@given(clusters())
def test_each_pod_gets_what_it_asked_for_or_a_reason_and_no_device_is_overbooked(objects):
    world = World(*json.loads(objects))
    decided = world.write()
    answered = [entry.pod.name for entry in (*decided.placements, *decided.waiting)]
    assert sorted(answered) == sorted(name for name in world.pods if not world.where(name))
    for waiting in decided.waiting:
        assert len(decided.explanation.verdicts(waiting.pod.uid)) == len(world.nodes)
    left = {}
    for placement in decided.placements:
        seen, got = world.node(placement.node), Counter()
        shares = {portion.place: portion.shares for portion in placement.shares}
        for piece in placement.slices:
            shape = shape_of(seen.spec.sharing, seen.status.gpus[piece.gpu], piece.instance)
            states, count = seen.status.states[piece.gpu], shares.get(piece, 1)
            assert piece.instance in seen.spec.layouts.get(piece.gpu, states)
            assert states.get(piece.instance, "free") == "free"
            assert count == 1 or shape.by_memory
            got[shape.resource] += count
            left[seen.name, piece] = left.get((seen.name, piece), shape.size) - count
        assert got == {name: n for name, n in placement.pod.requests.items() if name != "pods"}
    assert min(left.values(), default=0) >= 0


@seeded(100)
@given(clusters())
def test_what_is_used_survives_and_auto_switches_only_what_is_asked_for(objects):
    world = World(*json.loads(objects))
    decided, spec = world.plan(), world.policies["default"]["spec"]
    given_out = {(p.node, piece) for p in decided.placements for piece in p.slices}
    for change in decided.changes:
        seen = world.node(change.node)
        states = seen.status.states[change.gpu]
        assert all(states[instance] == "free" for instance in change.destroy)
        after = frozenset(states) - change.destroy | change.create
        assert after == {WHOLE} or oracle.buildable(A30, after)
        if WHOLE in change.create | change.destroy and spec["migMode"] != "Enable":
            assert spec["migMode"] == "Auto"
            assert not seen.status.gpus[change.gpu].switch_needs_reboot
            is_asked_for = any((seen.name, Slice(change.gpu, i)) in given_out for i in after)
            assert is_asked_for or (spec["keepReady"] and WHOLE in change.destroy)


@seeded(100)
@given(clusters())
def test_a_plan_repeats_and_a_second_one_changes_no_layout(objects):
    world = World(*json.loads(objects))
    first = world.write()
    assert first == World(*json.loads(objects)).plan()
    for carved in (False, True):
        if carved:
            world.comply()
        layouts = {name: world.node(name).spec.layouts for name in world.nodes}
        again = world.write()
        assert {p.pod.key for p in again.placements} == {p.pod.key for p in first.placements}
        assert layouts == {name: world.node(name).spec.layouts for name in world.nodes}
        assert world.plan().specs == {}


@seeded(20)
@given(clusters(NAMES[2:], mixes=False), st.lists(st.integers(0, 4), min_size=15, max_size=30))
def test_a_memory_changes_no_result_and_no_gpu_swings(objects, steps):
    world, memory, known, turned_off = World(*json.loads(objects)), PlanCache(), [], {}

    def end_a_pod():
        for name in [name for name in world.pods if world.where(name)][:1]:
            world.delete(name)

    for step in steps:
        before = {name: world.node(name).status.states for name in world.nodes}
        (world.write, world.comply, world.schedule, end_a_pod, world.settle)[step]()
        for name, gpus in before.items():
            for gpu, states in world.node(name).status.states.items():
                if WHOLE in states.keys() - gpus[gpu]:
                    turned_off[name, gpu] = world.now
                elif WHOLE in gpus[gpu].keys() - states:
                    assert world.now - turned_off.get((name, gpu), 0) > SETTLING_SECONDS / 2
        world.now += 70 if step == 4 else 2
        snapshot = world.snapshot()
        known.extend(value for value in snapshot.nodes if value not in known)
        snapshot = replace(snapshot, nodes=tuple(known[known.index(n)] for n in snapshot.nodes))
        remembered, fresh = plan(snapshot, memory), plan(snapshot)
        assert (remembered, remembered.waiting) == (fresh, fresh.waiting)
