"""Enforcement, on real children of the test with simulated memory figures."""

import errno
import os
import time
from dataclasses import replace
from signal import SIGKILL, SIGTERM

import pytest

from reslice.agent.metering import meter, processes
from tests.agent.metering.host import cgroup_of, id_of, raw_pod
from tests.agent.metering.node import AT_ONCE, REPORT

KILLED = "GpuProcessKilled"


def fates(*children):
    return [child.fate() for child in children]


def kills(node):
    return node.metric("gpu_process_kills_total", "signal")


@pytest.fixture
def greedy(node):
    """Would be ended at the next look."""
    node.pod("a", 20, AT_ONCE)
    return node.process("a", 30)


def before_pinning(monkeypatch, meddle):
    def pin(process):
        meddle()
        return processes.pin(process)

    monkeypatch.setattr(meter, "pin", pin)


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_share_of_20_gib_that_uses_30_is_ended_after_its_grace_period(node, gpu):
    node.pod("greedy", 20, gpu=gpu)
    node.pod("bystander", 45, gpu=gpu)
    children = node.process("greedy", 30, gpu), node.process("bystander", 45, gpu)
    node.look()
    node.live(25)
    assert fates(*children) == [None, None]
    figures = f"Container main used up to 30720 MiB of GPU {gpu}, where its allowance is 20480 MiB."
    warning = f"{figures} SharingPolicy notebooks ends processes after 30 s."
    assert (node.told(), node.told(KILLED)) == ([("greedy", warning)], [])

    node.live(5)
    assert fates(*children) == [SIGTERM, None]
    node.live(60)  # NVML goes on listing it.
    assert node.told(KILLED) == [("greedy", f"{figures} Sent 1 SIGTERM to its largest processes.")]
    assert (len(node.events), kills(node)) == (2, {"SIGTERM": 1, "SIGKILL": 0})


@pytest.mark.parametrize(
    ("sizes", "ended"),
    [([11, 12], [12]), ([10, 10], []), ([3, 16, 15, 14, 2], [16, 15]), ([21, 22], [21, 22])],
)
def test_as_few_processes_end_as_bring_their_sum_under_the_allowance(node, sizes, ended):
    node.pod("a", 20, AT_ONCE)
    children = [(gib, node.process("a", gib)) for gib in sizes]
    node.live(30)
    assert [gib for gib, child in children if child.fate()] == ended


def test_larger_processes_of_others_are_left_alone(node):
    node.pods["a"] = raw_pod("a", "main", "sibling")
    node.allow("a", "main", 2, AT_ONCE)
    node.allow("a", "main", 9, AT_ONCE, gpu=1)
    node.pod("whole")
    others = [
        node.process("a", 9, container="sibling"),
        node.process("a", 9, gpu=1),
        node.process("whole", 9),
        node.process(None, 9, path="/system.slice/display.service"),
    ]
    culprit = node.process("a", 3)
    node.live(30)
    assert fates(culprit, *others) == [SIGTERM, None, None, None, None]


def test_a_process_that_ignores_sigterm_gets_sigkill_and_costs_no_other_its_life(node):
    node.pod("a", 15, AT_ONCE)
    stubborn, other = node.process("a", 11, stubborn=True), node.process("a", 10)
    node.look()
    node.resize(stubborn, 9)
    node.live(5)
    assert fates(stubborn, other) == [None, None]
    node.live(5)
    assert fates(stubborn, other) == [SIGKILL, None]
    node.live(10)
    assert "Sent 1 SIGTERM and 1 SIGKILL" in node.told(KILLED)[-1][1]
    assert kills(node) == {"SIGTERM": 1, "SIGKILL": 1}


def test_a_process_that_answers_sigterm_by_shrinking_enough_lives(node):
    node.pod("a", 15, AT_ONCE)
    child = node.process("a", 16, stubborn=True)
    node.look()
    node.resize(child, 15)
    node.live(60)
    assert (child.fate(), kills(node)) == (None, {"SIGTERM": 1, "SIGKILL": 0})


def test_a_process_above_its_allowance_on_two_gpus_is_signalled_once(node):
    node.pod("a", 1, AT_ONCE)
    node.allow("a", "main", 1, AT_ONCE, gpu=1)
    child = node.process("a", 2, stubborn=True)
    node.machine.start_process(node.uuids[1], pid=child.pid, memory_mib=2048)
    node.look()
    assert kills(node) == {"SIGTERM": 1, "SIGKILL": 0}


def dip(node, child):
    node.resize(child, 20)
    node.look()
    node.resize(child, 30)


def failed_reading(node, _):
    node.look({gpu: replace(r, error="NVML cannot read it") for gpu, r in node.read().items()})


def outage(node, _):
    node.skip(31)


def report_for_a_moment(node, _):
    allowances = node.allowances
    node.set_rule(REPORT)
    node.look()
    node.allowances = allowances


def restart(node, child):
    node.pods["a"]["status"]["containerStatuses"][0]["containerID"] = f"cri-o://{id_of('again')}"
    node.host.move(child, cgroup_of("a").replace(id_of("a"), id_of("again")))


@pytest.mark.parametrize("interrupt", [dip, failed_reading, outage, report_for_a_moment, restart])
def test_the_grace_period_begins_anew_after(node, interrupt):
    node.pod("a", 20)
    child = node.process("a", 30)
    node.live(30)
    interrupt(node, child)
    node.live(30)
    assert child.fate() is None
    node.live(5)
    assert child.fate() == SIGTERM


