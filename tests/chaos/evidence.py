"""What a run leaves in its folder, read into values. Times are Unix seconds.

journal.jsonl       what the harness did, and what it saw in the API
records.txt         what the containers wrote about themselves
driver-NODE.jsonl   the simulated driver's log of changes
*.log               the output of every process; the kubelets' say when a pod came or was rejected
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

_KUBELET_LINE = re.compile(
    r'^[IWE](\d{4} [\d:.]{15}) +\d+ \S+ "'
    r"(SyncLoop ADD|Pod admission denied|Registered client|Processed device updates"
    r"|Get checkpoint entry)(.*)$",
    re.MULTILINE,
)
_ALARM = re.compile(r"^(?:panic: |fatal error: |.*Traceback \(most).*", re.MULTILINE)
_RESTART = re.compile(r"Starting the agent again: (.*)")
NAMESPACE = "chaos"
RECORDS = "records.txt"
WHOLE_GPU = "nvidia.com/gpu"
VGPU, PARTS = "example.com/vgpu", "example.com/gpu-part"
SMALL_GPU_MIB = 23034
"""Each GPU that is shared under those names is an L4."""
SECOND_SCHEDULER = "second-scheduler"
WHOLE = "whole"
"""In place of a profile, for a GPU whose MIG mode is off."""

CREATE = "nvmlDeviceCreateGpuInstanceWithPlacement"
DESTROY = "nvmlGpuInstanceDestroy"
CREATE_COMPUTE = "nvmlGpuInstanceCreateComputeInstance"
DESTROY_COMPUTE = "nvmlComputeInstanceDestroy"
SWITCH = "nvmlDeviceSetMigMode"
MAKE, REMOVE, REBOOT = "add_instance", "remove_instance", "reboot"
FIT = "fit_gpu"
"""The harness's own entry, which says that a node has this GPU."""


