"""Short ways to call the driver through cuda-bindings."""

import ctypes
import multiprocessing
import os
import resource
import signal
import time

from cuda.bindings import driver

SIZE = 4096
LEGACY, PER_THREAD = driver.CUstream(1), driver.CUstream(2)


class Calls:
    """``cu.MemAlloc(8)`` gives the results of a call that must succeed."""

    def __getattr__(self, name):
        def call(*arguments):
            outcome, *results = getattr(driver, f"cu{name}")(*arguments)
            assert outcome == 0, f"cu{name}: {outcome!r}"
            return results[0] if len(results) == 1 else results

        return call


class Statuses:
    """``status.MemFree(8)`` gives the short name of a call's status."""

    def __getattr__(self, name):
        function = getattr(driver, f"cu{name}")
        return lambda *arguments: function(*arguments)[0].name.removeprefix("CUDA_ERROR_")


cu, status = Calls(), Statuses()
OK = "CUDA_SUCCESS"


def use_device(device=0):
    cu.Init(0)
    context = cu.DevicePrimaryCtxRetain(device)
    cu.CtxSetCurrent(context)
    return context


def new_stream(blocking=False):
    return cu.StreamCreate(0 if blocking else 1)


def allocate(nbytes=SIZE):
    return int(cu.MemAlloc(nbytes))


def pinned(value=0, nbytes=SIZE):
    return ctypes.memset(cu.MemHostAlloc(nbytes, 0), value, nbytes)


def peek(address):
    return ctypes.string_at(address, 1)[0]


def upload(data):
    address = allocate(len(data))
    cu.MemcpyHtoD(address, data, len(data))
    cu.CtxSynchronize()
    return address


def download(address, nbytes=SIZE):
    data = bytearray(nbytes)
    cu.MemcpyDtoH(data, address, nbytes)
    return bytes(data)


def mark(stream):
    """Queue some work, and return a function that says whether it has run."""
    flag = pinned()
    cu.MemsetD8Async(flag, 1, 1, stream)
    return lambda: peek(flag) == 1


def comes_true(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def exit_code(function):
    """How a forked child that calls the function ends: 0 if the result is true."""
    child = os.fork()
    if child == 0:
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Peer:
    """Another process. Make it before this one uses CUDA. ``peer(function, ...)`` calls there."""

    def __init__(self, device=0, **variables):
        self._pipe, theirs = multiprocessing.Pipe()

        def serve():
            os.environ |= variables
            use_device(device)
            while True:
                function, arguments = theirs.recv()
                theirs.send(function(*arguments))

        self._process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
        self._process.start()
        theirs.close()

    def __call__(self, function, *arguments):
        self._pipe.send((function, arguments))
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()


def export(address):
    handle = cu.IpcGetMemHandle(address)
    return ctypes.string_at(handle.getPtr(), 64)


def as_handle(exported):
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, 64)
    return handle


def faults(address):
    def touch():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return peek(address)

    return exit_code(touch) == -signal.SIGSEGV
