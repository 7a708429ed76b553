"""CPU time and peak memory of `plan`, `explain` and `status -f` on saved clusters of many shapes.

The yardstick is `plan` on the shape `like`, run by another commit in the same run. At the full
size, no command may cost more than twice the yardstick, or twelve times its own cost at a tenth.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.shapes import SHAPES

ROOT = Path(__file__).parent.parent
COMMANDS = {"plan": ["plan", "-o", "json"], "explain": ["explain", "p0"], "status": ["status"]}
MOST_YARDSTICKS, MOST_GROWTH, MOST_MIB = 2, 12, 300


def write(shape, size, seed, path):
    items = SHAPES[shape](size, seed)
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))


def saved(shape, size, seed, folder):
    """The path of the shape's file, which is written if it is missing."""
    path = folder / f"{shape}-{size}-{seed}.json"
    if not path.exists():
        # A child's peak memory starts at its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write, shape, size, seed, path).result()
    return path


def checked_out(commit, folder):
    tree = folder / commit
    if not tree.exists():
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        tree.mkdir()
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


def measure(tree, arguments, runs=1):
    """The CPU seconds and peak MiB of the fastest run of `reslice ARGUMENTS` from that tree."""
    command = [sys.executable, "-m", "reslice", *map(str, arguments)]
    # An installed program has its bytecode.
    environment = os.environ | {"PYTHONPATH": str(tree / "operator"), "PYTHONDONTWRITEBYTECODE": ""}
    samples = []
    for _ in range(runs):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed")
        samples.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return min(samples)


def compare(options, folder):
    """Print the table, and return how many of its rows miss a target."""
    tree = checked_out(options.against, folder)
    like = saved("like", options.nodes, options.seed, folder)
    for unwarmed in (tree, ROOT):
        measure(unwarmed, ["plan", "-f", saved("like", 1, options.seed, folder)])
    yardstick, mib = measure(tree, [*COMMANDS["plan"], "-f", like], options.runs)
    print(f"Yardstick, at {options.against}: {yardstick:.2f} s, {mib:.0f} MiB.")
    print(f"`reslice --help`: {measure(ROOT, ['--help'], 3)[0]:.2f} s.\n")
    sizes = (options.nodes // 10, options.nodes)
    print(f"| Shape | Command | {sizes[0]} nodes | {sizes[1]} | Growth | Yardsticks | Memory | |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    misses = 0
    for shape in (name for name in SHAPES if any(fnmatch(name, p) for p in options.shapes)):
        paths = [saved(shape, size, options.seed, folder) for size in sizes]
        for command in options.commands:
            (small, _), (large, mib) = (
                measure(ROOT, [*COMMANDS[command], "-f", path], options.runs) for path in paths
            )
            growth, yardsticks = large / small, large / yardstick
            missed = growth > MOST_GROWTH or yardsticks > MOST_YARDSTICKS or mib > MOST_MIB
            misses += missed
            print(
                f"| `{shape}` | {command} | {small:.2f} s | {large:.2f} s | {growth:.1f} "
                f"| {yardsticks:.2f} | {mib:.0f} MiB | {'MISSED' if missed else ''} |",
                flush=True,
            )
    return misses


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:26}{shape.__doc__}" for name, shape in SHAPES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shapes", nargs="*", default=["*"], help="names, or patterns: 'absurd*'")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--nodes", type=int, default=2000, help="the full size")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=1, help="report the fastest of so many")
    parser.add_argument("--against", default="fd18ed5", help="the commit of the yardstick")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the files")
    options = parser.parse_args()
    if unknown := [p for p in options.shapes if not any(fnmatch(name, p) for name in SHAPES)]:
        parser.error(f"no such shape: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        if misses := compare(options, folder):
            raise SystemExit(f"{misses} rows miss a target")


if __name__ == "__main__":
    main()
