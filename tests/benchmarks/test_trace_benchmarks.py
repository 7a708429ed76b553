import json
from statistics import fmean

import pytest

from benchmarks import referee, traces
from benchmarks.workloads import SWING_SECONDS, WORKLOADS, generate, gpu_seconds
from reslice.model.profiles import compute_slices
from reslice.model.traces import Job, format_trace
from reslice.planning.replay.fleet import fleet_of


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_follows_its_seed_and_offers_the_stated_load(name):
    workload = WORKLOADS[name]
    jobs = generate(workload, seed=1)

    offered = workload.nodes * workload.gpus_per_node * jobs[-1].arrival_s
    assert gpu_seconds(jobs) / offered == pytest.approx(0.95, abs=0.001)
    assert jobs == generate(workload, seed=1) != generate(workload, seed=2)


def test_the_day_night_mix_swings_and_has_pods_with_two_slices():
    jobs = generate(WORKLOADS["day-night"], seed=1)
    sizes = {True: [], False: []}
    for job in jobs:
        sizes[0.25 < job.arrival_s / SWING_SECONDS % 1 < 0.75].append(compute_slices(job.profile))

    assert fmean(sizes[True]) > 1.25 * fmean(sizes[False])
    assert {job.slices for job in jobs} == {1, 2}


def test_the_referee_refuses_overlapping_pods():
    pods = {name: referee.Pod(name, 0, 10, "7g.80gb", 1) for name in "ab"}
    place = {"node": 0, "slices": [{"gpu": 0, "start": 0}]}
    records = [{"pod": "a", "start_s": 0, **place}, {"pod": "b", "start_s": 9, **place}]

    assert referee.judge(pods, records, 1, 1)["errors"] == ["b: overlaps a on node 0 GPU 0 at 9"]


@pytest.mark.parametrize("mode", traces.FIRST_FIT)
def test_first_fit_is_legal_and_takes_the_placement_that_the_planner_spares(mode):
    jobs = [Job("small", 0, 100, "1g.10gb"), Job("large", 1, 100, "4g.40gb")]
    fleet = fleet_of(1, 1, "H100-80GB")
    waits = [traces.judged(jobs, fleet, it)["wait_worst_profile_s"] for it in (mode, "dra")]
    assert waits == [99, 0]


def test_a_suite_is_scored_as_a_ratio_to_nos(tmp_path, capsys):
    # Whatever the jitter, the second pod waits about 100,000 s, and the mean is half of that.
    (tmp_path / "traces").mkdir()
    jobs = [Job(name, 0, 100_000, "7g.80gb") for name in "ab"]
    (tmp_path / "traces" / "tiny.csv").write_text(format_trace(jobs))
    cluster = {"nodes": 1, "gpus_per_node": 1, "gpu": "H100-80GB"}
    (tmp_path / "traces" / "clusters.json").write_text(json.dumps({"tiny": cluster}))
    nos = dict(zip(traces.MEASURES, (100_000, 200_000, 500_000), strict=True))
    (tmp_path / "baselines.json").write_text(json.dumps({"tiny": {"nos": nos}}))

    traces.main(["--suite", str(tmp_path)])

    assert "| Geometric mean | 0.500 | 0.250 | 0.100 |" in capsys.readouterr().out
