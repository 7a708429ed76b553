"""python -m tests.mutants [WORD]...: remove each safety step in a copy, and run its test."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.mutants.table import ROOT, SOURCE, mutants

COPIED = "operator", "tests", "geometries", "crds", "manifests"


def run_tests(test_ids, edits):
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name in COPIED:
            shutil.copytree(ROOT / name, copy / name)
        for file, source in edits.items():
            (copy / SOURCE / file).write_text(source)
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-qx", "--tb=no", *test_ids],
            cwd=copy,
            env=os.environ | {"PYTHONPATH": str(copy / "operator"), "COLUMNS": "400"},
            capture_output=True,
            text=True,
        )


def verdict(result):
    """With the cause, which shows a test that failed only because the edit was bad."""
    if result.returncode == pytest.ExitCode.OK:
        return "SURVIVED", ""
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    if not failures:
        return "BROKEN", result.stdout + result.stderr
    return "caught", failures[0].partition(" - ")[2][:120]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*", help="only steps with one of these in name or file")
    words = parser.parse_args().words or [""]
    chosen = [m for m in mutants() if any(word in f"{m.step} {m.file}" for word in words)]
    if not chosen:
        parser.error("no safety step matches")
    unedited = run_tests(sorted({mutant.test for mutant in chosen}), {})
    if unedited.returncode:
        sys.exit(f"The tests fail without any edit:\n{unedited.stdout}{unedited.stderr}")
    caught = 0
    for mutant in chosen:
        word, cause = verdict(run_tests([mutant.test], {mutant.file: mutant.edited_source()}))
        print(f"{word:9} {mutant.file}: {mutant.step}\n{'':9} {cause}", flush=True)
        caught += word == "caught"
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main()
