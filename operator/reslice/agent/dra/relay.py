"""DRA's part in the keeper. A pod waits for a plugin that is away, so it holds no socket."""

import time

from reslice.agent.link import Link


class DraRelay:
    """Implements `Relay`. The agent only tells it whether it serves."""

    def __init__(self) -> None:
        self.is_serving = False
        self.unattended_since: float | None = None

    async def run(self, link: Link) -> None:
        link.answer = self._note
        try:
            await link.run()
        finally:
            if self.is_serving and self.unattended_since is None:
                self.unattended_since = time.monotonic()

    async def stop(self) -> None:
        self.is_serving = False

    async def _note(self, is_serving: bool) -> None:
        self.is_serving, self.unattended_since = is_serving, None
