"""Objects as people type them, and the commands run on them in this process."""

import json
from collections import Counter

import yaml
from typer.testing import CliRunner

from reslice.cli.main import app

H100 = "NVIDIA-H100-80GB-HBM3"


def node(name, *gpus, product=H100, count=None, labels=None, notes=None, allocatable=None):
    """Each of `gpus` is a `status-gpu-*` annotation."""
    notes = {f"status-gpu-{index}": text for index, text in enumerate(gpus)} | (notes or {})
    known = {"nvidia.com/gpu.product": product, "nvidia.com/gpu.count": str(count or len(gpus))}
    metadata = {
        "name": name,
        "labels": known | (labels or {}),
        "annotations": {f"reslice.dev/{key}": value for key, value in notes.items()},
    }
    status = {"status": {"allocatable": allocatable}} if allocatable else {}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, **status}


def pod(key, *profiles, limits=None, metadata=None, status=None, **spec):
    namespace, _, name = key.rpartition("/")
    slices = {f"nvidia.com/mig-{profile}": n for profile, n in Counter(profiles).items()}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace or None, **(metadata or {})},
        "spec": {"containers": [{"resources": {"limits": slices | (limits or {})}}], **spec},
        **({"status": status} if status else {}),
    }


def policy(**spec):
    metadata = {"name": "default"}
    return {"kind": "PartitionPolicy", "metadata": metadata, "spec": spec}


def sharing(**spec):
    return {"kind": "SharingPolicy", "metadata": {"name": "shared"}, "spec": spec}


def configmap(table, **metadata):
    metadata = {"name": "reslice-geometries", **metadata}
    return {"kind": "ConfigMap", "metadata": metadata, "data": {"table.yaml": table}}


def as_list(*objects):
    return {"apiVersion": "v1", "items": list(objects), "kind": "List", "metadata": {}}


def run(*arguments):
    env = {"KUBECONFIG": "/nonexistent"}
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


def save(folder, *objects):
    path = folder / "saved.yaml"
    path.write_text(yaml.safe_dump_all(objects))
    return path


def as_json(*arguments):
    done = run(*arguments, "-o", "json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def complaint(*arguments):
    """What a command says of bad input."""
    done = run(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    return done.stderr
