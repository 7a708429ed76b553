"""The webhook behind the real API server, under its shipped account. No planner runs."""

import base64
import json
import os
import re
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml

from reslice.kube.gating import pinned
from reslice.kube.lease import LEASES
from reslice.model.assignments import Assignment
from reslice.model.constraints import REQUIRED
from reslice.model.names import ASSIGNMENT_ANNOTATION, GATE, NAMESPACE, PLANNER_LEASE
from reslice.model.pods import parse_pod
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError, Client
from reslice.sandbox.controlplane import HOST, reserve_port
from reslice.sandbox.processes import wait_until
from reslice.webhook.certificates import issued
from reslice.webhook.tls import CONFIGURATION, CONFIGURATIONS, SECRET, SECRETS
from tests.cli.saved import run
from tests.support import builders
from tests.support.admitting import A100_80, CORES, COUNT, MEMORY, V_CORES, V_COUNT, V_MEMORY
from tests.support.kubectl import kubectl
from tests.support.stage import Webhook, stage_on

pytestmark = pytest.mark.cluster

SLICE = "nvidia.com/mig-1g.10gb"
KUEUE = {"name": "kueue.x-k8s.io/admission"}
OURS = {"name": GATE}
LEASE = f"{LEASES}/{PLANNER_LEASE}"
REGISTRATION = f"{CONFIGURATIONS}/{CONFIGURATION}"
YEAR = timedelta(days=365)


@contextmanager
def staged(plane):
    """A Node that says it has an empty A100, and a policy for it."""
    deployment.install(plane)
    with suppress(ApiError):
        plane.client.delete(LEASE)
    with stage_on(plane) as stage:
        node = builders.node(stage.namespace, "", model=A100_80)
        del node["metadata"]["uid"]
        plane.client.post("/api/v1/nodes", node)
        stage.stack.callback(plane.remove_node, stage.namespace)
        stage.policy()
        yield stage


@pytest.fixture
def stage(plane):
    with staged(plane) as stage:
        yield stage


def gates(pod):
    return pod["spec"].get("schedulingGates", [])


def calls(plane, metric="request_total"):
    pattern = rf'^apiserver_admission_webhook_{metric}{{.*name="pods.reslice.dev".*}} (\d+)$'
    return sum(map(int, re.findall(pattern, plane.client.get("/metrics"), re.MULTILINE)))


def bundle(plane):
    entries = plane.client.get(REGISTRATION)["webhooks"]
    (text,) = {entry["clientConfig"].get("caBundle", "") for entry in entries}
    return base64.b64decode(text)


def serves(webhook, authority):
    host, _, port = webhook.address.rpartition(":")
    context = ssl.create_default_context(cadata=authority.decode())
    with socket.create_connection((host, port)) as plain, suppress(ssl.SSLCertVerificationError):
        context.wrap_socket(plain, server_hostname=host).close()
        return True
    return False


def encoded(data):
    return base64.b64encode(data).decode()


