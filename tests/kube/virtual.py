"""An event loop whose clock jumps, for tests on the fake API server."""

import asyncio
import selectors
import time
from unittest import mock

from tests.support.apiserver import EPOCH


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1.0
        selector = selectors.DefaultSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, seconds):
        self.now += seconds + 1e-6
        return []

    def time(self):
        return self.now

    def run_in_executor(self, _, function, *arguments):
        async def call():
            return function(*arguments)

        return self.create_task(call())


def in_virtual_time(test):
    """Makes an async test a plain one."""

    def run(*arguments, **fixtures):
        with asyncio.Runner(loop_factory=_Loop) as runner:
            clock = runner.get_loop().time
            with mock.patch.multiple(time, monotonic=clock, time=lambda: EPOCH + clock()):
                runner.run(test(*arguments, **fixtures))

    run.__wrapped__ = test
    return run
