"""Each mutant replaces one function on which a promise rests, and a named test must notice."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest

from reslice.model.annotations import State
from tests.promises import test_kills, test_settling, test_use, test_withdrawal
from tests.promises.hardware import CREATE


class Mutant(NamedTuple):
    function: str
    """Where it is defined, as `module:name` or `module:Class.name`."""
    replacement: Callable
    """Gets the real function, and then its arguments."""
    test: Callable[[], None]
    complaint: str
    """A pattern for the start of the assertion with which the test must fail."""


def returning(value):
    return lambda *_, **__: value


def taking_half_made_for_free(real, gpu, states, target):
    states = {i: State.FREE if state == State.INCOMPLETE else state for i, state in states.items()}
    return real(gpu, states, target)


def without_numbers(real, *arguments):
    notice = real(*arguments)
    return notice and notice._replace(message=re.sub(r"\d", "", notice.message))


def forgetting_the_last_status(real, cluster, node, status):
    return real(cluster, replace(node, annotations={}), status)


# Each name starts with the number of its promise in docs/failures.md.
MUTANTS = {
    "1: no last look for processes before a destroy": Mutant(
        "reslice.agent.hardware.nvml.card:_require_idle",
        returning(None),
        test_use.test_a_process_that_starts_during_the_withdrawal_is_seen_by_the_last_check,
        "nothing_in_use_is_destroyed: nvmlComputeInstanceDestroy hit",
    ),
    "1: a lost record is not restored from the kubelet's checkpoint": Mutant(
        "reslice.agent.state.usage:recovered",
        returning({}),
        partial(
            test_use.test_without_its_own_record_the_agent_learns_of_a_holder_from_the_kubelet,
            init=True,
            state=None,
        ),
        "assert '1g.6gb@0=free' == '1g.6gb@0=used'",
    ),
    "2: the placeholder need not get its devices": Mutant(
        "reslice.agent.deviceplugin.withdrawal:Withdrawals._placeholder_holds",
        returning(True),
        test_withdrawal.test_a_pod_that_is_placed_but_bound_only_later_keeps_its_slice,
        "no_pod_fails_or_lacks_its_device: .* failed admission",
    ),
    "2: a stopping agent does not tell the scheduler first": Mutant(
        "reslice.agent.deviceplugin.withdrawal:Withdrawals._let_last_pods_in",
        returning(None),
        test_withdrawal.test_a_stopping_agent_fails_no_pod_that_arrives_meanwhile,
        "no_pod_fails_or_lacks_its_device: .* failed admission",
    ),
    "3: a container does not wait for the last holder's process": Mutant(
        "reslice.agent.deviceplugin.plugin:LingeringProcesses.note_allocation",
        returning(None),
        test_use.test_a_pod_starts_only_once_the_process_of_its_force_deleted_forerunner_has_ended,
        "nothing_is_given_twice_or_advertised_falsely: .* started beside",
    ),
    "3: a slice that is held under another name is offered": Mutant(
        "reslice.agent.state.usage:Usage.held_unbeknown",
        returning(False),
        test_use.test_a_slice_that_a_pod_holds_under_another_name_is_offered_only_after_that_pod,
        r"assert not \{'MIG-.*\n.* = offered\(",
    ),
    "4: a half-made instance passes for a whole one": Mutant(
        "reslice.agent.changing.jobs:job_for",
        taking_half_made_for_free,
        partial(
            test_kills.test_a_half_made_instance_is_dealt_with_also_if_its_pod_has_gone, CREATE
        ),
        "everything_is_repaired: .* is half made",
    ),
    "5: a first spec leaves out the idle slices": Mutant(
        "reslice.planning.specs:_layouts",
        lambda real, *arguments: dict.fromkeys(real(*arguments), frozenset()),
        test_settling.test_installing_adopts_every_gpu_as_it_is,
        "installing_changes_no_gpu: installing caused",
    ),
    "6: an agent's time to answer never runs out": Mutant(
        "reslice.planning.nodes.progress:asked_at",
        lambda real, node, now: real(node, now) and int(now),
        test_settling.test_a_dead_node_holds_up_no_pod_that_fits_on_another,
        "no_node_holds_up_another: .* waits, but fits on n2",
    ),
    "7: an Event has no numbers": Mutant(
        "reslice.planner.notices:PodNotices.of",
        without_numbers,
        test_settling.test_a_pod_that_finds_no_room_is_told_why,
        r"every_waiting_pod_is_told_why: .* was last told: \w",
    ),
    "8: an unchanged status is written again": Mutant(
        "reslice.agent.cluster:Cluster.report",
        forgetting_the_last_status,
        test_settling.test_nothing_is_written_once_a_carve_is_over,
        "nothing_is_written: n1 agent wrote nodes",
    ),
}


def mutate(monkeypatch, mutant):
    """Replaces the function, also where it was imported. Returns a list for what it raises."""
    module, _, qualified = mutant.function.partition(":")
    holder, _, name = qualified.rpartition(".")
    real, errors = pkgutil.resolve_name(mutant.function), []

    def mutated(*arguments, **keywords):
        try:
            return mutant.replacement(real, *arguments, **keywords)
        except Exception as error:
            errors.append(error)
            raise

    async def awaited(*arguments, **keywords):
        result = mutated(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result

    modules = [each for key, each in sys.modules.items() if key.startswith("reslice.")]
    for owner in [pkgutil.resolve_name(f"{module}:{holder}")] if holder else modules:
        if vars(owner).get(name) is real:
            monkeypatch.setattr(
                owner, name, awaited if inspect.iscoroutinefunction(real) else mutated
            )
    return errors


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=list(MUTANTS))
def test_a_mutant_fails_the_test_that_passes_without_it(mutant, monkeypatch):
    mutant.test()
    errors = mutate(monkeypatch, mutant)

    with pytest.raises(AssertionError) as failure:
        mutant.test()

    # The planner outlives an exception, so a broken replacement could pass for a mutant.
    assert not errors
    # Not `match=`: it also searches the notes, which hold the world's whole trace.
    assert re.match(mutant.complaint, str(failure.value))
