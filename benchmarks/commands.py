"""How long `reslice --help` takes, and `reslice status` on a large cluster that is saved."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.saved import measure, save

HELP_TARGET = 0.3


def row(title, arguments, runs):
    """Returns the median CPU seconds."""
    command = ["-m", "reslice", *arguments]
    lines = subprocess.check_output([sys.executable, *command]).count(b"\n")
    samples = []
    for _ in range(runs):
        start = time.perf_counter()
        samples.append((*measure(*command), time.perf_counter() - start))
    cpu, mib, wall = map(statistics.median, zip(*samples, strict=True))
    print(f"| {title} | {cpu:.2f} s | {wall:.2f} s | {mib:.0f} MiB | {lines} |")
    return cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    nodes = parser.parse_args().nodes
    print("| Command | CPU | Elapsed | Peak memory | Lines |\n|---|--:|--:|--:|--:|")
    seconds = row("`--help`", ["--help"], 11)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cluster.json"
        with ProcessPoolExecutor(1) as pool:
            pool.submit(save, path, nodes, False).result()
        row(f"`status`, {nodes} nodes", ["status", "-f", path], 3)
        row(f"`status -o json`, {nodes} nodes", ["status", "-f", path, "-o", "json"], 3)
    if seconds > HELP_TARGET:
        raise SystemExit(f"--help takes over {HELP_TARGET} s")


if __name__ == "__main__":
    main()
