"""The manual's first example runs as shown, its links resolve, and its lists match the code."""

import itertools
import re
from pathlib import Path

import pytest

import ucomm
from ucomm.collectives import selection

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "bench" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = "api", "configuration", "errors", "windows"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_the_readmes_example_prints_what_it_shows(start, tmp_path):
    readme = (ROOT / "README.md").read_text()
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    session = re.search(r"\$ ucomm\.run -n (\d+) (\S+)\n(.*?)```", readme, re.DOTALL)
    ranks, name, shown = session.groups()
    (tmp_path / name).write_text(code)
    assert start("-m", "ucomm.run", "-n", ranks, tmp_path / name).succeed() == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_errors_print_as_shown(start, tmp_path):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / "errors.md").read_text(), re.DOTALL)
    jobs = []
    for (kind_before, code), (kind, session) in itertools.pairwise(blocks):
        if kind == "console":
            command, *shown = session.splitlines()
            *settings, _, _, ranks, name = command.split()[1:]
            script = tmp_path / str(len(jobs)) / name
            script.parent.mkdir()
            script.write_text(blocks[0][1] + code * (kind_before == "python"))
            env = dict(setting.split("=") for setting in settings)
            jobs.append((start("-m", "ucomm.run", "-n", ranks, script, env=env), script, shown))
    assert len(jobs) >= 10
    for job, script, shown in jobs:
        printed = job.finish().err.replace(f"{script.parent}/", "")
        assert set(shown) <= set(printed.splitlines()), printed


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) - {path for path, _ in links(readme)} == set()


def test_the_reference_names_every_public_call():
    text = "".join(prose(ROOT / "docs" / f"{name}.md") for name in REFERENCE)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))
    kinds = ucomm.Cart, ucomm.Graph, ucomm.Group, ucomm.Request, ucomm.Status
    kinds += ucomm.Window, ucomm.BufferRegion, ucomm.core.MemoryHandle, ucomm.core.RemoteKey
    public = {name for kind in kinds for name in dir(kind) if not name.startswith("_")}
    twins = {f"i{name}" for name in public}
    assert {*ucomm.__all__, *public} - twins - named == set()


def test_the_table_of_algorithms_is_complete():
    page = prose(ROOT / "docs" / "configuration.md")
    rows = re.findall(r"^\| `(\w+)` \| (`shm.*)", page, re.MULTILINE)
    listed = {collective: set(re.findall(r"`(\w+)`", names)) for collective, names in rows}
    assert listed == {name: set(selection.names(name)) for name in selection.TABLE}
