"""What the user's pytest and the ranks' share: how a test is named, and the files of results."""

from typing import NamedTuple

import pytest

RANK_PLUGIN = "ucomm-rank"  # the name of the plugin that only a rank's pytest has

# The files in each rank's folder
PHASES, WARNINGS = "phases", "warnings"  # a line of JSON for each
OUTPUT, PYTEST_OUTPUT, STACKS = "output", "pytest", "stacks"


class Phase(NamedTuple):
    """The outcome of one rank's setup, call or teardown."""

    when: str
    outcome: str  # passed, failed, skipped or xfailed
    summary: str
    details: str = ""
    is_secondary: bool = False  # caused by another rank's failure
    log: str = ""


def names_of(item: pytest.Item) -> list[str]:
    """Return the names that identify a test in its file. xdist changes node ids."""
    chain = item.listchain()
    file = max(index for index, node in enumerate(chain) if isinstance(node, pytest.File))
    return [node.name for node in chain[file + 1 :]]
