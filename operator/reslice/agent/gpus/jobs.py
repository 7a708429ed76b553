"""The unit of change that a GPU's lane carries out."""

from typing import NamedTuple

from reslice.model.layouts import WHOLE, Layout


class Job(NamedTuple):
    """What one GPU needs to match its spec. `WHOLE` in a layout stands for MIG being off."""

    gpu: int
    target: Layout
    destroy: Layout
    """Withdrawn before the job starts. What is also in `target` is only at risk, and is kept."""
    create: Layout
    cancels: bool = False
    """It also cancels a pending switch of the MIG mode."""

    @property
    def switch(self) -> bool | None:
        """Whether it turns MIG on or off. None if neither."""
        if WHOLE in self.destroy - self.target:
            return True
        return False if WHOLE in self.create else None
