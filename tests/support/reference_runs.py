"""Runs the table of cases: through mpi4py as a program under mpiexec, and through ucomm."""

import copy
import functools
import pickle
import sys
from collections import Counter
from pathlib import Path

from support import reference_cases, reference_topologies
from support.reference import assert_same, noting


def table(size):
    return [*reference_cases.cases(size), *reference_topologies.cases(size)]


def record_mpi4py(folder):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    results = {
        case.name: case.mpi4py(MPI, comm, case.input(comm.rank)) for case in table(comm.size)
    }
    Path(folder, str(comm.rank)).write_bytes(pickle.dumps(results))


@functools.cache
def prepared(folder, rank, size):
    """Each case with this rank's input, NumPy's answer and mpi4py's."""
    recorded = pickle.loads(Path(folder, str(rank)).read_bytes())
    rows = []
    for case in table(size):
        inputs = [case.input(source) for source in range(size)]
        rows.append((case, inputs[rank], case.numpy(inputs, rank), recorded[case.name]))
    assert len(recorded) == len(rows), "the names of the cases must differ"
    return rows


class Caller:
    """Stands for a communicator and those made from it. It may call the nonblocking twins."""

    def __init__(self, comm, nonblocking, made):
        self._comm, self._nonblocking, self._made = comm, nonblocking, made
        made.append(comm)

    def __getattr__(self, name):
        attribute = getattr(self._comm, name)
        if name in ("cart", "graph"):
            return lambda *args: Caller(attribute(*args), self._nonblocking, self._made)
        if self._nonblocking and (twin := getattr(self._comm, f"i{name}", None)):
            return lambda *args, **options: twin(*args, **options).wait()
        return attribute


def compare(world, folder, family, algorithm):
    """Check a family's cases. Returns its algorithms that ran, and the messages by transport."""
    comm = world.dup()
    if algorithm is not None:
        comm.set_algorithm(family, algorithm)
    before = Counter(comm.counters())
    made = []
    for case, x, of_numpy, of_mpi4py in prepared(folder, comm.rank, comm.size):
        if case.family != family:
            continue
        for nonblocking in sorted({False, case.nonblocking_too}):
            with noting(case.name, "by", algorithm, "nonblocking" * nonblocking):
                result = case.ucomm(Caller(comm, nonblocking, made), copy.deepcopy(x))
                with noting("the comparison with NumPy"):
                    assert_same(result, of_numpy, case.epsilons)
                with noting("the comparison with mpi4py"):
                    assert_same(result, of_mpi4py, case.epsilons)
    assert made, f"the table has no case of {family}"
    ran = {key for each in made for key in each.counters() if key.startswith(f"{family}.")}
    sent = {key for key in Counter(comm.counters()) - before if key.startswith("messages.")}
    return ran, sent


if __name__ == "__main__":
    record_mpi4py(sys.argv[1])
