"""Lets pods with slices or shares onto the tainted nodes that pods with whole GPUs get onto.

GPU pools commonly have the taint nvidia.com/gpu. The admission plugin ExtendedResourceToleration
makes a pod tolerate only taints that are named after a resource which it asks for. Where that
plugin is off, a pod with a whole GPU needs its own toleration, and so do these.
"""

from collections.abc import Callable

from reslice.model.names import GPU_TAINT
from reslice.model.pods import effective_request
from reslice.model.records import Json


def with_gpu_toleration(pod: Json, is_ours: Callable[[str], bool]) -> Json:
    """Adds it if the plugin has added a toleration for one of our resources."""
    spec = pod["spec"]
    tolerations = spec.get("tolerations") or []
    ours = filter(is_ours, effective_request(spec) if tolerations else ())
    if _toleration(GPU_TAINT) in tolerations or all(
        _toleration(resource) not in tolerations for resource in ours
    ):
        return pod
    return {**pod, "spec": {**spec, "tolerations": [*tolerations, _toleration(GPU_TAINT)]}}


def with_toleration_kept(pod: Json, stored: Json) -> Json:
    """`kubectl apply` replaces the whole list, and an update that drops an entry is refused."""
    if _toleration(GPU_TAINT) not in (stored["spec"].get("tolerations") or ()):
        return pod
    return with_gpu_toleration(pod, lambda _: True)


def _toleration(key: str) -> Json:
    return {"key": key, "operator": "Exists", "effect": "NoSchedule"}
