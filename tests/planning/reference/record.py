"""Prints each plan of some seeds as a line of JSON, in terms that users see."""

import json
import sys

from reslice.model.annotations import spec_patch
from tests.planning.reference.runs import Run
from tests.support.builders import START, placed


def record(snapshot, decided):
    stored = {node.name: node.annotations for node in snapshot.nodes}
    return {
        "at": snapshot.now - START,
        "annotations": {name: spec_patch(stored[name], it) for name, it in decided.specs.items()},
        "placed": placed(decided),
        "evicted": {
            it.pod.name: [victim.pod.name for victim in it.remaining]
            for it in decided.evictions
            if it.due
        },
        "released": {it.pod.name: it.node for it in decided.releases},
        "waiting": {it.pod.name: f"{it.reason}: {it.message}" for it in decided.waiting},
        "problems": {name: problems for name, problems in decided.problems.items() if problems},
        "review": decided.review_at and decided.review_at - START,
    }


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(json.dumps([record(*each) for each in Run(seed).plans()], sort_keys=True))
