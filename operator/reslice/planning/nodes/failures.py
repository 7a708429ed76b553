"""Which placements keep failing.

An agent's report of a failure ends with the spec that caused it, so the planner has to remember.
"""

from collections.abc import Mapping
from dataclasses import replace

from reslice.model.annotations import State, Step
from reslice.model.device_status import Undone, devices_of, undone
from reslice.model.nodes import Node
from reslice.planning.gpus.gpuinfo import NOTHING_FAILING, Failing
from reslice.planning.nodes.progress import in_flight
from reslice.planning.retries import FailingSpec, GpuFailures

CREATE_SECONDS = 3
"""By then the agent has tried three times."""
DESTROY_SECONDS = 10
"""Its second try needs a new placeholder, and the first one takes up to 8 s to go."""
UNEXPLAINED_SECONDS = 15
"""If it reports no failure, the agent may be rebuilding the layout after a reboot."""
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
    return attempt.since + (CREATE_SECONDS if attempt.left.step is Step.CREATE else DESTROY_SECONDS)


def is_ignored(node: Node, gpu: int, failures: GpuFailures) -> bool:
    """Whether asking again has not helped, or waiting, although the agent names no error."""
    attempt = failures.attempt
    if attempt is None or attempt.explained or gpu in node.status.gpu_errors:
        return False
    return failures.given_up or node.status.plan != attempt.answer


def _updated(node: Node, gpu: int, old: GpuFailures, now: float) -> GpuFailures:
    states = node.status.states.get(gpu)
    if states is None or node.status.error or node.status.other_plugin:
        return replace(old, attempt=None, given_up=False)
    made = frozenset(instance for instance, state in states.items() if state != State.INCOMPLETE)
    to_create, to_destroy = old.failing.to_create - made, old.failing.to_destroy & frozenset(states)
    attempt = _attempt(node, gpu, old.attempt, now)
    if attempt is None or now < lasting_from(attempt):
        return replace(old, failing=Failing(to_create, to_destroy), attempt=attempt, given_up=False)
    if attempt.left.step is Step.CREATE:
        failing = Failing(to_create | attempt.left.instances, to_destroy)
    else:
        failing = Failing(to_create, to_destroy | attempt.left.instances)
    # Renewed for a known failure, it would keep a pod on the cheapest after another was mended.
    until = old.until if failing == old.failing else now + REMEMBERED_SECONDS
    return replace(old, failing=failing, attempt=attempt, given_up=True, until=until)


def _attempt(node: Node, gpu: int, before: FailingSpec | None, now: float) -> FailingSpec | None:
    failing = devices_of(node, ()).failing(gpu)
    left, target = failing or _overdue(node, gpu), node.spec.layouts.get(gpu)
    if left is None or target is None:
        return None
    explained = failing is not None
    if before and (before.target, before.left, before.explained) == (target, left, explained):
        return before._replace(since=min(before.since, now))
    # Until the agent has answered, its report may be about an earlier spec.
    return None if in_flight(node) else FailingSpec(target, left, now, explained, node.status.plan)


def _overdue(node: Node, gpu: int) -> Undone | None:
    """Returns the step that the spec still needs, unless it creates what no pod waits for."""
    left = undone(node, gpu)
    if left is None or left.step is Step.DESTROY:
        return left
    slices = (piece for r in node.spec.reservations if not r.is_hold for piece in r.slices)
    return left if any(index == gpu and i in left.instances for index, i in slices) else None
