"""While an agent fails, the doctor blocks, and names the real cause."""

import asyncio
import json

import pytest

from reslice.cli.doctor import failing_pods, report
from reslice.cli.doctor.checks import examine
from reslice.kube.api import ApiError
from reslice.model.data import data_folder
from reslice.sandbox.deployment import objects_in
from tests.cli.doctor.neighbours import ago, ours
from tests.cli.doctor.test_checks import AGENT, HOOK, agents, facts, with_condition
from tests.support.builders import node, policy
from tests.support.dra_worlds import dra_node

ENDED = {"exitCode": 137, "reason": "OOMKilled", "startedAt": ago(200), "finishedAt": ago(20)}
BACKING_OFF = {
    "state": {"waiting": {"reason": "CrashLoopBackOff"}},
    "lastState": {"terminated": ENDED},
    "restartCount": 4,
}
RETRIED = BACKING_OFF | {"state": {"running": {"startedAt": ago(10)}}}
NO_IMAGE = {"state": {"waiting": {"reason": "ErrImagePull", "message": "no such tag"}}}
PROBE = 'Startup probe failed: Get "http://[fd00::4]:8080/healthz": connection refused'
NOT_YET = {"policies": [], "stored_policies": []}
ELSEWHERE = policy(nodeSelector={"matchLabels": {"pool": "a"}})


def only(code, known):
    (finding,) = (finding for finding in examine(known) if finding.code == code)
    return finding


def codes(known):
    return [f"{finding.severity} {finding.code}" for finding in examine(known)]


def newer(component="agent", **options):
    pod = ours(component, "n1", ready=False, **options)
    pod["metadata"]["name"] = "new"
    return pod


def unscheduled():
    pod = newer(age=60)
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    pod["spec"] = {"containers": [{}], "affinity": {"nodeAffinity": required}}
    refused = {"type": "PodScheduled", "status": "False", "message": "1 Too many pods."}
    return pod | {"status": {"phase": "Pending", "conditions": [refused]}}


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        (newer(), "not ready: it runs, but fails its probe."),
        (newer(**BACKING_OFF), "CrashLoopBackOff, and last ended with exit code 137 (OOMKilled)"),
        (newer(**RETRIED), "fails its probe, and container agent was restarted 4 times"),
        (newer(**NO_IMAGE), "cannot start: ErrImagePull: no such tag"),
        (unscheduled(), "not ready: 1 Too many pods."),
        (ours("agent", "n1", **RETRIED), "keeps ending: container agent was restarted 4 times"),
    ],
)
@pytest.mark.parametrize("policies", ["selected", "none", "dry run", "left out"])
def test_a_failing_agent_blocks_whatever_the_policies(pod, words, policies, capsys):
    known = {
        "selected": facts(pod),
        "none": facts(pod, **NOT_YET),
        "dry run": facts(pod, policy(dryRun=True)),
        "left out": facts(pod, ELSEWHERE),
    }[policies]

    report.show(known, examine(known), [])

    assert words in only("AgentDown", known).message
    assert "Nothing blocks" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "container",
    [
        RETRIED | {"restartCount": 1},
        RETRIED | {"state": {"running": {"startedAt": ago(400)}}},
        RETRIED | {"lastState": {"terminated": ENDED | {"startedAt": ago(86400)}}},
    ],
    ids=["once", "long ago", "after a long run"],
)
def test_a_restart_is_no_crash_loop(container):
    assert codes(facts(ours("agent", "n1", **container))) == []


@pytest.mark.parametrize(
    ("notes", "code"),
    [
        ({"status-error-0": "1g.10gb@0 is not offered: /dev/nvidia0 is missing"}, "GpuError"),
        ({"status-error": "no device can be given to a container: no hook"}, "AgentError"),
    ],
)
def test_devices_that_are_not_offered_block_also_before_a_policy(notes, code):
    finding = only(code, facts(node("n1", "", notes=notes), AGENT, **NOT_YET))

    assert finding.severity == "blocker"
    assert next(iter(notes.values())) in finding.message


