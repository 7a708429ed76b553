"""The annotations that the webhook and the planner leave on a pod, written by hand."""

from reslice.model.assignments import Assignment, Seat
from reslice.model.names import ASSIGNMENT_ANNOTATION, WISH_ANNOTATION
from reslice.model.requests import ANY_GPU, ContainerRequest, MemoryRequest, encode_wish

SHARED = "nvidia.com/gpu.shared"


def ask(mib, container="main", resource=SHARED, **fields):
    return ContainerRequest(container=container, memory_mib=mib, resource=resource, **fields)


def seat(uuid, container="main", instance="whole"):
    """With a wrong index, as after a reboot: only the UUID may count."""
    return Seat(container=container, gpu=15, uuid=uuid, instance=instance)


def notes(asks, node=None, seats=(), gpus=ANY_GPU):
    written = {WISH_ANNOTATION: encode_wish(MemoryRequest(asks=tuple(asks), gpus=gpus), {})}
    if seats:
        assignment = Assignment(node=node, devices=tuple(seats))
        written[ASSIGNMENT_ANNOTATION] = assignment.model_dump_json()
    return written
