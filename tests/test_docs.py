"""The manual's links resolve, and its lists match the code."""

import re

import pytest
from support.manual import PAGES, ROOT, anchors, links, prose

import ucomm
from ucomm.collectives.algorithms import selection

REFERENCE = "api", "configuration", "errors", "files", "windows"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    unlinked = set(others) - {path for path, _ in links(readme)}
    assert unlinked <= {ROOT / "CONTRIBUTING.md"}  # which is found by its name


def test_the_paths_that_the_architecture_names_exist():
    quoted = re.findall(r"`([^`]+)`", prose(ROOT / "docs" / "architecture.md"))
    paths = {text for text in quoted if re.search(r"/|\w\.(py[xi]?|pxd|cu?|h|md)$", text)}
    assert {"core/", "core/p2p/matching.pyx", "tests/test_layers.py"} <= paths
    bases = ROOT / "src" / "ucomm", ROOT
    assert {path for path in paths if not any((base / path).exists() for base in bases)} == set()


def test_the_reference_names_every_public_call():
    text = "".join(prose(ROOT / "docs" / f"{name}.md") for name in REFERENCE)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))
    kinds = ucomm.Cart, ucomm.Graph, ucomm.Group, ucomm.Request, ucomm.Status
    kinds += ucomm.Window, ucomm.BufferRegion, ucomm.core.MemoryHandle, ucomm.core.RemoteKey
    public = {name for kind in kinds for name in dir(kind) if not name.startswith("_")}
    twins = {f"i{name}" for name in public}
    assert {*ucomm.__all__, *public} - twins - named == set()


def test_the_reference_leads_to_every_public_module():
    modules = {*dir(ucomm), "integrations"} - set(ucomm.__all__)
    named = set(re.findall(r"`ucomm\.(\w+)", prose(ROOT / "docs" / "api.md")))
    assert modules - named == set()


def test_the_table_of_algorithms_is_complete():
    page = prose(ROOT / "docs" / "configuration.md")
    rows = re.findall(r"^\| `(\w+)` \| (`shm.*)", page, re.MULTILINE)
    listed = {collective: set(re.findall(r"`(\w+)`", names)) for collective, names in rows}
    assert listed == {name: set(selection.names(name)) for name in selection.TABLE}
