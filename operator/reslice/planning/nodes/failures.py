"""Which placements keep failing, judged by comparing a GPU's spec with its status.

An agent's error ends with the spec that caused it, so the planner has to remember.
"""

from collections.abc import Mapping
from dataclasses import replace

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Layout
from reslice.model.nodes import Node
from reslice.planning.gpus.gpuinfo import NOTHING_FAILING, Failing
from reslice.planning.nodes.progress import in_flight
from reslice.planning.retries import FailingSpec, GpuFailures

CREATE_SECONDS = 3
"""By then the agent has tried three times."""
DESTROY_SECONDS = 10
"""Its second try needs a new placeholder, and the first one takes up to 8 s to go."""
UNEXPLAINED_SECONDS = 15
"""Without an error, the agent may be rebuilding the layout after a reboot."""
REMEMBERED_SECONDS = 600

Failures = Mapping[int, GpuFailures]
"""Of one node, by GPU."""

_NONE = GpuFailures()


def failures_now(node: Node, known: Failures, now: float) -> Failures:
    """What the previous plan knew, brought up to date."""
    updated = {
        gpu: _updated(node, gpu, known.get(gpu, _NONE), now)
        for gpu in sorted(known.keys() | node.spec.layouts.keys())
    }
    # Forgetting while the agent still tries would send keepReady round the same places for ever.
    is_trying = in_flight(node) or any(entry.attempt for entry in updated.values())
    return {
        gpu: entry
        for gpu, entry in updated.items()
        if entry.attempt or (entry.failing != NOTHING_FAILING and (is_trying or now < entry.until))
    }


def lasting_from(attempt: FailingSpec) -> float:
    if not attempt.explained:
        return attempt.since + UNEXPLAINED_SECONDS
    return attempt.since + (DESTROY_SECONDS if attempt.left.to_destroy else CREATE_SECONDS)


def is_ignored(node: Node, failures: GpuFailures) -> bool:
    """Whether asking again has not helped, or waiting, although the agent names no error."""
    attempt = failures.attempt
    if attempt is None or attempt.explained:
        return False
    return failures.given_up or node.status.plan != attempt.answer


def _updated(node: Node, gpu: int, old: GpuFailures, now: float) -> GpuFailures:
    states = node.status.states.get(gpu)
    if states is None or node.status.error or node.status.other_plugin:
        return replace(old, attempt=None, given_up=False)
    made = frozenset(instance for instance, state in states.items() if state != State.INCOMPLETE)
    to_create, to_destroy = (
        old.failing.to_create - made,
        old.failing.to_destroy.intersection(states),
    )
    attempt = _attempt(node, gpu, old, made, now)
    if attempt is None or now < lasting_from(attempt):
        return replace(old, failing=Failing(to_create, to_destroy), attempt=attempt, given_up=False)
    failing = Failing(to_create | attempt.left.to_create, to_destroy | attempt.left.to_destroy)
    # Renewed for a known failure, it would keep a pod on the cheapest after another was mended.
    until = old.until if failing == old.failing else now + REMEMBERED_SECONDS
    return replace(old, failing=failing, attempt=attempt, given_up=True, until=until)


def _attempt(
    node: Node, gpu: int, old: GpuFailures, made: Layout, now: float
) -> FailingSpec | None:
    states, target = node.status.states[gpu], node.spec.layouts.get(gpu)
    if target is None or WHOLE in target or WHOLE in states:
        return None
    doomed = frozenset(states) - target
    if any(states[instance] not in (State.FREE, State.INCOMPLETE) for instance in doomed):
        return None
    # Nothing is created until all that is doomed has gone.
    left = Failing(frozenset() if doomed else target - made, doomed)
    explained = gpu in node.status.gpu_errors
    if left == NOTHING_FAILING or not (
        explained or doomed or _is_awaited(node, gpu, left.to_create)
    ):
        return None
    before = old.attempt
    if before and (before.target, before.left, before.explained) == (target, left, explained):
        return before._replace(since=min(before.since, now))
    # Until the agent has answered, its error may be about an earlier spec.
    return None if in_flight(node) else FailingSpec(target, left, now, explained, node.status.plan)


def _is_awaited(node: Node, gpu: int, missing: Layout) -> bool:
    slices = (piece for r in node.spec.reservations if not r.is_hold for piece in r.slices)
    return any(piece.gpu == gpu and piece.instance in missing for piece in slices)
