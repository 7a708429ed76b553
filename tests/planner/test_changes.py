"""What the log says of a new spec."""

import pytest

from reslice.model.annotations import Spec, decode_layout
from reslice.model.shares import Rule
from reslice.planner.apply import spec_changes

SMALL, LARGE = decode_layout("1g.10gb@0"), decode_layout("7g.80gb@0")
RULE = Rule(policy="notebooks", gpus=(0, 1), resource_name="nvidia.com/gpu.shared", replicas=4)


@pytest.mark.parametrize(
    ("before", "after", "lines"),
    [
        (Spec("1", {0: SMALL}, drains={0: SMALL}), Spec("2", {0: SMALL}, drains={0: SMALL}), []),
        (
            Spec(layouts={0: SMALL, 1: SMALL}),
            Spec(layouts={0: SMALL, 1: LARGE}),
            [({"gpu": 1, "reason": "Planned"}, "GPU 1: [7g.80gb@0]")],
        ),
        (
            Spec(drains={0: SMALL}),
            Spec(drains={1: SMALL}),
            [
                ({"gpu": 0, "reason": "Draining"}, "GPU 0: draining []"),
                ({"gpu": 1, "reason": "Draining"}, "GPU 1: draining [1g.10gb@0]"),
            ],
        ),
        (
            Spec(),
            Spec(sharing=(RULE,)),
            [({"reason": "Sharing"}, "shares: notebooks on GPUs [0, 1]")],
        ),
        (Spec(sharing=(RULE,)), Spec(), [({"reason": "Sharing"}, "shares: none")]),
    ],
    ids=["same", "layout", "drains", "shared", "unshared"],
)
def test_each_change_is_one_line(before, after, lines):
    assert list(spec_changes(before, after)) == lines
