"""Leaves the lengthy tests, and most cases of other costly ones, out of the everyday run.

It marks them ``slow``, unless tests are chosen by path or with ``-k``.
"""

import collections
import math
import zlib

import pytest

STARTING_PROCESSES = {"job", "start", "device_process"}  # the fixtures that do
LEFT_OUT = {"libraries", "cluster", "slow"}
SHARE = 1 / 4


def sample(cases):
    """Choose `SHARE` of one test's cases, with as many values of each parameter as will fit.

    Ties go by a checksum of the id, so that tests differ in which transport or placement they get.
    """
    left = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))
    chosen, covered = [], set()
    for _ in range(math.ceil(SHARE * len(cases))):
        best = max(left, key=lambda case: len(_values(case) - covered))
        left.remove(best)
        chosen.append(best)
        covered |= _values(best)
    return chosen


def _values(case):
    return set(enumerate(case.callspec.id.split("-")))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    if config.args_source is pytest.Config.ArgsSource.ARGS or config.option.keyword:
        return
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("lengthy"):
            item.add_marker(pytest.mark.slow)
        is_costly = hasattr(item, "callspec") and STARTING_PROCESSES.intersection(item.fixturenames)
        if is_costly and not any(map(item.get_closest_marker, LEFT_OUT)):
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        for case in set(cases).difference(sample(cases)):
            case.add_marker(pytest.mark.slow)
