"""Plan IDs, `<since>-<serial>`: they also tell for how long an agent has owed an answer."""

import re

from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node

LATE_SECONDS = 10
"""After which other nodes are preferred."""
ANSWER_SECONDS = 30
SKEW_SECONDS = 10
"""How far another planner's clock may have been ahead."""
SWITCH_SECONDS = 75
"""For a minute, an agent may wait for the GPU's other clients to go."""

_PLAN_ID = re.compile(r"([0-9]{1,12})-([0-9]{1,12})")


def in_flight(node: Node) -> bool:
    return node.spec.plan is not None and node.spec.plan != node.status.plan


def is_switching(node: Node, gpu: int, now: float) -> bool:
    """Whether the agent has answered, and is still changing the GPU's MIG mode."""
    target, states = node.spec.layouts.get(gpu), node.status.states.get(gpu)
    if target is None or states is None or gpu in node.status.gpu_errors:
        return False
    since = _parse(node.spec.plan)[0]
    return (WHOLE in target) != (WHOLE in states) and -SKEW_SECONDS <= now - since < SWITCH_SECONDS


def asked_at(node: Node, now: float) -> int | None:
    """Since when the agent has owed an answer, if it does and the plan's ID can be believed."""
    if not in_flight(node):
        return None
    since = _parse(node.spec.plan)[0]
    return since if 0 < since <= now + SKEW_SECONDS else None


def next_plan_id(node: Node, now: float) -> str:
    since, serial = _parse(node.spec.plan)
    done_since, done_serial = _parse(node.status.plan)
    # Amending a plan must not restart the clock of an agent that has answered nothing.
    unanswered = asked_at(node, now) and since != done_since
    return f"{since if unanswered else int(now)}-{(max(serial, done_serial) + 1) % 10**12}"


def _parse(plan: str | None) -> tuple[int, int]:
    match = _PLAN_ID.fullmatch(plan or "")
    return (int(match[1]), int(match[2])) if match else (0, 0)
