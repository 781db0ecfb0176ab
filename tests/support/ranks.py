"""Tests whose body runs on every rank of a job, and the tools that such bodies share."""

import contextlib
import inspect
import logging.handlers
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

PATIENCE = 30  # seconds; only a failing test waits this long

# Numbers of bytes that travel in one queue element, in fragments, and only once they are matched.
TINY, FRAGMENTED, LARGE = 8, 100_000, 2_000_000


def on_ranks(size, transports=("shm", "tcp")):
    """Make a test of ``body(comm)``, or of ``body(comm, folder)`` with a folder for flags."""

    def decorate(body):
        @pytest.mark.parametrize("transport", transports)
        def test(job, transport, tmp_path):
            takes_folder = len(inspect.signature(body).parameters) > 1
            job(size, transport).run(body, *[tmp_path] * takes_folder, limit=2 * PATIENCE)

        return test

    return decorate


def on_ranks_at_once(size):
    """Like `on_ranks`, for a body that mostly waits: both transports run it at the same time."""

    def decorate(body):
        def test(job):
            with ThreadPoolExecutor() as pool:
                jobs = [job(size, transport) for transport in ("shm", "tcp")]
                runs = [pool.submit(each.run, body, limit=2 * PATIENCE) for each in jobs]
            for run in runs:
                run.result()

        return test

    return decorate


def front(comm):
    """``ucomm.MPI``, which only a rank may import, and its view of a communicator."""
    from ucomm import MPI

    return MPI, MPI.Comm.from_ucomm(comm)


def line_here(offset=0):
    """The caller's source line, as ucomm's errors show it."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


@contextlib.contextmanager
def logged():
    """Collect the texts of ucomm's warnings."""
    handler = logging.handlers.BufferingHandler(1000)
    texts = []
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("ucomm").addHandler(handler)
    try:
        yield texts
    finally:
        logging.getLogger("ucomm").removeHandler(handler)


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)[:nbytes].copy()


def assert_same(actual, expected):
    assert type(actual) is type(expected), (type(actual), type(expected))
    assert actual.dtype == expected.dtype, (actual.dtype, expected.dtype)
    assert np.array_equal(actual, expected), (actual, expected)


def eventually(condition, pause=0.002):
    """Wait without calling ucomm. With no pause, keep the interpreter busy meanwhile."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        if pause:
            time.sleep(pause)


def passed_on(comm, x, **receiving):
    """What arrives when each rank sends ``x`` to the next."""
    sending = comm.isend(x, (comm.rank + 1) % comm.size)
    result = comm.recv((comm.rank - 1) % comm.size, **receiving)
    sending.wait()
    return result


@contextlib.contextmanager
def interrupted(seconds=0.05):
    """Press Ctrl-C after a while, and expect the block to be ended by it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    entered = threading.Event()

    def press():
        entered.wait()
        time.sleep(seconds)
        os.kill(os.getpid(), signal.SIGINT)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)  # so that even on a busy machine the block reaches its wait first
    presser = threading.Thread(target=press)
    presser.start()  # this drops the GIL, which ends waits for it that began with the old interval
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            entered.set()
            yield caught
    finally:
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        presser.join()
        signal.signal(signal.SIGINT, previous)
