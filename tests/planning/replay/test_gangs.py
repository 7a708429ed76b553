"""Gangs in a trace."""

import pytest

from reslice.model.traces import Job, format_trace, parse_trace
from reslice.planning.replay.baselines import replay_static
from reslice.planning.replay.fleet import fleet_of, static_layouts
from reslice.planning.replay.objects import ORDERED, UNORDERED, Mode
from reslice.planning.replay.timeline import replay
from tests.cli.saved import as_json

FLEET = fleet_of(1, 2, "H100-80GB")
GANG = [Job(f"g{at}", 1, 600, "3g.40gb", gang="g") for at in range(4)]
JOBS = [Job("busy", 0, 100, "7g.80gb"), *GANG]


def starts(replayed):
    return {start.job.name: start.start_s for start in replayed}


@pytest.mark.parametrize("mode", [UNORDERED, ORDERED])
def test_a_gang_starts_at_once_as_soon_as_all_of_it_fits(mode):
    assert starts(replay(JOBS, FLEET, mode=mode)) == {"busy": 0} | {job.name: 100 for job in GANG}


def test_so_does_one_that_only_the_scheduler_knows_if_later():
    began = starts(replay(JOBS, FLEET, mode=Mode(hides_gangs=True)))

    assert len({began[job.name] for job in GANG}) == 1


@pytest.mark.parametrize("profiles", [("4g.40gb", "7g.80gb"), ("7g.80gb", "4g.40gb")])
@pytest.mark.parametrize("later", [20, 130, 520])
def test_two_such_gangs_that_each_need_every_gpu_both_run(profiles, later):
    jobs = [
        Job(f"{profile[:2]}-{at}", arrival, 600, profile, gang=profile)
        for profile, arrival in zip(profiles, (0, later), strict=True)
        for at in range(8)
    ]
    busy = [Job(f"busy-{at}", 0, 1000, "7g.80gb") for at in range(3)]

    began = starts(replay(busy + jobs, fleet_of(2, 4, "H100-80GB"), mode=Mode(hides_gangs=True)))

    assert len(began) == len(busy + jobs)


def test_it_waits_for_its_last_pod_and_never_runs_without_one():
    layouts = static_layouts(["3g.40gb:2"], FLEET)
    late, unfit = GANG[0]._replace(arrival_s=50), GANG[0]._replace(profile="7g.80gb")

    assert set(starts(replay_static([late, *GANG[1:]], FLEET, layouts)).values()) == {50}
    assert starts(replay_static([unfit, *GANG[1:]], FLEET, layouts)) == {}


def test_simulate_reads_the_column_and_names_a_gang_that_never_ran(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text(format_trace(JOBS))
    assert list(parse_trace(trace.read_bytes(), FLEET.grid.by_name).jobs) == JOBS

    report = as_json("simulate", trace, "--nodes=1", "--gpus-per-node=2", "--model=H100-80GB")

    assert (report["reslice"]["unstarted"], report["whole_gpus"]["unstarted"]) == (0, 4)
    assert "Whole GPUs: 1 gang never ran (g)." in report["notes"]


def hidden_gang(name, profile, size, arrival):
    return [Job(f"{name}-{at}", arrival, 600, profile, gang=name) for at in range(size)]


def test_unknown_gangs_that_have_waited_for_hours_run_within_minutes_of_having_room():
    busy = [Job(f"busy-{at}", 0, 50_000, "7g.80gb") for at in range(3)]
    busy += [Job(f"brief-{at}", 2000 * (at // 5), 100, "1g.10gb", 7) for at in range(5, 125)]
    sizes = {"7g.80gb": 8, "4g.40gb": 8, "3g.40gb": 16, "2g.20gb": 16}
    jobs = [
        job for at, it in enumerate(sizes) for job in hidden_gang(it[:2], it, sizes[it], at + 1)
    ]

    began = starts(replay(busy + jobs, fleet_of(2, 4, "H100-80GB"), mode=Mode(hides_gangs=True)))

    assert len(began) == len(busy + jobs)
    assert max(began.values()) < 50_000 + len(sizes) * (600 + 2 * 320)


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_unknown_gang_runs_behind_one_that_can_never_fit(nodes):
    behind = hidden_gang("b", "4g.40gb", 4, 900)
    busy = [Job(f"busy-{at}", 0, 3000, "7g.80gb") for at in range(2)]
    jobs = [*busy, *hidden_gang("a", "7g.80gb", 5, 10), *behind]

    began = starts(
        replay(jobs, fleet_of(nodes, 4 // nodes, "H100-80GB"), mode=Mode(hides_gangs=True))
    )

    assert began.keys() == {job.name for job in busy + behind}
