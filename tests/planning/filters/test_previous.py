"""Filters that are built on earlier ones answer as fresh ones do, and leave those as they were."""

import gc
import random
import weakref
from collections import Counter
from dataclasses import replace
from itertools import permutations

import pytest

from reslice.model.constraints import Constraints
from reslice.model.nodes import parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.selectors import Requirement, Taint
from reslice.model.storage import (
    Namespace,
    StorageClass,
    Volume,
    VolumeClaim,
    parse_claim,
    parse_volume,
)
from reslice.planning.filters import Filters
from reslice.planning.filters.changes import changes
from reslice.planning.snapshot import Pods
from tests.planning.filters.helpers import positions, snapshot_of
from tests.planning.filters.scenes import NAMESPACES, NODE_LABELS, POD_LABELS, REQUIRED, ZONE, Scene
from tests.support.builders import node, pod, running
from tests.support.storage import mounting


class ChangingCluster:
    """A random scene that changes in small steps. An unchanged object stays the very same."""

    def __init__(self, seed):
        scene = Scene(seed, nodes=10, bound=30, waiting=30)
        self.random = random.Random(seed)
        self.nodes = {raw["metadata"]["name"]: parse_node(raw) for raw in scene.nodes}
        self.absent, self.unmanaged = set(), set(scene.names[: seed % 3])
        self.claims = {claim.name: claim for claim in map(parse_claim, scene.claims)}
        self.volumes = {volume.name: volume for volume in map(parse_volume, scene.volumes)}
        self.namespaces = {name: Namespace(name, labels) for name, labels in NAMESPACES.items()}
        self.classes, self.unread = (StorageClass("late", True),), set()
        self.templates = list(map(parse_pod, scene.bound + scene.waiting))
        self.waiting, self.bound, self.spare, self.made = [], {}, {}, 0
        for _ in range(self.random.choice([0, 4, 30])):
            self.create_pod()
            self.create_bound_pod()

    def pick(self, options):
        return self.random.choice(list(options))

    def new_pod(self, **fields):
        self.made += 1
        template, name = self.pick(self.templates), f"pod-{self.made}"
        if self.claims and self.random.random() < 0.2:
            claims = [c.name for c in self.claims.values() if c.namespace == template.namespace]
            fields["claims"] = tuple(claims[:1])
        priority = self.pick([0, 1])
        return replace(template, name=name, uid=name, priority=priority, **fields)

    def bind(self, new):
        self.bound[new.node] = (*self.bound.get(new.node, ()), new)

    def create_pod(self):
        new = self.new_pod(node=None, slices={"1g.10gb": 1})
        self.waiting.insert(self.random.randint(0, len(self.waiting)), new)

    def create_bound_pod(self):
        self.bind(self.new_pod(node=self.pick(self.nodes)))

    def delete_pod(self):
        return self.waiting and self.waiting.pop(self.random.randrange(len(self.waiting)))

    def bind_pod(self):
        if gone := self.delete_pod():
            self.bind(replace(gone, node=self.pick(self.nodes)))

    def relabel_pod(self):
        if gone := self.delete_pod():
            self.waiting.append(replace(gone, labels=self.labels(POD_LABELS)))

    def shuffle_pods(self):
        self.random.shuffle(self.waiting)

    def delete_bound_pod(self):
        if not self.bound:
            return None
        name = self.pick(self.bound)
        gone = self.pick(self.bound[name])
        self.bound[name] = tuple(other for other in self.bound[name] if other is not gone)
        if not self.bound[name]:
            del self.bound[name]
        return gone

    def modify_bound_pod(self):
        changes = {"terminating": True}, {"finished": True}, {"labels": self.labels(POD_LABELS)}, {}
        if gone := self.delete_bound_pod():
            self.bind(replace(gone, **self.pick(changes)))

    def labels(self, values):
        return {key: self.pick(of) for key, of in values.items() if self.random.random() < 0.9}

    def modify_node(self):
        old = self.nodes[self.pick(self.nodes)]
        changes = [
            {"labels": {**old.labels, **self.labels(NODE_LABELS)}},
            {"taints": () if old.taints else (Taint("gpu", "x", "NoSchedule"),)},
            {"cordoned": not old.cordoned},
            {"ready": not old.ready},
            *({"allocatable": {**old.allocatable, "cpu": n}} for n in (0, 3000, 10**6)),
        ]
        self.nodes[old.name] = replace(old, **self.pick(changes))

    def add_or_remove_node(self):
        self.pick([self.absent, self.unmanaged]).symmetric_difference_update(
            [self.pick(self.nodes)]
        )

    def modify_claim(self):
        if self.claims:
            old = self.claims[self.pick(list(self.claims)[:4])]
            changes = [
                *[{"is_exclusive": not old.is_exclusive}] * 4,
                {"problem": None if old.problem else "is being deleted"},
                {"volume": self.pick(self.volumes)},
                {"volume": None, "pending_class": "late"},
            ]
            self.claims[old.name] = replace(old, **self.pick(changes))

    def modify_volume(self):
        if self.volumes:
            name = self.pick(self.volumes)
            changes = {"name": name}, {"name": f"not-{name}"}
            self.volumes[name] = replace(self.pick(self.volumes.values()), **self.pick(changes))

    def modify_storage(self):
        self.classes = self.pick([(), (StorageClass("late"),), (StorageClass("late", True),)])
        self.unread = self.pick([(), (), ["claims"], ["volumes"], ["storage_classes"]])

    def relabel_namespace(self):
        name = self.pick(NAMESPACES)
        self.namespaces[name] = Namespace(name, self.labels({"team": ["red", "blue"]}))

    def step(self):
        often = [self.create_pod, self.create_pod, self.create_bound_pod, self.bind_pod]
        often += [self.delete_bound_pod, self.modify_bound_pod, self.modify_claim]
        seldom = [self.delete_pod, self.relabel_pod, self.shuffle_pods, self.modify_node]
        seldom += [self.add_or_remove_node, self.modify_volume, self.modify_storage]
        for _ in range(self.pick([1, 1, 2, 5])):
            self.pick([*often, *often, *seldom, self.relabel_namespace])()

    def spare_of(self, its_node):
        spare = Counter(its_node.allocatable)
        for each in self.bound.get(its_node.name, ()):
            spare.subtract({} if each.finished else each.requests)
        if dict(spare) != self.spare.get(its_node.name):
            self.spare[its_node.name] = dict(spare)
        return self.spare[its_node.name]

    def arguments(self):
        nodes = [each for name, each in self.nodes.items() if name not in self.absent]
        storage = {
            "claims": tuple(self.claims.values()),
            "volumes": tuple(self.volumes.values()),
            "storage_classes": self.classes,
        }
        snapshot = snapshot_of(
            nodes,
            Pods(dict(self.bound), ()),
            namespaces=tuple(self.namespaces.values()),
            **storage | dict.fromkeys(self.unread),
        )
        candidates = [each for each in nodes if each.name not in self.unmanaged]
        return snapshot, candidates, list(map(self.spare_of, candidates)), list(self.waiting)


