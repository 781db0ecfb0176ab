"""Reads the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "bench/README.md")),
    *sorted(ROOT.glob("docs/*.md")),
]
_FENCE = r"^(?P<indent> *)```(?P<language>\w*)\n(?P<text>(?s:.*?))^ *```"
_HEADING = r"^#+ (?P<heading>.*)"


class Block(NamedTuple):
    anchor: str  # of the heading above it
    language: str
    text: str


def prose(page):
    return re.sub(_FENCE, "", page.read_text(), flags=re.MULTILINE)


def _anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def anchors(page):
    return set(map(_anchor, re.findall(_HEADING, prose(page), re.MULTILINE)))


def blocks(page):
    anchor = ""
    for match in re.finditer(f"{_FENCE}|{_HEADING}", page.read_text(), re.MULTILINE):
        if match["heading"]:
            anchor = _anchor(match["heading"])
        else:
            text = re.sub(f"^{match['indent']}", "", match["text"], flags=re.MULTILINE)
            yield Block(anchor, match["language"], text)


def links(page):
    """The file and the anchor of each link or image within the repository."""
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor
