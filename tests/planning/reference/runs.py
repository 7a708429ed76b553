"""A seed's cluster, and what befalls it between plans."""

from random import Random

from reslice.model.layouts import WHOLE
from reslice.model.names import DURATION_ANNOTATION
from tests.planning import oracle
from tests.support.builders import A30, A100, H100, START, node, pod, policy, running, sharing
from tests.support.evicting import EvictingWorld, budget, owned
from tests.support.gating import SHARED, ask, asking_memory, gated

STEPS = 14
_PAUSES = (1, 1, 1, 2, 5, 12, 25, 130, 400, 4000)
"""On either side of the planner's timers: reservations, pauses, settling, and holds."""


class Run:
    def __init__(self, seed):
        self._random = random = Random(seed)
        self._model = random.choice([A30, A100, H100])
        self._profiles = [name for name in oracle.profiles_of(self._model) if name.endswith("gb")]
        self._profiles.sort()
        self._ordered, self._shares = random.random() < 0.35, random.random() < 0.3
        self._serial = 0
        holders = []
        nodes = [self._node(f"n{n}", holders) for n in range(random.randint(1, 3))]
        self.world = EvictingWorld(*nodes, *holders, *self._settings())
        for _ in range(random.randint(1, 4)):
            self._arrive(waited=random.choice([5, 60, 900, 7200]))
        if random.random() < 0.3:
            self._fault_under_a_pod()

    def plans(self):
        """Yields each snapshot with its plan, once that is written."""
        world, random = self.world, self._random
        for _ in range(STEPS):
            decided = world.write()
            yield world.planned, decided
            if random.random() < 0.85:
                world.comply()
            if random.random() < 0.85:
                world.schedule()
            random.choice([self._arrive] * 3 + [self._end] * 3 + [self._trouble, self._mend])()
            world.now += random.choice(_PAUSES)

    def _name(self, stem):
        self._serial += 1
        return f"{stem}{self._serial}"

    def _settings(self):
        random = self._random
        yield policy(
            ordered=self._ordered,
            migMode=random.choice(["Keep", "Enable", "Auto"]),
            eviction=random.choice(["Never", "Never", "Preempt", "Defragment"]),
            keepReady={random.choice(self._profiles): 1} if random.random() < 0.2 else {},
            dryRun=random.random() < 0.04,
        )
        yield budget(random.choice([0, 1, 5]), app="guarded")
        if self._shares:
            devices = random.choice([{}, {"profiles": [random.choice(self._profiles)]}])
            unit = random.choice([{"replicas": 3}, {"shareMiB": 2048}])
            yield sharing(resourceName=SHARED, devices=devices, **unit)

    def _node(self, name, holders):
        random, gpus = self._random, []
        for _ in range(random.randint(1, 3)):
            items = []
            for profile, start in sorted(random.choice(oracle.every_layout(self._model))):
                holder = self._name("h") if profile in self._profiles else None
                if holder and random.random() < 0.4:
                    options = self._traits(random.choice([5, 600, 9000]))
                    holders.append(running(holder, name, profile, **options))
                    items.append(f"{profile}@{start}=team/{holder}")
                else:
                    items.append(f"{profile}@{start}")
            is_whole = "=" not in str(items) and random.random() < 0.4
            gpus.append(str(WHOLE) if is_whole else ",".join(items))
        return node(name, *gpus, model=self._model, labels={"zone": random.choice("ab")})

    def _traits(self, age):
        random = self._random
        metadata = owned(movable=random.random() < 0.7, app=random.choice(["guarded", "x", "x"]))
        if random.random() < 0.5:
            metadata["annotations"][DURATION_ANNOTATION] = random.choice(["1m", "10m", "2h"])
        return {"age": age, "priority": random.choice([0, 0, 0, 100]), "metadata": metadata}

    def _pod(self, age):
        random, name = self._random, self._name("p")
        options, kind = self._traits(age), random.random()
        if random.random() < 0.15:
            options["nodeSelector"] = {"zone": "a"}
        if kind < 0.1:
            return pod(name, requests={"nvidia.com/gpu": str(random.choice([1, 1, 2]))}, **options)
        if self._shares and kind < 0.25:
            return pod(name, requests={SHARED: str(random.choice([1, 1, 2]))}, **options)
        if self._shares and kind < 0.4:
            return asking_memory(name, ask(mib=2000), age=age, priority=options["priority"])
        profiles = random.choices(self._profiles, k=random.choice([1, 1, 1, 1, 2, 3]))
        is_gated = self._ordered and random.random() < 0.8
        return (gated if is_gated else pod)(name, *profiles, **options)

    def _arrive(self, waited=0):
        like = self._random.getstate()
        for _ in range(self._random.choice([1, 1, 3])):
            self._random.setstate(like)  # Replicas of one workload.
            self.world.add(self._pod(START - self.world.now + waited))

    def _end(self):
        world = self.world
        ours = (
            name for name, raw in world.pods.items() if "deletionTimestamp" not in raw["metadata"]
        )
        if bound := sorted(name for name in ours if world.where(name)):
            world.delete(self._random.choice(bound))

    def _trouble(self):
        world, random = self.world, self._random
        name = random.choice(sorted(world.nodes))
        gpu, states = random.choice(sorted(world.node(name).status.states.items()))
        match random.choice(["silent", "failing", "picky", "fault"]):
            case "silent":
                world.silent.add(name)
            case "failing":
                world.failing[name, gpu] = "cannot create it: Unknown Error"
            case "picky":
                world.picky.update(sorted(n for n in world.pods if not world.where(n))[:1])
            case "fault" if states and WHOLE not in states:
                world.fault(name, gpu, random.choice([None, *sorted(map(str, states))]))

    def _fault_under_a_pod(self):
        for name in self.world.nodes:
            for gpu, holders in sorted(self.world.node(name).status.holders.items()):
                self.world.fault(name, gpu, str(min(holders)))
                return

    def _mend(self):
        for trouble in (self.world.silent, self.world.failing, self.world.picky):
            trouble.clear()
