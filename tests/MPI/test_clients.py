"""Libraries that were written for mpi4py run unmodified."""

import pytest

pytestmark = pytest.mark.libraries

CHECK = """
        import ucomm
        from mpi4py import MPI
        def whereabouts(_=None):
            from mpi4py import MPI
            return MPI.__name__, MPI.COMM_WORLD.size, MPI.COMM_WORLD.rank
"""
ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
ONLY_LOOPBACK += ['mount -t sysfs sysfs /sys && ip link set lo up && exec "$@"', "sh"]


@pytest.mark.parametrize("use_dill", [False, True])
def test_schwimmbads_pool(launch, use_dill):
    code = f"""{CHECK}
        import schwimmbad
        with schwimmbad.MPIPool(use_dill={use_dill}) as pool:
            assert pool.size == 2 and schwimmbad.mpi.MPI is ucomm.MPI
            print(sorted(set(pool.map(whereabouts, range(20)))))
            assert pool.map((lambda x: -x) if {use_dill} else abs, range(0, -9, -1)) == [*range(9)]
    """
    assert launch(3, code, "--mpi4py").succeed() == "[('ucomm.MPI', 3, 1), ('ucomm.MPI', 3, 2)]\n"


def test_dask_mpi(launch, tmp_path):
    code = f"""{CHECK}
        import dask_mpi, distributed
        dask_mpi.initialize(interface="lo", dashboard=False, local_directory={str(tmp_path)!r})
        with distributed.Client() as client:
            client.wait_for_workers(2)
            print(whereabouts(), sorted(client.run(whereabouts).values()))
            assert client.submit(sum, client.map(abs, range(-20, 0))).result() == 210
    """
    job = launch(4, code, "--mpi4py", before=ONLY_LOOPBACK).finish()
    expected = "('ucomm.MPI', 4, 1) [('ucomm.MPI', 4, 2), ('ucomm.MPI', 4, 3)]\n"
    assert (job.returncode, job.out) == (0, expected), job.err


POOL = f"""{CHECK}
        from mpi4py.futures import MPIPoolExecutor, get_comm_workers
        def together(_):
            get_comm_workers().Barrier()
            return whereabouts()
        if __name__ == "__main__":
            with MPIPoolExecutor(2) as pool:
                print(whereabouts(), sorted(pool.map(together, range(2))))
                if "CRASH" in os.environ:
                    pool.submit(os._exit, 3).result()
"""


def test_mpi_pool_executor(launch):
    expected = "('ucomm.MPI', 1, 0) [('ucomm.MPI', 2, 0), ('ucomm.MPI', 2, 1)]\n"
    assert launch(1, POOL, "--mpi4py").succeed() == expected


def test_mpi_pool_executor_does_not_wait_for_a_dead_worker(launch):
    job = launch(1, POOL, "--mpi4py", env={"CRASH": "1"}).finish()
    assert job.returncode == 1
    assert "has failed" in job.err and "did not handle a failure" in job.err
