"""The chosen sets against every subset of the pods, on small seeded clusters.

The judge knows only each profile's slots and the tables, and shares no search with the planner.
"""

from collections import Counter
from itertools import combinations
from random import Random
from typing import NamedTuple

import pytest

from reslice.model.families import family_of
from reslice.model.layouts import WHOLE
from tests.support.builders import A30, H100, node, pod, policy, running, table
from tests.support.evicting import EvictingWorld, budget, owned

PROFILES = {
    H100: ["1g.10gb", "1g.10gb", "1g.10gb+me", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb"],
    A30: ["1g.6gb", "1g.6gb+me", "2g.12gb"],
}
LARGEST = {H100: "7g.80gb", A30: "4g.24gb"}
PRIORITY = 3


class Tenant(NamedTuple):
    name: str
    node: str
    slices: list
    priority: int
    movable: bool
    guarded: bool

    @property
    def profiles(self):
        return [instance.profile for _, instance in self.slices]


class Case:
    def __init__(self, seed, mode):
        self.random = random = Random(seed)
        self.mode, self.model = mode, random.choice([H100, H100, A30])
        self.grid, self.is_auto = family_of(self.model).grid, random.random() < 0.3
        self.gpus = {f"n{n}": random.randint(1, 2) for n in range(random.randint(1, 3))}
        self.tenants, self.allowed = [], random.randint(0, 2)
        for name in self.gpus:
            self._fill(name)
        sizes = [*PROFILES[self.model], *[LARGEST[self.model]] * 2, *["whole"] * 3 * self.is_auto]
        self.wanted = random.choices(sizes, k=random.choice([1, 1, 2, 2, 3]))
        self.geometries = None
        if random.random() < 0.3:
            self.geometries = [self._counts(layout) for layout in self._layouts(()).values()]
            self.geometries += [self._counts(self._random_layout(8)) for _ in range(2)]
            self.geometries = [*filter(None, self.geometries), {LARGEST[self.model]: 1}]

    def _random_layout(self, attempts):
        layout = frozenset()
        for profile in self.random.choices(PROFILES[self.model], k=attempts):
            instance = self.random.choice(self.grid.placements(profile))
            layout |= set() if self.grid.flaw(layout | {instance}) else {instance}
        return layout

    def _fill(self, name):
        random, slices = self.random, []
        for gpu in range(self.gpus[name]):
            is_whole = self.is_auto and random.random() < 0.25
            layout = [WHOLE] if is_whole else sorted(self._random_layout(random.randint(1, 7)))
            slices += [(gpu, instance) for instance in layout]
        random.shuffle(slices)
        while slices:
            own = [slices.pop() for _ in range(min(random.choice([1, 1, 1, 2]), len(slices)))]
            priorities = [0, 1, 2, 3, 4] if self.mode == "Preempt" else [0, 3, 3, 3, 3, 3, 4]
            traits = random.choice(priorities), random.random() < 0.8, random.random() < 0.3
            self.tenants.append(Tenant(f"t{len(self.tenants)}", name, own, *traits))

    def _counts(self, layout):
        return dict(Counter(instance.profile for instance in layout if instance != WHOLE))

    def _layouts(self, without):
        layouts = {(name, gpu): frozenset() for name, n in self.gpus.items() for gpu in range(n)}
        for tenant in (t for t in self.tenants if t not in without):
            for gpu, instance in tenant.slices:
                layouts[tenant.node, gpu] |= {instance}
        return layouts

    def plan(self):
        def asking(profiles):
            slices = [profile for profile in profiles if profile != "whole"]
            return slices, {"nvidia.com/gpu": profiles.count("whole")}

        objects = [policy(eviction=self.mode, migMode="Auto" if self.is_auto else "Keep")]
        for name, count in self.gpus.items():
            held = [
                (g, f"{i}=team/{t.name}")
                for t in self.tenants
                if t.node == name
                for g, i in t.slices
            ]
            texts = (",".join(text for at, text in held if at == gpu) for gpu in range(count))
            objects.append(node(name, *texts, model=self.model))
        for t in self.tenants:
            slices, wholes = asking(t.profiles)
            metadata = owned(movable=t.movable, guarded=str(t.guarded))
            options = {"requests": wholes, "priority": t.priority, "metadata": metadata}
            objects.append(running(f"team/{t.name}", t.node, *slices, **options))
        slices, wholes = asking(self.wanted)
        objects += (
            pod("p", *slices, requests=wholes, priority=PRIORITY),
            budget(self.allowed, guarded="True"),
        )
        fields = {"table": table(self.model, *map(str, self.geometries))} if self.geometries else {}
        return EvictingWorld(*objects, **fields).plan()

    def is_legal(self, layout):
        if WHOLE in layout:
            return len(layout) == 1 and self.is_auto
        counts = Counter(self._counts(layout))
        is_listed = not self.geometries or any(counts <= Counter(g) for g in self.geometries)
        return is_listed and not self.grid.flaw(layout)

    def arrangements(self, layouts, name, profiles):
        """Every way to add these on one node."""
        if not profiles:
            yield layouts
            return
        places = [WHOLE] if profiles[0] == "whole" else self.grid.placements(profiles[0])
        for spot in ((name, gpu) for gpu in range(self.gpus[name])):
            for place in places:
                if place not in layouts[spot] and self.is_legal(after := layouts[spot] | {place}):
                    yield from self.arrangements(layouts | {spot: after}, name, profiles[1:])

    def all_fit(self, layouts, moved):
        return not moved or any(
            self.all_fit(after, moved[1:])
            for name in self.gpus
            for after in self.arrangements(layouts, name, moved[0].profiles)
        )

    def may_go(self, tenant):
        is_movable = self.mode == "Defragment" and tenant.movable
        return tenant.priority < PRIORITY + is_movable

    def works(self, name, victims, beside_victims):
        """With `beside_victims`, replacements get neither the pod's GPUs nor victims' slices."""
        if not all(map(self.may_go, victims)) or sum(t.guarded for t in victims) > self.allowed:
            return False
        moved, before = [t for t in victims if t.priority == PRIORITY], self._layouts(victims)
        for after in self.arrangements(before, name, self.wanted):
            if beside_victims:
                full = self._layouts(())
                after = {s: full[s] if after[s] == before[s] else frozenset({WHOLE}) for s in after}
            if self.all_fit(after, moved):
                return True
        return False

    def least_cost(self, beside_victims):
        subsets = [
            (name, victims)
            for name in self.gpus
            for own in [[t for t in self.tenants if t.node == name and self.may_go(t)]]
            for count in range(len(own) + 1)
            for victims in combinations(own, count)
        ]
        ranked = sorted(subsets, key=lambda subset: cost(subset[1]))
        return next((cost(v) for name, v in ranked if self.works(name, v, beside_victims)), None)

    def chosen(self):
        """The node and the victims. There are none for a pod that fits."""
        decided = self.plan()
        if decided.placements:
            return decided.placements[0].node, []
        for eviction in decided.evictions:
            names = {victim.pod.name for victim in eviction.victims}
            return eviction.node, [tenant for tenant in self.tenants if tenant.name in names]
        return None


def cost(victims):
    return max((tenant.priority for tenant in victims), default=-1), len(victims)


@pytest.mark.parametrize("batch", range(4))
def test_preemption_finds_the_cheapest_set(batch):
    sizes = Counter()
    for seed in range(100 * batch, 100 * batch + 100):
        case = Case(seed, "Preempt")
        chosen = case.chosen()
        assert (chosen and cost(chosen[1])) == case.least_cost(False), seed
        assert not chosen or case.works(*chosen, False), seed
        sizes[chosen and len(chosen[1])] += 1
    assert all(sizes[size] for size in (None, 1, 2))


@pytest.mark.parametrize("batch", range(4))
def test_a_move_works_and_none_is_cheaper_whose_replacements_fit_on_other_gpus(batch):
    moves = 0
    for seed in range(100 * batch, 100 * batch + 100):
        case = Case(seed, "Defragment")
        chosen, least = case.chosen(), case.least_cost(True)
        assert not chosen or case.works(*chosen, False), seed
        assert not least or (chosen and cost(chosen[1]) <= least), seed
        moves += bool(chosen) and cost(chosen[1])[0] == PRIORITY
    assert moves


@pytest.mark.parametrize("seed", [3442, 3870, 3996])
def test_replacements_that_fit_only_in_another_order_are_found(seed):
    case = Case(seed, "Defragment")

    assert cost(case.chosen()[1]) == case.least_cost(True) == (PRIORITY, 2)
