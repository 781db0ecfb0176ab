"""The everyday run samples the cases of costly tests, and every other run has them all."""

import pytest
from support.jobs import TESTS

FILE = "tests/runtime/test_leaving.py"


@pytest.mark.lengthy
def test_the_cases_that_it_leaves_out_are_marked_slow(start):
    collect = ["-m", "pytest", "--collect-only", "-q", "-o", f"testpaths={FILE}"]
    choices = [], ["-m", "slow"], [FILE], [FILE, "-m", "lengthy"]
    runs = [start(*collect, *more, cwd=TESTS.parent) for more in choices]
    everyday, slow, named, lengthy = (
        {line for line in run.succeed().splitlines() if "::" in line} for run in runs
    )
    assert everyday | slow == named and len(everyday) < len(slow)
    assert lengthy and lengthy <= slow
    assert {c.partition("[")[0] for c in everyday} == {c.partition("[")[0] for c in named - lengthy}
