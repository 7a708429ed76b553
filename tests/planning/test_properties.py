"""What holds for every plan, over random clusters, as judged by brute force."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from reslice.planning.plan import PlanCache, plan
from tests.planning import oracle
from tests.support.builders import A30, A100, H100, RTX, World, node, placed, pod, policy, table


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Shrinking a cluster takes minutes.
        suppress_health_check=list(HealthCheck),
    )


WHOLE = ("whole", 0)


@dataclass
class Case:
    model: str
    nodes: dict
    """By name, a list of GPUs: the builder's label for each instance."""
    geometries: list | None
    spec: dict
    pods: list

    def world(self):
        def text(gpu):
            return ",".join(
                f"{'whole' if i == WHOLE else f'{i[0]}@{i[1]}'}={label}" for i, label in gpu.items()
            )

        nodes = [node(n, *map(text, gpus), model=self.model) for n, gpus in self.nodes.items()]
        pods = [pod(key, *profiles, **options) for key, profiles, options in self.pods]
        rules = [] if self.geometries is None else [str(dict(g)) for g in self.geometries]
        fields = {} if self.geometries is None else {"table": table(self.model, *rules)}
        return World(*nodes, *pods, policy(**self.spec), **fields)

    def covers(self, index):
        return index in self.spec.get("gpus", [index])

    def before(self, name):
        """A node's GPUs in the oracle's terms."""
        gpus = []
        for index, gpu in enumerate(self.nodes[name]):
            if WHOLE in gpu:
                switches = gpu[WHOLE] == "free" and self.spec["migMode"] == "Enable"
                gpus.append((frozenset(), frozenset(), switches and self.covers(index)))
            else:
                idle = frozenset(i for i, label in gpu.items() if label == "free")
                gpus.append((frozenset(gpu) - idle, idle, self.covers(index)))
        return gpus

    def after(self, name, decided, pods):
        """The same once the plan is carried out, with the slices of `pods` taken."""
        gpus = []
        for index, (taken, idle, carvable) in enumerate(self.before(name)):
            layout = decided.specs[name].layouts.get(index, taken | idle)
            given_out = {
                piece.instance
                for placement in decided.placements
                for piece in placement.slices
                if placement.node == name and piece.gpu == index and placement.pod in pods
            }
            gpus.append((taken | given_out, frozenset(layout) - taken - given_out, carvable))
        return gpus


@st.composite
def cases(draw, most_pods=6, most_slices=3, keep_ready=True):
    model = draw(st.sampled_from([A30, A100, H100, RTX]))
    layouts = st.sampled_from(oracle.every_layout(model))
    names = sorted(oracle.profiles_of(model))
    profiles = st.sampled_from([*names, *(name for name in names if name.endswith("gb"))])
    serial = iter(range(1000))

    def label():
        kind = draw(st.sampled_from(["free"] * 5 + ["team", "other", "other", "used", "split"]))
        return f"{kind}/{kind}-holder-{next(serial)}" if kind in ("team", "other") else kind

    def gpu():
        if draw(st.integers(0, 7)) == 7:
            return {WHOLE: draw(st.sampled_from(["free", "used"]))}
        return {instance: label() for instance in sorted(draw(layouts))}

    nodes = {
        f"n{number}": [gpu() for _ in range(draw(st.integers(1, 3)))]
        for number in range(draw(st.integers(1, 2)))
    }
    geometries = draw(st.none() | st.lists(layouts, min_size=1, max_size=5))
    spec = {"migMode": draw(st.sampled_from(["Keep", "Enable"]))}
    if draw(st.integers(0, 3)) == 3:
        spec["gpus"] = sorted(draw(st.sets(st.integers(0, 2), min_size=1)))
    if keep_ready:
        spec["keepReady"] = draw(st.dictionaries(profiles, st.integers(0, 3), max_size=2))
    pods = []
    for number in range(draw(st.integers(1, most_pods))):
        namespace = draw(st.sampled_from(["team", "other"]))
        count = draw(st.just(1) | st.integers(1, most_slices))
        options = {"priority": draw(st.integers(0, 2)), "age": draw(st.integers(10, 12))}
        wanted = [draw(profiles) for _ in range(count)]
        pods.append((f"{namespace}/{namespace}-pod-{number}", wanted, options))
    counts = geometries and [Counter(name for name, _ in sorted(g)) for g in geometries]
    return Case(model, nodes, counts, spec, pods)