def test_an_old_report_does_not_hide_a_crash():
    known = facts(node("n1", notes={"status-error": "no NVML"}), newer(**BACKING_OFF))

    assert only("AgentError", known).message.endswith("(OOMKilled). It last reported: no NVML.")


@pytest.mark.parametrize(
    "pod", [newer(age=45), newer(**BACKING_OFF), newer(age=45, **NO_IMAGE), unscheduled()]
)
def test_a_new_agent_that_stays_unready_beside_the_old_one_is_a_halted_rollout(pod):
    known = facts(AGENT, pod, **NOT_YET)

    finding = only("RolloutHalted", known)

    assert (finding.severity, finding.nodes) == ("blocker", ("n1",))
    assert finding.look[0].words[-1] == "new"


def test_an_old_agent_that_is_leaving_is_no_halted_rollout():
    old = newer(age=9000)
    old["metadata"]["deletionTimestamp"] = ago(-30)

    assert codes(facts(AGENT, old)) == []


def test_a_pod_that_cannot_be_created_is_named_with_the_refusal():
    events = {("DaemonSet", "reslice-agent"): "Error creating: exceeded quota"}
    installed = {"daemon_sets": agents(), "events": events}

    halted = only("RolloutHalted", facts(AGENT, outdated_agents={"reslice-agent": 1}, **installed))
    missing = only("AgentMissing", facts(**installed, **NOT_YET))

    for finding in halted, missing:
        assert (finding.severity, "exceeded quota" in finding.message) == ("blocker", True)
    assert codes(facts(AGENT, **installed)) == []


def test_a_planner_or_webhook_that_fails_is_found_although_the_other_works():
    hook = {"mutatingwebhookconfigurations": HOOK}
    late = newer("planner", age=45)

    assert codes(facts(late)) == ["blocker PodNotReady"]
    assert codes(facts(ours("planner", "n1", **RETRIED))) == ["blocker PodNotReady"]
    assert codes(facts(late, ours("planner", "n2"))) == ["warning PodNotReady"]
    assert codes(facts(newer("planner"), ours("planner", "n2"))) == []
    webhooks = newer("webhook", age=45), ours("webhook", "n2")
    assert codes(facts(*webhooks, objects=hook)) == ["warning PodNotReady"]


@pytest.mark.parametrize(
    "labels",
    [
        {"reslice.dev/agent": "false"},
        {"nvidia.com/gpu.workload.config": "vm-passthrough"},
        {"nvidia.com/gpu.workload.config": "vm-vgpu"},
    ],
)
def test_a_node_that_has_opted_out_needs_no_agent(labels):
    assert codes(facts(node("n1", labels=labels), daemon_sets=agents())) == ["note OptedOut"]


def test_a_node_that_the_daemon_set_leaves_out_is_told_which_label_it_lacks():
    template = agents()
    template["reslice-system", "reslice-agent"]["nodeSelector"] = {"pool": "a"}

    finding = only("AgentNotScheduled", facts(node("n1"), daemon_sets=template))

    assert finding.message.endswith("It wants: pool In a.")


def test_a_refused_placeholder_is_told_once_with_the_refusal():
    refused = node("n1", "", notes={"status-placeholder": "it may not have the label team"})
    known = facts(refused, AGENT, with_condition("Ready", "NodeProblem"))

    assert codes(known) == ["blocker PlaceholderRefused"]
    assert "may not have the label team. Exempt" in only("PlaceholderRefused", known).message


def test_a_policy_that_is_exempt_from_the_limit_on_shares_is_warned_once_it_exceeds_it():
    assert codes(facts(with_condition("ShareLimit", "Exceeded"))) == ["warning TooManyShares"]
    assert codes(facts(with_condition("ShareLimit", "Exempt"))) == []


