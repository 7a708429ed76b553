"""One bad object never stops planning for the others. The bugs that it meets are injected."""

import asyncio

import pytest

from reslice.kube.api import NODES, PODS, POLICIES, SHARING_POLICIES
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.planner import apply, reconcile
from reslice.planner import cluster as view
from reslice.planner.quarantine import MOST_SEARCHES, READMITTING
from reslice.planning.explain import Explanation
from reslice.planning.plan import plan
from tests.kube.virtual import in_virtual_time
from tests.planner.cluster import LARGE, Cluster
from tests.support.builders import node, pod, policy, sharing

HOPELESS = "9g.99gb"
MANY = range(3 * MOST_SEARCHES)


@pytest.fixture
def fail_if(monkeypatch):
    """`fail_if(condition)` has plans raise for such snapshots, and returns a list of all calls."""

    def install(condition):
        def faulty(snapshot, cache):
            calls.append(snapshot)
            if condition(snapshot):
                raise ZeroDivisionError
            return plan(snapshot, cache)

        calls = []
        monkeypatch.setattr(reconcile, "plan", faulty)
        return calls

    return install


def has_bad(objects):
    return any(each.name.startswith("bad") for each in objects)


def told(cluster, reason="PlanningFailed"):
    """The names of the objects with such an Event, or such a status."""
    events = cluster.objects["events"].values()
    names = {event["involvedObject"]["name"] for event in events if event["reason"] == reason}
    for kind in "partitionpolicies", "sharingpolicies":
        for name, raw in cluster.objects[kind].items():
            if raw["status"]["conditions"][0]["reason"] == reason:
                names.add(name)
    return names


BAD = {
    "waiting pod": (PODS, pod("bad", LARGE), lambda s: has_bad(s.pods)),
    "bound pod": (PODS, pod("bad", nodeName="n1"), lambda s: has_bad(s.pods)),
    "node": (NODES, node("bad", ""), lambda s: has_bad(s.nodes)),
    "policy": (POLICIES, policy("bad", age=0), lambda s: has_bad(s.policies)),
    "sharing policy": (SHARING_POLICIES, sharing("bad", replicas=2), lambda s: has_bad(s.sharing)),
}


@pytest.mark.parametrize("at_start", [False, True], ids=["later", "at the start"])
@pytest.mark.parametrize("kind", BAD)
@in_virtual_time
async def test_the_object_that_plans_fail_with_is_left_out_and_told(fail_if, kind, at_start):
    cluster, (path, raw, condition) = Cluster("n1"), BAD[kind]
    fail_if(condition)
    cluster.put(PODS, pod("bystander", nodeName="n1"))
    if at_start:
        cluster.put(path, raw)
    replica = await cluster.start()
    if not at_start:
        cluster.put(path, raw)
        replica.planner.settings_changed()
    cluster.put(PODS, pod("train", LARGE, age=0))
    await asyncio.sleep(0.5)
    assert (cluster.reserved("train"), told(cluster)) == (["n1"], {"bad"})


@in_virtual_time
async def test_a_new_bad_pod_is_found_with_a_few_plans_and_tried_again_ever_later(fail_if):
    cluster = Cluster("n1")
    for number in range(200):
        cluster.put(PODS, pod(f"p{number}", HOPELESS))
    await cluster.start()
    calls = fail_if(lambda snapshot: has_bad(snapshot.pods))
    cluster.put(PODS, pod("bad", LARGE))
    await asyncio.sleep(5)
    assert len(calls) <= 6

    for number in range(300):
        cluster.edit(f"{PODS}/bad", {"metadata": {"labels": {"churn": str(number)}}})
        await asyncio.sleep(1)
    # Each time, one plan fails, and one more without the cache.
    assert sum(has_bad(snapshot.pods) for snapshot in calls) == 3 * 2
    assert len(cluster.events("PlanningFailed")) == 1

    fail_if(lambda _: False)
    await asyncio.sleep(READMITTING.cap)
    assert cluster.reserved("bad") == ["n1"]


@in_virtual_time
async def test_an_edited_policy_is_tried_again_at_once(fail_if):
    cluster = Cluster("n1")
    fail_if(lambda snapshot: any(each.spec.replicas == 2 for each in snapshot.sharing))
    cluster.put(SHARING_POLICIES, sharing("bad", replicas=2))
    replica = await cluster.start()
    assert told(cluster) == {"bad"}
    cluster.edit(f"{SHARING_POLICIES}/bad", {"spec": {"replicas": 3}})
    replica.planner.settings_changed()
    await asyncio.sleep(1)
    assert [rule.replicas for rule in parse_node(cluster.get("nodes", "n1")).spec.sharing] == [3]
    assert not told(cluster)


