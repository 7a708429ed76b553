"""The files of `reslice simulate`. Mistakes show before the replay, which may take minutes."""

import os
from importlib.util import find_spec
from pathlib import Path

from reslice.model.traces import MAX_BYTES, Trace, TraceError, parse_trace
from reslice.planning.replay.fleet import Fleet

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def read_trace(path: Path, fleet: Fleet) -> Trace:
    try:
        with path.open("rb") as file:
            return parse_trace(file.read(MAX_BYTES + 1), fleet.grid.by_name)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except TraceError as error:
        raise ValueError(f"{path}: {error}") from None


def check_outputs(trace: Path, log: Path | None, plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot {plot}: end the name with {', '.join(_PLOT_SUFFIXES)}")
    if plot and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: install reslice with its extra, reslice[plot]")
    taken = {"the trace": trace}
    for flag, path in (("--log", log), ("--plot", plot)):
        if path is None:
            continue
        try:
            for owner, other in taken.items():
                if _same_file(path, other):
                    raise ValueError(f"{flag} {path} would overwrite {owner}; name another file")
            _try_writing(path)
        except OSError as error:
            raise ValueError(f"{flag} {path} cannot be written: {error.strerror}") from None
        taken["the log"] = path


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def _try_writing(path: Path) -> None:
    """Leaves no new file behind, and an old one as it was."""
    if not path.exists():
        target = Path(os.path.realpath(path))
        target.touch(exist_ok=False)
        target.unlink()
    elif not path.is_fifo():  # Closing a pipe would tell its reader that the log has ended.
        path.open("ab").close()
