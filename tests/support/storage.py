"""Claims, volumes and StorageClasses in a line each."""

from reslice.model.storage import parse_claim, parse_storage_class, parse_volume

ONE_POD = "ReadWriteOncePod"
EPHEMERAL = {"name": "scratch", "ephemeral": {}}
SIZE = {"storage": "1Gi"}


def mounting(*names):
    """Part of a pod's spec."""
    return {"volumes": [{"name": n, "persistentVolumeClaim": {"claimName": n}} for n in names]}


def claim(name, volume="disk", mode="ReadWriteMany", owner=None, of_class=None, namespace="team"):
    """It is bound unless `volume` is None. `owner` is the UID of a pod."""
    metadata = {"namespace": namespace, "name": name}
    if volume:
        metadata["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    if owner:
        reference = {"apiVersion": "v1", "kind": "Pod", "name": "owner", "controller": True}
        metadata["ownerReferences"] = [reference | {"uid": owner}]
    spec = {"accessModes": [mode], "volumeName": volume, "storageClassName": of_class}
    return {
        "kind": "PersistentVolumeClaim",
        "metadata": metadata,
        "spec": spec | {"resources": {"requests": SIZE}},
        "status": {"phase": "Bound" if volume else "Pending"},
    }


def volume(name="disk"):
    spec = {"capacity": SIZE, "hostPath": {"path": "/unused"}, "accessModes": ["ReadWriteMany"]}
    return {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def storage_class(name, mode):
    fields = {"provisioner": "example.com/none", "volumeBindingMode": mode}
    return {"kind": "StorageClass", "metadata": {"name": name}, **fields}


def stored(*claims):
    """The fields of a snapshot with these claims, the volume `disk`, and two classes."""
    classes = storage_class("now", "Immediate"), storage_class("late", "WaitForFirstConsumer")
    return {
        "claims": tuple(map(parse_claim, claims)),
        "volumes": (parse_volume(volume()),),
        "storage_classes": tuple(map(parse_storage_class, classes)),
    }
