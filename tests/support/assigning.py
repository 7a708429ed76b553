"""The annotations that the webhook and the planner leave on a pod, written by hand."""

from reslice.model.assignments import AssignedDevice, Assignment
from reslice.model.names import ASSIGNMENT_ANNOTATION, REQUEST_ANNOTATION
from reslice.model.requests import ANY_GPU, ContainerRequest, MemoryRequest, encode_request

SHARED = "nvidia.com/gpu.shared"


def ask(mib, container="main", resource=SHARED, **fields):
    return ContainerRequest(container=container, memory_mib=mib, resource=resource, **fields)


def seat(uuid, container="main", instance="whole"):
    """With a wrong index, as after a reboot: only the UUID may count."""
    return AssignedDevice(container=container, gpu=15, uuid=uuid, instance=instance)


def notes(asks, node=None, seats=(), gpus=ANY_GPU):
    written = {
        REQUEST_ANNOTATION: encode_request(MemoryRequest(containers=tuple(asks), gpus=gpus), {})
    }
    if seats:
        assignment = Assignment(node=node, devices=tuple(seats))
        written[ASSIGNMENT_ANNOTATION] = assignment.model_dump_json()
    return written
