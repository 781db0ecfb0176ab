"""Signals during waits, and the launcher's SIGUSR1 and SIGUSR2."""

import re
import signal

import pytest


@pytest.mark.lengthy
def test_a_sigterm_handler_runs_in_every_kind_of_wait(ranks):
    code = """
        class Ended(Exception):
            pass
        def end(*_):
            raise Ended
        signal.signal(signal.SIGTERM, end)
        comm.barrier()
        waits = [comm.barrier, lambda: comm.probe(4), lambda: ucomm.wait_any([comm.irecv(4)]),
                 comm.shrink, lambda: time.sleep(100)]
        try:
            print("waiting")
            waits[rank]()
        except Ended:
            print("ended")
            meet()
    """
    job = ranks(5, code, "--grace", "30")
    job.read_until(b"waiting\n", 5)
    job.send_signal(signal.SIGTERM)
    assert (job.finish().returncode, job.out) == (128 + signal.SIGTERM, "ended\n" * 5)


@pytest.mark.lengthy
def test_sigusr1_shows_every_rank_and_the_job_goes_on(ranks):
    code = """
        def computing():
            input()
        comm.barrier()
        pending = comm.irecv(1 - rank, "later")
        if rank == 0:
            time.sleep(0.7)
            print("ready")
            computing()
        print(comm.allreduce(1))
        pending.cancel()
    """
    job = ranks(2, code)
    job.read_until(b"ready\n")
    while True:  # until both have got to where they stay
        job.send_signal(signal.SIGUSR1)
        shown = job.read_until(b"pending: irecv", 2, job.stderr.fileno()).decode()
        shown += job.read_until(b"\n", 1, job.stderr.fileno()).decode()
        if "has waited" in shown and "in computing" in shown:
            break
    assert sorted(re.findall(r"ucomm: rank (\d) of 2", shown)) == ["0", "1"]
    assert re.search(r"'MainThread' has waited \d+ s in allreduce.*rank 0, at .*script.py", shown)
    assert re.search(r"pending: irecv from rank 0 with tag 'later' \(started at .*script", shown)
    assert (job.finish(b"\n").returncode, job.out) == (0, "2\n2\n")


@pytest.mark.lengthy
def test_sigusr1_names_a_rank_that_holds_the_gil(launch):
    code = """
        import ctypes, ucomm
        ucomm.world()
        ctypes.PyDLL(None).system(b"echo ready; read line")
    """
    job = launch(1, code)
    job.read_until(b"ready\n")
    job.send_signal(signal.SIGUSR1)
    job.read_until(b"rank 0 is in a call that holds the GIL", 1, job.stderr.fileno())
    assert job.finish(b"\n").returncode == 0


def test_sigusr1_names_the_ranks_that_have_not_joined(launch):
    job = launch(2, "import ucomm; rank or input('ready'); ucomm.world()")
    job.read_until(b"ready")
    job.send_signal(signal.SIGUSR1)
    job.read_until(b"not in the job: ranks 0, 1\n", 1, job.stderr.fileno())
    assert job.finish(b"\n").returncode == 0


HANDLERS = """
    import multiprocessing
    def say(number, _):
        os.write(1, f"{who} {signal.Signals(number).name}\\n".encode())
    def stay():
        os.write(1, b"ready\\n")
        while not os.path.exists(os.environ["END"]):
            time.sleep(0.01)
    who = os.environ.get("WHO") or ["handles", "has none", "wrapper"][rank]
    if who == "wrapper":
        os.execvp("sh", ["sh", "-c", 'WHO=wrapped "$@"; exit $?', "sh", *sys.orig_argv])
    if who != "has none":
        signal.signal(signal.SIGUSR1, say)
        signal.signal(signal.SIGUSR2, say)
    worker = multiprocessing.get_context("fork").Process(target=stay)
    worker.start()
    worker.join()
"""


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_checkpoint_signal_reaches_each_handler_once_and_ends_nobody(launch, tmp_path, number):
    job = launch(3, HANDLERS, env={"END": str(tmp_path / "end")})
    job.read_until(b"ready\n", 3)
    job.send_signal(number)
    heard = job.read_until(b"\n", 2).decode().splitlines()
    (tmp_path / "end").touch()
    assert sorted(heard) == [f"handles {number.name}", f"wrapped {number.name}"]
    assert (job.finish().returncode, job.out) == (0, "")


def test_the_supervisor_and_the_store_outlast_a_signal_to_all_of_a_jobs_processes(launch):
    code = """
        from ucomm._util.processes import _process_table
        child = subprocess.Popen(['true'])  # without one, the table is empty
        from ucomm.bootstrap import Store
        from ucomm.bootstrap.store.daemon import start_store_process
        heard = []
        signal.signal(signal.SIGUSR2, lambda *_: heard.append(True))
        with Store(start_store_process("127.0.0.1:0", "t"), "t") as store:
            for pid in [pid for pid, row in _process_table().items() if row.parent == os.getppid()]:
                if pid != os.getpid():  # the supervisor has adopted the store
                    os.kill(pid, signal.SIGUSR1), os.kill(pid, signal.SIGUSR2)
                    print("store")
            os.kill(os.getppid(), signal.SIGUSR2)
            while not heard:
                time.sleep(0.01)
            time.sleep(0.7)  # longer than a failed job lasts
            print(store.add("alive", 1))
    """
    assert launch(1, code).succeed() == "store\n1\n"
