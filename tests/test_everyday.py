"""The everyday run samples the cases of costly tests, and every other run has them all."""

from support.jobs import TESTS

FILE = "tests/runtime/test_leaving.py"


def test_the_cases_that_it_leaves_out_are_marked_slow(start):
    collect = ["-m", "pytest", "--collect-only", "-q", "-o", f"testpaths={FILE}"]
    runs = [start(*collect, *more, cwd=TESTS.parent) for more in ([], ["-m", "slow"], [FILE])]
    everyday, slow, named = (
        {line for line in run.succeed().splitlines() if "::" in line} for run in runs
    )
    assert everyday | slow == named and len(everyday) < len(slow)
    assert {case.partition("[")[0] for case in everyday} == {c.partition("[")[0] for c in named}
