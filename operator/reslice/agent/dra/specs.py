"""A prepared claim's CDI spec, which has one CDI device for each of its requests.

Device nodes and mounts add up in a container, but a variable keeps only its last value. So where
NVIDIA's runtime reads NVIDIA_VISIBLE_DEVICES, each request names all that its containers have.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from reslice.agent.dra.claims import Claim
from reslice.agent.runtime import cdi
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.runtime.edits import VISIBLE_DEVICES, ContainerEdits, edits_for
from reslice.agent.runtime.settings import Strategy
from reslice.kube.protos import dra_pb2 as messages
from reslice.model.dra.pod_claims import EXTENDED
from reslice.model.layouts import Slice
from reslice.model.names import GROUP
from reslice.model.pods import Pod
from reslice.model.records import Json

KIND = f"{GROUP}/claim"

Use = tuple[str, str]
"""A claim's UID, and the name of one of its requests."""


class NotDeliverableError(Exception):
    """A container would see other devices than its own."""


def file_of(folder: Path, uid: str) -> Path:
    return folder / f"{GROUP}-claim-{uid}.json"


def remove(folder: Path, uid: str) -> None:
    with contextlib.suppress(OSError):
        file_of(folder, uid).unlink()


def publish(
    delivery: Delivery,
    claim: Claim,
    claims: Mapping[str, Claim],
    raw_pods: Mapping[str, Json],
    uuids: Mapping[Slice, str],
) -> list[messages.Device]:
    """Writes the spec, and returns the kubelet's answer. Raises OSError or NotDeliverableError."""
    platform = delivery.prepared(()).platform
    adds_up = platform.uses_cdi or Strategy.ENVVAR not in platform.strategies
    adds_up |= Strategy.VOLUME_MOUNTS in platform.strategies
    entries, names = {}, {}
    for request in _requests(claim):
        uses: Set[Use] = {(claim.uid, request)}
        if not adds_up:
            uses = _shown_with((claim.uid, request), claims, raw_pods)
        places = (it for uid, name in sorted(uses) for it in _requests(claims[uid])[name])
        prepared = delivery.prepared([uuids[place] for place in places])
        if platform.uses_cdi:
            only_cdi = replace(
                platform, strategies=frozenset({Strategy.CDI_CRI}), is_detected=False
            )
            prepared = prepared._replace(platform=only_cdi)
        edits = edits_for(prepared)
        # NVIDIA's runtime would otherwise heed the image's value, which in CUDA's images is `all`.
        edits.variables.setdefault(VISIBLE_DEVICES, "void")
        entries[f"{claim.uid}-{request}"] = _as_cdi(edits)
        names[request] = [*edits.cdi_devices, f"{KIND}={claim.uid}-{request}"]
    cdi.write(file_of(delivery.settings.cdi_dir, claim.uid), KIND, {}, entries)
    return [
        messages.Device(
            request_names=[request],
            pool_name=result.pool,
            device_name=result.device,
            cdi_device_ids=names.pop(request, ()),
        )
        for result in claim.results
        for request in [result.request.partition("/")[0]]
    ]


def needed_with(claim: Claim, claims: Mapping[str, Claim]) -> list[Slice]:
    """Returns the devices that its spec may name: those of all claims of its pods."""
    pods = {pod.uid for pod in claim.pods}
    related = (it for it in claims.values() if any(pod.uid in pods for pod in it.pods))
    return [place for each in related for place in each.places]


def _requests(claim: Claim) -> dict[str, list[Slice]]:
    places: dict[str, list[Slice]] = {}
    for result, place in zip(claim.results, claim.places, strict=False):
        places.setdefault(result.request.partition("/")[0], []).append(place)
    return places


def _shown_with(use: Use, claims: Mapping[str, Claim], raw_pods: Mapping[str, Json]) -> Set[Use]:
    """Returns what each container has that has this request."""
    claim = claims[use[0]]
    containers = (it for pod in claim.pods for it in _containers(pod, raw_pods[pod.uid], claims))
    first, *others = {frozenset(uses) for uses in containers if use in uses} or [frozenset([use])]
    # The kubelet prepares a claim only once, so a later pod of it would see the same devices.
    is_own = any(it.is_own for it in claim.pods[0].resource_claims if it.claim == claim.name)
    if others or (not is_own and any(uid != claim.uid for uid, _ in first)):
        raise NotDeliverableError(
            f"request {use[1]} is combined with different devices in different containers or pods, "
            f"which {VISIBLE_DEVICES} cannot express; that needs --device-list-strategy=cdi-cri"
        )
    return first


def _containers(pod: Pod, raw: Json, claims: Mapping[str, Claim]) -> Iterator[set[Use]]:
    by_name = {it.name: it for it in claims.values() if any(p.uid == pod.uid for p in it.pods)}
    ours = {it.name: by_name[it.claim] for it in pod.resource_claims if it.claim in by_name}
    extended = raw.get("status", {}).get("extendedResourceClaimStatus") or {}
    mappings: Sequence[Json] = extended.get("requestMappings") or ()
    for container in (*raw["spec"].get("initContainers", ()), *raw["spec"]["containers"]):
        listed = container.get("resources", {}).get("claims") or ()
        wanted = [(it["name"], it.get("request")) for it in listed]
        own = (it for it in mappings if it["containerName"] == container["name"])
        wanted += [(EXTENDED, it["requestName"]) for it in own]
        yield {
            (ours[name].uid, request)
            for name, only in wanted
            if name in ours
            for request in _requests(ours[name])
            if not only or only == request
        }


def _as_cdi(edits: ContainerEdits) -> cdi.Spec:
    mounts = [
        {
            "hostPath": it.host_path,
            "containerPath": it.container_path,
            "options": ["ro" if it.read_only else "rw", "rbind", "rprivate"],
        }
        for it in edits.mounts
    ]
    found = {
        "env": [f"{name}={value}" for name, value in edits.variables.items()],
        "mounts": mounts,
        "deviceNodes": [{"path": path, "hostPath": host} for path, host in edits.nodes.items()],
    }
    return {kind: listed for kind, listed in found.items() if listed}
