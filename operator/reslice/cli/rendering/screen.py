"""Text for people. What comes from a file or a cluster is never markup or an escape."""

import io
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.text import Text

from reslice.model.text import printable

_T = TypeVar("_T")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Left to `Commands`, so that all output ends alike."""
        raise BrokenPipeError


def new_console(soft_wrap: bool = False) -> Console:
    """For all that goes to standard output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A Windows code page has no box lines.
    return _Console(
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=soft_wrap,
        # By itself, rich would keep bold and dim.
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )


class Screen:
    def __init__(self, write: Callable[[str], object] | None = None) -> None:
        self._console = new_console(soft_wrap=True)
        self._write = write or sys.stdout.write
        self._is_terminal = self._console.is_terminal

    def say(self, text: str, indent: int = 0, style: str = "") -> None:
        """Only a terminal gets wrapped lines, so that grep finds a whole sentence."""
        line = " " * indent + printable(text, 2000)
        if self._is_terminal:
            hanging = " " * (indent + 2)
            width = max(self._console.width, 40)
            line = textwrap.fill(line, width, subsequent_indent=hanging, break_on_hyphens=False)
        self.draw([Text(line, style)])

    @classmethod
    def rendered(cls, draw: Callable[["Screen"], None]) -> str:
        """What `draw` would show."""
        lines: list[str] = []
        draw(cls(lines.append))
        return "".join(lines)

    @contextmanager
    def frames(self, in_place: bool) -> Iterator[Callable[[str], None]]:
        """On a terminal, each frame may replace the one before. Otherwise it follows it."""
        if not (in_place and self._console.is_interactive):
            yield lambda frame: print(frame, end="", flush=True)
            return
        with Live(console=self._console, auto_refresh=False) as live:
            yield lambda frame: live.update(Text.from_ansi(frame.rstrip("\n")), refresh=True)

    def heading(self, text: str) -> None:
        self._write("\n")
        self.say(text, style="bold")

    def draw(self, lines: Iterable[Text]) -> None:
        for line in lines:
            # rich's layout takes seconds for a thousand nodes, so plain text goes around it.
            self._write(self._styled(line) if self._console.color_system else f"{line.plain}\n")

    def _styled(self, line: Text) -> str:
        with self._console.capture() as capture:
            self._console.print(line)
        return capture.get()

    def table(self, rows: Sequence[Sequence[str]], indent: int = 2) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.say("  ".join(map(str.ljust, row, widths)).rstrip(), indent)

    def first(self, items: Sequence[_T], limit: int, indent: int = 2) -> Iterator[_T]:
        """Yield up to `limit` items, and then say how many are left."""
        yield from items[:limit]
        if len(items) > limit:
            self.say(f"... and {len(items) - limit:,} more; -o json lists all.", indent, "dim")
