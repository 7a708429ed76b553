"""The same state machine, while policies change how the GPUs are shared and switched."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from tests.promises import test_machine as base
from tests.promises.promises import SHARED
from tests.promises.test_machine import THEN, one_of
from tests.promises.world import MEDIUM, SMALL

SHARING = st.fixed_dictionaries(
    {
        "devices": one_of(
            {}, {"gpus": [1]}, {"profiles": [SMALL]}, {"gpus": [0], "profiles": [MEDIUM]}
        ),
        "replicas": one_of(1, 2, 3),
        "placement": one_of("Spread", "Pack"),
    }
)


class Sharing(base.Promises):
    @initialize(
        layouts=st.tuples(base.LAYOUT, one_of("whole", "whole", "")),
        mig_mode=one_of("Auto", "Auto", "Keep", "Enable"),
        tick_seconds=one_of(10, 0.5),
        forgets_mode=st.booleans(),
        spec=SHARING,
    )
    def install(self, layouts, spec, **options):
        super().install(layouts, other=None, checkpoint=True, **options)
        self.share(spec)

    def share(self, spec):
        api = self.world.api
        self.world.note("test", f"shares {spec}")
        if api.objects["sharingpolicies"]:
            api.delete("sharingpolicies", "shared")
        if spec:
            api.create("sharingpolicies", {"metadata": {"name": "shared"}, "spec": spec})

    def go_on(self, traffic, ask, cuda, pause, heal):
        if traffic and cuda:
            self.world.submit(SHARED, cuda=heal)
        super().go_on(traffic, ask, cuda, pause, heal)

    @rule(spec=st.one_of(SHARING, SHARING, st.none()), then=THEN)
    def edit_sharing(self, spec, then):
        self.share(spec)
        self.go_on(*then)

    @rule(pods=one_of(1, 2, 5), init=one_of(False, False, True), spec=SHARING, gap=base.PAUSE)
    def race_an_edit(self, pods, init, spec, gap):
        self.share(spec)
        self.run(gap)
        for _ in range(pods):
            self.world.submit(SHARED, cuda=True, init=init)

    @rule(mode=one_of("Auto", "Keep", "Enable"), then=THEN)
    def edit_mode(self, mode, then):
        self.world.note("test", f"sets migMode: {mode}")
        self.world.api.patch("partitionpolicies", "default", {"spec": {"migMode": mode}})
        self.go_on(*then)


def test_no_mix_of_edits_pods_and_faults_breaks_a_promise(monkeypatch):
    seen = base.explore(Sharing, base.EXAMPLES // 2, monkeypatch)

    assert {"sharers", "reshapes", "mode switches"} <= seen