class Server:
    """Answers for Events and logs. A log that it lacks is refused, and one of None hangs."""

    def __init__(self, events, logs):
        self.events, self.logs, self.asked = events, logs, []

    async def list(self, path, **query):
        self.asked.append(path)
        return self.events

    async def get_text(self, path):
        self.asked.append(path)
        run = "previous" if "previous=true" in path else "present"
        if run not in self.logs:
            raise ApiError(403, "forbidden")
        return self.logs[run] or await asyncio.Future()


def event(reason, message, age):
    about = {"kind": "Pod", "name": "new"}
    return {
        "involvedObject": about,
        "reason": reason,
        "message": message,
        "lastTimestamp": ago(age),
    }


EVENTS = [event("BackOff", "Back-off", 1), event("Unhealthy", PROBE, 5), event("Failed", "x", 99)]
CAUSE = "Not ready to take over: no libnvidia-ml.so.1 below /nowhere"


def with_events_and_logs(server, known):
    return asyncio.run(failing_pods.with_events_and_logs(server, known))


@pytest.mark.parametrize(
    "logs",
    [
        {"present": f"2027-01-01 10:00:00,1 WARNING {CAUSE}\n2027-01-01 10:00:01,1 INFO Waiting"},
        {"present": f"{json.dumps({'level': 'ERROR', 'message': CAUSE})}\n[]\n{{}}"},
        {"present": "2027-01-01 10:00:01,1 INFO Starting", "previous": f"Usage: x\nError: {CAUSE}"},
    ],
)
def test_the_cause_of_a_failed_probe_comes_from_the_log_and_the_events(logs):
    known = with_events_and_logs(Server(EVENTS, logs), facts(AGENT, newer(age=45)))

    message = only("RolloutHalted", known).message

    assert f"Pod new logged: {CAUSE}. An Event of pod new says: {PROBE}." in message


@pytest.mark.parametrize("logs", [{}, {"present": None}], ids=["forbidden", "silent"])
def test_a_log_that_cannot_be_read_costs_only_its_words(logs, monkeypatch):
    monkeypatch.setattr(failing_pods, "LOG_SECONDS", 0.05)

    known = with_events_and_logs(Server(EVENTS, logs), facts(newer()))

    assert codes(known) == ["blocker AgentDown"]
    assert only("AgentDown", known).message.endswith(f"{PROBE}.")


def test_few_logs_are_read_and_none_of_sound_pods():
    server = Server([], {"present": "Error: x"})

    with_events_and_logs(server, facts(AGENT))
    assert server.asked == []
    with_events_and_logs(server, facts(*(ours("agent", f"n{n}", ready=False) for n in range(100))))
    assert len(server.asked) == 2


def with_dra_agents():
    (daemon_set,) = objects_in(data_folder("manifests") / "dra/agent.yaml")
    plain = agents()
    plain["reslice-system", "reslice-agent"]["nodeSelector"] = {"reslice.dev/backend": "other"}
    return plain | {("reslice-system", "reslice-agent-dra"): daemon_set["spec"]["template"]["spec"]}


def test_a_dra_node_is_judged_by_the_daemon_set_for_dra():
    known = facts(dra_node("n1", ""), daemon_sets=with_dra_agents())
    (look,) = only("AgentMissing", known).look
    assert "reslice-agent-dra" in str(look)


@pytest.mark.parametrize(
    ("version", "is_verified", "expected"),
    [
        ("v1.36.1", True, []),
        ("v1.36.1", False, ["warning CdiUnverified"]),
        ("v1.34.3", True, ["note KubeletGateUnverified"]),
    ],
)
def test_what_a_dra_agent_cannot_find_out_is_called_unverified(version, is_verified, expected):
    served = dra_node("n1", "", status={"has_verified_cdi": is_verified})
    assert codes(facts(served, AGENT, daemon_sets=with_dra_agents(), version=version)) == expected


def test_the_label_for_dra_does_not_go_unheeded_in_silence():
    labelled = node("n1", "", labels={"reslice.dev/backend": "dra"})
    assert codes(facts(labelled, AGENT, daemon_sets=agents())) == ["warning DraNotInstalled"]