def answers(filters, pods):
    """All that the filters say of each pod. A kind is told by the first pod that has it."""
    kinds = {}
    return [
        (
            filters.suitable(each),
            filters.allowed(each),
            filters.is_independent(each),
            filters.unmountable(each),
            sorted(holder.uid for holder in filters.claim_holders(each)),
            kinds.setdefault(filters.kind(each), each.uid),
            [
                (found.filter, position, found.describe(position))
                for found in filters.rejections(each)
                for position in positions(found.nodes)
            ],
        )
        for each in pods
    ]


def assume_some(filters, pods):
    for each in pods[::3]:
        if allowed := filters.allowed(each):
            filters.assume(each, positions(allowed)[-1])


@pytest.mark.parametrize("seed", range(8))
def test_filters_built_on_any_earlier_ones_answer_as_fresh_ones(seed):
    cluster, earlier = ChangingCluster(seed), [(None, [], [])]
    for _ in range(40):
        cluster.step()
        arguments = cluster.arguments()
        previous, its_pods, its_answers = cluster.pick([*earlier[-1:] * 20, *earlier])
        built, fresh, pods = Filters(*arguments, previous), Filters(*arguments), arguments[-1]
        assert answers(built, pods) == answers(fresh, pods)
        assert list(map(built.kind, pods)) == list(map(fresh.kind, pods))

        assume_some(built, pods)
        assume_some(fresh, pods)
        earlier.append((built, pods, answers(built, pods)))
        assert earlier[-1][-1] == answers(fresh, pods)
        assert answers(previous, its_pods) == its_answers


