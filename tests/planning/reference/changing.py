"""A run under two policies, in which nodes come and go and the policies are edited."""

from tests.planning.reference.runs import Run
from tests.support.builders import policy, sharing
from tests.support.gating import SHARED


class ChangingRun(Run):
    def plans(self):
        for each in super().plans():
            yield each
            if self._random.random() < 0.4:
                changes = self._join, self._leave, self._relabel, self._edit, self._edit_sharing
                self._random.choice(changes)()

    def _settings(self):
        _, *others = super()._settings()
        return [self._policy("a"), self._policy("b"), *others]

    def _policy(self, zone):
        random = self._random
        return policy(
            zone,
            nodeSelector={"matchLabels": {"zone": zone}},
            ordered=self._ordered and random.random() < 0.6,
            migMode=random.choice(["Keep", "Enable", "Auto"]),
            eviction=random.choice(["Never", "Preempt", "Defragment"]),
            dryRun=random.random() < 0.15,
        )

    def _join(self):
        holders = []
        # Its name sorts before or after the others', which moves them in every set of nodes.
        joining = self._node(self._name(self._random.choice("az")), holders)
        self.world.add(joining, *holders)

    def _leave(self):
        world = self.world
        if len(world.nodes) > 1:
            name = self._random.choice(sorted(world.nodes))
            for pod in [pod for pod in world.pods if world.where(pod) == name]:
                del world.pods[pod]
            del world.nodes[name]

    def _relabel(self):
        raw = self.world.nodes[self._random.choice(sorted(self.world.nodes))]
        raw["metadata"]["labels"]["zone"] = self._random.choice("abc")  # No policy selects c.

    def _edit(self):
        self.world.add(self._policy(self._random.choice("ab")))

    def _edit_sharing(self):
        if self._shares:
            unit = self._random.choice([{"replicas": 3}, {"shareMiB": 2048}, {"shareMiB": 4096}])
            self.world.add(sharing(resourceName=SHARED, **unit))
