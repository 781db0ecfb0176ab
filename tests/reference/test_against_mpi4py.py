"""The same seeded inputs through ucomm, mpi4py on MPICH, and NumPy."""

import functools

import pytest
from support import file_views, mpich, reference_windows
from support.movement import OPENINGS
from support.reference import on_jobs
from support.reference_runs import compare
from support.windows import KINDS

from ucomm.collectives.algorithms import selection

SIZES = (1, 2, 3, 4, 7)

everywhere = on_jobs(
    *[(size, transport) for size in SIZES for transport in ("shm", "tcp")],
    (3, "tcp", "aab"),
    (4, "shm", "abaa"),
    (7, "shm", "aababbb"),
)


@pytest.fixture(scope="module")
def mpi4py_results(tmp_path_factory):
    """``mpi4py_results(size)`` is the folder with what mpi4py gave on that many ranks."""

    @functools.cache
    def run(size, module="support.reference_runs"):
        return mpich.record(size, module, tmp_path_factory.mktemp("mpi4py"))

    return run


def run_family(running, folder, family, algorithm=None):
    """Return the algorithms that ran and the transports that carried messages, on any rank."""
    ran, sent = zip(*running.run(compare, folder, family, algorithm), strict=True)
    algorithms = {key.partition(".")[2] for key in set().union(*ran)}
    return algorithms, {key.partition(".")[2] for key in set().union(*sent)} - {"self", "memory"}


def assert_transports(used, place, by_messages):
    size, transport, *_ = place
    if size > 1 and by_messages:
        assert used == {transport}
    else:
        assert used <= {transport}


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("family", selection.TABLE)
def test_every_algorithm_agrees_with_mpi4py_and_numpy(job, mpi4py_results, place, family):
    size, transport, *hosts = place
    on_segments = size > 1 and transport == "shm" and not hosts
    for algorithm in selection.names(family):
        if on_segments or not algorithm.startswith("shm"):
            ran, used = run_family(job(*place), mpi4py_results(size), family, algorithm)
            announcing = OPENINGS.get((family, algorithm), set())
            assert ran == {algorithm} | announcing
            assert_transports(used, place, not algorithm.startswith("shm"))


@pytest.mark.lengthy
@everywhere
def test_the_default_algorithms_agree_and_suit_the_placement(job, mpi4py_results, place):
    size, transport, *hosts = place
    for family in selection.TABLE:
        ran, _ = run_family(job(*place), mpi4py_results(size), family)
        on_segments = size > 1 and transport == "shm" and not hosts
        assert {name.startswith("shm") for name in ran} == {on_segments}
        if hosts and family == "allreduce":
            assert all(name.startswith("two_level") for name in ran)


@pytest.mark.lengthy
@everywhere
@pytest.mark.parametrize("family", ["messages", "communicators"])
def test_calls_without_algorithms_agree_with_mpi4py_and_numpy(job, mpi4py_results, place, family):
    _, used = run_family(job(*place), mpi4py_results(place[0]), family)
    assert_transports(used, place, family == "messages")


@pytest.mark.lengthy
@pytest.mark.parametrize(("transport", "flavor"), KINDS)
def test_windows(job, mpi4py_results, transport, flavor):
    folder = mpi4py_results(3, reference_windows.__name__)
    job(3, transport).run(reference_windows.compare, folder, flavor)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_random_views_give_the_same_files(job, mpi4py_results, tmp_path, size):
    job(size).run(file_views.compare, mpi4py_results(size, file_views.__name__), tmp_path)
