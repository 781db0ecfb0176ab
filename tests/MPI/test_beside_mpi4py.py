"""The same programs on ucomm.MPI, and on mpi4py over MPICH."""

import pytest
from support import mpi_programs, mpich


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return mpich.record(3, mpi_programs.__name__, tmp_path_factory.mktemp("mpi4py"))


@pytest.mark.lengthy
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("name", mpi_programs.CASES)
def test_both_give_the_same(job, recorded, name, transport):
    job(3, transport).run(mpi_programs.compare, recorded, name)
