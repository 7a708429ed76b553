"""Makes calls of the simulated driver slow, fail or hang."""

from collections.abc import Iterator
from contextlib import contextmanager

import pynvml

from reslice.model.layouts import Instance
from reslice.model.text import quoted
from reslice.sandbox.driver.library import CALLS, CALLS_WITHOUT_GPU, COMMANDS
from reslice.sandbox.driver.store import State, Store, Trouble


class Troublemaker:
    """`call` is pynvml's function name, without a version suffix."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def slow(self, call: str, seconds: float, gpu: int | None = None) -> None:
        """Delay each call before it takes effect, in place of any earlier such delay."""
        if seconds < 0:
            raise ValueError(f"a call cannot take {seconds} s")
        with self._troubling(call, gpu) as state:
            state.troubles = [
                t for t in state.troubles if not (t.seconds and (t.call, t.gpu) == (call, gpu))
            ]
            if seconds:
                state.troubles.append(Trouble(call, gpu, seconds=seconds))

    def fail(
        self,
        call: str,
        code: int,
        times: int | None = 1,
        gpu: int | None = None,
        instance: str | None = None,
        after_effect: bool = False,
    ) -> None:
        """Make the next calls (None: all) return `code`, or only those that change `instance`.

        They have no effect, unless `after_effect`: then the caller is misled, and the log is not.
        """
        if (instance or after_effect) and call not in COMMANDS:
            raise ValueError(f"{call} changes nothing")
        if instance and call == "nvmlDeviceSetMigMode":
            raise ValueError(f"{call} concerns no instance")
        place = str(Instance.parse(instance)) if instance else None
        if code == pynvml.NVML_SUCCESS or (times is not None and times < 1):
            raise ValueError("a failure needs an error code, and happens at least once")
        with self._troubling(call, gpu) as state:
            state.troubles.append(
                Trouble(
                    call, gpu, status=code, times=times, instance=place, after_effect=after_effect
                )
            )

    def hold(self, call: str, gpu: int | None = None) -> None:
        """Block callers before the call takes effect, until `release`."""
        with self._troubling(call, gpu) as state:
            state.last_hold += 1
            state.troubles.append(Trouble(call, gpu, hold=state.last_hold))

    def release(self, call: str) -> None:
        with self._troubling(call) as state:
            state.troubles = [t for t in state.troubles if not (t.hold and t.call == call)]

    def is_held(self, call: str) -> bool:
        """Whether a live caller is blocked in the call right now."""
        _check_call(call)
        holds = [t.hold for t in self._store.read().troubles if t.hold and t.call == call]
        return any(self._store.is_present(f"hold-{hold}") for hold in holds)

    def heal(self) -> None:
        """End every delay, failure and hold."""
        with self._store.edit() as state:
            state.troubles = []

    @contextmanager
    def _troubling(self, call: str, gpu: int | None = None) -> Iterator[State]:
        """Refuse trouble that could never strike, since a test would then pass untested."""
        _check_call(call)
        with self._store.edit() as state:
            if gpu is not None:
                if call in CALLS_WITHOUT_GPU:
                    raise ValueError(f"{call} concerns no single GPU")
                state.gpu(gpu)
            yield state


def _check_call(call: str) -> None:
    if call not in CALLS:
        raise ValueError(f"{quoted(call)} is not a call of the simulated driver")