@seeded(150)
@given(cases())
def test_every_layout_is_buildable_keeps_what_is_used_and_respects_table_and_policy(case):
    decided = case.world().plan()
    for name, gpus in case.nodes.items():
        for index, layout in decided.specs[name].layouts.items():
            taken, idle, carvable = case.before(name)[index]
            assert carvable
            assert oracle.buildable(case.model, layout)
            assert taken <= layout
            if layout - taken - idle:
                assert oracle.allowed(case.model, case.geometries, layout)
            else:
                assert layout == gpus[index].keys() - {WHOLE}


@seeded(150)
@given(cases())
def test_each_pod_gets_all_its_slices_or_a_reason_and_nothing_else_is_made(case):
    decided = case.world().plan()
    answered = [entry.pod.key for entry in (*decided.placements, *decided.waiting)]
    assert sorted(answered) == sorted(key for key, _, _ in case.pods)
    given_out = [(p.node, *piece) for p in decided.placements for piece in p.slices]
    assert len(given_out) == len(set(given_out))
    for placement in decided.placements:
        assert Counter(piece.instance.profile for piece in placement.slices) == placement.pod.slices
        gpus = case.after(placement.node, decided, pods=())
        assert all(instance in gpus[index][1] for index, instance in placement.slices)
    for name in case.nodes:
        unasked = Counter(
            instance.profile
            for change in decided.changes
            for instance in change.create
            if change.node == name and (name, change.gpu, instance) not in given_out
        )
        assert unasked <= Counter(case.spec["keepReady"])


@seeded(150)
@given(cases(most_pods=1, most_slices=1, keep_ready=False))
def test_a_pod_with_one_slice_costs_the_fewest_idle_ones(case):
    decided = case.world().plan()
    ((_, (profile,), _),) = case.pods
    costs = {
        oracle.fewest_destroyed(case.model, case.geometries, gpu, profile)
        for name in case.nodes
        for gpu in case.before(name)
    } - {None}
    destroyed = sum(len(change.destroy - {WHOLE}) for change in decided.changes)
    assert (destroyed if decided.placements else None) == min(costs, default=None)


@seeded(150)
@given(cases(most_slices=4))
def test_no_pod_waits_that_could_be_served_beside_those_of_its_own_and_higher_priority(case):
    decided = case.world().plan()
    for waiting in decided.waiting:
        ahead = [p.pod for p in decided.placements if p.pod.priority >= waiting.pod.priority]
        wanted = list(Counter(waiting.pod.slices).elements())
        for name in case.nodes:
            # Only what existed from the start counts as idle: the rest was made for later pods.
            gpus = [
                (taken, idle & before[1], carvable)
                for (taken, idle, carvable), before in zip(
                    case.after(name, decided, ahead), case.before(name), strict=True
                )
            ]
            assert not oracle.can_serve(case.model, case.geometries, gpus, wanted)


@seeded(70)
@given(cases())
def test_planning_again_writes_nothing_in_flight_or_afterwards(case):
    world = case.world()
    world.fields["may_hold"] = False  # Time alone starts and ends a hold.
    first = world.write()
    writes = world.writes
    assert placed(world.write()) == placed(first)
    world.comply()
    carved = world.write()
    assert placed(carved) == placed(first)
    assert (world.writes, carved.changes) == (writes, ())
    world.settle()
    writes = world.writes
    assert not world.run(3600).placements
    assert world.writes == writes


@seeded(60)
@given(cases(), st.randoms(use_true_random=False))
def test_the_order_of_the_input_does_not_matter(case, random):
    snapshot = case.world().snapshot()
    shuffled = replace(
        snapshot,
        nodes=snapshot.nodes[::-1],
        pods=tuple(random.sample(snapshot.pods, len(snapshot.pods))),
    )
    assert plan(shuffled) == plan(snapshot)
    assert plan(shuffled).waiting == plan(snapshot).waiting