def test_an_old_reading_does_not_run_out_the_grace_period(node):
    node.pod("a", 20)
    child = node.process("a", 30)
    node.live(30)
    readings = node.read()
    node.skip(10)
    node.look(readings)
    assert child.fate() is None


@pytest.mark.parametrize("rule", [None, REPORT], ids=["no policy", "Report"])
def test_a_policy_that_stops_enforcing_spares_even_a_process_that_had_its_sigterm(node, rule):
    node.pod("a", 20, AT_ONCE)
    child = node.process("a", 30, stubborn=True)
    node.live(10)
    node.set_rule(rule)
    node.live(60)
    assert (child.fate(), kills(node)) == (None, {"SIGTERM": 1, "SIGKILL": 0})


def test_a_policy_that_changes_at_the_last_moment_spares_the_process(node, greedy, monkeypatch):
    def relent():
        node.set_rule(REPORT)
        node.note(readings)

    readings, in_thread = node.read(), meter.in_thread

    async def slowly(function):
        if function.func is processes.pin:
            relent()
        return await in_thread(function)

    monkeypatch.setattr(meter, "in_thread", slowly)
    node.look(readings)
    assert greedy.fate() is None


def test_a_stale_reading_blames_nobody(node, greedy):
    readings = node.read()
    node.skip(16)
    node.look(readings)
    assert (greedy.fate(), node.events) == (None, [])


def test_a_reading_that_goes_stale_while_proc_is_read_ends_nothing(node, greedy, monkeypatch):
    before_pinning(monkeypatch, lambda: node.skip(16))
    node.look()
    assert (greedy.fate(), len(node.told())) == (None, 1)


def test_a_start_time_is_never_too_early(host):
    before = time.monotonic()
    child = host.start(cgroup_of("a"))
    after = time.monotonic()
    assert before < processes.sight([child.pid])[child.pid].started_by < after


def test_the_heir_of_a_pid_is_not_blamed_for_an_earlier_reading(node):
    node.pod("a", 20, AT_ONCE)
    heir = node.process("a", 30)
    node.look({gpu: replace(r, begun_at=node.clock() - 15) for gpu, r in node.read().items()})
    assert (heir.fate(), node.events) == (None, [])
    node.look()
    assert heir.fate() == SIGTERM


@pytest.mark.parametrize("heir", ["in the same container", "in another"])
def test_a_pid_that_changes_hands_as_its_pidfd_is_opened_is_spared(node, greedy, monkeypatch, heir):
    younger, pidfd_open = node.host.start(cgroup_of("a")), os.pidfd_open

    def change_hands(pid):
        if heir == "in another":
            node.host.move(greedy, cgroup_of("b"))
        else:
            (node.host.proc / f"{younger.pid}/stat").rename(node.host.proc / f"{pid}/stat")
        return pidfd_open(pid)

    monkeypatch.setattr(os, "pidfd_open", change_hands)
    node.look()
    assert (greedy.fate(), len(node.told()), node.told(KILLED)) == (None, 1, [])


def test_a_process_that_ends_by_itself_at_the_last_moment_is_no_error(node, greedy, monkeypatch):
    before_pinning(monkeypatch, greedy.close)
    node.look()
    assert ["ends processes after" in message for _, message in node.told()] == [True]
    assert kills(node) == {"SIGTERM": 0, "SIGKILL": 0}


def test_a_kernel_without_pidfds_ends_nothing_and_the_event_says_so(node, greedy, monkeypatch):
    def unknown_call(_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "pidfd_open", unknown_call)
    node.live(30)
    ((_, message),) = node.told()
    assert message.endswith("Its processes cannot be ended: that needs Linux 5.3.")
    assert (greedy.fate(), node.told(KILLED)) == (None, [])


def test_an_agent_outside_the_hosts_pid_namespace_trusts_no_pid(node, greedy, caplog):
    (node.host.proc / "self/ns/pid").unlink()
    (node.host.proc / "self/ns/pid").symlink_to("pid:[4026532901]")
    node.live(30)
    assert (greedy.fate(), node.events) == (None, [])
    assert node.metric("gpu_unattributed_memory_bytes", "gpu")["0"] == 30 << 30
    assert caplog.text.count("not in the host's PID namespace") == 1


def test_a_container_cannot_pass_its_memory_off_as_anothers(node):
    node.pod("forger", 2, AT_ONCE)
    node.pod("victim", 20, AT_ONCE)
    path = cgroup_of("forger") + cgroup_of("victim").removeprefix("/../../..")
    forger, victim = node.process("forger", 3, path=path), node.process("victim", 19)
    node.look()
    assert fates(forger, victim) == [SIGTERM, None]


def test_an_mps_server_is_reported_but_nobody_is_ended_for_its_memory(node, tmp_path):
    (tmp_path / "nvidia-cuda-mps-server").symlink_to("/bin/cat")
    node.pod("a", 20, AT_ONCE)
    server = node.process("a", 30, program=tmp_path / "nvidia-cuda-mps-server")
    client = node.process("a", 5)
    node.live(30)
    assert fates(server, client) == [None, None]
    assert "An MPS server's memory is exempt" in node.told()[0][1]
    node.resize(client, 21)
    node.look()
    assert fates(server, client) == [None, SIGTERM]


def test_a_device_of_unknown_memory_has_no_allowance_to_exceed(node, greedy):
    node.allowances = [node.allowances[0]._replace(mib=0)]
    node.look()
    assert (greedy.fate(), node.events) == (None, [])


def test_a_pod_that_ends_with_its_process_is_still_told_why(node, greedy):
    node.look()
    del node.pods["a"]
    node.live(30)
    assert (greedy.fate(), len(node.told(KILLED))) == (SIGTERM, 1)
