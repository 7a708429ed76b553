"""Plan IDs, `<since>-<serial>`: they also tell for how long an agent has owed an answer."""

import re

from reslice.model.nodes import Node

ANSWER_SECONDS = 30

_PLAN_ID = re.compile(r"([0-9]{1,12})-([0-9]{1,12})")


def in_flight(node: Node) -> bool:
    return node.spec.plan is not None and node.spec.plan != node.status.plan


def answer_due(node: Node) -> int | None:
    """When a node that is working on a plan counts as silent."""
    since = _parse(node.spec.plan)[0]
    return since + ANSWER_SECONDS if in_flight(node) and since else None


def next_plan_id(node: Node, now: float) -> str:
    since, serial = _parse(node.spec.plan)
    done_since, done_serial = _parse(node.status.plan)
    # Amending a plan must not restart the clock of an agent that has answered nothing.
    unanswered = in_flight(node) and since and since != done_since
    return f"{since if unanswered else int(now)}-{max(serial, done_serial) + 1}"


def _parse(plan: str | None) -> tuple[int, int]:
    match = _PLAN_ID.fullmatch(plan or "")
    return (int(match[1]), int(match[2])) if match else (0, 0)
