"""The objects of gang schedulers and queues, as those projects write them, and their pods."""

from reslice.model.neighbours import APIS
from reslice.model.profiles import resource_of
from tests.support.builders import START, _stamp, pod

VOLCANO, KUEUE = "scheduling.volcano.sh/v1beta1", "kueue.x-k8s.io/v1beta2"
HOST, RACK = "kubernetes.io/hostname", "example.com/rack"
NO_TOPOLOGY = (
    "couldn't assign flavors to pod set main: topology \"racks\" doesn't allow to fit any of 4 "
    "pod(s)"
)
NO_QUOTA = (
    "couldn't assign flavors to pod set main: insufficient unused quota for example.com/gpu-memory "
    "in flavor h100, 80Gi more needed"
)


def of_kind(api_version, kind, name, spec=None, status=None, namespace="team", age=60, **metadata):
    metadata = {"name": name, "creationTimestamp": _stamp(START - age), **metadata}
    metadata |= {"namespace": namespace} if namespace else {}
    about = {"apiVersion": api_version, "kind": kind, "metadata": metadata}
    return about | {"spec": spec or {}} | ({"status": status} if status else {})


def api_of(raw):
    name = raw["kind"], raw["apiVersion"].partition("/")[0]
    return next(api for api in APIS if (api.kind, api.group) == name)


def template(profile, count=1, **spec):
    limits = {resource_of(profile): str(count)} if profile else {"cpu": "1"}
    return {"spec": {"containers": [{"name": "main", "resources": {"limits": limits}}], **spec}}


def members(name, count, *profiles, labels=None, notes=None, make=pod, first=0, **options):
    marks = {"labels": labels or {}, "annotations": notes or {}}
    return [
        make(f"{name}-{at}", *profiles, metadata={k: dict(v) for k, v in marks.items()}, **options)
        for at in range(first, first + count)
    ]


def coscheduled(name, count, *profiles, size=None, labels=None, **options):
    """A PodGroup with its pods."""
    group = of_kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, {"minMember": size or count})
    labels = {"scheduling.x-k8s.io/pod-group": name, **(labels or {})}
    return [group, *members(name, count, *profiles, labels=labels, **options)]


def volcano_group(name, size, total=None, phase="Pending", job=None, **spec):
    total = {resource_of(profile): str(count) for profile, count in (total or {}).items()}
    twice = total | {f"requests.{resource}": count for resource, count in total.items()}
    spec = {"minMember": size, "minResources": twice | {"pods": size, "count/pods": size}, **spec}
    owner = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "controller": True}
    owners = [owner | {"name": job, "uid": f"uid-{job}"}] if job else []
    return of_kind(VOLCANO, "PodGroup", name, spec, {"phase": phase}, ownerReferences=owners)


def volcano_pods(name, count, *profiles, task="worker", **options):
    notes = {"scheduling.k8s.io/group-name": name, "volcano.sh/task-spec": task}
    options = {"schedulerName": "volcano"} | options
    return members(f"{name}-{task}", count, *profiles, notes=notes, **options)


def volcano_job(name, **tasks):
    """Each task is its replicas and its template."""
    tasks = [{"name": k, "replicas": n, "template": it} for k, (n, it) in tasks.items()]
    return of_kind("batch.volcano.sh/v1alpha1", "Job", name, {"tasks": tasks})


def volcano_queue(name="default", state="Open", allocated=None, **spec):
    status = {"state": state, "allocated": allocated or {}}
    return of_kind(VOLCANO, "Queue", name, spec, status, namespace=None)


def workload(name, count, profile, message=NO_TOPOLOGY, topology=None, **spec):
    pod_set = {"name": "main", "count": count, "template": template(profile)}
    pod_set |= {"topologyRequest": topology} if topology else {}
    waits = {"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": message}
    spec = {"queueName": "local", "podSets": [pod_set], **spec}
    return of_kind(KUEUE, "Workload", name, spec, {"conditions": [waits]})


def admission(counts, at=START, flavor="h100"):
    """The status of a Workload that has so many pods on each host."""
    domains = {
        "domainCount": len(counts),
        "valuesPerLevel": [{"individual": {"roots": list(counts)}}],
        "podCounts": {"individual": list(counts.values())},
    }
    assignment = {
        "name": "main",
        "count": sum(counts.values()),
        "flavors": {"example.com/gpu-memory": flavor},
        "topologyAssignment": {"levels": [HOST], "slices": [domains]},
    }
    since = {"status": "True", "reason": "Admitted", "lastTransitionTime": _stamp(at)}
    return {
        "admission": {"clusterQueue": "cluster", "podSetAssignments": [assignment]},
        "conditions": [since | {"type": kind} for kind in ("QuotaReserved", "Admitted")],
    }


def kueue_queues(**flavors):
    """A LocalQueue and a ClusterQueue, with a ResourceFlavor for each spec."""
    flavors = flavors or {"h100": {}}
    groups = [{"flavors": [{"name": name} for name in flavors]}]
    return [
        of_kind(KUEUE, "LocalQueue", "local", {"clusterQueue": "cluster"}),
        of_kind(KUEUE, "ClusterQueue", "cluster", {"resourceGroups": groups}, namespace=None),
        *(
            of_kind(KUEUE, "ResourceFlavor", name, {"topologyName": "racks"} | it, namespace=None)
            for name, it in flavors.items()
        ),
    ]


def node_claim(node, *resources):
    spec = {"resources": {"requests": {"cpu": "1", **dict.fromkeys(resources, "2")}}}
    return of_kind("karpenter.sh/v1", "NodeClaim", node, spec, {"nodeName": node}, namespace=None)
