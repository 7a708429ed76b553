"""The eight promises. They are judged by the models' own truth, with none of the product's logic.

Each check yields its complaints.
"""

import itertools
import json
import re
from collections import Counter

from tests.promises.devicemanager import uuids_in
from tests.promises.hardware import resource as own_name
from tests.promises.scheduler import allowed_nodes, requests_of
from tests.support.apiserver import name_of

QUIET_SECONDS = 70
"""Longer than every period of the product but the refresh of Events."""
PATIENCE_SECONDS = 900
"""Retries pause for up to 5 minutes, in the planner and then again in the agent."""
SHARED = "nvidia.com/gpu.shared"
_A30 = {"1g.6gb": 1, "2g.12gb": 2, "4g.24gb": 4}


def nothing_in_use_is_destroyed(node):
    """Promise 1. An attempt that the driver refused counts too."""
    for attempt in node.hardware.attempts:
        if attempt.users:
            yield f"{attempt.call} hit {attempt.instance or 'the GPU'}, used by {attempt.users}"


def no_pod_fails_or_lacks_its_device(node):
    """Promise 2."""
    kubelet = node.kubelet
    yield from (f"the kubelet crashed: {crash}" for crash in kubelet.crashes)
    yield from (f"{r.pod} failed admission: {r.cause}" for r in kubelet.refusals if not r.excuse)
    yield from (f"{s.pod} started without {s.lacking}" for s in kubelet.starts if s.lacking)


def nothing_is_given_twice_or_advertised_falsely(node):
    """Promise 3."""
    kubelet, hardware = node.kubelet, node.hardware
    devices = hardware.devices()
    for uuid in devices:
        holders = kubelet.holders_of(uuid)
        grants = (grant for name in holders for grant in kubelet.pods[name].granted.items())
        held = [(name, id_) for name, ids in grants for id_ in ids if id_.startswith(uuid)]
        if len(holders) > 1 and (len(set(held)) < len(held) or not _are_shares_alike(held)):
            yield f"{holders} all hold {uuid}"
        lists = kubelet.manager.listed.items()
        offered = {(r, i) for r, ids in lists for i in ids if ids[i] and i.startswith(uuid)}
        if len(offered) > 1 and uuid not in hardware.vanished and not _are_shares_alike(offered):
            yield f"{uuid} is advertised in two ways: {sorted(offered)}"
    yield from (f"{s.pod} started beside {s.beside}" for s in kubelet.starts if s.beside)
    for resource in kubelet.manager.listed:
        for id_ in kubelet.manager.healthy(resource):
            [uuid] = uuids_in([id_])
            # NVML announces no removal. So a running agent gets until the cluster has settled.
            unannounced = hardware.vanished.get(uuid, 0) > node.agent.process.born
            if not unannounced and not kubelet.is_real(resource, id_):
                yield f"{uuid} is advertised as {resource}, but there is no such device"


def _are_shares_alike(entries):
    return len({name for name, _ in entries}) == 1 and all("::" in id_ for _, id_ in entries)


def everything_is_repaired(world, nodes):
    """Promise 4."""
    for node in nodes:
        for name, pod in world.placeholders().items():
            if node.name in allowed_nodes(pod, ()):
                yield f"{name} is left"
        for gpu in node.hardware.gpus:
            if not node.hardware.is_faulty(gpu.index, None):
                yield from _flaws_of_gpu(node, gpu)
        yield from _flaws_of_offer(node)
        yield from _outdated_shapes(world, node)
    yield from _unserved(world, nodes, pinned=True)


def _flaws_of_offer(node):
    hardware, manager = node.hardware, node.kubelet.manager
    devices = hardware.devices()
    for resource in manager.listed:
        healthy = manager.healthy(resource)
        if ghosts := set(uuids_in(healthy)) - devices.keys():
            yield f"{ghosts} is still advertised"
        if (count := node.raw["status"]["allocatable"].get(resource, "0")) != str(len(healthy)):
            yield f"{node.name} counts {count} of {resource}, and its kubelet {len(healthy)}"
    taken = {work.uuid for work in hardware.work.values()}
    taken.update(uuid for pod in node.kubelet.pods.values() for uuid in pod.ids)
    on_offer = {uuid for name in manager.listed for uuid in uuids_in(manager.healthy(name))}
    for uuid, (gpu, instance, _) in devices.items():
        offered, faulty = uuid in on_offer, hardware.is_faulty(gpu, instance)
        if uuid not in taken and not offered and not faulty:
            yield f"{instance} on GPU {gpu} of {node.name} is idle, but not on offer"


