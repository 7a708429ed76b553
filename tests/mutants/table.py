"""The safety steps in the TOML files here: how to remove each, and which test must notice."""

import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SOURCE = "operator/reslice"


class Mutant(NamedTuple):
    step: str
    file: str
    old: str
    new: str
    test: str

    def edited_source(self):
        source = (ROOT / SOURCE / self.file).read_text()
        if (count := source.count(self.old)) != 1:
            raise ValueError(f"{self.step}: {self.file} has {self.old!r} {count} times, not once")
        return source.replace(self.old, self.new)


def mutants():
    return [
        Mutant(step, **fields)
        for path in sorted(Path(__file__).parent.glob("*.toml"))
        for step, fields in tomllib.loads(path.read_text()).items()
    ]
