"""The webhook's decisions on objects from `builders`, with no process."""

from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.model.sharing import parse_sharing
from reslice.planning.sizing import Catalogue
from reslice.planning.sizing.capacity import Settings, capacity_of, outline
from reslice.webhook.translation import admit
from tests.support.builders import pod

A100_80 = "NVIDIA A100-SXM4-80GB"
MEMORY, CORES, COUNT = (f"reslice.dev/gpu-{name}" for name in ("memory", "cores", "count"))
V_MEMORY, V_PERCENT, V_CORES, V_COUNT = (
    f"volcano.sh/vgpu-{name}" for name in ("memory", "memory-percentage", "cores", "number")
)


def catalogue(*objects, table=None, models=()):
    def parsed(kind, parse):
        return tuple(parse(raw) for raw in objects if raw["kind"] == kind)

    policies = parsed("PartitionPolicy", parse_policy)
    settings = Settings(policies, parsed("SharingPolicy", parse_sharing), table)
    nodes = filter(None, map(outline, parsed("Node", parse_node)))
    return Catalogue(
        [found for n in nodes if (found := capacity_of(n, settings))], settings, models
    )


def container(name, limits):
    """As the API server sends it: with text for numbers, and requests filled in."""
    limits = {resource: str(amount) for resource, amount in limits.items()}
    return {"name": name, "resources": {"limits": limits, "requests": dict(limits)}}


def new_pod(*limits, name="job", notes=None, **spec):
    """One container for each of `limits`."""
    containers = [container(f"c{number}", each) for number, each in enumerate(limits)]
    metadata = {"annotations": notes} if notes else {}
    return pod(name, status={}, metadata=metadata, containers=containers, **spec)


def admitted(cluster, *limits, **options):
    return admit(new_pod(*limits, **options), cluster, True)


def sized(cluster, *limits, **options):
    """Such as `1 mig-1g.10gb, 2 gpu`."""
    asks = parse_pod(admitted(cluster, *limits, **options).pod).memory_request.containers
    return ", ".join(f"{a.count * a.shares} {a.resource.partition('/')[2]}" for a in asks)
