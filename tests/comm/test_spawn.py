"""ucomm.spawn: a function as a job."""

import atexit
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ucomm.comm.spawn import spawn
from ucomm.errors import Error, RankFailedError, TimeoutError

LIMIT = 120

CALLER = """
    import os, time
    from ucomm.comm.spawn import spawn
    def wait(comm):
        try:
            print(os.getpid())
            time.sleep(100)
        finally:
            print("cleaned up")
    try:
        spawn(wait, 2)
    except KeyboardInterrupt:
        print(spawn(lambda comm: comm.size, 1))
"""


@pytest.mark.lengthy
def test_a_closure_runs_twice_from_an_interpreter_without_a_script(start):
    session = b"""
from ucomm.comm.spawn import spawn
class Share(int): pass
def scaled(factor):
    return lambda comm, base: Share(base + comm.rank + factor * comm.allreduce(comm.rank))
first, second = spawn(scaled(10), 3, (1,)), spawn(scaled(100), n=3, args=[2])
print(first, second, type(first[0]) is Share)
"""
    done = start("-").finish(session)
    assert (done.out, done.err) == ("[31, 32, 33] [302, 303, 304] True\n", "")


def test_output_reaches_the_callers_own_streams(capsys):
    def talk(comm):
        print("é" * 50_000, comm.rank)
        os.write(2, b"error \xff\n")

    spawn(talk, 2, timeout=LIMIT)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"{'é' * 50_000} {rank}" for rank in range(2)]
    assert err == "error \ufffd\n" * 2


def test_ranks_get_the_callers_module_path_and_directory(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/only_here.py").write_text("import os\ndef where(comm): return os.getcwd()")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    where = importlib.import_module("only_here").where
    try:
        assert spawn(where, 1, timeout=LIMIT) == [str(tmp_path.resolve())]
        (tmp_path / "lib/only_here.py").write_text("raise ImportError('changed')")
        with pytest.raises(ImportError, match="could not unpickle the function"):
            spawn(where, 1, timeout=LIMIT)
    finally:
        del sys.modules["only_here"]


@pytest.mark.lengthy
def test_large_arguments_and_results_work_from_several_threads():
    data = np.arange(3_000_000)

    def job(offset):
        return spawn(lambda comm, x: x + offset + comm.rank, 2, (data,), timeout=LIMIT)

    with ThreadPoolExecutor(2) as pool:
        results = [result for pair in pool.map(job, [0, 2]) for result in pair]
    assert [np.array_equal(result, data + n) for n, result in enumerate(results)] == [True] * 4


def test_a_remote_exception_is_raised_again_with_its_traceback():
    class ShapeError(Exception):
        def __init__(self, rows, columns):
            super().__init__(f"{rows} by {columns}")
            self.rows = rows

    def fail_in_here(comm):
        if comm.rank == 1:
            raise ShapeError(2, 3)
        comm.allreduce(1)

    with pytest.raises(ShapeError, match=r"^2 by 3$") as caught:
        spawn(fail_in_here, 3, timeout=LIMIT)
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.value.rows == 2
    assert "on rank 1" in shown and "in fail_in_here" in shown


@pytest.mark.lengthy
def test_the_cause_is_raised_although_its_echo_exits_first(tmp_path):
    def job(comm):
        if comm.rank == 1:
            atexit.register(time.sleep, 100)
            atexit.register((tmp_path / "failed").touch)
            raise KeyError("cause")
        while not (tmp_path / "failed").exists():
            time.sleep(0.01)
        raise RankFailedError("echo", [1])

    with pytest.raises(KeyError, match="cause"):
        spawn(job, 2, timeout=LIMIT)


@pytest.mark.lengthy
def test_a_thread_that_never_ends_does_not_hide_an_exception():
    def job(comm):
        threading.Thread(target=threading.Event().wait).start()
        raise KeyError("cause")

    with pytest.raises(KeyError, match="cause"):
        spawn(job, 1, timeout=LIMIT)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("end", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with status 0 before the function returned"),
        (lambda: sys.exit(3), r"ended with SystemExit\(3\)"),
    ],
)
def test_a_rank_that_dies_is_named(end, text):
    with pytest.raises(RankFailedError, match=f"rank 1 {text}") as caught:
        spawn(lambda comm: end() if comm.rank == 1 else comm.allreduce(1), 2, timeout=LIMIT)
    assert caught.value.ranks == (1,)


def test_a_forked_child_that_exits_does_not_speak_for_its_rank():
    def job(comm):
        if os.fork() == 0:
            sys.exit(4)
        return os.waitstatus_to_exitcode(os.wait()[1])

    assert spawn(job, 1, timeout=LIMIT) == [4]


def test_what_cannot_be_pickled_is_named():
    def fail(comm):
        raise ValueError("boom", threading.Lock())

    with pytest.raises(TypeError, match=r"the function or its arguments.*lock"):
        spawn(fail, 1, [threading.Lock()])
    with pytest.raises(TypeError, match=r"the function's result.*lock"):
        spawn(lambda comm: [bytes(1 << 20), threading.Lock()], 1, timeout=LIMIT)
    with pytest.raises(Error, match=r"rank 0 .* cannot be pickled: ValueError: \('boom'"):
        spawn(fail, 1, timeout=LIMIT)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"fn": 3}, TypeError, "function"),
        ({"n": 0}, ValueError, "at least 1"),
        ({"n": 2.0}, TypeError, "integer"),
        ({"args": "abc"}, TypeError, "tuple"),
        ({"args": np.zeros(3)}, TypeError, "tuple"),
        ({"timeout": -1}, ValueError, "timeout"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, text):
    with pytest.raises(kind, match=text):
        spawn(**{"fn": print, "n": 1} | arguments)


def test_a_timeout_names_the_ranks_that_were_still_running():
    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(TimeoutError, match=r"ranks 0, 1 did not finish in 0\.3 s"):
        spawn(lambda comm: time.sleep(100), 2, timeout=0.3)
    assert set(os.listdir("/proc/self/fd")) <= set(descriptors)


def test_an_interrupt_lets_ranks_clean_up_and_leaves_the_caller_usable(python):
    caller = python(CALLER, process_group=0, before=["env", "--default-signal=INT"])
    caller.read_until(b"\n", 2)
    os.killpg(caller.pid, signal.SIGINT)
    assert caller.finish().out == "cleaned up\n" * 2 + "[1]\n"


def test_ranks_end_with_a_caller_that_is_killed(python, state, eventually):
    caller = python(CALLER)
    pids = caller.read_until(b"\n", 2).split()
    caller.kill()
    eventually(lambda: not any(map(state, pids)))
