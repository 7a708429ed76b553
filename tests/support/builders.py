"""Kubernetes objects in a line each, and a cluster without I/O that runs in virtual time."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime

from reslice.model.annotations import spec_patch, status_patch
from reslice.model.annotations.devices import (
    MAX_FAILURES,
    DeviceReport,
    DeviceStatus,
    Step,
    StepFailure,
)
from reslice.model.families import family_of
from reslice.model.faults import Fault
from reslice.model.hardware import Gpu, encode_hardware
from reslice.model.layouts import WHOLE, Instance, Slice, in_order
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.model.profiles import resource_of
from reslice.model.shares import Tally, shape_of
from reslice.model.sharing import parse_sharing
from reslice.model.tables import parse_table
from reslice.planning.nominations import nominations
from reslice.planning.plan import plan
from reslice.planning.snapshot import Snapshot

START = 1_800_000_000
A30 = "NVIDIA A30"
A100 = "NVIDIA A100-SXM4-40GB"
H100 = "NVIDIA H100 80GB HBM3"
RTX = "NVIDIA RTX PRO 6000 Blackwell Server Edition"
REFUSED = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
RELEASED_STATUS = {
    "conditions": [{"type": "Ready", "status": "True", "reason": "Sharing", "message": ""}]
}
"""Of a SharingPolicy, as a planner wrote it that knew no limit on a device's shares."""


