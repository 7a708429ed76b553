"""Nodes that are served through DRA, and their claims, for tests of the planner alone."""

from dataclasses import replace

from reslice.model.dra import DRIVER
from reslice.model.dra.classes import nvidia_classes
from reslice.model.dra.descriptions import Board, Description, DraStatus, encode_dra
from reslice.model.dra.devices import device_name, pool_name
from reslice.model.layouts import Instance, Slice
from reslice.model.neighbours import APIS
from tests.support.builders import World, node

HOPPER = Board("Nvidia", "Hopper", "", "9.0", "580.65.06", "13.0")


def dra_node(name, *gpus, status=None, **fields):
    """`status` has further fields of `DraStatus`."""
    described = {at: Description(HOPPER, f"0000:{at:02x}:00.0") for at in range(len(gpus))}
    notes = {"status-dra": encode_dra(DraStatus(described, **(status or {})))}
    return node(name, *gpus, notes=notes, labels={"reslice.dev/backend": "dra"}, **fields)


def allocated(claim, name, *places, pods=()):
    """Gives the claim these devices of a node, each as `0:1g.10gb@3`, for pods by UID."""
    slices = [Slice(int(gpu), Instance.parse(it)) for gpu, it in (p.split(":") for p in places)]
    results = [
        {
            "request": "r0",
            "driver": DRIVER,
            "pool": pool_name(name, place.gpu),
            "device": device_name(place),
        }
        for place in slices
    ]
    consumers = [{"uid": uid} for uid in pods]
    return claim | {
        "status": {"allocation": {"devices": {"results": results}}, "reservedFor": consumers}
    }


class DraWorld(World):
    """It also has NVIDIA's two classes, and any claims and templates. Nothing allocates them."""

    def __init__(self, *objects, **fields):
        self.dra = {}
        super().__init__(*nvidia_classes(), *objects, **fields)

    def add(self, *objects):
        apis = {api.kind: api for api in APIS if api.is_dra}
        for raw in objects:
            if api := apis.get(raw["kind"]):
                self.dra[raw["kind"], raw["metadata"]["name"]] = api.parse(raw)
            else:
                super().add(raw)

    def snapshot(self):
        return replace(super().snapshot(), dra=tuple(self.dra.values()))
