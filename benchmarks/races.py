"""Failed admissions when pods race with a withdrawal, on real kubelets and the real scheduler."""

import argparse

from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane
from tests.support import races
from tests.support.track import AGENT_WON, FAST_TICK, POD_WON, USUAL_TICK, failures, run_races

TRIALS = {
    races.arrival: 40,
    races.late_volume: 10,
    races.holder_finishes: 10,
    races.holder_is_deleted: 10,
    races.holder_is_force_deleted: 12,
    races.holder_vanishes_at_the_mark: 20,
    races.stall_with_new_pod: 15,
    races.stall_with_retried_pod: 15,
    races.stall_after_placeholder: 6,
    races.queued_bind: 6,
}


def parse_options():
    names = [race.__name__ for race in TRIALS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=names, default=names)
    parser.add_argument("--trials", type=int, help="of each race (default: 6 to 40, by its cost)")
    parser.add_argument("--nodes", type=int, default=4, help="that race side by side")
    parser.add_argument("--tick", type=float, help="of the kubelet (default: 0.2 s; drains 10 s)")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def measure(plane, race, options):
    """One race at a time, or one's stalls would blunt another's timing. Returns what failed."""
    trials = options.trials or TRIALS[race]
    tick = options.tick or (USUAL_TICK if race in races.DRAINS else FAST_TICK)
    found = run_races(plane, {race: trials}, nodes=options.nodes, tick=tick, seed=options.seed)
    outcomes = found[race]
    failed = failures(outcomes)
    wins = f"the pod won {outcomes[POD_WON]}, the agent {outcomes[AGENT_WON]}"
    print(f"{race.__name__}: {sum(failed.values())} of {trials} failed; {wins}", flush=True)
    return list(failed)


if __name__ == "__main__":
    options = parse_options()
    with control_plane(kubernetes_binaries()) as plane:
        deployment.install(plane)
        chosen = [race for race in TRIALS if race.__name__ in options.races]
        failed = {text for race in chosen for text in measure(plane, race, options)}
    if failed:
        raise SystemExit("\n".join(sorted(failed)))