def apart(app):
    term = {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": app}}}
    return {
        "metadata": {"labels": {"app": app}},
        "affinity": {"podAntiAffinity": {REQUIRED: [term]}},
    }


NODES = [parse_node(node(f"n{number}", labels={ZONE: f"z{number}"})) for number in range(3)]
SPARE = [each.allocatable for each in NODES]


DATA, HOLDER = VolumeClaim("team", "data", "disk"), running("holder", "n0", **mounting("data"))
EXCLUSIVE = replace(DATA, is_exclusive=True)
UNBOUND = replace(DATA, volume=None, pending_class="late")
STORAGE = {
    "bound": {"claims": (DATA,)},
    "claim missing": {"claims": ()},
    "claims unread": {"claims": None},
    "volume missing": {"volumes": ()},
    "volumes unread": {"volumes": None},
    "volume in a zone": {"volumes": (Volume("disk", zones=(Requirement(ZONE, "In", ("z1",)),)),)},
    "class waits": {"claims": (UNBOUND,), "storage_classes": (StorageClass("late", True),)},
    "class binds at once": {"claims": (UNBOUND,), "storage_classes": (StorageClass("late"),)},
    "exclusive": {"claims": (EXCLUSIVE,)},
    "exclusive and held": {"claims": (EXCLUSIVE,), "pods": [parse_pod(HOLDER)]},
}


def test_a_pods_kind_follows_its_claim_from_any_state_to_any_other():
    waiting = parse_pod(pod("p", "1g.10gb", **mounting("data")))

    def kind_in(state, previous=None):
        cluster = {"pods": (), "claims": (DATA,), "volumes": (Volume("disk"),)} | STORAGE[state]
        filters = Filters(snapshot_of(NODES, **cluster), NODES, SPARE, [waiting], previous)
        return filters, filters.kind(waiting)

    for before, after in permutations(STORAGE, 2):
        assert kind_in(after, kind_in(before)[0])[1] == kind_in(after)[1], (before, after)


def test_nothing_piles_up_while_workloads_come_and_go():
    def run(filters, numbers):
        for number in numbers:
            bound = parse_pod(running(f"b{number}", "n0", **apart(f"app-{number}")))
            waiting = parse_pod(pod(f"w{number}", "1g.10gb", **apart(f"app-{number}")))
            waiting = replace(waiting, constraints=replace(waiting.constraints))
            filters = Filters(snapshot_of(NODES, [bound]), NODES, SPARE, [waiting], filters)
            assert filters.kind(waiting)
            assert filters.allowed(waiting) == 0b110
        return filters

    first = run(None, [0])
    last, first = run(first, range(1, 3000)), weakref.ref(first)
    assert first() is None

    reached, found = {}, [last]
    while found:
        reached |= {id(each): each for each in found}
        held = gc.get_referents(*found)
        found = [*{id(x): x for x in held if id(x) not in reached and not callable(x)}.values()]
    kinds = Counter(map(type, reached.values()))
    assert kinds[Pod] == 2
    assert kinds[Constraints] < 1100
    assert (
        len({each for each in reached.values() if isinstance(each, str) and "app-" in each}) < 1100
    )


class Untouchable(tuple):
    """A node's pods, which must not be looked at once `is_closed`."""

    is_closed = False

    def __iter__(self):
        assert not self.is_closed
        return super().__iter__()


def test_a_new_pod_with_a_new_selector_looks_at_no_pod_of_an_unchanged_node():
    old, new = (parse_pod(pod(app, "1g.10gb", **apart(app))) for app in ("web", "db"))
    bound = {"n0": Untouchable([parse_pod(running("web-0", "n0", **apart("web")))])}
    before = Filters(snapshot_of(NODES, Pods(bound, ())), NODES, SPARE, [old])

    bound["n0"].is_closed = True
    bound = {**bound, "n1": (parse_pod(running("db-0", "n1", metadata={"labels": new.labels})),)}
    after = Filters(snapshot_of(NODES, Pods(bound, ())), NODES, SPARE, [old, new], before)
    assert (after.allowed(old), after.allowed(new)) == (0b110, 0b101)


def test_changes_are_told_by_identity_in_sequences_of_any_length():
    chance = random.Random(0)
    for _ in range(300):
        old = [[] for _ in range(chance.choice([0, 3, 40, 80]))]
        new = old.copy()
        for _ in range(chance.randrange(4)):
            at = chance.choice([0, len(new), chance.randint(0, len(new))])
            new[at : at + chance.randrange(3)] = [[] for _ in range(chance.randrange(3))]
        before, after = set(map(id, old)), set(map(id, new))
        removed, added = (sorted(map(id, each)) for each in changes(old, new))
        assert (removed, added) == (sorted(before - after), sorted(after - before))
