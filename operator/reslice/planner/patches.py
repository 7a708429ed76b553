"""The planner's patches. Each carries a precondition, so none rests on an outdated view."""

from reslice.kube.api import NODES, POLICIES, SHARING_POLICIES, Api, pod_path
from reslice.kube.events import timestamp
from reslice.model.annotations import Spec, spec_patch
from reslice.model.names import NOMINATION_ANNOTATION
from reslice.model.nodes import Node
from reslice.model.pods import Nomination, Pod
from reslice.model.policies import PolicyStatus
from reslice.model.records import Json
from reslice.model.sharing import SharingStatus


async def write_spec(api: Api, node: Node, spec: Spec) -> Json:
    metadata = {"resourceVersion": node.version, "annotations": spec_patch(node.annotations, spec)}
    return await api.patch(f"{NODES}/{node.name}", {"metadata": metadata})


async def write_nomination(api: Api, pod: Pod, nomination: Nomination) -> Json:
    note = {NOMINATION_ANNOTATION: nomination.model_dump_json()}
    return await api.patch(
        f"{pod_path(pod.namespace, pod.name)}/status",
        {
            "metadata": {"resourceVersion": pod.version, "annotations": note},
            "status": {"nominatedNodeName": nomination.node},
        },
    )


async def write_policy_status(api: Api, stored: Json, status: PolicyStatus | SharingStatus) -> Json:
    """Returns the policy as it is stored afterwards. Writes only if something differs."""
    metadata, before = stored["metadata"], stored.get("status") or {}
    since = {
        (c["type"], c["status"]): c.get("lastTransitionTime") for c in before.get("conditions", ())
    }
    wanted = status.model_dump(mode="json") | {"observedGeneration": metadata["generation"]}
    for condition in wanted["conditions"]:
        key = condition["type"], condition["status"]
        condition["lastTransitionTime"] = since.get(key) or timestamp()
    if all(before.get(key) == value for key, value in wanted.items()):
        return stored
    path = SHARING_POLICIES if isinstance(status, SharingStatus) else POLICIES
    return await api.patch(
        f"{path}/{metadata['name']}/status",
        {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": wanted},
    )