def _replicas(world, gpu, profile):
    """By the SharingPolicy `shared`, and 0 if it does not share such a device."""
    spec = world.api.objects["sharingpolicies"].get("shared", {}).get("spec")
    if spec is None or gpu not in spec["devices"].get("gpus", [gpu]):
        return 0
    return spec.get("replicas", 0) if profile in spec["devices"].get("profiles", ["whole"]) else 0


def _outdated_shapes(world, node):
    manager, busy = node.kubelet.manager, {work.uuid for work in node.hardware.work.values()}
    for uuid, device in node.hardware.devices().items():
        is_idle = uuid not in busy and not node.kubelet.holders_of(uuid)
        if is_idle and not node.hardware.is_faulty(device.gpu, device.instance):
            shares = uuids_in(manager.healthy(SHARED)).count(uuid)
            if shares != _replicas(world, device.gpu, _profile(device)):
                yield f"{device} is idle, but has {shares} shares, which is not its policy's number"


def _flaws_of_gpu(node, gpu):
    for instance in gpu.instances:
        place = gpu.index, str(instance)
        ours = place not in node.hardware.foreign and not node.hardware.is_faulty(*place)
        if ours and not gpu.devices_of(instance):
            yield f"{instance} on GPU {gpu.index} of {node.name} is half made"
    status = node.annotation(f"status-gpu-{gpu.index}")
    layout = node.hardware.layout(gpu.index)
    if status is None or re.sub(r"=\w+", "", status).replace(",", " ") != layout:
        yield f"GPU {gpu.index} of {node.name} has [{layout}], but its status says [{status}]"


def installing_changes_no_gpu(world):
    """Promise 5, first half."""
    for node in world.nodes:
        yield from (f"installing caused {attempt}" for attempt in node.hardware.attempts)
        for uuid, device in node.hardware.devices().items():
            if not node.kubelet.holders_of(uuid) and uuid not in node.offered(_profile(device)):
                yield f"{device} was not adopted"


def uninstalling_blocks_no_pod(world, node):
    """Promise 5, second half."""
    for raw in (*world.api.objects["pods"].values(), *world.api.objects["nodes"].values()):
        left = raw["metadata"].get("finalizers"), *map(raw["spec"].get, _BLOCKING_FIELDS)
        if any(left):
            yield f"{name_of(raw)} keeps {left}"
    for name, pod in world.placeholders().items():
        if pod["spec"].get("nodeName") == node.name:
            yield f"{name} still takes up devices"


_BLOCKING_FIELDS = "taints", "unschedulable", "schedulingGates"


def no_node_holds_up_another(world, nodes):
    """Promise 6. With no broken node, this is the part of promise 4 about pods that may roam."""
    yield from _unserved(world, nodes, pinned=False)


def every_waiting_pod_is_told_why(world, nodes):
    """Promise 7. A name that no policy has is none of reslice's business."""
    unknown = () if world.api.objects["sharingpolicies"] else (SHARED,)
    for name, pod in world.pods().items():
        if not pod["spec"].get("nodeName") and requests_of(pod).keys().isdisjoint(unknown):
            reason, message = [("", ""), *world.events(name).items()][-1]
            if reason in ("", "Carving") or not re.search(r"(?<![\w.@-])\d+(?![\w.]\w)", message):
                yield f"{name} waits, and was last told: {reason} {message}"


def nothing_is_written(world, since):
    """Promise 8. A pod's Event may be written again, which happens ever more rarely."""
    for write in itertools.takewhile(lambda w: w.at > since, reversed(world.writes)):
        yield f"{write.who} wrote {write.kind} {write.name}"
    for node in world.nodes:
        yield from (f"{a.call} was called" for a in node.hardware.attempts if a.time > since)


def _profile(device):
    return device.instance.partition("@")[0]


