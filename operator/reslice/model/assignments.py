"""The devices that the planner has found for a request by memory, as it records them on the pod."""

from pydantic import Field, field_validator

from reslice.model.hardware import MAX_GPUS
from reslice.model.layouts import Instance, Slice
from reslice.model.limits import MAX_ASSIGNMENT
from reslice.model.records import Record


class AssignedDevice(Record):
    """One device of one container."""

    container: str = Field(max_length=63)
    gpu: int = Field(ge=0, lt=MAX_GPUS)
    uuid: str = Field(max_length=128)
    """The GPU's. It outranks the index, which a reboot can change."""
    instance: str = "whole"

    @field_validator("instance")
    @classmethod
    def _is_an_instance(cls, text: str) -> str:
        return str(Instance.parse(text))

    @property
    def place(self) -> Slice:
        return Slice(self.gpu, Instance.parse(self.instance))


class Assignment(Record):
    node: str = Field(max_length=253)
    devices: tuple[AssignedDevice, ...]


def decode_assignment(text: str | None) -> Assignment | None:
    if not text or len(text) > MAX_ASSIGNMENT:
        return None
    try:
        return Assignment.model_validate_json(text)
    except ValueError:
        return None
