"""The plugin, as users meet it: plain pytest on files of their own."""

import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest
from support.jobs import clean_environment

SUITE = """
    import logging, os, signal, time, warnings
    import pytest

    @pytest.fixture
    def base(comm, tmp_path):
        (tmp_path / "mine").touch(exist_ok=False)
        yield comm.allreduce(10)
        comm.barrier()
        with open("teardowns", "a") as file:
            file.write(f"{comm.size}\\n")

    class TestPassing:
        @pytest.mark.parametrize("word", ["a::b [c]"])
        @pytest.mark.ranks(1, 2)
        def test_sum(self, comm, base, word, request):
            assert (base, request.config.getoption("--colour")) == (10 * comm.size, "red")
            if comm.rank == 1:
                warnings.warn("only rank 1 is worried", FutureWarning)
                pytest.skip("one rank's skip is not the test's")

    @pytest.mark.ranks(3)
    def test_failing(comm):
        print("said by", comm.rank)
        logging.warning("logged by %d", comm.rank)
        assert comm.rank * 7 == 0
        comm.barrier()

    @pytest.mark.ranks(2)
    def test_failing_alike(comm):
        if comm.rank == 0:
            raise ValueError("alike")  # here
        raise ValueError("alike")  # there

    @pytest.mark.ranks(2)
    def test_crashing(comm):
        print("last words")
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600)

    @pytest.mark.xfail(raises=KeyError, strict=True, reason="known")
    @pytest.mark.ranks(2)
    def test_expected(comm):
        {0: 0}[comm.rank]
        comm.barrier()

    @pytest.mark.ranks(1)
    def test_skipping():
        pytest.skip("not today")

    @pytest.mark.skip(reason="never started")
    @pytest.mark.ranks(10**6)
    def test_skipped():
        pass

    @pytest.mark.parametrize("_", [
        pytest.param(0, marks=pytest.mark.ranks(*arguments, **options), id=str(index))
        for index, (arguments, options) in enumerate(
            [((), {}), ((0,), {}), (("2",), {}), ((2,), {"timeout": -1}), ((2,), {"n": 2})])
    ])
    def test_misuse(_):
        pass

    def test_unmarked(comm):
        assert comm.allgather("x") == ["x"]
"""
CONFTEST = """
    def pytest_addoption(parser):
        parser.addoption("--colour")
"""


def run_pytest(folder, files, *arguments):
    """Returns the output, and each test's outcome and text."""
    for name, text in files.items():
        (folder / name).write_text(textwrap.dedent(text))
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", "--strict-markers"]
    command += ["-p", "no:hypothesispytest", *arguments]
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 240}
    run = subprocess.run(command, cwd=folder, env=clean_environment(), **options)
    outcomes = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        [(tag, text)] = [
            (child.get("type") or child.tag, f"{child.get('message')}\n{child.text}")
            for child in case
        ] or [("passed", "")]
        outcomes[case.get("name")] = tag, text
    return run.stdout + run.stderr, outcomes


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a user's project")
    files = {"test_mine.py": SUITE, "conftest.py": CONFTEST}
    output, outcomes = run_pytest(folder, files, "--colour=red", "-n2", "-k", "not nothing")
    return folder, output, outcomes


@pytest.mark.slow
def test_fixtures_options_and_parameters_work_on_each_rank_and_only_there(suite):
    folder, output, outcomes = suite
    passing = [outcome for name, outcome in outcomes.items() if name.startswith("test_sum")]
    assert passing == [("passed", "")] * 2, output
    assert sorted((folder / "teardowns").read_text().split()) == ["1", "2", "2"]
    assert "FutureWarning: only rank 1 is worried" in output


@pytest.mark.lengthy
def test_each_ranks_failure_is_reported_causes_first(suite):
    _, output, outcomes = suite
    kind, text = outcomes["test_failing"]
    assert (
        kind == "failure" and "Failed: rank 1: assert (1 * 7) == 0\nrank 2: assert (2 * 7)" in text
    )
    assert "\nrank 0: ucomm.errors.RankFailedError: barrier" in text
    assert ">       assert comm.rank * 7 == 0" in text
    for rank in range(3):
        assert f"said by {rank}" in output and f"logged by {rank}" in output


def test_ranks_that_fail_alike_in_different_places_share_a_headline_but_no_traceback(suite):
    _, text = suite[2]["test_failing_alike"]
    assert "Failed: ranks 0, 1: ValueError: alike\n" in text
    assert "- rank 0 -" in text and "- rank 1 -" in text


def test_a_crash_is_reported_with_its_place_and_output(suite):
    _, output, outcomes = suite
    kind, text = outcomes["test_crashing"]
    assert kind == "failure" and "Failed: rank 1: was killed by" in text and "SIGSEGV" in text
    assert (
        "in test_crashing" in text and "rank 0: did not finish" in text and "last words" in output
    )


def test_skips_and_expected_failures_keep_their_meaning(suite):
    _, output, outcomes = suite
    for name, kind, reason in [
        ("test_expected", "pytest.xfail", "known"),
        ("test_skipping", "pytest.skip", "not today"),
        ("test_skipped", "pytest.skip", "never started"),
        ("test_unmarked", "passed", ""),
    ]:
        assert outcomes[name][0] == kind and reason in outcomes[name][1], output


def test_a_bad_marker_fails_its_own_test(suite):
    for index in range(5):
        kind, text = suite[2][f"test_misuse[{index}]"]
        assert kind == "failure" and ("numbers of ranks" in text or "number of seconds" in text)


def test_other_projects_load_nothing_and_keep_their_own_comm(tmp_path):
    theirs = """
        import sys, pytest

        @pytest.fixture
        def comm():
            return "theirs"

        def test_theirs(comm):
            assert comm == "theirs" and "numpy" not in sys.modules
            assert "ucomm.integrations.pytest.plugin" in sys.modules
            assert sys.modules.keys().isdisjoint(["ucomm.bootstrap", "ucomm.comm", "cloudpickle"])

        @pytest.mark.ranks(2, timeout=0.5)
        def test_hanging():
            import time
            time.sleep(600)
    """
    output, outcomes = run_pytest(tmp_path, {"test_theirs.py": theirs})
    assert outcomes["test_theirs"] == ("passed", ""), output
    assert "ranks 0, 1: timed out after 0.5 s" in outcomes["test_hanging"][1]


@pytest.mark.lengthy
@pytest.mark.ranks(2)
def test_it_works_beside_this_projects_own_fixtures(comm, unused_address):
    assert len(set(comm.allgather(unused_address))) == comm.size == 2
