"""Reads as much of a cluster as the caller may. Its only POSTs are reviews and a dry run."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from itertools import product
from pathlib import Path
from typing import TypeVar

import yaml

from reslice.cli.doctor.facts import AGENTS, DRA_AGENTS, Facts, Refusal, Right, Shipped
from reslice.cli.doctor.failing_pods import with_events_and_logs
from reslice.cli.doctor.pods import WorkloadsBuilder
from reslice.cli.doctor.webhook import with_dry_run
from reslice.cli.errors import ClusterError
from reslice.cli.inputs.connection import connected, refusal
from reslice.kube.api import UNFINISHED, Api, ApiError
from reslice.model import names
from reslice.model.data import data_folder
from reslice.model.nodes import Node, parse_node
from reslice.model.policies import parse_policy
from reslice.model.records import Json, cause_of
from reslice.model.sharing import parse_sharing
from reslice.model.tables import TableError, files_of, parse_table

_T = TypeVar("_T")
_ADMISSION, _RBAC = "admissionregistration.k8s.io", "rbac.authorization.k8s.io"
_EXTENSIONS, _AUTHORIZATION = "apiextensions.k8s.io", "authorization.k8s.io"
_VERSIONS = {names.GROUP: names.VERSION, "karpenter.sh": "v1alpha1"}
_OBJECTS = (
    Right("get", "coordination.k8s.io", "leases", names.NAMESPACE, names.PLANNER_LEASE),
    Right("get", _ADMISSION, "mutatingwebhookconfigurations", name="reslice"),
    Right("get", "scheduling.k8s.io", "priorityclasses", name=names.PLACEHOLDER_PRIORITY_CLASS),
    Right("get", "", "configmaps", "kube-system", "cluster-autoscaler-status"),
)
_TO_INSTALL = (
    Right("create", _EXTENSIONS, "customresourcedefinitions"),
    Right("create", "", "namespaces"),
    Right("create", _RBAC, "clusterroles"),
    Right("create", _RBAC, "clusterrolebindings"),
    Right("create", _ADMISSION, "validatingadmissionpolicies"),
    Right("create", _ADMISSION, "mutatingwebhookconfigurations"),
    Right("create", "scheduling.k8s.io", "priorityclasses"),
    Right("create", "apps", "daemonsets", names.NAMESPACE),
    Right("create", "apps", "deployments", names.NAMESPACE),
    Right("patch", "", "nodes"),
)
_AT_ONCE = 8


async def gather_facts(kubeconfig: Path | None, context: str | None) -> Facts:
    async with connected(kubeconfig, context, "check this machine's GPUs with --local") as client:
        try:
            return await _Reader(Api(client)).facts()
        except ApiError as error:
            raise ClusterError(refusal(error, client.configuration.host, "read that")) from None


class _Reader:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._refusals: list[Refusal] = []
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def facts(self) -> Facts:
        facts = await self._installation()
        facts = await self._with_workloads(await self._with_nodes(facts))
        facts = await self._with_rights(await self._with_policies(facts))
        facts = await with_events_and_logs(self._api, await with_dry_run(self._api, facts))
        return replace(facts, refusals=list(dict.fromkeys(self._refusals)))

    async def _installation(self) -> Facts:
        version, now = await self._api.get_dated("/version")
        shipped, objects, crds = read_shipped(), {}, {}
        # Straight after the clock, or a slow list of pods would age the Lease.
        for right in _OBJECTS:
            if (found := await self._attempt(right, self._get(_path(right)))) is not None:
                objects[right.resource] = found or None
        discovery = Right("get", names.GROUP, "")
        group = await self._attempt(discovery, self._get(_path(discovery)))
        served = None if group is None else {r["name"] for r in group.get("resources", ())}
        for plural in sorted(shipped.crds.keys() & (served or ())):
            name = f"{plural}.{names.GROUP}"
            right = Right("get", _EXTENSIONS, "customresourcedefinitions", name=name)
            if found := await self._attempt(right, self._get(_path(right))):
                crds[plural] = found
        return Facts(
            shipped,
            now or time.time(),
            version.get("gitVersion", ""),
            await self._user(),
            served=None if served is None else frozenset(served),
            crds=crds,
            objects=objects,
        )

    async def _user(self) -> str | None:
        try:
            review = await self._api.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        except ApiError:
            return None  # Before Kubernetes 1.28, which is a finding of its own.
        return str(review["status"]["userInfo"].get("username") or "") or None

    async def _with_nodes(self, facts: Facts) -> Facts:
        nodes: list[Node] = []
        runtimes = {}

        def add(raw: Json) -> None:
            nodes.append(parse_node(raw))
            info = raw.get("status", {}).get("nodeInfo", {})
            runtimes[nodes[-1].name] = info.get("containerRuntimeVersion", "")

        if not await self._each(Right("list", "", "nodes"), add):
            return facts
        has_karpenter = any("karpenter.sh/nodepool" in node.labels for node in nodes)
        facts = replace(facts, nodes=nodes, runtimes=runtimes)
        if not has_karpenter:
            return facts
        overlays = await self._list("karpenter.sh", "nodeoverlays")
        right = Right("get", "", "configmaps", names.NAMESPACE, names.GEOMETRY_CONFIGMAP)
        configmap = await self._attempt(right, self._get(_path(right)))
        with suppress(TableError):  # The policies' status reports that.
            facts = replace(facts, table=parse_table(files_of(configmap or {})))
        return replace(facts, overlays=overlays)

    async def _with_workloads(self, facts: Facts) -> Facts:
        workloads = WorkloadsBuilder()
        if await self._each(Right("list", "", "pods"), workloads.add, fieldSelector=UNFINISHED):
            facts = replace(facts, workloads=workloads.result())
        if (found := await self._list("apps", "daemonsets")) is None:
            return facts
        sets = {(raw["metadata"]["namespace"], raw["metadata"]["name"]): raw for raw in found}
        specs = {key: raw["spec"]["template"]["spec"] for key, raw in sets.items()}
        outdated = Counter[str]()
        for name in (AGENTS, DRA_AGENTS):
            status = Counter[str](sets.get((names.NAMESPACE, name), {}).get("status", {}))
            outdated[name] = status["desiredNumberScheduled"] - status["updatedNumberScheduled"]
        return replace(facts, daemon_sets=specs, outdated_agents=+outdated)

    async def _with_policies(self, facts: Facts) -> Facts:
        stored, unreadable = [], {}

        async def read(plural: str, parse: Callable[[Json], _T]) -> list[_T] | None:
            if facts.served is not None and plural not in facts.served:
                return []
            if (found := await self._list(names.GROUP, plural)) is None:
                return None
            parsed = []
            for raw in found:
                stored.append(raw)
                try:
                    parsed.append(parse(raw))
                except ValueError as error:
                    unreadable[raw["kind"], raw["metadata"]["name"]] = cause_of(error)
            return parsed

        return replace(
            facts,
            policies=await read(names.POLICY_PLURAL, parse_policy),
            sharing=await read(names.SHARING_PLURAL, parse_sharing),
            stored_policies=stored,
            unreadable_policies=unreadable,
        )

    async def _with_rights(self, facts: Facts) -> Facts:
        wanted = dict(facts.shipped.rights) if facts.is_installed else {"": _TO_INSTALL}
        if not facts.objects.get("mutatingwebhookconfigurations"):
            wanted.pop("reslice-webhook", None)
        return replace(
            facts, lacking={name: await self._lacking(name, wanted[name]) for name in wanted}
        )

    async def _lacking(self, account: str, rights: Iterable[Right]) -> list[Right]:
        """Of a ServiceAccount in our namespace, or without one, of the caller."""
        kind = "subjectaccessreviews" if account else "selfsubjectaccessreviews"
        asking, ours = Right("create", _AUTHORIZATION, kind), f"serviceaccounts:{names.NAMESPACE}"
        who = {
            "user": f"system:serviceaccount:{names.NAMESPACE}:{account}",
            "groups": ["system:authenticated", "system:serviceaccounts", f"system:{ours}"],
        }

        async def lacks(right: Right) -> list[Right]:
            resource, _, subresource = right.resource.partition("/")
            attributes = right._asdict() | {"resource": resource, "subresource": subresource}
            spec = {"resourceAttributes": attributes, **(who if account else {})}
            async with self._turns:
                if any(refusal.right == asking for refusal in self._refusals):
                    return []
                review = await self._attempt(
                    asking, self._api.create(_path(asking), {"spec": spec})
                )
            return [right] if review and not review["status"]["allowed"] else []

        return [right for found in await asyncio.gather(*map(lacks, rights)) for right in found]

    async def _list(self, group: str, resource: str) -> list[Json] | None:
        items: list[Json] = []
        return items if await self._each(Right("list", group, resource), items.append) else None

    async def _each(self, right: Right, add: Callable[[Json], None], **query: object) -> bool:
        async def read() -> bool:
            try:
                async for page in self._api.pages(_path(right), **query):
                    for raw in page["items"]:
                        add(raw)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
            return True

        return bool(await self._attempt(right, read()))

    async def _get(self, path: str) -> Json:
        """Empty if it does not exist."""
        try:
            return await self._api.get(path)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return {}

    async def _attempt(self, right: Right, request: Awaitable[_T]) -> _T | None:
        try:
            return await request
        except ApiError as error:
            if error.status in (0, HTTPStatus.UNAUTHORIZED):
                raise
            self._refusals.append(Refusal(right, error.status == HTTPStatus.FORBIDDEN, str(error)))
            return None


def _path(right: Right) -> str:
    root = f"/apis/{right.group}/{_VERSIONS.get(right.group, 'v1')}" if right.group else "/api/v1"
    scope = right.namespace and f"namespaces/{right.namespace}"
    return "/".join(filter(None, (root, scope, right.resource, right.name)))


def read_shipped() -> Shipped:
    """Read this release's own CRDs and manifests, which a cluster is compared with."""
    crds, manifests = data_folder("crds"), data_folder("manifests")
    rbac = [raw for path in sorted(manifests.glob("base/**/rbac.yaml")) for raw in _objects(path)]
    rights: dict[str, list[Right]] = {}
    for account, right in _granted(rbac):
        rights.setdefault(account, []).append(right)
    definitions = (raw for path in sorted(crds.glob("*.yaml")) for raw in _objects(path))
    return Shipped(
        str(crds),
        str(manifests),
        {
            raw["spec"]["names"]["plural"]: raw
            for raw in definitions
            if raw["kind"] == "CustomResourceDefinition"
        },
        rights,
    )


def _objects(path: Path) -> list[Json]:
    return list(filter(None, yaml.load_all(path.read_bytes(), yaml.CSafeLoader)))


def _granted(objects: list[Json]) -> Iterator[tuple[str, Right]]:
    rules = {(raw["kind"], raw["metadata"]["name"]): raw.get("rules") for raw in objects}
    for binding in (raw for raw in objects if "roleRef" in raw):
        role, namespace = binding["roleRef"], binding["metadata"].get("namespace", "")
        for subject, rule in product(binding["subjects"], rules[role["kind"], role["name"]] or ()):
            names = rule.get("resourceNames", [""])
            parts = product(rule["verbs"], rule["apiGroups"], rule["resources"], [namespace], names)
            yield from ((subject["name"], Right(*part)) for part in parts)
