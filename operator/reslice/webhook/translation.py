"""What the webhook makes of a pod. It does no I/O."""

import copy
import json
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

from pydantic import TypeAdapter

from reslice.kube.gating import required_nodes, unpin
from reslice.model.assignments import decode_assignment
from reslice.model.constraints import REQUIRED, parse_constraints
from reslice.model.durations import parse_duration
from reslice.model.limits import MAX_REQUEST
from reslice.model.names import (
    ASSIGNMENT_ANNOTATION,
    DURATION_ANNOTATION,
    GATE,
    REQUEST_ANNOTATION,
    SCHEDULER_NAMES,
)
from reslice.model.pods import effective_request, has_own_scheduler
from reslice.model.profiles import MIG_PREFIX
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.requests import VOLCANO_PREFIX, MemoryRequest, decode_request, encode_request
from reslice.model.sharing import digest_of
from reslice.model.text import printable, quoted
from reslice.planning.sizing import Catalogue, ImpossibleError
from reslice.planning.sizing.packing import Devices
from reslice.webhook.gates import Prospects, is_plain
from reslice.webhook.requests import is_translatable, read_request, written_in
from reslice.webhook.tolerations import with_gpu_toleration, with_toleration_kept

NO_PLANNER = "reslice's planner is not running, so this pod gets no assigned GPU and may wait"
_DEFAULTS_ANNOTATION = "kubernetes.io/limit-ranger"
_Written = dict[str, dict[str, str]]
_WRITTEN = TypeAdapter(_Written)


class Admitted(NamedTuple):
    pod: Json
    warnings: list[str]

    @property
    def decisions(self) -> list[str]:
        """For the log."""
        request = decode_request(
            (self.pod["metadata"].get("annotations") or {}).get(REQUEST_ANNOTATION)
        )
        asked = request.containers if request else ()
        sizes = [
            f"{each.container} gets {each.count * each.shares} {each.resource}" for each in asked
        ]
        is_gated = {"name": GATE} in (self.pod["spec"].get("schedulingGates") or ())
        return [*sizes, "gated"] if is_gated else sizes


def admit(
    original: Json,
    catalogue: Catalogue,
    may_gate: bool,
    memory_factor: int = 1,
    scheduler_names: Container[str] = SCHEDULER_NAMES,
    lowest_priority: int | None = 0,
) -> Admitted:
    """A new pod. One that was translated before is translated afresh. Raises ImpossibleError.

    `lowest_priority` is the least that any pod can have, or None to gate no pod as a safeguard.
    """
    if not _is_sound(original["spec"]):
        return Admitted(original, [])
    shared = catalogue.shared_resources

    def is_ours(resource: str) -> bool:
        is_known = resource.startswith(MIG_PREFIX) or resource in shared
        return catalogue.is_in_force and (is_known or is_translatable(resource))

    is_foreign = has_own_scheduler(original["spec"], scheduler_names)
    is_volcanos = is_foreign or not catalogue.is_in_force
    names = (name for container in _containers(original["spec"]) for name in written_in(container))
    if is_volcanos and any(name.startswith(VOLCANO_PREFIX) for name in names):
        return Admitted(original, [])
    # Before the request is sized, so that the tainted nodes count.
    pod = _editable(with_gpu_toleration(original, is_ours))
    spec, notes = pod["spec"], pod["metadata"]["annotations"]
    _forget_assignment(spec, notes.pop(ASSIGNMENT_ANNOTATION, None))
    _restore_request(spec, notes.pop(REQUEST_ANNOTATION, None), notes.get(_DEFAULTS_ANNOTATION, ""))
    request, devices, warnings = read_request(pod, memory_factor)
    written = {c["name"]: found for c in spec["containers"] if (found := written_in(c))}
    for container in _containers(spec):
        _drop(container, written_in(container))
    if request:
        warnings += _translate(pod, request, devices, written, catalogue)
        warnings += [] if may_gate else [NO_PLANNER]
    if not may_gate or spec.get("nodeName"):
        _set_gate(spec, False)
    elif request or _gates_plain_pod(pod, catalogue, lowest_priority, is_foreign):
        _set_gate(spec, True)
    if DURATION_ANNOTATION in notes and parse_duration(notes[DURATION_ANNOTATION]) is None:
        text = quoted(notes[DURATION_ANNOTATION], 24)
        warnings.append(f"{DURATION_ANNOTATION} {text} is ignored; write 90s, 45m, 1h30m or 2d")
    if not notes and "annotations" not in original["metadata"]:
        del pod["metadata"]["annotations"]
    return Admitted(pod, warnings)


def readmit(original: Json, stored: Json) -> Admitted:
    """An update. `kubectl apply` puts back request, affinity and tolerations as written."""
    if not _is_sound(original["spec"]):
        return Admitted(original, [])
    pod = _editable(with_toleration_kept(original, stored))
    notes, unpinned = stored["metadata"].get("annotations") or {}, copy.deepcopy(stored["spec"])
    _forget_assignment(unpinned, notes.get(ASSIGNMENT_ANNOTATION))
    if required_nodes(unpinned) and required_nodes(pod["spec"]) == required_nodes(unpinned):
        pod["spec"]["affinity"]["nodeAffinity"][REQUIRED] = required_nodes(stored["spec"])
    written = _written(notes.get(REQUEST_ANNOTATION))
    before = {c["name"]: c for c in _containers(stored["spec"])}
    for container in _containers(pod["spec"]) if written else ():
        found = written_in(container)
        is_same = found == written.get(container["name"], found)
        if is_same and not written_in(before.get(container["name"], container)):
            _drop(container, found)
    return Admitted({**original, "spec": pod["spec"]}, [])


