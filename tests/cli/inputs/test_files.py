"""Files as people save them, and as they break."""

import copy
import gzip
import json

import pytest
import yaml

from reslice.cli.inputs import parsers
from tests.cli.saved import (
    as_json,
    as_list,
    complaint,
    configmap,
    node,
    pod,
    policy,
    run,
    save,
    sharing,
)
from tests.support.resizing import RESIZES, granted
from tests.support.storage import claim

NODE = node("n1", "1g.10gb@0=used,2g.20gb@4=free")
POD = pod("team/train", "3g.40gb")
YAML = yaml.safe_dump(as_list(NODE, POD))
JSON = json.dumps(as_list(NODE, POD), indent=4)
CHANGES = [{"node": "n1", "gpu": 0, "create": ["3g.40gb@4"], "destroy": ["2g.20gb@4"]}]
OTHERS = [
    {"kind": "Service", "metadata": 3},
    {"kind": "ConfigMap", "metadata": {"name": "other"}, "data": {"a": "[}"}},
    {"apiVersion": "longhorn.io/v1beta2", "kind": "Node", "metadata": {"name": "n1"}},
]
TYPED = """\
# Nothing is quoted, and nothing that the API server would add is here.
---
kind: Node
metadata:
  name: n1
  labels: &gpu
    nvidia.com/gpu.product: NVIDIA H100 80GB HBM3
    nvidia.com/gpu.count: 2
    driver: 535.10
    spot: true
  annotations:
    reslice.dev/status-gpu-0: 1g.10gb@0=used, 2g.20gb@4=free
    reslice.dev/status-gpu-1: 7g.80gb@0=used
spec:
  unschedulable: false
---
kind: Pod
metadata: {generateName: train-, creationTimestamp: null}
spec:
  nodeSelector: {driver: "535.10", spot: "true"}
  containers:
    - resources:
        <<: {limits: {nvidia.com/mig-3g.40gb: 1, cpu: 0.5}}
        requests:
status: {}
---
"""


def typed_list(kind, raw, sort_keys=False):
    item = {key: value for key, value in raw.items() if key not in ("kind", "apiVersion")}
    return json.dumps({"kind": f"{kind}List", "items": [item]}, sort_keys=sort_keys)


