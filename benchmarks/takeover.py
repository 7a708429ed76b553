"""For how long no planner leads after its predecessor is killed, or stopped cleanly."""

import os
import random
import signal
import statistics
import time

from reslice.kube.lease import RENEW_SECONDS
from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane

RUNS = {signal.SIGKILL: 4, signal.SIGTERM: 6}


def start(plane, name, saying):
    process = deployment.planner(plane, name=name)
    await_line(process, saying)
    return process


def await_line(process, text):
    process.wait_until(lambda: text in process.log.read_text(), repr(text))


if __name__ == "__main__":
    with control_plane(kubernetes_binaries()) as plane:
        deployment.install(plane)
        leader, chance = start(plane, "first", "Leading as"), random.Random(0)
        for ending, runs in RUNS.items():
            gaps = []
            for run in range(runs):
                standby = start(plane, f"{ending.name}-{run}", "Standing by")
                time.sleep(chance.uniform(0, RENEW_SECONDS))
                began = time.monotonic()
                os.kill(leader.pid, ending)
                await_line(standby, "Leading as")
                gaps.append(time.monotonic() - began)
                leader.stop()
                leader = standby
            figures = f"median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f} s"
            print(f"takeover after {ending.name}, {runs} runs: {figures}")
        leader.stop()
