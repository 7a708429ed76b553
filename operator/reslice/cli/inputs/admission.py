"""What the webhook would make of typed pods that ask by memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from reslice.model.pods import Pod, parse_pod
from reslice.model.records import Json
from reslice.model.text import listed
from reslice.planning.sharing.requests import untranslated
from reslice.planning.sizing import Catalogue, ImpossibleError
from reslice.planning.sizing.capacity import Settings, capacity_of, outline
from reslice.planning.snapshot import Snapshot
from reslice.webhook.translation import Admitted, admit


class Admission(NamedTuple):
    pods: dict[str, Pod]
    refusals: dict[str, str]
    """By pod key. Such a pod is left with no request."""
    warnings: list[str]


def admission(typed: Mapping[str, Json], snapshot: Snapshot) -> Admission:
    """`typed` are the raw pods, by key."""
    result, translated = Admission({}, {}, []), []
    if not typed:
        return result
    settings = Settings(snapshot.policies, snapshot.sharing, snapshot.table)
    nodes = filter(None, map(outline, snapshot.nodes))
    catalogue = Catalogue(
        [found for node in nodes if (found := capacity_of(node, settings))], settings
    )
    known: dict[str, Admitted] = {}
    for key, raw in typed.items():
        try:
            admitted, remarks = _admit(raw, catalogue, known)
        except ImpossibleError as error:
            result.pods[key] = replace(parse_pod(raw), requests={}, slices={})
            result.refusals[key] = str(error)
            result.warnings.append(f"The webhook would refuse pod {key}: {error}.")
            continue
        pod = result.pods[key] = parse_pod(admitted)
        if untranslated(pod):
            result.warnings.append(f"Pod {key}: its containers need distinct and valid names.")
        result.warnings.extend(f"Pod {key}: {remark}." for remark in remarks)
        if pod.memory_request:
            limits = (
                f"{each.count * each.shares} x {each.resource}"
                for each in pod.memory_request.containers
            )
            translated.append(f"{key} would ask for {listed(limits, 4, ' and ')}")
    if translated:
        result.warnings.append(f"The webhook is assumed to run: {listed(translated, 8, '; ')}.")
    return result


def _admit(raw: Json, catalogue: Catalogue, known: dict[str, Admitted]) -> Admitted:
    """Translates replicas only once. The webhook reads and changes nothing else of a pod."""
    template = repr((raw["spec"], raw["metadata"].get("annotations")))
    if template not in known:
        known[template] = admit(_with_names(raw), catalogue, may_gate=True)
    first, remarks = known[template]
    metadata = raw["metadata"] | {"annotations": first["metadata"].get("annotations") or {}}
    return Admitted(raw | {"metadata": metadata, "spec": first["spec"]}, remarks)


def _with_names(raw: Json) -> Json:
    """Whoever types a pod to plan for may leave them out."""
    named = {
        kind: [
            container | {"name": str(container.get("name") or f"#{number}")}
            for number, container in enumerate(raw["spec"].get(kind, ()), 1)
        ]
        for kind in ("containers", "initContainers")
    }
    return raw | {"spec": raw["spec"] | named}