@seeded(250)
@given(cases(most_pods=1, keep_ready=False))
def test_the_reason_for_waiting_is_true_of_the_node_that_it_names(case):
    for waiting in case.world().plan().waiting:
        message = waiting.message
        name = re.search(r"Node (n\d)", message)[1]
        wanted = list(Counter(waiting.pod.slices).elements())
        gpus, labels = case.before(name), case.nodes[name]
        emptied = [(frozenset(), frozenset(), carvable) for _, _, carvable in gpus]
        all_on = [(frozenset(), frozenset(), case.covers(i)) for i in range(len(gpus))]

        def fits(gpus, geometries=None, wanted=wanted):
            return oracle.can_serve(case.model, geometries, gpus, wanted)

        truth = {
            "TooLarge": not fits(all_on),
            "MigOff": fits(all_on) and not fits(emptied),
            "GeometryForbids": fits(gpus) or (fits(emptied) and not fits(emptied, case.geometries)),
            "Full": fits(emptied) and not fits(gpus),
            "Fragmented": fits(emptied) and not fits(gpus),
        }
        assert truth[waiting.reason], message
        for count in re.findall(r"covers (\d+) GPU", message):
            assert int(count) == sum(map(case.covers, range(len(gpus))))
        sizes = {profile.name: profile.size for profile in oracle.profiles_of(case.model).values()}
        for count in re.findall(r"has (\d+) slots?", message):
            width = max(sizes.values())
            free = (width - sum(sizes[p] for p, _ in taken) for taken, _, ours in gpus if ours)
            assert int(count) == sum(free)
        blockers = re.findall(r"(\S+)@(\d+) on GPU (\d)(?: \(pod ([^)]+)\))?", message)
        for profile, start, index, holder in blockers:
            label = labels[int(index)][profile, int(start)]
            assert label != "free"
            assert not holder or label == f"{waiting.pod.namespace}/{holder}"
        if len(wanted) == 1 and waiting.reason in ("Full", "Fragmented"):
            cleared = [
                (taken - {(p, int(s)) for p, s, g, _ in blockers if int(g) == index}, idle, ours)
                for index, (taken, idle, ours) in enumerate(gpus)
            ]
            assert fits(cleared), message


@seeded(80)
@given(cases())
def test_no_message_names_a_pod_of_another_namespace(case):
    for waiting in case.world().plan().waiting:
        stranger = {"team": "other-", "other": "team-"}[waiting.pod.namespace]
        assert stranger not in waiting.message


@seeded(30)
@given(st.sampled_from([A30, H100, RTX]), st.data())
def test_a_pod_that_asks_for_all_that_some_layouts_hold_is_served_by_as_many_gpus(model, data):
    layouts = data.draw(
        st.lists(st.sampled_from(oracle.every_layout(model)[1:]), min_size=2, max_size=8)
    )
    wanted = [profile for layout in layouts for profile, _ in layout]
    decided = World(node("n1", *[""] * len(layouts), model=model), pod("p", *wanted)).plan()
    planned = decided.specs["n1"].layouts.values()
    assert Counter(profile for layout in planned for profile, _ in layout) == Counter(wanted)
    assert all(oracle.buildable(model, layout) for layout in planned)


@seeded(60)
@given(cases(most_pods=8), st.lists(st.integers(0, 6), min_size=10, max_size=30))
def test_in_whatever_order_everyone_acts_the_cluster_rests_with_no_pod_left_out(case, steps):
    world = case.world()
    to_come = [world.pods.pop(key.partition("/")[2]) for key, _, _ in case.pods]

    def end_a_pod():
        for name in sorted(world.pods)[-1:]:
            world.delete(name)

    def add_a_pod():
        world.add(*to_come[-1:])
        del to_come[-1:]

    actors = world.write, world.write, world.comply, world.schedule, add_a_pod, add_a_pod, end_a_pod
    for step in steps:
        actors[step]()
        world.now += 1
    decided = world.run(600)
    assert (decided.placements, decided.changes, decided.specs) == ((), (), {})
    for name in case.nodes:
        gpus = [
            (frozenset(states) - idle, idle, case.covers(index))
            for index, states in world.node(name).status.states.items()
            for idle in [frozenset(i for i in states if states[i] == "free")]
            if WHOLE not in states
        ]
        for waiting in decided.waiting:
            wanted = list(Counter(waiting.pod.slices).elements())
            assert not oracle.can_serve(case.model, case.geometries, gpus, wanted)


@seeded(40)
@given(cases(most_pods=8), st.lists(st.integers(0, 4), min_size=10, max_size=20))
def test_a_memory_of_earlier_plans_changes_no_result(case, steps):
    world, memory, known = case.world(), PlanCache(), []

    def same_objects(values):
        """As the planner's cache has them: an object is replaced only when it changes."""
        known.extend(value for value in values if value not in known)
        return tuple(known[known.index(value)] for value in values)

    def end_a_pod():
        for name in sorted(world.pods)[:1]:
            world.delete(name)

    for step in steps:
        (world.write, world.comply, world.schedule, end_a_pod, lambda: None)[step]()
        world.now += 400 if step == 4 else 7
        snapshot = world.snapshot()
        snapshot = replace(snapshot, nodes=same_objects(snapshot.nodes))
        remembered, fresh = plan(snapshot, memory), plan(snapshot)
        assert (remembered, remembered.waiting) == (fresh, fresh.waiting)
