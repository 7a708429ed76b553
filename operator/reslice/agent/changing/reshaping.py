"""Withdraws idle devices that a policy now shares otherwise. The next pass offers them anew."""

import math
import time

from reslice.agent.changing.agenda import FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS
from reslice.agent.changing.handover import Handover, NotWithdrawnError
from reslice.agent.cluster import View
from reslice.agent.state.offers import Offers
from reslice.agent.state.survey import Survey
from reslice.model.layouts import Slice


class Reshaping:
    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._failures: dict[Slice, tuple[float, str]] = {}
        """When each last failed, and why."""
        self._pause = 0.0
        self._retry_at = 0.0

    def errors(self, survey: Survey) -> dict[int, str]:
        return {
            place.gpu: f"cannot withdraw {place.instance} to share it as its policy says: {cause}"
            for place, (_, cause) in self._failures.items()
            if place in survey.reshapable
        }

    async def step(self, view: View, survey: Survey, offers: Offers) -> float:
        """Returns for how long the loop may rest."""
        due = {offer.place for offer in offers.values() if offer.healthy} & survey.reshapable
        self._failures = {place: f for place, f in self._failures.items() if place in due}
        if not self._failures:
            self._pause = 0
        places = due - self._failures.keys()
        if self._failures and not places:
            if (rest := self._retry_at - time.monotonic()) > 0:
                return rest
            # Alone, or one device that the placeholder can never get would hold up all.
            places = {min(due, key=self._failures.__getitem__)}
        places -= survey.parked
        if not places or self._handover.must_wait(view, places):
            return math.inf
        try:
            await self._handover.withdraw(places, survey.held)
        except NotWithdrawnError as error:
            self._failures |= dict.fromkeys(places, (time.monotonic(), str(error)))
            self._pause = min(2 * self._pause or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._pause
        return 0
