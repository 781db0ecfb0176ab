"""The helper behind every cache, and its switch."""

import pytest

CODE = """
from ucomm._util.caches import remember
cache = {}
print([remember(cache, key, -key, 2) for key in (1, 2, 3)], cache)
"""


@pytest.mark.parametrize(("setting", "kept"), [("1", {3: -3}), ("0", {})])
def test_a_cache_is_bounded_and_can_be_switched_off(python, setting, kept):
    output = python(CODE, env={"UCOMM_CACHES": setting}).succeed()
    assert output == f"[-1, -2, -3] {kept}\n"
