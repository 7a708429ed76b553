"""What follows from one reading of the GPUs and their use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from reslice.agent.hardware.devices import Device, Reading
from reslice.agent.state.health import faulty_places
from reslice.agent.state.shapes import Former, shape_now, wanted_shapes
from reslice.agent.state.usage import Usage
from reslice.model.annotations import Spec, State
from reslice.model.faults import Fault
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.profiles import WHOLE_GPU, resource_of
from reslice.model.shares import Rule, Shape, Tally

_PENDING = "a switch of its MIG mode is pending"


def devices_of(readings: Mapping[int, Reading]) -> list[Device]:
    return [device for reading in readings.values() for device in reading.devices]


def gpus_of(readings: Mapping[int, Reading]) -> tuple[Gpu, ...]:
    return tuple(reading.gpu for reading in readings.values() if reading.gpu)


def is_doomed(spec: Spec, place: Slice) -> bool:
    return place.instance not in spec.layouts.get(place.gpu, (place.instance,))


@dataclass(frozen=True)
class NodeState:
    readings: Mapping[int, Reading]
    usage: Usage
    pods: frozenset[str] = frozenset()
    faults: tuple[Fault, ...] = ()
    rules: tuple[Rule, ...] = ()
    former: Mapping[str, Former] = field(default_factory=dict)
    on_offer: Collection[tuple[str, str]] = ()

    @property
    def devices(self) -> list[Device]:
        return devices_of(self.readings)

    @property
    def resources(self) -> list[str]:
        """Every name that the hardware can offer: a pod that asks for an unregistered one runs
        without a device."""
        grids = (gpu.grid for gpu in gpus_of(self.readings) if gpu.grid)
        possible = (resource_of(name) for grid in grids for name in grid.by_name)
        present = (shape.resource for shape in self.shapes.values())
        shared = (rule.resource_name for rule in self.rules)
        return list(dict.fromkeys([WHOLE_GPU, *possible, *present, *shared]))

    @cached_property
    def _wanted(self) -> dict[Slice, Shape]:
        own = {device.place: Shape(device.resource) for device in self.devices}
        return own | wanted_shapes(self.readings, self.rules)

    @cached_property
    def shapes(self) -> dict[Slice, Shape]:
        return {
            d.place: shape_now(d, self._wanted[d.place], self.former, self.on_offer, self.usage)
            for d in self.devices
        }

    @cached_property
    def outdated(self) -> set[Slice]:
        return {place for place, shape in self.shapes.items() if shape != self._wanted[place]}

    @cached_property
    def reshapable(self) -> set[Slice]:
        return {d.place for d in self.devices if not self.usage.is_held(d)} & self.outdated

    @property
    def parked(self) -> set[Slice]:
        """Devices of which a placeholder holds something under their present name."""
        held = {(h.resource, h.uuid) for h in self.usage.holdings if h.by_placeholder}
        named = ((d.place, self.shapes[d.place].resource, u) for d in self.devices for u in d.uuids)
        return {place for place, resource, uuid in named if (resource, uuid) in held}

    @property
    def shares(self) -> dict[int, dict[Instance, Tally]]:
        tallies: dict[int, dict[Instance, Tally]] = {}
        for device in self.devices:
            gpu, instance = device.place
            if device.address and (shape := self.shapes[device.place]) != Shape(device.resource):
                used = min(len(self.usage.records(device)), shape.size)
                tallies.setdefault(gpu, {})[instance] = Tally(shape.resource, used, shape.size)
        return tallies

    @property
    def states(self) -> dict[int, dict[Instance, str]]:
        faulty = self.faulty
        return {
            gpu: {
                device.place.instance: State.FAULTY
                if device.place in faulty
                else self.usage.state(device)
                for device in reading.devices
            }
            for gpu, reading in self.readings.items()
            if not reading.error
        }

    @property
    def holders(self) -> dict[int, dict[Instance, str]]:
        return {
            gpu: {d.place.instance: pod for d in reading.devices if (pod := self.usage.holder(d))}
            for gpu, reading in self.readings.items()
        }

    def with_pending_switches(
        self, errors: Mapping[int, str], told: Collection[int]
    ) -> dict[int, str]:
        """A GPU has one error, and no other may hide this one. That of `told` names it already."""
        errors = dict(errors)
        for gpu in (gpu for gpu, reading in self.readings.items() if reading.switch_pending):
            if gpu not in errors:
                errors[gpu] = f"{_PENDING} until the GPU is reset or the node rebooted"
            elif gpu not in told:
                errors[gpu] += f"; {_PENDING}"
        return errors

    @property
    def faulty(self) -> set[Slice]:
        return faulty_places(self.faults, (device.place for device in self.devices))

    @property
    def being_destroyed(self) -> set[Slice]:
        doomed = ((gpu, reading.doomed or ()) for gpu, reading in self.readings.items())
        return {Slice(gpu, instance) for gpu, instances in doomed for instance in instances}

    @property
    def used(self) -> set[Slice]:
        return {device.place for device in self.devices if self.usage.state(device) == State.USED}

    @property
    def held(self) -> set[tuple[str, str]]:
        """The sound offers that the kubelet has given to a pod."""
        unsound = self.faulty | self.being_destroyed
        sound = (device for device in self.devices if device.place not in unsound)
        existing = {(self.shapes[d.place].resource, d.address.uuid) for d in sound if d.address}
        holdings = (holding for holding in self.usage.holdings if not holding.by_placeholder)
        return existing & {(holding.resource, holding.uuid) for holding in holdings}

    @property
    def departed(self) -> set[str]:
        """Pods that are gone, although a record of theirs lasts."""
        recorded = {record.pod for record in self.usage.allocations.values() if record.pod}
        return recorded - self.pods - {holding.pod for holding in self.usage.holdings}

    @property
    def squatted(self) -> set[Slice]:
        """Slices with a process that belongs to no pod, or to one that was force-deleted."""

        def has_owner(device: Device) -> bool:
            known = self.usage.records(device).values()
            return bool(self.usage.holder(device)) or any(
                allocation.pod in (None, *self.pods) for allocation in known
            )

        # On a whole GPU, that may be a display server, which does no harm.
        slices = (device for device in self.devices if device.place.instance != WHOLE)
        return {device.place for device in slices if device.processes and not has_owner(device)}

    @property
    def taken_unbeknown(self) -> set[Slice]:
        """In use without the kubelet knowing, so it would hand them to a pod."""
        held = (d for d in self.devices if self.usage.held_unbeknown(d, self.shapes[d.place]))
        return self.squatted | {device.place for device in held}

    @property
    def unsettled(self) -> bool:
        """Some use will end with no event from the API server."""
        return any(
            self.usage.state(device) == State.USED and not self.usage.holder(device)
            for device in self.devices
        )
