"""In which shape each device is offered: its policy's, once that takes nothing from any pod."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from reslice.agent.hardware.devices import Device, Reading
from reslice.agent.state.usage import Usage
from reslice.model.annotations import Spec, Status
from reslice.model.device_lists import MAX_SHARES, overlong_list
from reslice.model.hardware import Gpu
from reslice.model.layouts import Slice
from reslice.model.shares import Rule, Shape, memory_of, shape_of


class Former(NamedTuple):
    """How a device was last listed."""

    profile: str
    """A UUID can return under another."""
    shape: Shape


def sharing_flaw(spec: Spec, gpus: Iterable[Gpu]) -> str | None:
    """Why the last good rules stay in force."""
    if spec.sharing and (overlong := overlong_list(spec.sharing, gpus)):
        return f"its spec makes more shares of {overlong[0]} than the kubelet accepts"
    return spec.sharing_garbled


def wanted_shapes(readings: Mapping[int, Reading], rules: Sequence[Rule]) -> dict[Slice, Shape]:
    return {
        device.place: shape_of(rules, reading.gpu, device.place.instance)
        for reading in readings.values()
        if reading.gpu
        for device in reading.devices
    }


def reported_shapes(
    status: Status, readings: Mapping[int, Reading], rules: Sequence[Rule]
) -> dict[str, Former]:
    """By UUID, for an agent whose state is lost. A unit that is not known errs on the high side."""
    shapes = {}
    for index, reading in readings.items():
        for device in reading.devices:
            instance = device.place.instance
            tally = status.shares.get(index, {}).get(instance)
            if reading.gpu and device.address and tally and 0 < tally.total <= MAX_SHARES:
                shape = shape_of(rules, reading.gpu, instance)
                if (shape.resource, shape.shares) != (tally.resource, tally.total):
                    mib = memory_of(reading.gpu, instance) // tally.total
                    shape = Shape(tally.resource, tally.total, mib, by_memory=True)
                shapes[device.address.uuid] = Former(instance.profile, shape)
    return shapes


def shape_now(
    device: Device,
    wanted: Shape,
    former: Mapping[str, Former],
    on_offer: Collection[tuple[str, str]],
    usage: Usage,
) -> Shape:
    """What is on offer keeps its shape until it has been withdrawn: a pod may be on its way."""
    if device.address is None:
        return wanted
    uuid, own = device.address.uuid, Shape(device.resource)
    known = former.get(uuid)
    old = known.shape if known and known.profile == device.place.instance.profile else own
    # The same shares with a larger allowance take nothing away, and the Node would not show the
    # planner that they are outdated.
    if old.mib < wanted.mib and old._replace(mib=wanted.mib) == wanted:
        return wanted
    if (old.resource, uuid) in on_offer:
        return old
    if not usage.is_held(device):
        return wanted
    # NVIDIA's `single` strategy hands a slice out under the shared name, but with no number.
    adopted = [Shape(wanted.resource)] if wanted.shares == 1 else []
    candidates = (old, wanted, *adopted)
    return next((s for s in candidates if not usage.held_unbeknown(device, s)), wanted)