FORMS = {
    "YAML List": YAML,
    "JSON List": JSON,
    "documents": yaml.safe_dump_all([None, NODE, *OTHERS, POD]),
    "flow YAML": yaml.safe_dump(as_list(NODE, POD), default_flow_style=True),
    "JSON after JSON": json.dumps(NODE) + json.dumps(as_list(*OTHERS)) + "\n" + json.dumps(POD),
    "JSON documents": f"{json.dumps(NODE)}\n---\n{json.dumps(POD)}",
    "JSON array": json.dumps([as_list(NODE), POD]),
    "YAML array": yaml.safe_dump([NODE, POD]),
    "the API's own lists": typed_list("Node", NODE) + typed_list("Pod", POD, sort_keys=True),
    "typed by hand": TYPED,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_plan(path, form):
    path.write_text(FORMS[form])

    assert as_json("plan", "-f", path)["changes"] == CHANGES


@pytest.mark.parametrize("text", [YAML, JSON], ids=["YAML", "JSON"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_windows_saves_is_read(path, text, encoding):
    path.write_text(text, encoding, newline="\r\n")

    assert as_json("plan", "-f", path)["changes"] == CHANGES


def test_an_annotation_with_no_value_is_an_empty_gpu(path):
    path.write_text(TYPED.replace(" 1g.10gb@0=used, 2g.20gb@4=free", ""))

    assert as_json("plan", "-f", path)["changes"] == [CHANGES[0] | {"destroy": []}]


def test_json_is_read_across_the_ends_of_its_buffer(path, monkeypatch):
    monkeypatch.setattr(parsers, "_LOOKAHEAD", 1000)
    pods = [pod(f"p{number}", "3g.40gb") for number in range(200)]
    text = json.dumps(as_list(NODE, *pods), indent=1)
    path.write_text(text)

    assert len(as_json("plan", "-f", path)["waiting"]) == 199
    path.write_text(text.replace('"p150"', "p150"))
    line = text.count("\n", 0, text.index('"p150"')) + 1
    assert f"line {line}: expecting value" in complaint("plan", "-f", path)


@pytest.mark.parametrize(
    ("text", "end"), [(YAML, YAML.index("kind: List") + 9), (JSON, len(JSON))], ids=["YAML", "JSON"]
)
def test_a_list_that_is_cut_anywhere_is_refused(path, text, end):
    for length in range(1, end, 13):
        path.write_text(text[:length])
        assert str(path) in complaint("plan", "-f", path)
    path.write_text(text[: text.index("train")])
    assert "the file is cut off" in complaint("plan", "-f", path)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
BROKEN = {
    "empty": ("", "the file is empty"),
    "only comments": ("# nothing\n---\n", "the file is empty"),
    "kubectl's table": ("NAME   STATUS   AGE\nn1     Ready    3d\n", "a table or a description"),
    "kubectl describe": ("Name:     n1\nLabels:   a=b\n", "a table or a description"),
    "kubectl's error": ("No resources found\n", "expected a Kubernetes object"),
    "deep YAML": ("a: " + "[" * 200_000, "nest"),
    "deep block YAML": ("- " * 200_000, "nested more than 100 deep"),
    "deep JSON": ('{"a":' * 200_000, "nested too deep"),
    "alias bomb": (BOMB, "aliases expand to more than"),
    "alias in itself": ("a: &a [*a]", "no complete anchor"),
    "no separator": (YAML + YAML, "appears twice; is a '---' missing?"),
    "object twice": (f"{YAML}---\n{YAML}", "Node n1: it appears twice, first in"),
    "mistyped kind": (yaml.safe_dump(POD | {"kind": "Pod."}), "'Pod.' is not a kind"),
    "tab": ("kind: Pod\nspec:\n\tcontainers: []\n", "line 3: found a tab"),
    "fence": (f"```yaml\n{YAML}```\n", "line 1: found a Markdown fence"),
    "comment in JSON": ('// mine\n{\n  "kind": "Pod"\n}', "line 1: found a comment with //"),
    "no-break space": ("kind:\xa0Pod\nspec: {}\n", "line 1: found a no-break space"),
    "no-break indent": ("kind: Pod\nspec:\n\xa0\xa0nodeName: a\n", "line 3: found a no-break"),
    "template": ("kind: Pod\nmetadata:\n  name: {{ .Name }}\n", "template"),
    "bare table": ("- models: [A30]\n  allowedGeometries: []\n", "--configmap"),
    "compressed": (gzip.compress(YAML.encode(), mtime=0), "not text"),
    "broken table": (yaml.safe_dump(configmap("- models: 3")), "key table.yaml, line 1"),
    "bad policy": (yaml.safe_dump(policy(migMode="On")), "PartitionPolicy default: migMode"),
    "misspelt unit": (
        yaml.safe_dump(sharing(shareMib=1024)),
        "SharingPolicy shared: set either replicas or shareMiB; "
        "this release does not know 'shareMib' (did you mean shareMiB?)",
    ),
    "unit with a suffix": (yaml.safe_dump(sharing(shareMiB="1Gi")), "should be a whole number"),
    "reserved name": (
        yaml.safe_dump(sharing(replicas=2, resourceName="kubernetes.io/gpu")),
        "resourceName: must not be in kubernetes.io",
    ),
    "empty quantity": (YAML.replace("3g.40gb: 1", "3g.40gb:"), "500m or 4Gi, not null"),
    "no such day": (
        yaml.safe_dump(pod("p", metadata={"creationTimestamp": "2025-02-30T00:00:00Z"})),
        "metadata.creationTimestamp should be a time such as",
    ),
    "misspelt effect": (
        yaml.safe_dump(NODE | {"spec": {"taints": [{"key": "a", "effect": "Never"}]}}),
        "taints[0].effect should be 'NoSchedule', 'PreferNoSchedule' or 'NoExecute', not 'Never'",
    ),
    "null where a field is required": (
        yaml.safe_dump(POD | {"spec": {"containers": None}}),
        "Pod team/train: spec.containers is missing",
    ),
    "bad quantity": (
        YAML.replace("3g.40gb: 1", "3g.40gb: -1"),
        "Pod team/train: spec.containers[0].resources.limits.nvidia.com/mig-3g.40gb should be",
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_named_with_the_cause(path, case):
    content, cause = BROKEN[case]
    path.write_bytes(content if isinstance(content, bytes) else content.encode())

    said = complaint("plan", "-f", path)

    assert said.startswith(f"reslice: {path}: ")
    assert cause in said


def places(value):
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


EXPRESSIONS = [{"key": "a", "operator": "NotIn", "values": ["b"]}]
SELECTOR = {"matchLabels": {"a": "b"}, "matchExpressions": EXPRESSIONS}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TERMS = {"nodeSelectorTerms": [{"matchExpressions": EXPRESSIONS}]}
TERM = {"topologyKey": "zone", "labelSelector": SELECTOR, "matchLabelKeys": ["a"]}
STAMP = "2025-01-01T00:00:00Z"
CONDITIONS = [{"type": "Ready", "status": "True", "lastTransitionTime": STAMP}]
RESIZED = RESIZES["within pod-level requests"][0]
RICH = [
    node("n2", "", allocatable={"cpu": "4"})
    | {"spec": {"taints": [{"key": "a", "value": "b", "effect": "NoSchedule"}]}},
    pod(
        "team/rich",
        "1g.10gb",
        metadata={"uid": "u", "creationTimestamp": STAMP, "labels": {"a": "b"}},
        status={"phase": "Pending", "conditions": CONDITIONS, "nominatedNodeName": "n1"},
        priority=3,
        initContainers=[{"restartPolicy": "Always", "ports": [{"hostPort": 80}]}],
        affinity={"nodeAffinity": {REQUIRED: TERMS}, "podAntiAffinity": {REQUIRED: [TERM]}},
        tolerations=[{"key": "a", "operator": "Exists", "effect": "NoSchedule"}],
        topologySpreadConstraints=[TERM | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
        volumes=[
            {"name": "d", "persistentVolumeClaim": {"claimName": "c"}},
            {"name": "e", "ephemeral": {}},
        ],
    ),
    pod("resized", nodeName="n1", status=RESIZED[1] | granted(2, 2), **RESIZED[0]),
    claim("c", owner="u"),
    policy(nodeSelector=SELECTOR, gpus=[0], keepReady={"1g.10gb": 1}, dryRun=False),
    sharing(replicas=2, devices={"gpus": [0], "models": ["H100"], "profiles": ["1g.10gb"]}),
    configmap("[]") | {"binaryData": {"more.yaml": "W10="}},
    {"kind": "PriorityClass", "metadata": {"name": "high"}, "value": 5, "globalDefault": True},
    {
        "kind": "PersistentVolume",
        "metadata": {"name": "v"},
        "spec": {"nodeAffinity": {"required": TERMS}},
    },
]


@pytest.mark.parametrize("raw", RICH, ids=lambda raw: raw["kind"])
def test_no_wrong_type_anywhere_ends_in_a_traceback(path, raw):
    raw = json.loads(json.dumps(raw))
    statuses = set()
    for parent, key in list(places(raw)):
        right = parent[key]
        for parent[key] in (None, True, "x", [["x"]], {"x": {}}):
            path.write_text(json.dumps(as_list(NODE, POD, raw)))
            statuses.add(run("plan", "-f", path, "-o", "json").exit_code)
        parent[key] = right
    assert statuses == {0, 2}


def test_a_misspelt_field_that_would_widen_a_policy_is_named(tmp_path):
    typo = sharing(replicas=2, devices={"gpu": [0]})

    planned = as_json("plan", "-f", save(tmp_path, NODE, policy(), typo))

    assert planned["warnings"] == [
        "SharingPolicy shared: MIG is on for 1 selected GPU (n1 GPU 0). "
        "Share slices with devices.profiles, or turn it off.",
        "Policy shared: this release does not know 'devices.gpu' (did you mean gpus?).",
    ]


def test_a_copied_pod_with_the_same_uid_is_a_pod_of_its_own(tmp_path):
    first = pod("a", "1g.10gb", metadata={"uid": "same"})
    second = copy.deepcopy(first)
    second["metadata"]["name"] = "b"

    planned = as_json("plan", "-f", save(tmp_path, node("n1", ""), first, second))

    assert [placed["pod"] for placed in planned["placements"]] == ["default/a", "default/b"]


def test_now_is_the_newest_timestamp_that_is_not_a_deadline(tmp_path):
    beat = {"type": "Ready", "status": True, "lastHeartbeatTime": "2025-03-01 12:00:00+02:00"}
    leaving = {"creationTimestamp": STAMP, "deletionTimestamp": "2025-04-01T00:00:00Z"}
    objects = NODE | {"status": {"conditions": [beat]}}, pod("a", metadata=leaving)

    assert as_json("plan", "-f", save(tmp_path, *objects))["now"] == "2025-03-01T10:00:00Z"
