"""The manual's pages, with their links, anchors, code blocks and commands."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Block:
    place: str
    section: str
    language: str
    text: str


@dataclass(frozen=True)
class Command:
    place: str
    arguments: tuple[str, ...]
    status: int = 0
    shown: str | None = None
    """The output in a `console` block."""


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT))

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text())

    def _inline(self, kind):
        return [it for token in self._tokens for it in token.children or () if it.type == kind]

    @property
    def links(self):
        return [link.attrs["href"] for link in self._inline("link_open")]

    @property
    def spans(self):
        return [span.content for span in self._inline("code_inline")]

    @property
    def anchors(self):
        """As GitHub derives them from the headings."""
        starts = (at for at, token in enumerate(self._tokens) if token.type == "heading_open")
        titles = (self._tokens[at + 1].content.lower() for at in starts)
        return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}

    @property
    def blocks(self):
        found, section = [], ""
        for token, following in pairwise([*self._tokens, None]):
            if token.type == "heading_open":
                section = following.content
            elif token.type == "fence":
                place = f"{self.name}:{token.map[0] + 1}"
                found.append(Block(place, section, token.info, token.content))
        return found


PAGES = {path: Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(*languages):
    return [it for page in PAGES.values() for it in page.blocks if it.language in languages]


def documented(page, section="", language="sh"):
    """The text of the code blocks whose heading starts with `section`."""
    below = (it for it in PAGES[ROOT / page].blocks if it.section.startswith(section))
    return [it.text for it in below if it.language == language]


def commands():
    """Every call of `reslice` in a shell block, also within a pipeline."""
    for block in blocks("sh", "console"):
        text = block.text.replace("\\\n", " ")
        if block.language == "sh":
            calls = [(line, None) for line in text.splitlines()]
        else:
            calls = [part.split("\n", 1) for part in re.split(r"^\$ ", text, flags=re.M)[1:]]
        for line, shown in calls:
            status = re.search(r"# exit status (\d+)", line)
            for call in re.findall(r"(?:^|\| |-- )reslice (.*)", line.strip()):
                yield Command(
                    block.place, arguments_in(call), int(status[1]) if status else 0, shown
                )


def pattern_of(shown):
    """A line `...` stands for any lines."""
    lines = shown.splitlines()
    return "".join(r"(.*\n)*" if it.strip() == "..." else re.escape(it) + r" *\n" for it in lines)


def arguments_in(call):
    words = shlex.split(call, comments=True)
    return tuple(takewhile(lambda word: word not in ("|", ">", "&&"), words))
