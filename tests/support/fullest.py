"""All that agent and planner could have to say of one node, under the longest names."""

from reslice.model.annotations import Management, Spec, State, Status
from reslice.model.families import family_of
from reslice.model.faults import Fault
from reslice.model.hardware import Gpu
from reslice.model.layouts import Slice
from reslice.model.reservations import Cooldown, HoldFor, Reservation

GRID = family_of("NVIDIA H100 80GB HBM3").grid
CARVED = frozenset(GRID.placements("1g.10gb"))
UID = "0" * 36
PLAN = f"{10**11}-{10**11}"


def longest_key(suffix):
    return f"{'n' * 63}/{suffix:p>253}"


def fullest_status(count, letter="e"):
    """Every slice is held and faulty, and so is every GPU. Errors consist of `letter`."""
    gpus = tuple(Gpu(i, f"GPU-{i:036}", "NVIDIA H100 80GB HBM3", 81559, GRID) for i in range(count))
    error = letter * 400
    return Status(
        plan=PLAN,
        gpus=gpus,
        states={gpu.index: dict.fromkeys(CARVED, State.FAULTY) for gpu in gpus},
        holders={gpu.index: dict.fromkeys(CARVED, longest_key("holder")) for gpu in gpus},
        gpu_errors={gpu.index: error for gpu in gpus},
        error=error,
        other_plugin=error,
        placeholder_refusal=error,
        faults=tuple(
            Fault(gpu=gpu.index, uuid=gpu.uuid, instance=at, xid=119, boot=UID, last_clear="c" * 64)
            for gpu in gpus
            for at in (None, *sorted(map(str, CARVED)))
        ),
    )


def fullest_spec(count, resting=0):
    """Every slice drains and is reserved. `resting` more pods have a cooldown."""
    layouts = dict.fromkeys(range(count), CARVED)
    slices = [Slice(gpu, instance) for gpu in layouts for instance in sorted(CARVED)]
    reservations = [
        Reservation(longest_key(f"b{n}"), UID, (s,), 2**39) for n, s in enumerate(slices)
    ]
    cooldowns = tuple(Cooldown(HoldFor(longest_key(f"a{n}"), UID), 2**39) for n in range(resting))
    management = Management(name="p" * 253, mig_mode="Enable")
    return Spec(
        PLAN, layouts, management, tuple(sorted(reservations)), drains=layouts, cooldowns=cooldowns
    )
