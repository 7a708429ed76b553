"""For how long pods wait for a node."""

from reslice.model.pods import parse_pod
from reslice.planner.waits import Waits
from tests.planner.cluster import LARGE
from tests.support.builders import pod


def test_a_pod_that_was_deleted_or_bound_unseen_has_no_wait():
    waits = Waits()
    deleted, unseen, kept = (parse_pod(pod(name, LARGE)) for name in "abc")
    for waiting in deleted, unseen, kept:
        waits.note(waiting, is_live=True)
    waits.tidy(lambda: [unseen, kept])
    ended = [waits.note(parse_pod(pod(n, LARGE, nodeName="n")), is_live=n != "b") for n in "abc"]
    assert [wait is None for wait in ended] == [True, True, False]