def clock(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%H:%M:%S.%f")[:-3]


def resource_of(profile: str) -> str:
    return profile if "/" in profile else f"nvidia.com/mig-{profile}"


def is_share(profile: str) -> bool:
    return "/" in profile and profile != WHOLE_GPU


class Run(NamedTuple):
    """One container, in its own words."""

    start: float
    end: float | None
    devices: tuple[str, ...]
    limits: tuple[int, ...] = ()
    """In MiB, for each device."""


@dataclass(frozen=True)
class Pod:
    name: str
    job: str
    """A pod that fails is submitted again under the same job."""
    profile: str
    """For a whole GPU or a share, the resource's name."""
    count: int = 1
    """Of devices."""
    shares: int = 1
    """What it asks for of a shared resource, unless it asks by memory."""
    gpu: str | None = None
    """The UUID of the only GPU that it accepts."""
    scheduler: str | None = None
    holder: str = "main"
    """The container that asks for the slices."""
    uid: str | None = None
    node: str | None = None
    bound: float | None = None
    arrived: float | None = None
    """When its kubelet began to admit it."""
    rejected: float | None = None
    runs: Mapping[str, Run] = field(default_factory=dict)
    process_ended: float | None = None
    """None if it never had a process on the GPU."""
    found_mig: float | None = None
    """When the harness, hearing that it had started on a whole GPU, found MIG on there."""
    deleted: float | None = None
    """When its owner asked to delete it while it ran."""
    forced: bool = False
    ended: float | None = None
    phase: str = "Pending"
    message: str = ""
    submitted: float = 0
    created: float | None = None
    """When the harness first saw it in the API."""
    released: float | None = None
    """When the harness first saw it without a gate."""
    mib: int = 0
    """If it asked by memory. `profile` is then what the webhook made of that."""
    cores: int = 0
    assigned: Sequence[int] = ()
    """The GPUs that were recorded on it when it was bound."""
    priority: int = 0
    movable: bool = False
    protected: bool = False
    gated: bool = False
    ordered: bool = False
    """Whether the policy was, when the pod was submitted."""
    untranslated: bool = False
    """It asked by memory, and the webhook did not see it. It can never run."""
    evicted: float | None = None
    preempted: float | None = None
    preemption_seen: float = 0
    """When the watch brought it, as for `released`. `preempted` is the condition's own time."""
    """By the scheduler."""


class Change(NamedTuple):
    """A line of the driver's log. Edits from outside NVML, such as `reboot`, count as calls."""

    node: str
    call: str
    gpu: int | None
    instance: str | None
    uuid: str | None
    status: int
    time: float


class Fault(NamedTuple):
    kind: str
    node: str | None
    start: float
    noticed: float | None = None
    """For a fault of the hardware: when the Node first showed it."""
    profiles: Sequence[str] | None = None
    """For a fault of the hardware: what the devices that it struck were offered as."""
    uuid: str | None = None
    end: float | None = None
    """With `uuid`: where an outsider's process ran, and until when."""
    restarted: float | None = None
    """When the harness had started again all that it killed."""
    over: float = 0
    """When the harness had ended the fault, and seen the cluster recover."""


class Terms(NamedTuple):
    """What one version of a SharingPolicy allows, on every node."""

    time: float
    resource: str
    gpus: Sequence[int]
    profiles: Sequence[str]
    holders: int
    unit: int | None = None
    """Its `shareMiB`."""


class Report(NamedTuple):
    """The annotations of a Node that have changed, without their prefix."""

    node: str
    news: Mapping[str, str | None]


class Listing(NamedTuple):
    """A kubelet has got the first device list of a plugin that has just registered."""

    node: str
    resource: str
    time: float


@dataclass(frozen=True)
class Evidence:
    pods: Sequence[Pod] = ()
    changes: Sequence[Change] = ()
    faults: Sequence[Fault] = ()
    listings: Sequence[Listing] = ()
    syncs: Sequence[tuple[str, float]] = ()
    """When each node's kubelet was given a batch of pods."""
    checkpointed: Sequence[tuple[str, float]] = ()
    """The UID of each pod that a starting kubelet found in its checkpoint of devices, and when."""
    terms: Sequence[Terms] = ()
    reports: Sequence[Report] = ()
    leftovers: Sequence[str] = ()
    crashes: Sequence[str] = ()
    restarts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By node, the cause of each time that the keeper replaced its agent."""
    targets: Mapping[str, int] = field(default_factory=dict)


def load(folder: Path) -> Evidence:
    journal = defaultdict(list)
    for entry in _json_lines(folder / "journal.jsonl"):
        journal[entry.pop("event")].append(entry)
    (run,) = journal["run"]
    pods = defaultdict(dict)
    for entry in journal["pod"]:
        pods[entry["name"]] |= {key: value for key, value in entry.items() if key != "time"}
        if "preempted" in entry:
            pods[entry["name"]]["preemption_seen"] = entry["time"]
    for name, runs in _records((folder / RECORDS).read_text()).items():
        pods[name]["runs"] = runs
    changes, listings, syncs, checkpointed = [], [], [], []
    for path in sorted(folder.glob("driver-*.jsonl")):
        node = path.stem.removeprefix("driver-")
        changes += (Change(node, **line) for line in _json_lines(path))
        log = (folder / f"kubelet-{node}.log").read_text(errors="replace")
        listings += read_listings(node, log, run["time"])
        for time, what, rest in _kubelet_lines(log, run["time"]):
            if what == "SyncLoop ADD":
                syncs.append((node, time))
            elif what == "Get checkpoint entry":
                checkpointed.append((re.search(r'podUID="(.*?)"', rest)[1], time))
        for name, key, time in _admissions(log, run["time"]):
            pods[name].setdefault(key, time)
    return Evidence(
        pods=[Pod(**fields) for fields in pods.values()],
        changes=sorted(changes, key=lambda change: change.time),
        faults=[Fault(*map(entry.get, Fault._fields)) for entry in journal["fault"]],
        listings=listings,
        syncs=syncs,
        checkpointed=checkpointed,
        terms=[Terms(**entry) for entry in journal["terms"]],
        reports=[Report(entry["node"], entry["news"]) for entry in journal["node"]],
        leftovers=[entry["what"] for entry in journal["leftover"]],
        crashes=[*(entry["what"] for entry in journal["crash"]), *_alarms(folder)],
        restarts={
            log.stem.removeprefix("agent-"): _RESTART.findall(log.read_text(errors="replace"))
            for log in folder.glob("agent-*.log")
        },
        targets=run["targets"],
    )


def _records(text: str) -> dict[str, dict[str, Run]]:
    """Each line is: time, pod, container, `start` or `end`, any devices, `with`, and any limits."""
    pods = defaultdict(dict)
    for line in text.splitlines():
        head, _, tail = line.replace(",", " ").partition(" with")
        time, pod, container, what, *devices = head.split()
        limits = tuple(map(int, tail.split()))
        run = pods[pod].setdefault(container, Run(float(time), None, tuple(devices), limits))
        if what == "end":
            pods[pod][container] = run._replace(end=float(time))
    return pods


def read_listings(node: str, log: str, since: float) -> Iterator[Listing]:
    registered = set()
    for time, what, rest in _kubelet_lines(log, since):
        if what == "Registered client":
            registered.add(re.search(r'name="(.*?)"', rest)[1])
        elif what == "Processed device updates":
            resource = re.search(r'resourceName="(.*?)"', rest)[1]
            if resource in registered:
                registered.remove(resource)
                yield Listing(node, resource, time)


def _admissions(log: str, since: float) -> Iterator[tuple[str, str, float]]:
    keys = {"SyncLoop ADD": "arrived", "Pod admission denied": "rejected"}
    for time, what, rest in _kubelet_lines(log, since):
        if what in keys:
            for name in re.findall(rf'"{NAMESPACE}/(.*?)"', rest):
                yield name, keys[what], time


def _kubelet_lines(log: str, since: float) -> Iterator[tuple[float, str, str]]:
    """The kubelet runs in UTC, and leaves out the year."""
    began = datetime.fromtimestamp(since, UTC)
    for stamp, what, rest in _KUBELET_LINE.findall(log):
        year = began.year + (began.month == 12 and stamp.startswith("01"))
        yield datetime.strptime(f"{year}{stamp}Z", "%Y%m%d %H:%M:%S.%f%z").timestamp(), what, rest


def _alarms(folder: Path) -> Iterator[str]:
    for pattern in ("agent*.log", "planner*.log", "webhook*.log", "kubelet*.log"):
        for log in sorted(folder.glob(pattern)):
            yield from (f"{log.name}: {a}" for a in _ALARM.findall(log.read_text(errors="replace")))


def _json_lines(path: Path) -> Iterator[dict]:
    return map(json.loads, path.read_text().splitlines())
