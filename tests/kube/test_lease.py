"""Who leads, and until when they may write, in virtual time."""

import asyncio
import time

import pytest

from reslice.kube.api import ApiError
from reslice.kube.lease import LEASE_SECONDS, LEASES, RENEW_SECONDS, TERM_SECONDS, Lease, lease_age
from reslice.kube.timing import STALL_SECONDS, Liveness
from tests.kube.virtual import in_virtual_time
from tests.support.apiserver import ApiServer

PATH = f"{LEASES}/lease"


class Candidate:
    def __init__(self, server, name, identity=None):
        self.liveness = Liveness()
        self.lease = Lease(server.api(name), "lease", identity or name, self.liveness)
        self.terms = []
        self.task = asyncio.create_task(self.lease.run(lambda: self.terms.append(time.monotonic())))

    @property
    def leads(self):
        return self.lease.term() is not None


async def pair(server):
    first = Candidate(server, "a")
    await asyncio.sleep(0.7)
    second = Candidate(server, "b")
    await watch_over(5, first, second)
    assert (first.leads, second.leads) == (True, False)
    return first, second


async def watch_over(seconds, *candidates, stuck=None):
    for _ in range(int(seconds * 10)):
        await asyncio.sleep(0.1)
        assert sum(candidate.leads for candidate in candidates) <= 1
        for candidate in set(candidates) - {stuck}:
            candidate.liveness.beat()


@in_virtual_time
async def test_of_two_that_start_together_one_leads_for_good_and_the_other_writes_no_more():
    server = ApiServer()
    first, second = Candidate(server, "a"), Candidate(server, "b")
    await watch_over(300, first, second)
    loser = "b" if first.leads else "a"
    assert len(first.terms + second.terms) == 1
    assert [write.method for write in server.writes(loser)] in ([], ["POST"])


@in_virtual_time
async def test_a_killed_leader_is_replaced_within_20_s_whatever_its_clock_said():
    server = ApiServer()
    first, second = await pair(server)
    first.task.cancel()
    server.edit(PATH, {"spec": {"renewTime": "2999-01-01T00:00:00.000000Z"}})
    killed = time.monotonic()
    await watch_over(30, first, second)
    assert LEASE_SECONDS <= second.terms[0] - killed < 20


@in_virtual_time
async def test_a_released_lease_is_taken_at_once_and_a_standby_releases_nothing():
    server = ApiServer()
    first, second = await pair(server)
    await second.lease.release()
    assert server.writes("b") == []
    first.task.cancel()
    await first.lease.release()
    await asyncio.sleep(0.05)
    assert (first.leads, second.leads) == (False, True)


@in_virtual_time
async def test_a_restart_under_the_same_identity_leads_at_once():
    server = ApiServer()
    first, _ = await pair(server)
    first.task.cancel()
    again = Candidate(server, "again", identity="a")
    await asyncio.sleep(0.05)
    assert again.leads


@pytest.mark.parametrize("trouble", [500, 3600.0], ids=["refused", "frozen"])
@in_virtual_time
async def test_a_leader_that_is_cut_off_ends_its_requests_with_its_term(trouble):
    server = ApiServer()
    first, second = await pair(server)
    writing, renewed = first.lease.term(), server.writes("a")[-1].at
    server.meddle = lambda r: 3600.0 if r.path == "/things" else trouble if r.who == "a" else None
    for _ in range(2):
        with pytest.raises(ApiError):
            await writing.create("/things", {})
        assert time.monotonic() == pytest.approx(renewed + TERM_SECONDS, abs=0.01)
    assert [r.path for r in server.requests].count("/things") == 1
    await watch_over(10, first, second)
    assert second.leads


@in_virtual_time
async def test_one_frozen_renewal_does_not_cost_the_term():
    server = ApiServer()
    first, second = await pair(server)
    delays = [3600.0]
    server.meddle = lambda request: delays.pop() if delays and request.method == "PATCH" else None
    await watch_over(60, first, second)
    assert (delays, len(first.terms), second.terms) == ([], 1, [])


@in_virtual_time
async def test_what_was_decided_before_a_freeze_is_not_written_in_the_next_term():
    only = Candidate(ApiServer(), "a")
    await asyncio.sleep(1)
    writing = only.lease.term()
    asyncio.get_running_loop().now += 30
    await asyncio.sleep(1)
    assert only.leads
    with pytest.raises(ApiError, match="the term is over"):
        await writing.create("/things", {"metadata": {"name": "late"}})


@in_virtual_time
async def test_deleting_the_lease_makes_no_second_leader():
    server = ApiServer()
    first, second = await pair(server)
    server.meddle = lambda request: 500 if request.who == "a" else None
    server.delete("leases", "lease")
    await watch_over(20, first, second)
    assert second.leads


@in_virtual_time
async def test_a_leader_that_finds_another_holder_stops_at_once():
    server = ApiServer()
    first, _ = await pair(server)
    writing = first.lease.term()
    server.edit(PATH, {"spec": {"holderIdentity": "someone"}})
    await asyncio.sleep(0.05)
    with pytest.raises(ApiError, match="the term is over"):
        await writing.create("/things", {"metadata": {"name": "late"}})


@in_virtual_time
async def test_a_leader_whose_loop_is_stuck_gives_way():
    first, second = await pair(ApiServer())
    await watch_over(STALL_SECONDS + LEASE_SECONDS + 2 * RENEW_SECONDS, first, second, stuck=first)
    assert second.leads


@pytest.mark.parametrize(
    ("writes", "spec", "age"),
    [
        (["00:10", "00:40"], {"renewTime": "2999-01-01T00:00:00.000000Z"}, 20),
        ([], {"renewTime": "1970-01-01T00:00:30.000000Z"}, 30),
        ([], {}, None),
    ],
)
def test_a_leases_age_is_by_the_api_servers_dates_where_it_has_any(writes, spec, age):
    managed = [{"time": f"1970-01-01T00:{at}Z"} for at in writes]
    assert lease_age({"metadata": {"managedFields": managed}, "spec": spec}, 60) == age


@in_virtual_time
async def test_a_missing_right_is_explained(caplog):
    server = ApiServer()
    server.meddle = lambda _: 403
    only = Candidate(server, "a")
    await asyncio.sleep(1)
    assert not only.leads
    assert "Lease reslice-system/lease: refused; nothing is planned without it" in caplog.text