class TestOneRunningWebhook:
    @pytest.fixture(scope="class")
    @classmethod
    def stage(cls, plane):
        with staged(plane) as stage:
            stage.start_webhook()
            yield stage

    @pytest.fixture(scope="class")
    @classmethod
    def account(cls, stage):
        def client(name):
            path = stage.plane.root / f"as-{name}.kubeconfig"
            return Client(stage.client.kubeconfig_for(NAMESPACE, f"reslice-{name}", path))

        return client

    def test_memory_becomes_a_slice_or_a_refusal(self, stage):
        small, medium = (parse_pod(stage.request(f"g{n}", {MEMORY: f"{n}Gi"})) for n in (8, 10))

        assert (small.slices, medium.slices) == ({"1g.10gb": 1}, {"1g.20gb": 1})
        assert (small.has_our_gate, small.memory_request.containers[0].memory_mib) == (True, 8192)
        with pytest.raises(ApiError, match=r"422 .*largest on offer to this pod is 80640 MiB"):
            stage.request("large", {MEMORY: "100Gi"})

    @pytest.mark.parametrize(
        ("limits", "mib"),
        [
            ({MEMORY: "1.1Gi", COUNT: 1}, 1127),
            ({MEMORY: "0.5Gi", CORES: 1.0, COUNT: "+2"}, 512),
            ({MEMORY: 2e9}, 1908),
            ({MEMORY: " 2Gi "}, 2048),
            ({V_MEMORY: 3000, V_COUNT: 1}, 3000),
        ],
        ids=str,
    )
    def test_the_api_servers_spelling_of_what_people_type_is_read(self, stage, limits, mib):
        body = stage.pod_asking("typed", limits)
        pod = parse_pod(stage.client.post(stage.pods_path, body, dryRun="All"))
        assert (pod.memory_request.containers[0].memory_mib, pod.requests.keys()) == (
            mib,
            {SLICE, "pods"},
        )

    def test_only_pods_that_concern_it_are_sent(self, stage):
        def sent(path, limits, **spec):
            before = calls(stage.plane)
            stage.client.post(path, stage.pod_asking("sent", limits, **spec), dryRun="All")
            return calls(stage.plane) > before

        stage.plane.create_namespace("kube-system")
        assert sent(stage.pods_path, {SLICE: 1})
        assert sent(stage.pods_path, {}, initContainers=[stage.container("init", "1g.10gb")])
        assert sent(stage.pods_path, {"example.com/any-name": 1})
        assert not sent(stage.pods_path, {"cpu": 1, "memory": "1Gi"})
        assert not sent(stage.pods_path, {V_COUNT: 1}, schedulerName="volcano")
        for namespace in ("kube-system", NAMESPACE):
            assert not sent(f"/api/v1/namespaces/{namespace}/pods", {SLICE: 1})
        stage.request("edited", {MEMORY: "1Gi"})
        before = calls(stage.plane)
        stage.client.patch(f"{stage.pods_path}/edited", {"metadata": {"labels": {"a": "b"}}})
        assert calls(stage.plane) == before

    def test_a_dry_run_writes_nothing(self, stage):
        others = "nodes|configmaps|secrets|mutatingwebhookconfigurations"
        stored = stage.client.get(stage.pods_path)["items"]
        before = stage.writes(others)

        stage.await_admission({MEMORY: "1Gi"}, SLICE)

        assert stage.writes(others) == before
        assert len(stage.client.get(stage.pods_path)["items"]) == len(stored)

    @pytest.mark.parametrize("how", ["--server-side=false", "--server-side=true"])
    def test_a_manifest_can_be_applied_again(self, stage, how):
        name = f"applied-{how.rpartition('=')[2]}"
        text = yaml.safe_dump(stage.pod_asking(name, {MEMORY: "8Gi"}))
        for _ in range(2):
            kubectl(stage.plane, "apply", how, "-n", stage.namespace, "-f-", stdin=text)
        assert parse_pod(stage.pod(name)).requests.keys() == {SLICE, "pods"}

    @pytest.mark.parametrize(
        ("more", "limits"),
        [([], {MEMORY: "8Gi"}), ([{}], {MEMORY: "8Gi"}), ([], {SLICE: 1})],
        ids=["plain", "empty-term", "safeguard"],
    )
    def test_a_pod_with_an_affinity_can_be_pinned_and_applied_again(
        self, stage, account, more, limits
    ):
        terms = [{"matchExpressions": [{"key": "pool", "operator": "DoesNotExist"}]}, *more]
        affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
        name = f"pinned-{len(more)}-{int(SLICE in limits)}"
        body = stage.pod_asking(name, limits, affinity=affinity, schedulerName="other")
        text = yaml.safe_dump(body)
        kubectl(stage.plane, "apply", "-n", stage.namespace, "-f-", stdin=text)
        record = {ASSIGNMENT_ANNOTATION: Assignment(node="n1", devices=()).model_dump_json()}
        spec = pinned(stage.pod(name)["spec"], "n1")
        patch = {"metadata": {"annotations": record}, "spec": spec | {"schedulingGates": None}}
        account("planner").patch(f"{stage.pods_path}/{name}", patch)

        kubectl(stage.plane, "apply", "-n", stage.namespace, "-f-", stdin=text)

        assert stage.pod(name)["spec"]["affinity"] == spec["affinity"]

    def test_a_default_of_a_limit_range_does_not_replace_the_request(self, stage):
        stage.plane.create_namespace(namespace := f"{stage.namespace}-ranged")
        path, limits = f"/api/v1/namespaces/{namespace}", {V_MEMORY: "1000", V_CORES: "10"}
        spec = {"limits": [{"type": "Container", "default": limits}]}
        stage.client.post(f"{path}/limitranges", {"metadata": {"name": "gpu"}, "spec": spec})

        def ask():
            body = stage.pod_asking("ranged", {V_MEMORY: 30000})
            return parse_pod(
                stage.client.post(f"{path}/pods", body, dryRun="All")
            ).memory_request.containers[0]

        wait_until(lambda: ask().cores == 10, "the LimitRange to take effect")
        assert ask().memory_mib == 30000

    def test_new_policies_and_tables_take_effect(self, stage):
        stage.policy(ordered=True)
        stage.await_admission({SLICE: 1})
        stage.table(f"- {{models: [{A100_80}], allowedGeometries: [{{2g.20gb: 3}}]}}")
        stage.await_admission({MEMORY: "1Gi"}, "nvidia.com/mig-2g.20gb")
        stage.table("- broken")
        wait_until(lambda: "last good table" in stage.webhook.log.read_text(), "a complaint")
        stage.await_admission({MEMORY: "1Gi"}, "nvidia.com/mig-2g.20gb")
        stage.table(None)
        stage.policy()
        stage.await_admission({MEMORY: "1Gi"}, SLICE)
        stage.await_admission({SLICE: 1}, gated=False)

    def test_only_the_planner_changes_the_annotations(self, stage, account):
        stage.request("noted", {MEMORY: "1Gi"})
        path = f"{stage.pods_path}/noted"
        assigning = {"metadata": {"annotations": {ASSIGNMENT_ANNOTATION: "{}"}}}

        def is_refused(where, patch):
            try:
                stage.client.patch(where, patch, dryRun="All")
            except ApiError as error:
                return "only the planner" in error.message

        wait_until(lambda: is_refused(path, assigning), "the policy to take effect")
        assert is_refused(f"{path}/status", assigning)
        assert is_refused(path, {"metadata": {"annotations": None}})
        stage.client.patch(path, {"metadata": {"annotations": {"mine": "1"}}})
        account("planner").patch(path, assigning)

    def test_its_account_can_only_remove_our_gate_and_set_the_bundle(self, stage, account):
        stage.request("confined", {MEMORY: "1Gi"}, schedulingGates=[KUEUE])
        webhook, path = account("webhook"), f"{stage.pods_path}/confined"
        entry, retry = stage.client.get(REGISTRATION)["webhooks"]
        released = {"spec": {"schedulingGates": [KUEUE]}}

        def is_refused(where, patch):
            try:
                webhook.patch(where, patch, dryRun="All")
            except ApiError as error:
                return "the webhook may" in error.message

        wider = entry | {"matchConditions": []}
        wait_until(lambda: is_refused(REGISTRATION, {"webhooks": [wider, retry]}), "the policies")
        moved = entry | {"clientConfig": {"url": f"https://{stage.webhook.address}/other"}}
        assert is_refused(REGISTRATION, {"webhooks": [moved, retry]})
        assert is_refused(REGISTRATION, {"webhooks": [entry, retry | {"matchConditions": []}]})
        assert is_refused(REGISTRATION, {"webhooks": [entry, moved | {"name": retry["name"]}]})
        assert is_refused(REGISTRATION, {"webhooks": [entry]})
        third = entry | {"name": "b.reslice.dev"}
        assert is_refused(REGISTRATION, {"webhooks": [entry, retry, third]})
        assert is_refused(path, {"spec": {"schedulingGates": None}})
        assert is_refused(path, released | {"metadata": {"labels": {"a": "b"}}})
        assert is_refused(path, {"spec": released["spec"] | {"nodeSelector": {"a": "b"}}})
        assert is_refused(path, released | {"metadata": {"annotations": {"a": "b"}}})
        # As OpenShift's admission makes of that patch.
        webhook.patch(
            path, released | {"metadata": {"annotations": {"openshift.io/scc": "anyuid"}}}
        )
        with pytest.raises(ApiError, match="403"):
            webhook.get(SECRETS)

    def test_the_bundle_comes_back_and_so_does_an_emptied_secret(self, stage):
        before = bundle(stage.plane)
        deployment.install_webhook(stage.plane, stage.webhook.address)
        assert bundle(stage.plane) == before

        entries = stage.client.get(REGISTRATION)["webhooks"]
        for entry in entries:
            del entry["clientConfig"]["caBundle"]
        stage.client.patch(REGISTRATION, {"webhooks": entries})
        wait_until(lambda: bundle(stage.plane) == before, "the bundle to come back")

        stage.client.patch(f"{SECRETS}/{SECRET}", {"data": None})
        wait_until(lambda: bundle(stage.plane) != before, "a new bundle")
        stage.await_admission({MEMORY: "1Gi"}, SLICE)