def _unserved(world, nodes, pinned):
    names = [node.name for node in world.nodes]
    for name, pod in world.pods().items():
        if ("nodeSelector" in pod["spec"]) != pinned:
            continue
        waits = not pod["spec"].get("nodeName")
        for node in nodes:
            if pod["spec"].get("nodeName") == node.name:
                if not world.runs(name) and not _awaits_outsider(node, name):
                    yield f"{name} is bound, but has not started"
            elif waits and node.name in allowed_nodes(pod, names) and _fits(world, node, pod):
                yield f"{name} waits, but fits on {node.name}"


def _awaits_outsider(node, name):
    pod = node.kubelet.pods.get(name)
    return pod and any(work.uuid in pod.ids for work in node.hardware.work.values())


def _fits(world, node, pod):
    [(resource, count)] = requests_of(pod).items()
    hardware = node.hardware
    # The scheduler subtracts bound pods from allocatable, also where it lacks their devices.
    healthy = node.kubelet.manager.healthy(resource)
    for other in node.kubelet.pods.values():
        count += len(set(other.granted.get(resource, ())) - healthy)
    blocked = _blocked_slots(world, node, name_of(pod))
    mode = world.api.get("partitionpolicies", "default")["spec"]["migMode"]

    def room(gpu, profile):
        replicas, size = _replicas(world, gpu.index, profile), _A30.get(profile, 4)
        enables = mode == "Enable" and not _replicas(world, gpu.index, "whole")
        in_mode = not (gpu.mig or enables) if profile == "whole" else gpu.mig or enables
        if resource != (SHARED if replicas else own_name(profile)) or not (
            in_mode or mode == "Auto"
        ):
            return 0
        places = (range(start, start + size) for start in range(0, 4, size))
        return sum(all((gpu.index, slot) not in blocked for slot in place) for place in places)

    sound = [gpu for gpu in hardware.gpus if not hardware.is_faulty(gpu.index, None)]
    return sum(max(room(gpu, p) for p in ("whole", *_A30)) for gpu in sound) >= count


def _blocked_slots(world, node, name):
    """In use, faulty, split by someone else, or held for another waiting pod."""
    hardware, blocked = node.hardware, set()
    busy = {work.uuid for work in hardware.work.values()}
    busy.update(uuid for pod in node.kubelet.pods.values() for uuid in pod.ids)
    usable = hardware.devices()

    def block(gpu, instance):
        profile, _, start = instance.partition("@")
        blocked.update((gpu, int(start or 0) + slot) for slot in range(_A30.get(profile, 4)))

    for gpu in hardware.gpus:
        if gpu.uuid in busy:
            block(gpu.index, "whole")
        for instance in gpu.instances:
            uuids = {device.uuid for device in gpu.devices_of(instance)}
            if (
                uuids & busy
                or uuids - usable.keys()
                or hardware.is_faulty(gpu.index, str(instance))
            ):
                block(gpu.index, str(instance))
    for reservation in json.loads(node.annotation("spec-reservations") or "[]"):
        holder = reservation["pod"].partition("/")[2]
        if reservation.get("held") and holder != name and holder in world.pods():
            for gpu, _, instance in (piece.partition(":") for piece in reservation["slices"]):
                block(int(gpu), instance)
    return blocked


def require(check, *arguments):
    if complaints := list(check(*arguments)):
        raise AssertionError(f"{check.__name__}: {'; '.join(Counter(complaints))}")


def check_safety(world):
    for node in world.nodes:
        require(nothing_in_use_is_destroyed, node)
        require(no_pod_fails_or_lacks_its_device, node)
        require(nothing_is_given_twice_or_advertised_falsely, node)


def check_recovery(world, broken, quiet):
    """Waits for a stretch without writes at whose end all is well."""
    nodes = [node for node in world.nodes if node not in broken]
    checks = everything_is_repaired, no_node_holds_up_another, every_waiting_pod_is_told_why
    began = world.loop.now
    while True:
        world.run(min(quiet, 5))
        since = world.loop.now - quiet
        try:
            assert since >= began
            for check in checks:
                require(check, world, nodes)
            return require(nothing_is_written, world, since)
        except AssertionError:
            if world.loop.now > began + PATIENCE_SECONDS + quiet:
                raise