def _is_sound(spec: Json) -> bool:
    """The API server validates a pod only after this, and has the better words for a broken one."""
    names = [container["name"] for container in spec.get("containers") or ()]
    return 0 < len(names) == len(set(names)) and all(len(name) <= 63 for name in names)


def _editable(pod: Json) -> Json:
    """Copies the parts that this module changes in place."""
    metadata = {**pod["metadata"], "annotations": dict(pod["metadata"].get("annotations") or {})}
    spec = dict(pod["spec"])
    for kind in ("containers", "initContainers"):
        if spec.get(kind):
            spec[kind] = [dict(container) for container in spec[kind]]
    if spec.get("affinity"):
        spec["affinity"] = copy.deepcopy(spec["affinity"])
    return {**pod, "metadata": metadata, "spec": spec}


def _containers(spec: Json) -> list[Json]:
    return [*spec["containers"], *(spec.get("initContainers") or ())]


def _translate(
    pod: Json, request: MemoryRequest, devices: Devices, written: _Written, catalogue: Catalogue
) -> list[str]:
    spec, shared = pod["spec"], catalogue.shared_resources
    for name in effective_request(spec):
        if is_plain(name) or name in shared:
            raise ImpossibleError(
                f"the pod asks both by memory and for {printable(name)}; use one or the other"
            )
    constraints = parse_constraints(spec, "", {})
    request, warning = catalogue.size(request, devices, constraints, spec.get("nodeName"))
    containers = {container["name"]: container for container in spec["containers"]}
    for each in request.containers:
        _add(containers[each.container], {each.resource: str(each.count * each.shares)})
    if len(_note(pod, request, written, catalogue)) > MAX_REQUEST:
        raise ImpossibleError(
            f"the pod's lists of GPU types and UUIDs exceed {MAX_REQUEST >> 10} KiB"
        )
    return [warning] if warning else []


def _note(pod: Json, request: MemoryRequest, written: _Written, catalogue: Catalogue) -> str:
    """Writes the request's annotation, and returns it. No edit outdates plain time slices."""
    if written or request.containers[0].memory_mib:
        terms = digest_of(catalogue.settings.sharing, request.resources)
        request = request.model_copy(update={"terms": terms})
    text = pod["metadata"]["annotations"][REQUEST_ANNOTATION] = encode_request(request, written)
    return text


def _gates_plain_pod(pod: Json, catalogue: Catalogue, lowest: int | None, is_foreign: bool) -> bool:
    """Also notes the pod's shares, if it is gated and they need devices that have room."""
    prospects = Prospects(pod["spec"], catalogue)
    is_guarded = lowest is not None and prospects.needs_safeguard(lowest, is_foreign)
    if is_guarded and (request := prospects.request_for_shares()):
        _note(pod, request, {}, catalogue)
    return is_guarded or prospects.is_ordered


def _set_gate(spec: Json, is_wanted: bool) -> None:
    gates, ours = spec.get("schedulingGates") or [], {"name": GATE}
    if is_wanted and ours not in gates:
        spec["schedulingGates"] = [*gates, ours]
    elif not is_wanted and ours in gates:
        spec["schedulingGates"] = [gate for gate in gates if gate != ours]


def _drop(container: Json, names: Collection[str]) -> None:
    for kind in ("limits", "requests") if names else ():
        if before := container["resources"].get(kind):
            left = {name: quantity for name, quantity in before.items() if name not in names}
            container["resources"] = {**container["resources"], kind: left}


def _add(container: Json, quantities: Mapping[str, str]) -> None:
    for kind in ("limits", "requests"):
        before = container["resources"].get(kind) or {}
        container["resources"] = {**container["resources"], kind: {**before, **quantities}}


def _written(text: str | None) -> _Written:
    """Nothing, unless the annotation is one that the webhook could have written."""
    if not text or not decode_request(text):
        return {}
    try:
        written = _WRITTEN.validate_python(json.loads(text).get("written"))
        for quantities in written.values():
            amounts(quantities)
    except ValueError:
        return {}
    return written if all(is_translatable(name) for q in written.values() for name in q) else {}


def _restore_request(spec: Json, text: str | None, defaults: str) -> None:
    """Undo an earlier translation. A container whose resource was edited since keeps the edit."""
    request, written = decode_request(text), _written(text)
    containers = {container["name"]: container for container in spec["containers"]}
    for each in request.containers if request else ():
        container = containers.get(each.container, {})
        limits = amounts((container.get("resources") or {}).get("limits"))
        if each.container in written and limits.get(each.resource) == each.count * each.shares:
            _drop(container, [each.resource, *_defaulted(container, defaults)])
            _add(container, written_in(container) or written[each.container])


def _defaulted(container: Json, note: str) -> list[str]:
    """A LimitRange runs again before a second call, and fills in what the first one took out."""
    ending = f" limit for container {container['name']}"
    parts = note.removeprefix("LimitRanger plugin set: ").split("; ")
    lists = (part.removesuffix(ending) for part in parts if part.endswith(ending))
    return [name for names in lists for name in names.split(", ") if is_translatable(name)]


def _forget_assignment(spec: Json, text: str | None) -> None:
    if assignment := decode_assignment(text):
        unpin(spec, assignment.node)
