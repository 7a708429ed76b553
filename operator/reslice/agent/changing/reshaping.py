"""Withdraws idle devices that a policy now shares otherwise. The next pass offers them anew."""

import math
import time

from reslice.agent.changing.jobs import FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS
from reslice.agent.cluster import View
from reslice.agent.deviceplugin.withdrawal import NotWithdrawnError, Withdrawals
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers
from reslice.model.layouts import Slice


class Reshaping:
    def __init__(self, withdrawals: Withdrawals) -> None:
        self._withdrawals = withdrawals
        self._failures: dict[Slice, tuple[float, str]] = {}
        """When each last failed, and why."""
        self._pause = 0.0
        self._retry_at = 0.0

    def errors(self, state: NodeState) -> dict[int, str]:
        return {
            place.gpu: f"cannot withdraw {place.instance} to share it as its policy says: {cause}"
            for place, (_, cause) in self._failures.items()
            if place in state.reshapable
        }

    async def step(self, view: View, state: NodeState, offers: Offers) -> float:
        """Returns for how long the loop may rest."""
        due = {offer.place for offer in offers.values() if offer.healthy} & state.reshapable
        self._failures = {place: f for place, f in self._failures.items() if place in due}
        if not self._failures:
            self._pause = 0
        places = due - self._failures.keys()
        if self._failures and not places:
            if (rest := self._retry_at - time.monotonic()) > 0:
                return rest
            # Alone, or one device that the placeholder can never get would hold up all.
            places = {min(due, key=self._failures.__getitem__)}
        places -= state.parked
        if not places or self._withdrawals.must_wait(view, places):
            return math.inf
        try:
            await self._withdrawals.withdraw(places, state.held)
        except NotWithdrawnError as error:
            self._failures |= dict.fromkeys(places, (time.monotonic(), str(error)))
            self._pause = min(2 * self._pause or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._pause
        return 0
