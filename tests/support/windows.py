"""Tests whose body runs with every kind of window."""

import contextlib

import numpy as np
import pytest

from support.ranks import PATIENCE

# A transport, and how the window is made. Only the first two are direct.
KINDS = [("shm", "allocate"), ("shm", "shared"), ("shm", "create"), ("tcp", "allocate")]
ONE_OF_EACH_MECHANISM = [KINDS[0], KINDS[2], KINDS[3]]


def on_windows(size, kinds=ONE_OF_EACH_MECHANISM):
    """Make a test of ``body(comm, make)``, where ``make(values)`` gives a window that has them."""

    def decorate(body):
        def run(comm, transport, flavor):
            def make(values):
                window = window_with(comm, flavor, np.asarray(values))
                is_local = transport == "shm" or comm.size == 1
                assert window.is_direct == (is_local and flavor != "create")
                return stack.enter_context(window)

            with contextlib.ExitStack() as stack:
                body(comm, make)

        run.__module__ = body.__module__

        @pytest.mark.parametrize(("transport", "flavor"), kinds)
        def test(job, transport, flavor):
            job(size, transport).run(run, transport, flavor, limit=2 * PATIENCE)

        return test

    return decorate


def window_with(comm, flavor, values):
    if flavor == "create":
        return comm.window(values.copy())
    window = comm.allocate_window(values.shape, values.dtype, shared=flavor == "shared")
    window.array[...] = values
    comm.barrier()
    return window
