"""For how long pods wait for a node."""

import time
from collections.abc import Callable, Iterable

from reslice.model.pods import Pod
from reslice.model.sharing import may_wait_for_devices

TIDY_SECONDS = 60


class Waits:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        self._tidy_at = 0.0

    def note(self, pod: Pod, *, is_live: bool) -> float | None:
        """Returns the wait that has just ended. A pod that `is_live` comes from the watch.

        Its own timestamps have whole seconds, and include the time behind another's gate. So
        they serve only for a pod that was already waiting when it was listed.
        """
        if pod.node:
            since = self._since.pop(pod.uid, None)
            # After a gap in the watch, the moment of the binding is unknown.
            return max(time.time() - since, 0) if since is not None and is_live else None
        if may_wait_for_devices(pod):
            self._since.setdefault(pod.uid, time.time() if is_live else pod.created)
        return None

    def tidy(self, pods: Callable[[], Iterable[Pod]]) -> None:
        """Forget the pods that were deleted while they waited."""
        if self._since and time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + TIDY_SECONDS
            pending = {pod.uid for pod in pods() if not pod.node}
            self._since = {uid: since for uid, since in self._since.items() if uid in pending}