@pytest.mark.parametrize(
    ("path", "raw"),
    [
        (POLICIES, policy("bad", age=7200)),
        (POLICIES, policy("bad", age=7200, dryRun=True)),
        (SHARING_POLICIES, sharing("bad", replicas=2)),
    ],
    ids=["policy", "dry run", "sharing policy"],
)
@in_virtual_time
async def test_the_nodes_of_a_policy_that_is_left_out_stay_as_they_are(fail_if, path, raw):
    cluster, selector = Cluster("n1", "n2"), {"nodeSelector": {"matchLabels": {"name": "n1"}}}
    cluster.put(path, raw | {"spec": raw["spec"] | selector})
    await cluster.start()
    before = parse_node(cluster.get("nodes", "n1")).spec
    fail_if(lambda snapshot: has_bad((*snapshot.policies, *snapshot.sharing)))
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(5)
    assert parse_node(cluster.get("nodes", "n1")).spec == before
    assert (cluster.reserved("train"), told(cluster)) == (["n2"], {"bad"})


@pytest.mark.parametrize("are_replicas", [True, False])
@in_virtual_time
async def test_many_bad_pods_cost_neither_the_node_nor_the_policy(fail_if, are_replicas):
    cluster = Cluster("n1")
    calls = fail_if(lambda s: has_bad(s.pods) and s.nodes and s.policies)
    for number in MANY:
        cpus = 1 if are_replicas else number
        cluster.put(PODS, pod(f"bad{number}", HOPELESS, requests={"cpu": cpus}))
    cluster.put(PODS, pod("train", LARGE))
    await cluster.start()
    assert (cluster.reserved("train"), told(cluster)) == (["n1"], {f"bad{n}" for n in MANY})
    assert (len(calls) < 2 * len(MANY)) == are_replicas


@in_virtual_time
async def test_a_node_that_fails_with_every_pod_is_left_out_rather_than_the_pods(fail_if):
    cluster = Cluster("bad", "n1")
    fail_if(lambda snapshot: has_bad(snapshot.nodes) and len(snapshot.pods))
    cluster.put(PODS, pod("train", LARGE))
    for number in MANY:
        cluster.put(PODS, pod(f"p{number}", HOPELESS, requests={"cpu": number}))
    await cluster.start()
    assert (cluster.reserved("train"), told(cluster)) == (["n1"], {"bad"})


@pytest.mark.parametrize("innocent_nodes", [0, 1])
@in_virtual_time
async def test_a_policy_is_left_out_only_if_all_of_its_nodes_fail(fail_if, innocent_nodes):
    cluster, names = Cluster("n1"), [f"bad{number}" for number in MANY]
    cluster.put(POLICIES, policy("pool", nodeSelector={"matchLabels": {"pool": "b"}}))
    for name in ["fine"] * innocent_nodes + names:
        cluster.put(NODES, node(name, "", labels={"pool": "b"}))
    fail_if(lambda s: has_bad(s.nodes) and any(each.name == "pool" for each in s.policies))
    await cluster.start()
    assert told(cluster) == (set(names) if innocent_nodes else {"pool"})


@pytest.mark.parametrize("error", [ValueError("no quantity"), KeyError("effect")], ids=repr)
@in_virtual_time
async def test_a_pod_or_node_that_cannot_be_parsed_is_told_so(monkeypatch, error):
    def faulty(parse):
        def parsed(raw, *more):
            if raw["metadata"]["name"].startswith("bad"):
                raise error
            return parse(raw, *more)

        return parsed

    monkeypatch.setattr(view, "parse_pod", faulty(parse_pod))
    monkeypatch.setattr(view, "parse_node", faulty(parse_node))
    cluster = Cluster("bad-node", "n1")
    cluster.put(PODS, pod("train", LARGE))
    await cluster.start()
    cluster.put(PODS, pod("bad-pod", LARGE))
    await asyncio.sleep(0.1)
    assert cluster.reserved("train") == ["n1"]
    assert told(cluster, "Unreadable") == {"bad-node", "bad-pod"}


@in_virtual_time
async def test_a_pod_whose_reason_fails_is_told_so_and_the_others_theirs(monkeypatch):
    real = Explanation.waiting
    monkeypatch.setattr(Explanation, "waiting", lambda e, u: 1 / 0 if "bad" in u else real(e, u))
    cluster = Cluster("n1")
    for name in "a", "bad", "c":
        cluster.put(PODS, pod(name, HOPELESS))
    await cluster.start()
    assert told(cluster, "ReasonUnknown") == {"bad"}
    assert told(cluster, "UnknownProfile") == {"a", "c"}


@in_virtual_time
async def test_a_node_whose_patch_cannot_be_made_is_avoided(monkeypatch):
    cluster, real = Cluster("bad", "n1"), apply.write_spec
    await cluster.start()
    monkeypatch.setattr(
        apply, "write_spec", lambda api, n, spec: 1 / 0 if n.name == "bad" else real(api, n, spec)
    )
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(3)
    assert cluster.reserved("train") == ["n1"]
