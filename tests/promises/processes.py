"""An event loop on virtual time, and processes on it that can be frozen or killed at any point."""

import asyncio
import contextvars
import heapq
import itertools
import math
import threading
from collections import deque
from dataclasses import dataclass

CURRENT = contextvars.ContextVar("process", default=None)
EXECUTOR_SECONDS = 0.004
_BUSY_CALLBACKS = 20_000


class _Task(asyncio.Task):
    """asyncio keeps tasks in sets, whose order must not depend on addresses in memory."""

    def __init__(self, coro, serial, **options):
        self._serial = serial
        super().__init__(coro, **options)

    def __hash__(self):
        return self._serial


class _Call:
    """In place of asyncio's handles, whose upkeep costs more than most callbacks here do."""

    __slots__ = "arguments", "callback", "context"

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments = callback, arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = self.arguments = None


class Loop(asyncio.BaseEventLoop):
    """Jumps from timer to timer. Each task belongs to the process that started it."""

    get_debug = bool  # False, without a Python call for each new future.

    def __init__(self, note):
        super().__init__()
        self.now = 1000.0
        self.note = note
        self.processes = []
        self.ready, self._timers = deque(), []
        self._serials = itertools.count()

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self.ready.append(call := _Call(callback, arguments, context))
        return call

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        call = _Call(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self._serials), call))
        return call

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def create_task(self, coro, **options):
        task = _Task(coro, next(self._serials), loop=self, **options)
        if process := (options.get("context") or contextvars.copy_context()).get(CURRENT):
            process.adopt(task)
        return task

    def run_in_executor(self, _, function, *arguments):
        async def run():
            await asyncio.sleep(EXECUTOR_SECONDS)
            return function(*arguments)

        return self.create_task(run())

    def advance(self, seconds, until):
        """Returns whether `until`, which is asked whenever time is about to pass, came true."""
        end, timers = self.now + seconds, self._timers
        asyncio._set_running_loop(self)
        try:
            while True:
                self._run_ready()
                if until():
                    return True
                while timers and timers[0][2].callback is None:
                    heapq.heappop(timers)
                if not timers or timers[0][0] > end:
                    self.now = max(self.now, end)
                    return False
                when, _, call = heapq.heappop(timers)
                # Like a real clock, it never stands still: code may wait for `now > deadline`.
                self.now = max(self.now, when) + 1e-6
                self.ready.append(call)
        finally:
            asyncio._set_running_loop(None)

    def shut_down(self):
        self.note = lambda *_: None
        while living := [process for process in self.processes if process.tasks]:
            for process in living:
                process.on_death.clear()
                process.kill()
            self.advance(0, lambda: False)
        self.close()

    def _run_ready(self):
        for _ in range(_BUSY_CALLBACKS):
            if not self.ready:
                return
            call = self.ready.popleft()
            process = call.context.get(CURRENT)
            if process and process.parked is not None:
                process.parked.append(call)
            elif call.callback is not None:
                try:
                    call.context.run(call.callback, *call.arguments)
                except (Exception, asyncio.CancelledError) as error:
                    self.call_exception_handler({"exception": error})
        raise AssertionError("a task spins without waiting for anything")


@dataclass
class Fuse:
    """Kills a process at its `left`-th next side effect."""

    left: int
    after: bool


class Process:
    def __init__(self, loop, name):
        self.loop, self.name = loop, name
        self.born = loop.now
        self.alive = True
        self.tasks = {}
        self.parked = None
        self.fuse = None
        self.effects = []
        self.on_death = []
        loop.processes.append(self)

    def spawn(self, coroutine):
        context = contextvars.Context()
        context.run(CURRENT.set, self)
        return self.loop.create_task(coroutine, context=context)

    def adopt(self, task):
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop, context=contextvars.Context())
        if not self.alive:
            task.cancel()

    def require_life(self):
        """A dead process still unwinds, but whatever it then tries has no effect."""
        if not self.alive:
            raise asyncio.CancelledError

    def effect(self, what, action=lambda: None):
        """Everything by which a process changes the world goes through here."""
        self.require_life()
        self.effects.append(what)
        fuse = self.fuse
        if fuse:
            fuse.left -= 1
        if fuse is None or fuse.left:
            return action()
        try:
            if fuse.after:
                action()
        finally:
            self.kill(f"killed {'after' if fuse.after else 'before'}: {what}")
            self.require_life()

    def kill_at(self, effect, after):
        """At its `effect`-th side effect from now, counted from 1."""
        self.fuse = Fuse(effect, after)

    def kill(self, how="killed"):
        self.thaw()
        for task in list(self.tasks):
            task.cancel()
        if self.alive:
            self.alive = False
            self.loop.note(self.name, how)
            for callback in self.on_death:
                contextvars.Context().run(callback)

    def freeze(self, seconds=math.inf):
        if self.alive and self.parked is None:
            self.loop.note(self.name, f"frozen for {seconds} s")
            self.parked = []
            self.loop.call_later(seconds, self.thaw, context=contextvars.Context())

    def thaw(self):
        if self.parked is not None:
            self.loop.note(self.name, "thawed")
            self.loop.ready.extend(self.parked)
            self.parked = None


class _NeedsStack(BaseException):
    pass


class Blocking:
    """A blocking function that can pause in virtual time.

    Python suspends a plain function only on a stack of its own. So one that pauses gets a thread,
    which runs strictly in turn with the loop: no order is left to the operating system.
    """

    _running = None

    def __init__(self, function):
        self.began = asyncio.get_running_loop().time()
        self._function = function
        self._turn, self._back = _taken_lock(), _taken_lock()
        self._thread = self._awaited = self._outcome = None

    @classmethod
    def current(cls):
        return cls._running

    @classmethod
    async def call(cls, function):
        """Most calls never pause, so each is first tried inline, and begun again if it does."""
        await asyncio.sleep(0.001)
        blocking = cls._running = cls(function)
        try:
            return function()
        except _NeedsStack:
            pass
        finally:
            cls._running = None
        # A thread goes on when whoever waits for it is cancelled.
        return (await asyncio.shield(blocking._drive()))()

    def commit(self):
        """Call before anything that must not happen twice."""
        if self._thread is None:
            raise _NeedsStack

    def pause(self, awaited):
        self.commit()
        self._awaited = awaited
        self._back.release()
        self._turn.acquire()
        CURRENT.get().require_life()

    async def _drive(self):
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._run], daemon=True
        )
        self._thread.start()
        try:
            while self._resume():
                await self._awaited()
        finally:
            while not self._outcome:
                self._resume()
        return self._outcome

    def _resume(self):
        Blocking._running = self
        self._turn.release()
        self._back.acquire()
        Blocking._running = None
        return not self._outcome

    def _run(self):
        self._turn.acquire()
        try:
            result = self._function()
            self._outcome = lambda: result
        except BaseException as error:
            self._outcome = lambda error=error: _raise(error)
        self._back.release()


def _taken_lock():
    (lock := threading.Lock()).acquire()
    return lock


def _raise(error):
    raise error
