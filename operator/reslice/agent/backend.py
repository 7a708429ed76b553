"""What the agent's loop needs of a way to hand devices to the kubelet."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from reslice.agent.cluster import View
from reslice.agent.hardware.devices import Reading
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers
from reslice.agent.state.usage import Allowance, Usage
from reslice.model.annotations import Counted
from reslice.model.dra.descriptions import DraStatus
from reslice.model.layouts import Slice


class KubeletError(Exception):
    """The kubelet cannot be reached, or refuses."""


class NotWithdrawnError(Exception):
    """Nobody knows whether a pod is on its way to the devices, so they stay on offer."""


@dataclass(frozen=True, slots=True)
class Publication:
    """How `Backend.publish` went."""

    serving: bool
    obstacle: str | None = None
    """Why no device of the node could be given to a container."""
    gpu_errors: Mapping[int, str] = field(default_factory=dict)
    other_plugin: str | None = None
    placeholder_refusal: str | None = None
    counted: Counted = field(default_factory=dict)
    dra: DraStatus | None = None


class Backend(Protocol):
    """A pass calls `holders`, `publish` and `clean_up`, and then may `withdraw` or `drain`.

    Each of those may raise KubeletError or ApiError.
    """

    @property
    def offers(self) -> Offers:
        """The devices that the kubelet has been told of."""

    async def run(self) -> None:
        """Does the work that belongs to no pass, until it is cancelled."""

    async def holders(self, view: View | None, readings: Mapping[int, Reading]) -> Usage:
        """Finds out who holds what. Without a view, no device that was in use becomes free."""

    async def publish(self, view: View, state: NodeState, withheld: set[Slice]) -> Publication:
        """Offers what exists, and returns once kubelet and scheduler can know.

        `withheld` devices are not put on offer, but stay there if they are.
        """

    async def resume(self, state: NodeState) -> None:
        """Offers again what was on offer, without the API server."""

    async def clean_up(self, view: View, state: NodeState) -> float:
        """Finishes earlier withdrawals. Returns the seconds until it must be called again."""

    def can_withdraw(self, view: View, places: Collection[Slice]) -> bool:
        """False while an earlier withdrawal is in the way."""

    async def withdraw(self, state: NodeState, places: Collection[Slice]) -> bool:
        """Takes idle devices off offer, so that no pod holds them or is on its way to them.

        Returns False if a pod got there first. Raises NotWithdrawnError.
        """

    async def drain(self, view: View, state: NodeState, places: Collection[Slice]) -> None:
        """Takes devices off offer that pods still hold, so that they are not handed on."""

    def allowances(self, view: View, state: NodeState) -> Sequence[Allowance]:
        """How much of a shared device's memory each container was given."""

    async def prepare_stop(self) -> None:
        """Returns at the safest time for `stop`. Passes go on meanwhile."""

    async def stop(self) -> None:
        """Takes everything off offer, failing no pod that is on its way."""