def test_a_pod_is_translated_although_a_replica_dies_in_the_middle_of_its_call(stage):
    webhook = stage.webhook = Webhook(stage)
    webhook.start()
    stage.await_admission({MEMORY: "1Gi"}, SLICE)
    doomed, failed = webhook.processes.pop(), calls(stage.plane, "fail_open_count")
    webhook.start(wait=False)
    wait_until(lambda: webhook.log.read_text().count("Listening") == 2, "the second replica")

    def has_unread_request():
        """The API server still has its connection to the first replica."""
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        port = f":{int(webhook.address.rpartition(':')[2]):04X}"
        return any(row[1].endswith(port) and int(row[4].partition(":")[2], 16) for row in rows)

    os.kill(doomed.pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        created = pool.submit(stage.request, "caught", {MEMORY: "1Gi"})
        wait_until(has_unread_request, "the call to arrive")
        # A dying process closes its connections before its listener, which could take the second
        # call too. The API server therefore learns of the death only when it is complete.
        with stage.plane.api_server.process.stalled():
            doomed.stop()

    assert parse_pod(created.result()).slices == {"1g.10gb": 1}
    assert calls(stage.plane, "fail_open_count") == failed + 1


def test_two_replicas_agree_on_one_certificate_and_rotate_it_with_no_failed_call(stage):
    webhook = stage.webhook = Webhook(stage)
    for _ in range(2):
        webhook.start(wait=False)
    wait_until(lambda: webhook.log.read_text().count("Listening") == 2, "both replicas")
    stage.await_admission({MEMORY: "1Gi"}, SLICE)
    first = bundle(stage.plane)
    assert len(stage.client.get(f"{SECRETS}/{SECRET}")["data"]) == 1
    assert all(serves(webhook, first) for _ in range(10))

    old = issued([HOST], datetime.now(UTC) - YEAR / 2, YEAR)
    data = dict.fromkeys(stage.client.get(f"{SECRETS}/{SECRET}")["data"])
    stage.client.patch(f"{SECRETS}/{SECRET}", {"data": data | {"old.pem": encoded(old.pem)}})
    wait_until(lambda: webhook.log.read_text().count("a new certificate") == 2, "the old one")
    wait_until(lambda: bundle(stage.plane) == old.authority, "its bundle")
    stage.await_admission({MEMORY: "1Gi"}, SLICE)
    new = issued([HOST], datetime.now(UTC) - YEAR / 6 + timedelta(seconds=3), YEAR)
    stage.client.patch(f"{SECRETS}/{SECRET}", {"data": {"new.pem": encoded(new.pem)}})

    def have_both_switched():
        assert deployment.webhook_answers(stage.plane)
        return webhook.log.read_text().count("a new certificate") == 4

    wait_until(have_both_switched, "the new certificate")
    assert bundle(stage.plane) == old.authority + new.authority
    assert all(serves(webhook, new.authority) for _ in range(10))
    assert deployment.webhook_answers(stage.plane)


def test_certificates_from_files_are_followed_without_the_rights_to_issue_any(stage, tmp_path):
    def mount(issue):
        key, mark, chain = issue.pem.partition(b"-----BEGIN CERTIFICATE")
        (tmp_path / "tls.key").write_bytes(key)
        (tmp_path / "tls.crt").write_bytes(mark + chain)

    first, second = (issued([HOST], datetime.now(UTC), YEAR) for _ in range(2))
    webhook = stage.webhook = Webhook(stage)
    roles = "/apis/rbac.authorization.k8s.io/v1"
    stage.client.delete(f"{roles}/clusterroles/{SECRET}")
    stage.client.delete(f"{roles}/namespaces/{NAMESPACE}/roles/{SECRET}")
    entries = stage.client.get(REGISTRATION)["webhooks"]
    for entry in entries:
        entry["clientConfig"]["caBundle"] = encoded(first.authority + second.authority)
    stage.client.patch(REGISTRATION, {"webhooks": entries})
    probe = f"{HOST}:{reserve_port(stage.stack)}"
    webhook.start(f"--certificate-dir={tmp_path}", f"--probe-address={probe}", wait=False)

    wait_until(lambda: "Cannot load tls.key" in webhook.log.read_text(), "a complaint")
    assert wait_until(lambda: health(probe), "the probe to answer") == 200
    with pytest.raises(ConnectionRefusedError):
        serves(webhook, first.authority)
    mount(first)
    stage.await_admission({MEMORY: "1Gi"}, SLICE)
    socket.create_connection(webhook.address.split(":")).close()  # As the readiness probe does.
    mount(second)
    wait_until(lambda: serves(webhook, second.authority), "the renewed certificate")
    assert webhook.processes.pop().stop(grace=30) == 0


def health(address):
    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", "/healthz")
        return connection.getresponse().status


def test_while_it_is_down_pods_pass_unchanged(stage):
    stage.policy(ordered=True)
    stage.webhook = Webhook(stage)
    before = failures(stage.plane)
    wait_until(
        lambda: not deployment.webhook_answers(stage.plane) and failures(stage.plane) > before,
        "the API server to call in vain",
    )

    assert gates(stage.request("plain", {SLICE: 1})) == []
    assert MEMORY in parse_pod(stage.request("by-memory", {MEMORY: "1Gi"})).requests


def failures(plane):
    return calls(plane, "fail_open_count")


def test_gates_are_released_when_the_lease_goes_stale_and_set_again_when_it_is_renewed(stage):
    stage.stack.callback(stage.client.delete, LEASE)
    stage.client.post(LEASES, {"metadata": {"name": PLANNER_LEASE}, "spec": {}})

    def is_gated_after_a_renewal():
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        stage.client.patch(LEASE, {"spec": {"renewTime": now}})
        body = stage.pod_asking("trial", {MEMORY: "1Gi"})
        return gates(stage.client.post(stage.pods_path, body, dryRun="All"))

    stage.start_webhook("--stale-after=2s")
    wait_until(is_gated_after_a_renewal, "a gate")
    stage.request("alone", {MEMORY: "1Gi"})
    stage.request("queued", {SLICE: 1}, schedulingGates=[OURS, KUEUE])

    wait_until(lambda: gates(stage.pod("queued")) == [KUEUE], "our gate to go")
    wait_until(lambda: not gates(stage.pod("alone")), "our gate to go")
    late = parse_pod(stage.request("late", {MEMORY: "1Gi"}))
    assert (late.slices, late.has_our_gate) == ({"1g.10gb": 1}, False)
    wait_until(is_gated_after_a_renewal, "gating to resume")


def test_reslice_release_removes_our_gates_and_no_others(stage):
    for name, its_gates in {"a": [OURS], "b": [KUEUE, OURS], "c": [KUEUE]}.items():
        stage.request(name, {SLICE: 1}, schedulingGates=its_gates)
    admin, names = (
        ("--kubeconfig", stage.plane.kubeconfig),
        [f"{stage.namespace}/{n}" for n in "ab"],
    )
    stranger = stage.client.kubeconfig_for("default", "default", stage.plane.root / "stranger")
    here = "-n", stage.namespace

    refused = run("release", "--kubeconfig", stranger)
    assert (refused.exit_code, "right to list and patch pods" in refused.stderr) == (1, True)
    assert run("release", *admin, "-n", "kube-public").stdout == f"No pod has the gate {GATE}.\n"
    assert run("release", *admin, *here, "--dry-run").stdout.split("\n  ") == [
        "Would release 2 pods:",
        names[0],
        names[1] + "\n",
    ]
    assert gates(stage.pod("a")) == [OURS]

    done = json.loads(run("release", *admin, "-o", "json").stdout)

    assert (set(done["released"]) >= set(names), done["failed"]) == (True, [])
    assert [gates(stage.pod(name)) for name in "abc"] == [[], [KUEUE], [KUEUE]]
