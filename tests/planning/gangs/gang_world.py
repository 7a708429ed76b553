"""A world whose scheduler binds the pods of a gang all at once, or not at all."""

import copy
from dataclasses import replace

from reslice.planning.plan import PlanCache, plan
from tests.support.gangs import api_of
from tests.support.gating import GatedWorld


class GangWorld(GatedWorld):
    """A pod named `x-3` is in the gang `x` if `sizes` has that. Each plan is made twice: with the
    cache of the last one, and without."""

    def __init__(self, *objects, sizes=None, **snapshot_fields):
        self.others, self.sizes, self._cache = {}, sizes or {}, PlanCache()
        self._neighbours = ()
        super().__init__(*objects, **snapshot_fields)

    def add(self, *objects):
        for raw in objects:
            if "apiVersion" in raw:
                self.others[raw["kind"], raw["metadata"]["name"]] = raw
            else:
                super().add(raw)

    def snapshot(self):
        others = tuple(api_of(raw).parse(raw) for raw in self.others.values())
        self._neighbours = self._neighbours if others == self._neighbours else others
        return replace(super().snapshot(), neighbours=self._neighbours)

    def write(self):
        decided = super().write()
        assert plan(self.planned, self._cache) == decided
        return decided

    def schedule(self):
        """Takes back a round in which a gang was bound in part, and tries again without it."""
        before, picky = copy.deepcopy((self.nodes, self.pods, self.seats)), self.picky
        super().schedule()
        if partial := [gang for gang, size in self.sizes.items() if 0 < self.bound(gang) < size]:
            self.nodes, self.pods, self.seats = before
            self.picky = picky | set(self.of(partial[0]))
            self.schedule()
            self.picky = picky

    def of(self, gang):
        return [name for name in self.pods if name.startswith(f"{gang}-")]

    def bound(self, gang):
        return sum(bool(self.where(name)) for name in self.of(gang))

    def idle(self, name):
        states = self.node(name).status.states.values()
        return sorted(i.profile for each in states for i, state in each.items() if state == "free")
