"""Reads the live cluster, with the caller's rights. Nothing is written."""

from http import HTTPStatus

from kubernetes.aio import client

from reslice.cli.errors import ClusterError, InputError
from reslice.cli.inputs.connection import refusal
from reslice.cli.inputs.inventory import Inventory
from reslice.kube.api import (
    BUDGETS,
    CLAIMS,
    NAMESPACES,
    NODES,
    PODS,
    POLICIES,
    SHARING_POLICIES,
    STORAGE_CLASSES,
    UNFINISHED,
    VOLUMES,
    Api,
    ApiError,
    ignoring,
    namespaced,
)
from reslice.kube.neighbours import served_paths
from reslice.model.budgets import BUDGET_KIND
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE, POLICY_KIND, SHARING_KIND
from reslice.model.neighbours import NeighbourApi

OPTIONAL = {
    POLICY_KIND: POLICIES,
    SHARING_KIND: SHARING_POLICIES,
    "ConfigMap": f"{namespaced(NAMESPACE, 'configmaps')}/{GEOMETRY_CONFIGMAP}",
    "Namespace": NAMESPACES,
    "PersistentVolumeClaim": CLAIMS,
    "PersistentVolume": VOLUMES,
    "StorageClass": STORAGE_CLASSES,
}


WITHOUT_CLUSTER = "name saved files with -f"
RIGHTS = "list nodes, and pods in all namespaces"


async def read_cluster(connection: client.ApiClient, pod_name: str | None = None) -> Inventory:
    """Finished pods are left out, except those named `pod_name`."""
    api, inventory = Api(connection), Inventory(pod_name)
    try:
        await _read(api, inventory, "Node", NODES)
        await _read(api, inventory, "Pod", PODS, fieldSelector=UNFINISHED)
        for phase in ("Succeeded", "Failed") if pod_name else ():
            selector = f"metadata.name={pod_name},status.phase={phase}"
            with ignoring(HTTPStatus.BAD_REQUEST):
                await _read(api, inventory, "Pod", PODS, fieldSelector=selector)
        for kind, path in OPTIONAL.items():
            await _read_if_allowed(api, inventory, kind, path)
        with ignoring(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            await _read(api, inventory, BUDGET_KIND, BUDGETS)
            inventory.has_all_budgets = True
        with ignoring(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            has_dra = any(node.status.dra for node in inventory.all("Node"))
            for kind_api, path in (await served_paths(api)).items():
                if has_dra or not kind_api.is_dra:
                    await _read_neighbours(api, inventory, kind_api, path)
    except ApiError as error:
        raise ClusterError(refusal(error, connection.configuration.host, RIGHTS)) from None
    return inventory


async def _read(api: Api, inventory: Inventory, kind: str, path: str, **query: object) -> None:
    async for page in api.pages(path, **query):
        for raw in page.get("items", [page]):
            try:
                inventory.add(raw | {"kind": kind}, "the cluster")
            except InputError as error:
                inventory.warnings.append(f"Ignored {error}.")


async def _read_neighbours(api: Api, inventory: Inventory, kind: NeighbourApi, path: str) -> None:
    """Such an API can fail by itself, as when its conversion webhook is down."""
    try:
        async for page in api.pages(path):
            for raw in page["items"]:
                inventory.add_neighbour(kind, raw)
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            inventory.note_forbidden(path)
        elif error.status != HTTPStatus.NOT_FOUND:
            inventory.warnings.append(f"Cannot read {path}: {error}.")


async def _read_if_allowed(api: Api, inventory: Inventory, kind: str, path: str) -> None:
    try:
        with ignoring(HTTPStatus.NOT_FOUND):
            await _read(api, inventory, kind, path)
            inventory.listed.add(kind)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        inventory.note_forbidden(path)
