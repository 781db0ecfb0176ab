"""Jobs over a real LocalCluster, whose workers are processes with one thread each."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from support.networks import ISOLATED

import ucomm

pytestmark = pytest.mark.libraries

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    options = LOOPBACK | {"local_directory": tmp_path_factory.mktemp("dask")}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def make_job(client):
    from ucomm.integrations.dask import Job

    return lambda *arguments, **options: Job(client, *arguments, **options)


@pytest.fixture
def job(make_job):
    with make_job() as job:
        yield job


def total(comm, base=0):
    return comm.allreduce(base + comm.rank)


def test_the_public_names_are_these_and_documented():
    from ucomm.integrations import dask, torch

    assert (dask.__all__, torch.__all__) == (["Job"], ["register"])
    public = {name: value for name, value in vars(dask.Job).items() if name[0] != "_"}
    assert sorted(public) == ["close", "run", "size", "workers"]
    assert all(each.__doc__ for each in (dask.Job, torch.register, *public.values()))


def test_each_worker_is_a_rank_and_the_communicator_lasts(job, client):
    def where(comm):
        from distributed import get_worker

        comm.allreduce(np.ones(3))
        calls = comm.counters()["allreduce.shm_direct"]
        comm.free()
        return comm.rank, get_worker().address, calls

    assert job.size == 3 and sorted(client.nthreads()) == list(job.workers)
    for calls in 1, 2:
        assert job.run(where) == [(*each, calls) for each in enumerate(job.workers)]
    assert job.run(total, (10,)) == [33] * 3


def test_futures_arrive_as_values_even_if_waiting_ranks_must_compute_them(job, client):
    def later(rank):
        time.sleep(0.2)
        return np.arange(4) * rank

    def combine(comm, part, scale):
        return comm.allreduce(part * scale).tolist()

    chained = client.submit(later, 1, workers=[job.workers[0]])
    last = client.submit(lambda x: x * 2, chained, workers=[job.workers[1]])
    parts = [np.ones(4, int), client.scatter(np.arange(4)), last]
    assert job.run(combine, [client.submit(int, "10")], each=parts) == [[10, 40, 70, 100]] * 3


def test_workers_are_chosen_by_address_or_name_and_jobs_run_side_by_side(make_job, client):
    info = client.scheduler_info()["workers"]
    first, second, third = sorted(info)
    with (
        make_job([third, info[first]["name"]]) as pair,
        make_job([first, second, third]) as everybody,
    ):
        assert pair.workers == (third, first)
        with ThreadPoolExecutor() as pool:
            results = pool.map(lambda job: job.run(total), [pair, everybody] * 3)
            assert list(results) == [[1, 1], [3, 3, 3]] * 3
    with pytest.raises(ucomm.ClosedError):
        pair.run(total)


def test_an_exception_frees_the_other_ranks_and_the_job_goes_on(job, client):
    def fail(comm):
        half = comm.split(0)  # a reference that outlives the call must not keep the rank
        if comm.rank == 1:
            raise KeyError("boom")
        try:
            half.barrier()
        except ucomm.Error:
            os.environ["FREED"] = "yes"

    with pytest.raises(KeyError, match=f"(?s)boom.*rank 1, {job.workers[1]}") as caught:
        job.run(fail)
    assert caught.traceback[-1].name == "fail"
    assert job.run(total) == [3] * 3

    def freed(comm):
        while comm.rank != 1 and "FREED" not in os.environ:
            time.sleep(0.01)

    job.run(freed, timeout=60)


def test_an_argument_that_fails_for_one_rank_ends_the_call(job, client):
    with pytest.raises(ZeroDivisionError):
        job.run(total, each=[1, 2, client.submit(divmod, 1, 0)])


def test_a_rank_that_returns_early_is_an_error(job):
    with pytest.raises(ucomm.MismatchError, match="barrier"):
        job.run(lambda comm: comm.rank and comm.allreduce(np.ones(2)))


def test_a_timeout_ends_the_call_and_its_waits(job):
    with pytest.raises(ucomm.TimeoutError, match="ranks 0, 1, 2"):
        job.run(lambda comm: comm.recv((comm.rank + 1) % 3), timeout=0.3)
    assert job.run(total) == [3] * 3


def test_a_function_that_workers_cannot_import_harms_none(job, monkeypatch, tmp_path):
    (tmp_path / "only_here.py").write_text("def fn(comm): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="only_here"):
        job.run(__import__("only_here").fn)
    assert job.run(total) == [3] * 3


def test_another_version_on_the_workers_is_refused(make_job, monkeypatch):
    monkeypatch.setattr("ucomm._util.version.VERSION", "0.0.1")
    with pytest.raises(ucomm.ConfigError, match=r"worker tcp://\S+ has ucomm .*install 0\.0\.1"):
        make_job()


def test_misuse_is_refused(job, make_job):
    for kind, text, call in [
        (ValueError, "no worker 'nobody'", lambda: make_job(["nobody"])),
        (ValueError, "twice", lambda: make_job([job.workers[0]] * 2)),
        (TypeError, "list of addresses", lambda: make_job(job.workers[0])),
        (ucomm.ConfigError, "needs a worker", lambda: make_job([])),
        (TypeError, "needs a distributed.Client", lambda: type(job)("tcp://127.0.0.1:1")),
        (TypeError, "needs a function", lambda: job.run(3)),
        (TypeError, "tuple of arguments", lambda: job.run(total, 3)),
        (ValueError, "each has 2 items", lambda: job.run(total, each=[1, 2])),
        (ValueError, "timeout", lambda: job.run(total, timeout=-1)),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_closed_jobs_leave_nothing_on_the_workers(make_job, client, eventually):
    def threads():
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("ucomm")]

    with make_job() as job:
        job.run(lambda comm: comm.iallreduce(np.ones(100_000)).wait() is None)
        assert all(client.run(threads).values())
    eventually(lambda: not any(client.run(threads).values()))


def test_workers_that_share_a_process_are_ranks_too(python):
    code = """
        from distributed import Client, LocalCluster
        from ucomm.integrations.dask import Job
        with LocalCluster(n_workers=2, processes=False, dashboard_address=None) as cluster:
            with Client(cluster) as client, Job(client) as job:
                print(job.run(lambda comm: comm.allgather(comm.rank)))
    """
    job = python(code, before=ISOLATED).finish()
    assert (job.returncode, job.out) == (0, "[[0, 1], [0, 1]]\n"), job.err


def test_a_worker_that_dies_is_named_and_a_new_job_works(job, make_job, client):
    def die(comm):
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    for _ in range(2):
        with pytest.raises(ucomm.RankFailedError, match="lost rank 0") as caught:
            job.run(die)
        assert caught.value.ranks == (0,)
    with make_job(job.workers[1:]) as survivors:
        assert survivors.run(total) == [1, 1]
