"""Lets the tests of a module, which mostly wait, do so at the same time."""

import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

_AT_ONCE = 9


def overlapping(body):
    """Make a test that runs in a thread. Its arguments are parameters, never fixtures."""

    @functools.wraps(body)
    def test(overlap, request, **parameters):
        overlap[request.node].result()

    signature = inspect.signature(body)
    fixtures = list(inspect.signature(test, follow_wrapped=False).parameters.values())[:2]
    test.__signature__ = signature.replace(parameters=[*fixtures, *signature.parameters.values()])
    test.overlapping_body = body
    return test


@pytest.fixture(scope="module")
def overlap(request):
    """Start those of the module's overlapping tests that are selected."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    yield {
        item: pool.submit(body, **item.callspec.params if hasattr(item, "callspec") else {})
        for item in request.session.items
        if item.module is request.module
        and (body := getattr(item.function, "overlapping_body", None))
    }
    pool.shutdown(cancel_futures=True)
