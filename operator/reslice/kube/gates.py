"""Lets a pod through our scheduling gate."""

from reslice.kube.api import Api, pod_path
from reslice.model.names import GATE
from reslice.model.records import Json


async def remove_gate(
    api: Api, raw: Json, annotations: Json | None = None, spec: Json | None = None
) -> Json:
    """Other gates stay. A merge patch replaces their list, so a pod that has changed gives 409.

    Only a gated pod's affinity can be narrowed, so such a change of `spec` must go along.
    """
    metadata = raw["metadata"]
    others = [gate for gate in raw["spec"].get("schedulingGates", ()) if gate["name"] != GATE]
    notes = {"annotations": annotations} if annotations else {}
    return await api.patch(
        pod_path(metadata["namespace"], metadata["name"]),
        {
            "metadata": {"resourceVersion": metadata["resourceVersion"], **notes},
            "spec": {"schedulingGates": others or None, **(spec or {})},
        },
    )
