"""Lists the seeds on which this tree plans differently from a commit, and the first difference."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tools import ROOT

SHOWN = 5


def recorded(tree, seeds):
    """Each tree runs its own code, so the two may differ in every Python name."""
    command = [sys.executable, "-m", "tests.planning.reference.record", *map(str, seeds)]
    env = os.environ | {"PYTHONPATH": f"{tree}/operator", "PYTHONHASHSEED": "0"}
    return subprocess.check_output(command, cwd=tree, env=env, text=True).splitlines()


def first_difference(before, after):
    """Later plans follow from it."""
    old, new = next(pair for pair in zip(before, after, strict=True) if pair[0] != pair[1])
    for key in (key for key in old if old[key] != new[key]):
        yield f"  at {old['at']} s, {key}\n  - {old[key]}\n  + {new[key]}"


def main():
    parser = argparse.ArgumentParser("python -m tests.planning.reference", description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 3000), metavar=("FROM", "TO"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as other, ThreadPoolExecutor() as pool:
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        before, after = pool.map(recorded, (other, ROOT), [args.seeds] * 2)
    runs = zip(range(*args.seeds), before, after, strict=True)
    differing = [(seed, old, new) for seed, old, new in runs if old != new]
    for seed, old, new in differing[:SHOWN]:
        print(f"Seed {seed}:", *first_difference(json.loads(old), json.loads(new)), sep="\n")
    print(f"{len(differing)} of {len(after)} runs differ.", *(seed for seed, *_ in differing[:50]))
    return bool(differing)


sys.exit(main())
