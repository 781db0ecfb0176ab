"""The hooks and the fixture that pytest loads: ``@pytest.mark.ranks(3)`` and ``comm``.

pytest loads this wherever ucomm is installed, so the rest is imported only when a test needs it.
"""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ucomm.integrations.pytest.protocol import RANK_PLUGIN

if TYPE_CHECKING:
    from ucomm.comm.communicator import Comm

_SIZE = "_ucomm_size"
_USAGE = "ranks takes numbers of ranks and a timeout in seconds, as in ranks(2, 3, timeout=60)"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "ucomm_timeout", "seconds that a test marked 'ranks' may take; 0 for ever", default="300"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(n, ..., timeout=None): run the test on the n ranks of a ucomm job, for each n",
    )


@pytest.fixture
def comm() -> Iterator["Comm"]:
    """A communicator of the test's ranks. Without ``@pytest.mark.ranks`` there is one."""
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.comm.join import world

    communicator = world().dup()
    yield communicator
    communicator.free()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make a test for each number of ranks, if the marker has several."""
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is not None and len(marker.args) > 1:
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, marker.args, ids=[f"{size}ranks" for size in marker.args])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Replace a marked test by a job that runs it. Its fixtures then run only on the ranks."""
    marker = item.get_closest_marker("ranks")
    if marker is not None and not item.config.pluginmanager.has_plugin(RANK_PLUGIN):
        vars(item).update(
            setup=lambda: None,
            runtest=functools.partial(_run_on_ranks, item, marker),
            teardown=lambda: None,
        )


def _run_on_ranks(item: pytest.Item, marker: pytest.Mark) -> None:
    from ucomm.integrations.pytest.job import run_test

    if not marker.args or marker.kwargs.keys() - {"timeout"}:
        pytest.fail(_USAGE, pytrace=False)
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if len(marker.args) > 1 and _SIZE not in parameters:
        pytest.fail("ranks takes only one number on a test that is not parametrized", pytrace=False)
    size = parameters[_SIZE] if len(marker.args) > 1 else marker.args[0]
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        pytest.fail(f"{_USAGE}; {size!r} is no number of ranks", pytrace=False)
    timeout = marker.kwargs.get("timeout")
    seconds = _seconds(item.config.getini("ucomm_timeout") if timeout is None else timeout)
    run_test(item, operator.index(size), seconds)


def _seconds(timeout: Any) -> float | None:
    try:
        seconds = float(timeout)
    except (TypeError, ValueError):
        seconds = -1
    if not seconds >= 0:
        pytest.fail(f"the timeout for ranks is {timeout!r}, not a number of seconds", pytrace=False)
    return seconds or None
