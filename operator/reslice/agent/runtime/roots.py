"""Folders that the agent sees at one path and the host at another."""

from pathlib import Path
from typing import NamedTuple

from reslice.agent.hardware.driver_root import resolve


class Root(NamedTuple):
    seen: Path
    on_host: Path = Path("/")

    def find(self, path: str | Path) -> Path:
        """Where the agent sees a path of this root. Absolute links stay inside the root."""
        return resolve(self.seen, path)

    def has(self, path: str | Path) -> bool:
        return self.find(path).exists()

    def text(self, path: str | Path) -> str:
        """A file's content, or nothing if it is absent."""
        file = self.find(path)
        return file.read_text(errors="replace") if file.is_file() else ""

    def glob(self, pattern: str) -> list[str]:
        """The paths that match. Only the last part may have wildcards."""
        path = Path(pattern)
        return sorted(str(path.parent / it.name) for it in self.find(path.parent).glob(path.name))

    def host_path(self, path: str | Path) -> str:
        return f"{str(self.on_host).rstrip('/')}/{str(path).lstrip('/')}"

    def below(self, path: Path) -> "Root":
        return Root(self.find(path), Path(self.host_path(path)))
