"""A simulated NVIDIA driver that sits beneath the real pynvml, in place of the shared library."""

from reslice.sandbox.driver.boards import SimulatedGpu, wired
from reslice.sandbox.driver.gpus import Refusal
from reslice.sandbox.driver.machine import Machine
from reslice.sandbox.driver.store import Change, Edit

__all__ = ["Change", "Edit", "Machine", "Refusal", "SimulatedGpu", "wired"]
