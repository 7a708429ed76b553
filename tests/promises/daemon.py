"""What surrounds the planner's and the agent's loops in a pod."""

import asyncio
import contextlib
import inspect

from reslice.kube.api import ApiError
from tests.promises.processes import Process


class Daemon:
    """One of the product's processes, under a kubelet that starts it again."""

    def __init__(self, world, name, main):
        self._world, self.name, self._main = world, name, main
        self.process = None
        self.restart_seconds = 1
        """None: it stays down."""

    @property
    def alive(self):
        return bool(self.process and self.process.alive)

    def start(self):
        if not self.alive:
            self._world.note(self.name, "starts")
            self.process = Process(self._world.loop, self.name)
            self.process.before_stop = None  # What its cleanup handler awaits first.
            self.process.on_death.append(self._start_later)
            self._task = self.process.spawn(self._run(self.process))

    def kill(self):
        self.process.kill()

    def stop(self):
        self._world.note(self.name, "gets SIGTERM")
        if self.process.before_stop:
            self.process.spawn(self._clean_up())
        else:
            self.cancel()

    def cancel(self):
        """Ends its loop, as the last step of a stop does."""
        self._task.cancel()
        if inspect.getcoroutinestate(self._task.get_coro()) == inspect.CORO_CREATED:
            self.kill()  # It has no handler yet, and `_run` would never get to its end.

    async def _clean_up(self):
        await self.process.before_stop()
        self.cancel()

    async def _run(self, process):
        try:
            await self._main(process)
        except Exception as error:
            self._world.errors.append(error)
        finally:
            process.kill("has ended")

    def _start_later(self):
        def start():
            if self.restart_seconds is not None:
                self.start()

        self._world.loop.call_later(self.restart_seconds or 0, start)


async def wake_on_events(client, path, wake, **query):
    """kopf's part."""
    while True:
        with contextlib.suppress(ApiError):
            version = (await client.get(path, **query))["metadata"]["resourceVersion"]
            wake()
            async for _ in client.watch(path, version, **query):
                wake()
        await asyncio.sleep(2)