def _stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def node(
    name,
    *gpus,
    model=H100,
    grid=None,
    labels=None,
    notes=None,
    ready=True,
    cpu=64,
    traits=None,
    **spec,
):
    """Each GPU is text: `1g.10gb@0` is free, `...=split` has that state, `...=ns/pod` is held.

    `notes` are annotations, without their prefix. A model of no known family has no MIG.
    `traits` are further fields of a `Gpu`, by index.
    """
    family = family_of(model)
    grid = grid or (family.grid if family else None)
    hardware = tuple(Gpu(i, f"GPU-{name}-{i}", model, 81920, grid) for i in range(len(gpus)))
    hardware = tuple(replace(gpu, **(traits or {}).get(gpu.index, {})) for gpu in hardware)
    ours = {"hardware": encode_hardware(hardware)} if gpus else {}
    for index, text in enumerate(gpus):
        items = [item.partition("=")[::2] for item in text.split(",") if item]
        states = (f"{i}={'used' if '/' in label else label or 'free'}" for i, label in items)
        ours[f"status-gpu-{index}"] = ",".join(states)
        if holders := [f"{instance}={label}" for instance, label in items if "/" in label]:
            ours[f"status-holders-{index}"] = ",".join(holders)
    return {
        "kind": "Node",
        "metadata": {
            "name": name,
            "uid": f"uid-{name}",
            "labels": {"nvidia.com/gpu.present": "true", **(labels or {})},
            "annotations": {f"reslice.dev/{k}": v for k, v in (ours | (notes or {})).items()},
        },
        "spec": spec,
        "status": {
            "allocatable": {"cpu": str(cpu), "memory": "256Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def pod(key, *profiles, age=60, requests=None, metadata=None, status=None, **spec):
    """A pod that the scheduler has refused, unless `status` or `nodeName` says otherwise."""
    namespace, _, name = key.rpartition("/")
    limits = {resource_of(profile): str(count) for profile, count in Counter(profiles).items()}
    if status is None:
        status = {} if "nodeName" in spec else {"conditions": [REFUSED]}
    return {
        "kind": "Pod",
        "metadata": {
            "namespace": namespace or "team",
            "name": name,
            "uid": f"uid-{key}",
            "creationTimestamp": _stamp(START - age),
            **(metadata or {}),
        },
        "spec": {"containers": [{"resources": {"limits": limits, "requests": requests}}], **spec},
        "status": {"phase": "Pending", **status},
    }


def asking(key, resource, count=1, **options):
    return pod(key, requests={resource: str(count)}, **options)


def running(key, node_name, *profiles, **options):
    status = {"phase": "Running", "startTime": _stamp(START)}
    return pod(key, *profiles, nodeName=node_name, status=status, **options)


def policy(name="default", age=3600, **spec):
    metadata = {"name": name, "creationTimestamp": _stamp(START - age)}
    return {"kind": "PartitionPolicy", "metadata": metadata, "spec": spec}


def sharing(name="shared", age=3600, **spec):
    metadata = {"name": name, "creationTimestamp": _stamp(START - age)}
    return {"kind": "SharingPolicy", "metadata": metadata, "spec": spec}


def table(model, *geometries):
    text = f"- models: [{model}]\n  allowedGeometries: [{', '.join(geometries)}]\n"
    return parse_table({"table.yaml": text})


class World:
    """Raw objects, with the planner's writes, an ideal agent, a scheduler and a kubelet.

    It starts with a policy that selects every node, unless one is given, and with a running pod
    for every holder. A node has `status-devices` from its agent's first report on.
    """

    def __init__(self, *objects, released_agent=False, **snapshot_fields):
        self.now = START
        self.fields = snapshot_fields
        self.released_agent = released_agent
        """The agents are of the release that has no `status-devices`."""
        self.planned = None
        """The snapshot of the last `write`."""
        self.nodes, self.pods, self.policies, self.sharing = {}, {}, {}, {}
        self.silent = set()
        """Nodes whose agent does nothing."""
        self.failing = {}
        """By node and GPU, the error that every change ends in."""
        self.deaf = set()
        """Nodes and GPUs whose spec is answered, but not carried out."""
        self.jammed = set()
        """Node, GPU and instance, as text, that can be neither created nor destroyed."""
        self.squatted = set()
        """Likewise, those that a foreign process uses, and which are therefore not on offer."""
        self.lost = {}
        """By node and GPU, why it cannot be read."""
        self.stalled = set()
        """Schedulers that answer no probe."""
        self.picky = set()
        """Pods that the scheduler never binds."""
        self.seats = {}
        """By pod key, its shares of each node and device."""
        self.created, self.destroyed, self.writes = [], [], 0
        self._drained, self._failures, self._parsed = {}, {}, {}
        self.add(*objects)
        if not self.policies:
            self.add(policy())
        for name in self.nodes:
            held = {}
            for holders in self.node(name).status.holders.values():
                for instance, key in holders.items():
                    held.setdefault(key, []).append(instance.profile)
            for key, profiles in held.items():
                slices = [profile for profile in profiles if profile != "whole"]
                wholes = {"nvidia.com/gpu": profiles.count("whole")}
                holder = running(key, name, *slices, requests=wholes)
                self.pods.setdefault(holder["metadata"]["name"], holder)

    def add(self, *objects):
        for raw in objects:
            kinds = {"Node": self.nodes, "Pod": self.pods, "PartitionPolicy": self.policies}
            kinds["SharingPolicy"] = self.sharing
            kinds[raw["kind"]][raw["metadata"]["name"]] = raw

    def node(self, name):
        return self._parse(parse_node, self.nodes[name])

    def _pods(self):
        return [self._parse(parse_pod, raw) for raw in self.pods.values()]

    def _parse(self, parse, raw):
        """Like an informer, gives the same value until the object changes. Tests edit in place."""
        key, text = (parse, raw["metadata"]["name"]), repr(raw)
        if self._parsed.get(key, [None])[0] != text:
            self._parsed[key] = text, parse(raw)
        return self._parsed[key][1]

    def note(self, name, key):
        return self.nodes[name]["metadata"]["annotations"].get(f"reslice.dev/{key}")

    def where(self, name):
        return self.pods[name]["spec"].get("nodeName")

    def snapshot(self):
        return Snapshot(
            now=self.now,
            nodes=tuple(map(self.node, self.nodes)),
            pods=tuple(self._pods()),
            policies=tuple(map(parse_policy, self.policies.values())),
            sharing=tuple(map(parse_sharing, self.sharing.values())),
            **self.fields,
        )

    def plan(self):
        return plan(self.snapshot())

    def write(self):
        """One pass of the planner."""
        snapshot = self.planned = self.snapshot()
        decided = plan(snapshot)
        self.fields["retries"] = decided.retries
        for name, spec in decided.specs.items():
            self._patch(name, spec_patch(self.node(name).annotations, spec))
            self.writes += 1
        for subject, nomination in nominations(snapshot.pods, decided, enabled=True):
            raw = self.pods[subject.name]
            notes = raw["metadata"].setdefault("annotations", {})
            notes["reslice.dev/nomination"] = nomination.model_dump_json()
            raw["status"]["nominatedNodeName"] = nomination.node
            self.writes += 1
        return decided

    def comply(self):
        """One pass of every agent."""
        for name in sorted(self.nodes.keys() - self.silent):
            seen = self.node(name)
            states, undone = dict(seen.status.states), {}
            errors = {gpu: cause for (at, gpu), cause in self.lost.items() if at == name}
            errors |= {f.gpu: f"it has a fault: {f}" for f in seen.status.faults if not f.instance}
            for gpu, target in seen.spec.layouts.items():
                have = states.get(gpu)
                if have is None or gpu in errors or (name, gpu) in self.deaf:
                    continue
                destroy = have.keys() - target
                create = {i for i in target if have.get(i, "incomplete") == "incomplete"}
                is_news = seen.spec.plan != seen.status.plan or gpu in seen.status.gpu_errors
                if any(have[i] not in ("free", "incomplete") for i in destroy):
                    continue
                if not is_news and destroy - {Instance.parse("whole")}:
                    continue
                undone[gpu] = target, destroy, create
                if (destroy or create) and (name, gpu) in self.failing:
                    errors[gpu] = self.failing[name, gpu]
                    continue
                unshared = destroy - seen.status.shares.get(gpu, {}).keys()
                doomed = Counter(i.profile for i in unshared if have[i] == "free")
                if any(self.room(name, p) < n for p, n in doomed.items() if p != "whole"):
                    errors[gpu] = "cannot withdraw its idle devices: no room for the placeholder"
                    continue
                jammed = {i for i in destroy | create if (name, gpu, str(i)) in self.jammed}
                undone[gpu] = target, jammed & destroy, create if jammed & destroy else jammed
                if jammed:
                    verb = "destroy" if jammed & destroy else "create"
                    errors[gpu] = f"cannot {verb} {min(jammed & destroy or jammed)}: Unknown Error"
                    create = set() if jammed & destroy else create - jammed
                    destroy -= jammed
                states[gpu] = {i: s for i, s in have.items() if i not in destroy}
                states[gpu] |= dict.fromkeys(create, "free")
                self.created += map(str, in_order(create))
                self.destroyed += map(str, in_order(destroy))
            if not seen.status.error:
                self._note_pass(seen, undone)
                self.report(name, plan=seen.spec.plan, states=states, gpu_errors=errors)
                self._count_shares(name)
                self.ask_schedulers(name)

    def ask_schedulers(self, name):
        seen = self.node(name)
        counts = {resource: n for resource, n in seen.allocatable.items() if "/" in resource}
        if awake := {it.scheduler for it in seen.spec.reservations} - {"", *self.stalled}:
            self.report(name, counted={**seen.status.counted, **dict.fromkeys(awake, counts)})

    def _note_pass(self, seen, undone):
        """Confirms the drains, and counts a further failure of each step that is left undone."""
        name, before = seen.name, self._failures.get(seen.name, {})
        drains = ((gpu, i) for gpu, drain in seen.spec.drains.items() for i in drain)
        self._drained[name] = {Slice(gpu, i) for gpu, i in drains if (name, gpu) not in self.deaf}
        self._failures[name] = {}
        for gpu, (target, destroy, create) in undone.items():
            step = Step.DESTROY if destroy else Step.CREATE
            is_switch = WHOLE in destroy | create
            for place in (Slice(gpu, i) for i in destroy or create if not is_switch):
                last = before.get((place, target))
                count, since = (last.count + 1, last.since) if last else (1, int(self.now))
                failure = StepFailure(step=step, count=min(count, MAX_FAILURES), since=since)
                self._failures[name][place, target] = failure

    def _device_report(self, seen, status):
        """A pod that `bind` has admitted shows only once `hold` has given it all its slices."""
        name, held = seen.name, defaultdict(Counter)
        for gpu, holders in status.holders.items():
            for instance, key in holders.items():
                held[key][Slice(gpu, instance)] = 1
        for key, seats in self.seats.items():
            held[key] = Counter({place: n for (at, place), n in seats.items() if at == name})
        holders, unlocated = defaultdict(dict), []
        for raw in (raw for key, raw in self.pods.items() if self.where(key) == name):
            subject = self._parse(parse_pod, raw)
            is_known = seen.status.devices and subject.uid in seen.status.devices.pods
            is_seen = is_known or raw["status"].get("phase") == "Running"
            places = held[subject.key]
            if places and (is_seen or places.total() >= sum(subject.slices.values())):
                for place, count in places.items():
                    holders[place][subject.uid] = count
            elif is_seen and any("/" in resource for resource in subject.requests):
                unlocated.append(subject.uid)
        failures = {place: it for (place, _), it in self._failures.get(name, {}).items()}
        devices = {place: DeviceStatus(None, {}, False, it) for place, it in failures.items()}
        for gpu, states in status.states.items():
            for instance, state in states.items():
                place = Slice(gpu, instance)
                is_offered = (
                    state in ("free", "used")
                    and place not in self._drained.get(name, ())
                    and (name, gpu, str(instance)) not in self.squatted
                )
                devices[place] = DeviceStatus(
                    state, holders[place], is_offered, failures.get(place)
                )
        return DeviceReport.of(devices, unlocated)

    def _count_shares(self, name):
        """A device in use keeps its shape."""
        seen, shares = self.node(name), {}
        for gpu in seen.status.gpus if seen.spec.sharing or seen.status.shares else ():
            for instance, state in seen.status.states.get(gpu.index, {}).items():
                used = sum(seats[name, Slice(gpu.index, instance)] for seats in self.seats.values())
                shape = shape_of(seen.spec.sharing, gpu, instance)
                tally = Tally(shape.resource, 0, shape.shares) if shape.shares else None
                if state != "free":
                    tally = seen.status.shares.get(gpu.index, {}).get(instance)
                if tally:
                    shares.setdefault(gpu.index, {})[instance] = tally._replace(used=used)
        if shares != seen.status.shares:
            self.report(name, shares=shares)

    def schedule(self):
        """Bind and admit each pod that offered slices can serve. Only node selectors filter."""
        waiting = [p for p in self._pods() if p.is_pending and not p.has_our_gate]
        shared = {policy.spec.resource_name for policy in map(parse_sharing, self.sharing.values())}
        waiting = [p for p in waiting if p.slices or not shared.isdisjoint(p.requests)]
        for subject in sorted(waiting, key=lambda p: (-p.priority, p.created, p.key)):
            selector = self.pods[subject.name]["spec"].get("nodeSelector", {})
            for name in sorted(self.nodes, key=lambda name: name != subject.nominated_node):
                selected = selector.items() <= self.nodes[name]["metadata"]["labels"].items()
                if subject.name not in self.picky and selected and self._admit(subject, name):
                    break
            else:
                self.pods[subject.name]["status"]["conditions"] = [REFUSED]

    def room(self, name, profile):
        """The scheduler's arithmetic, drains aside: slices on offer, less all bound requests."""
        status = self.node(name).status
        bound = (self._parse(parse_pod, p) for n, p in self.pods.items() if self.where(n) == name)
        asked = {p.key: p.slices.get(profile, 0) for p in bound}
        offered = sum(
            state in ("free", "used")
            and (name, gpu, str(instance)) not in self.squatted
            and instance not in status.shares.get(gpu, ())
            and asked.get(status.holders.get(gpu, {}).get(instance)) != 0
            for gpu, states in status.states.items()
            for instance, state in states.items()
            if instance.profile == profile
        )
        tallies = (tally for gpu in status.shares.values() for tally in gpu.values())
        offered += sum(tally.total for tally in tallies if tally.resource == resource_of(profile))
        return offered - sum(asked.values())

    def _admit_to_shares(self, subject, seen, resource):
        """Where the real agent would refuse a pod, this scheduler does not bind it."""
        count = subject.requests[resource]
        free = {
            Slice(gpu, instance): tally.total - tally.used
            for gpu, tallies in seen.status.shares.items()
            for instance, tally in tallies.items()
            if tally.resource == resource and tally.used < tally.total
        }
        emptiest = sorted(free, key=lambda place: (-free[place], place))
        if any(rule.share_mib for rule in seen.spec.sharing if rule.resource_name == resource):
            chosen = {place: count for place in emptiest[:1] if free[place] >= count}
        else:
            chosen = dict.fromkeys(emptiest[:count], 1)
        if sum(chosen.values()) < count:
            return False
        self.bind(subject.name, seen.name, admitted=True)
        self.seats[subject.key] = Counter({(seen.name, place): n for place, n in chosen.items()})
        self._seat(seen.name, chosen)
        return True

    def _seat(self, name, places):
        for place in places:
            keys = (key for key, seats in self.seats.items() if seats[name, place])
            self.hold(name, place.gpu, str(place.instance), next(keys, None))
        self._count_shares(name)

    def _admit(self, subject, name):
        seen = self.node(name)
        shared = {tally.resource for gpu in seen.status.shares.values() for tally in gpu.values()}
        for resource in shared.intersection(subject.requests):
            if self._admit_to_shares(subject, seen, resource):
                return True
        if not subject.slices:
            return False
        if not seen.ready or any(seen.allocatable.get(resource_of(p)) == 0 for p in subject.slices):
            return False
        meant = {piece for r in seen.spec.reservations for piece in r.slices}
        free = [
            Slice(gpu, instance)
            for gpu, states in sorted(seen.status.states.items())
            for instance in in_order(states)
            if states[instance] == "free" and instance not in seen.spec.drains.get(gpu, ())
            if instance not in seen.status.shares.get(gpu, ())
        ]
        free.sort(key=lambda piece: piece not in meant)
        chosen = [
            piece
            for profile, count in subject.slices.items()
            for piece in [p for p in free if p.instance.profile == profile][:count]
        ]
        if len(chosen) < sum(subject.slices.values()):
            return False
        if any(self.room(name, profile) < count for profile, count in subject.slices.items()):
            return False
        self.bind(subject.name, name, admitted=True)
        for gpu, instance in chosen:
            self.hold(name, gpu, str(instance), subject.key)
        return True

    def settle(self):
        """Let everyone act until nobody has anything to do. Returns the last plan."""
        for _ in range(20):
            before = repr((self.nodes, self.pods))
            decided = self.write()
            self.comply()
            self.schedule()
            if repr((self.nodes, self.pods)) == before:
                return decided
        raise AssertionError("the cluster does not come to rest")

    def run(self, seconds):
        """Let time pass. The planner wakes only when it has asked to."""
        end = self.now + seconds
        decided = self.settle()
        while decided.review_at is not None and decided.review_at <= end:
            self.now = decided.review_at
            decided = self.settle()
        self.now = end
        return self.settle()

    def bind(self, name, node_name, admitted=False):
        """What the Pod shows of an admission."""
        self.pods[name]["spec"]["nodeName"] = node_name
        self.pods[name]["status"] = {"startTime": _stamp(self.now)} if admitted else {}

    def hold(self, name, gpu, text, key):
        """What the Node shows of an admission, or with no `key`, of a release."""
        status, instance = self.node(name).status, Instance.parse(text)
        states = dict(status.states[gpu])
        if states.get(instance) != "faulty":
            states[instance] = "used" if key else "free"
        holders = {i: k for i, k in {**status.holders.get(gpu, {}), instance: key}.items() if k}
        self.report(
            name, states={**status.states, gpu: states}, holders={**status.holders, gpu: holders}
        )

    def delete(self, name):
        gone = parse_pod(self.pods.pop(name))
        if seats := self.seats.pop(gone.key, None):
            self._seat(gone.node, [place for _, place in seats])
        for gpu, holders in self.node(gone.node).status.holders.items() if gone.node else ():
            for instance in (i for i, key in holders.items() if key == gone.key):
                self.hold(gone.node, gpu, str(instance), None)

    def fault(self, name, gpu, text=None, xid=79):
        """Of one instance, or of the whole GPU."""
        status = self.node(name).status
        states = {
            i: "faulty" if text in (None, str(i)) else s for i, s in status.states[gpu].items()
        }
        fault = Fault(gpu=gpu, uuid=status.gpus[gpu].uuid, instance=text, xid=xid)
        self.report(name, states={**status.states, gpu: states}, faults=(*status.faults, fault))

    def clear_faults(self, name):
        status = self.node(name).status
        states = {
            gpu: {i: "used" if i in status.holders.get(gpu, ()) else "free" for i in layout}
            for gpu, layout in status.states.items()
        }
        self.report(name, states=states, faults=(), gpu_errors={})

    def lose(self, name, gpu, cause="NVML cannot read it: GPU is lost"):
        status = self.node(name).status
        self.lost[name, gpu] = cause
        self.report(
            name,
            states={index: states for index, states in status.states.items() if index != gpu},
            holders={index: held for index, held in status.holders.items() if index != gpu},
            gpu_errors={**status.gpu_errors, gpu: cause},
        )

    def reboot(self, name, keeps_mode):
        fresh = {} if keeps_mode else {Instance.parse("whole"): "free"}
        self.report(name, states=dict.fromkeys(self.node(name).status.states, fresh), holders={})

    def report(self, name, **changes):
        seen = self.node(name)
        status = replace(seen.status, **changes)
        if "devices" not in changes:
            devices = None if self.released_agent else self._device_report(seen, status)
            status = replace(status, devices=devices)
        self._patch(name, status_patch(seen.annotations, status))

    def _patch(self, name, patch):
        metadata = self.nodes[name]["metadata"]
        merged = metadata["annotations"] | patch
        metadata["annotations"] = {key: value for key, value in merged.items() if value is not None}


def placed(decided):
    """By pod name, such as `n1 0:3g.40gb@4`."""
    return {
        p.pod.name: " ".join([p.node, *(f"{gpu}:{instance}" for gpu, instance in p.slices)])
        for p in decided.placements
    }


def reasons(decided):
    return {waiting.pod.name: waiting.reason for waiting in decided.waiting}


def told(decided):
    """The reason and message of the only pod that waits."""
    (waiting,) = decided.waiting
    return f"{waiting.reason}: {waiting.message}"


def changes(decided):
    return [str(change) for change in decided.changes]
