"""Whole replays: the real planner and the two baselines, judged by the referee."""

import json
from dataclasses import asdict

import pytest

from benchmarks import referee
from benchmarks.traces import MODES
from benchmarks.workloads import WORKLOADS, generate
from reslice.model.device_status import devices_of
from reslice.model.families import families
from reslice.model.layouts import Slice
from reslice.model.traces import Job
from reslice.planning.plan import PlanCache, plan
from reslice.planning.replay.baselines import replay_static, replay_whole
from reslice.planning.replay.fleet import fleet_of, static_layouts
from reslice.planning.replay.objects import Mode
from reslice.planning.replay.summary import format_log, summarise
from reslice.planning.replay.timeline import replay

FLEET = fleet_of(2, 2, "H100-80GB")
ONE_GPU = fleet_of(1, 1, "H100-80GB")


def small_trace(name, seed):
    return generate(WORKLOADS[name]._replace(nodes=2, gpus_per_node=2), seed, pods=200)


def times(starts):
    return {start.job.name: start.start_s for start in starts}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize(
    ("seed", "mode"), list(enumerate(["unordered"] * 3 + ["dra", "dra-ordered"]))
)
def test_the_referee_accepts_the_log_and_finds_the_same_figures(name, seed, mode):
    jobs = [job._replace(arrival_s=job.arrival_s + 0.1 * seed) for job in small_trace(name, seed)]
    starts = list(replay(jobs, FLEET, mode=MODES[mode]))

    records = [json.loads(line) for line in format_log(starts).splitlines()]
    report = referee.judge({job.name: referee.Pod(*job[:5]) for job in jobs}, records, 2, 2)

    assert report["errors"] == []
    for key, figure in asdict(summarise(jobs, starts, FLEET)).items():
        assert figure == pytest.approx(report[key], abs=0.11 if key.endswith("_s") else 2e-4), key


@pytest.mark.parametrize("name", ["unordered", "wrong", "dra"])
def test_neither_the_planners_memory_nor_the_order_of_rows_changes_a_replay(name):
    jobs, mode = small_trace("day-night", 7), MODES[name]

    assert list(replay(jobs, FLEET, None, mode)) == list(replay(reversed(jobs), FLEET, plan, mode))


@pytest.mark.parametrize("family", [f for f in families() if f.profiles], ids=lambda f: f.family)
def test_on_every_model_a_pod_runs_exactly_if_one_node_can_hold_it(family):
    jobs = [
        Job(f"{profile.name}/{extra}", 0, 10, profile.name, profile.limit + extra)
        for profile in family.profiles
        for extra in (0, 1)
    ]

    started = times(replay(jobs, fleet_of(1, 1, family.family)))

    assert set(started) == {f"{profile.name}/0" for profile in family.profiles}


def test_carving_takes_no_time():
    jobs = [Job("a", 0, 100, "4g.40gb"), Job("b", 0, 60, "3g.40gb"), Job("c", 5, 50, "7g.80gb")]

    assert times(replay(jobs, ONE_GPU)) == {"a": 0, "b": 0, "c": 100}


def test_with_whole_gpus_each_slice_takes_a_gpu_but_counts_only_as_what_was_asked():
    fleet = fleet_of(1, 2, "H100-80GB")
    jobs = [
        Job("pair", 0, 100, "2g.20gb", 2),
        Job("next", 10, 100, "3g.40gb"),
        Job("wide", 20, 100, "1g.10gb", 3),
    ]

    starts = list(replay_whole(jobs, fleet))
    summary = summarise(jobs, starts, fleet)

    assert times(starts) == {"pair": 0, "next": 100}
    assert summary.unstarted == 1
    assert summary.wait_by_profile_s == {"1g.10gb": None, "2g.20gb": 0, "3g.40gb": 90}
    assert summary.utilisation == (4 * 100 + 3 * 100) / (14 * 200)


def test_under_a_static_layout_a_pod_gets_the_next_larger_profile_only_if_its_own_is_lacking():
    layouts = static_layouts(["3g.40gb,2g.20gb,1g.10gb"], ONE_GPU)
    jobs = [
        Job("small", 0, 100, "1g.10gb"),
        Job("queues", 1, 100, "1g.10gb"),
        Job("rounded", 2, 100, "1g.20gb"),
        Job("too-large", 3, 100, "4g.40gb"),
    ]

    found = {
        start.job.name: (start.start_s, start.slices[0].instance.profile)
        for start in replay_static(jobs, ONE_GPU, layouts)
    }

    assert found == {"small": (0, "1g.10gb"), "rounded": (2, "2g.20gb"), "queues": (100, "1g.10gb")}


@pytest.mark.parametrize("mode", ["ordered", "known", "wrong"])
def test_in_order_every_pod_starts_legally_and_only_after_its_release(mode):
    jobs, memory, released = small_trace("day-night", 3), PlanCache(), {}

    def decide(snapshot):
        decided = plan(snapshot, memory)
        released.update({release.pod.name: snapshot.now for release in decided.releases})
        return decided

    starts = list(replay(jobs, FLEET, decide, MODES[mode]))

    records = [json.loads(line) for line in format_log(starts).splitlines()]
    report = referee.judge({job.name: referee.Pod(*job[:5]) for job in jobs}, records, 2, 2)
    assert (report["errors"], report["unstarted"]) == ([], 0)
    assert all(released[start.job.name] <= start.start_s for start in starts)


@pytest.mark.parametrize(
    "stated",
    [lambda _: None, lambda job: job.duration_s, lambda _: 60, lambda _: 30 * 86400],
    ids=["silent", "true", "a minute", "a month"],
)
def test_an_endless_stream_of_small_pods_starves_no_large_one_whatever_they_state(stated):
    stream = [Job(f"small-{n:03}", n * 1500, 10 * 3600, "1g.10gb") for n in range(160)]
    jobs = [*stream, Job("large", 40_000, 60, "7g.80gb")]

    started = times(replay(jobs, FLEET, mode=Mode(True, stated)))

    assert started["large"] < 40_000 + 30 * 3600 < stream[-1].arrival_s


@pytest.mark.parametrize("released_agent", [False, True])
def test_a_node_reports_each_devices_holder_and_drain_unless_its_agent_is_older(released_agent):
    seen = set()

    def decide(snapshot):
        for node in snapshot.nodes:
            uids = {pod.key: pod.uid for pod in snapshot.pods if pod.node == node.name}
            if node.status.devices is None:
                seen.add(None)
                continue
            assert node.status.devices.pods == set(uids.values())
            for gpu, states in node.status.states.items():
                for instance in states:
                    device = devices_of(node, ()).device(Slice(gpu, instance))
                    seen.add((bool(device.holders), device.offered))
                    key = node.status.holders[gpu].get(instance)
                    assert device.holders == ({uids[key]: 1} if key else {})
                    assert device.offered == (instance not in node.spec.drains.get(gpu, ()))
        return plan(snapshot)

    list(replay(small_trace("day-night", 7), FLEET, decide, Mode(released_agent=released_agent)))

    reported = {(True, True), (False, True), (True, False)}
    assert seen == {None} if released_agent else seen >= reported
