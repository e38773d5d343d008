"""The README and the manual, taken apart."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHELLS = ("sh", "bash")


def name(page):
    return page.relative_to(ROOT).as_posix()


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    exempt: bool  # from running, by a comment above it that gives the reason

    @property
    def file(self):
        """The name that its first line gives it."""
        match = re.match(r"# ([\w-]+\.(?:yaml|py|toml))\n", self.text)
        return match and match[1]

    @property
    def runs(self):
        return self.language in (*SHELLS, "python") and not self.exempt and not self.file


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    return [
        Block(
            f"{name(page)}:{token.map[0] + 1}",
            token.info,
            token.content,
            bool(before and re.fullmatch(r"<!-- not run: .+ -->\s*", before.content)),
        )
        for before, token in zip([None, *tokens(page)], tokens(page))
        if token.type in ("fence", "code_block")
    ]


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def anchors(page):
    """Of the headings, as GitHub makes them."""
    found = set()
    for before, token in zip(tokens(page), tokens(page)[1:]):
        if before.type == "heading_open":
            text = "".join(child.content for child in token.children)
            plain = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(
                next(a for n in range(len(found) + 1) if (a := f"{plain}-{n}" if n else plain) not in found)
            )
    return found
