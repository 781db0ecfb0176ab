"""Device arrays for the bodies of tests, alike on the simulated driver and on hardware.

A place says where an array lies and who exports it. Nothing here waits for a stream but the
current one, and only to read.
"""

import contextlib
import ctypes
import functools
import threading

import numpy as np
import pytest

from support import simulator
from support.device_process import ON_HARDWARE
from support.ranks import PATIENCE

# How the data of device arrays travels: what UCX may use.
PATHS = {
    "direct": {},
    "nccl": {},  # each rank poses as a host of its own to NCCL; see tests/gpu/conftest.py
    "ucx": {"UCX_TLS": "tcp,self,cuda_copy,cuda_ipc"},  # from device to device, as by RDMA
    "staged": {"UCX_TLS": "^cuda,tcp,ib"},
    "tcp": {"UCX_TLS": "tcp,self,cuda_copy"},
    "tcp-staged": {"UCX_TLS": "tcp,self"},
}
LIBRARIES = [
    "cupy",
    "torch",
    pytest.param("jax", marks=pytest.mark.jax),
    pytest.param("numba", marks=pytest.mark.numba),
]

# Bytes: the most that goes by way of the host, a message's chunk, and a reduction's window.
THROUGH_HOST, CHUNK, WINDOW = 256 << 10, 4 << 20, 16 << 20
SMALL, LARGE = 1000, 300_000  # items of float32


def on_device_ranks(size=2, paths=("direct", "staged"), **choices):
    """Make a test of ``body(comm, ...)`` for each path, and each value of its further arguments."""

    def decorate(body):
        def test(device_job, path, arguments):
            device_job(size, path).run(body, *arguments, limit=2 * PATIENCE)

        cases = [pytest.param((), id="")]
        for values in choices.values():
            values = [v if hasattr(v, "marks") else pytest.param(v) for v in values]
            cases = [
                pytest.param(
                    (*case.values[0], *value.values),
                    id=f"{case.id}-{value.values[0]}".lstrip("-"),
                    marks=[*case.marks, *value.marks],
                )
                for case in cases
                for value in values
            ]
        return pytest.mark.parametrize("path", paths)(
            pytest.mark.parametrize("arguments", cases)(test)
        )

    return decorate


def driver(name, *arguments):
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    assert status == 0, f"{name}: {status.name}"
    return results[0] if results else None


def use_device(ordinal):
    """The libraries take their current device from the thread's context."""
    driver("cuInit", 0)
    driver("cuCtxSetCurrent", driver("cuDevicePrimaryCtxRetain", ordinal))


class Interface:
    """An array of an unknown library, which has nothing but ``__cuda_array_interface__``."""

    def __init__(self, array):
        self.array = array

    __cuda_array_interface__ = property(lambda self: self.array.__cuda_array_interface__)


class DLPack:
    """One that has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Pinned:
    """Pinned host memory, exported as a device array. It is reused, as freeing it would wait."""

    unused = {}  # noqa: RUF012

    def __init__(self, host):
        self.blocks = self.unused.setdefault(host.nbytes, [])
        self.address = self.blocks.pop() if self.blocks else self.allocate(host.nbytes)
        memory = (ctypes.c_char * host.nbytes).from_address(self.address)
        self.array = np.ndarray(host.shape, host.dtype, memory)
        self.array[...] = host
        self.__cuda_array_interface__ = self.array.__array_interface__

    @staticmethod
    def allocate(nbytes):
        return int(driver("cuMemHostAlloc", max(nbytes, 1), 3))

    def __del__(self):
        self.blocks.append(self.address)


def put(host, place):
    """A copy of a NumPy array, on the current device. The copying may still be queued."""
    if place == "host":
        return host.copy()
    if place == "torch":
        import torch

        if host.dtype.name == "bfloat16":
            return put(host.view(np.int16), place).view(torch.bfloat16)
        return torch.from_numpy(host.copy()).to("cuda")
    if place == "jax":
        import jax

        return jax.device_put(host)
    if place == "numba":
        from numba import cuda

        return cuda.to_device(host)
    if place == "pinned":
        return Pinned(host)

    import cupy

    if place == "strided":  # backwards along the first axis, with gaps along the last
        padded = np.zeros((*host.shape[:-1], 2 * host.shape[-1] + 1), host.dtype)
        padded[::-1][..., 1::2] = host
        return cupy.asarray(padded)[::-1][..., 1::2]
    if place == "transposed":
        return cupy.asarray(host.T.copy()).T
    if place == "offset":  # aligned to no more than an item
        return cupy.asarray(np.insert(host.ravel(), 0, 0))[1:].reshape(host.shape)
    if place == "async":  # from the driver's pool, which no other process can map
        with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
            return cupy.asarray(host)
    if place == "managed":
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            return cupy.asarray(host)
    array = cupy.asarray(host.copy())
    return {"cupy": lambda array: array, "interface": Interface, "dlpack": DLPack}[place](array)


def library_for(place):
    """The library of results that stand for an array in this place."""
    return {"host": "numpy", "torch": "torch", "jax": "jax", "numba": "numba"}.get(place, "cupy")


def library_of(array):
    return type(array).__module__.partition(".")[0].removesuffix("lib")


def pointer_of(array):
    return array.__cuda_array_interface__["data"][0]


def device_of(array):
    from cuda.bindings.driver import CUpointer_attribute as Attribute

    ordinal = Attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return driver("cuPointerGetAttribute", ordinal, pointer_of(array))


def get(tree):
    """The same structure, with a NumPy array for each array."""
    if isinstance(tree, list | tuple):
        return type(tree)(map(get, tree))
    if isinstance(tree, dict):
        return {key: get(item) for key, item in tree.items()}
    if isinstance(tree, Interface | DLPack | Pinned):
        return get(tree.array)
    library = library_of(tree)
    if library == "torch":
        import torch

        if tree.dtype is torch.bfloat16:
            import ml_dtypes  # only now, since it takes a second

            return get(tree.view(torch.int16)).view(ml_dtypes.bfloat16)
        return tree.cpu().numpy()
    if library == "cupy":
        return tree.get()
    if library == "numba":
        return tree.copy_to_host()
    return np.array(tree) if library == "jax" or isinstance(tree, np.ndarray) else tree


def leaves(tree):
    if isinstance(tree, list | tuple | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [tree]


def assert_holds(actual, expected):
    """Device or not, the arrays have the dtypes, shapes and values of these NumPy arrays."""
    actual = get(actual)
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_holds(ours, theirs)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        wrong = (actual != expected) & ((actual == actual) | (expected == expected))
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size}: {actual[wrong]}, {expected[wrong]}"
    else:
        assert actual == expected


def values(shape, seed=0, dtype=np.float32):
    """Small whole numbers, whose sums are exact."""
    return np.random.default_rng(seed).integers(1, 50, shape, np.int8).astype(dtype)


def total(comm, shape):
    """The sum over the ranks of ``values(shape, rank)``."""
    return sum(values(shape, rank) for rank in range(comm.size))


@contextlib.contextmanager
def counted(comm):
    """Gives a dict, which afterwards holds how much each counter has grown."""
    before, growth = comm.counters(), {"cuda.direct_bytes": 0, "cuda.staged_bytes": 0}
    yield growth
    growth.update({key: count - before.get(key, 0) for key, count in comm.counters().items()})


@contextlib.contextmanager
def side_stream(library):
    """Make a new stream current, which does not wait for the default one, and give its handle."""
    if library == "torch":
        import torch

        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield stream.cuda_stream
    else:
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr


def queue_copy(target, source, stream):
    """Stands for a kernel that reads one contiguous array and writes another."""
    interface = source.__cuda_array_interface__
    nbytes = int(np.prod(interface["shape"])) * np.dtype(interface["typestr"]).itemsize
    driver("cuMemcpyDtoDAsync", pointer_of(target), pointer_of(source), nbytes, stream)


class Hold(contextlib.AbstractContextManager):
    """Stands for a slow kernel, which ends on ``release()`` or after some seconds."""

    def __init__(self, stream, seconds=PATIENCE / 3):
        self.is_over = False
        if ON_HARDWARE:
            flag = next(_unused_flags())
            self._end = functools.partial(flag.fill, 1)
            driver("cuStreamWaitValue32", stream, flag.ctypes.data, 1, 0)
        else:
            self._end = simulator.Hold(stream).release
        self._timer = threading.Timer(seconds, self.release)
        self._timer.daemon = True
        self._timer.start()

    def release(self):
        self.is_over = True
        self._timer.cancel()
        self._end()

    def __exit__(self, *_):
        self.release()


@functools.cache
def _unused_flags():
    """Allocated at once, since that may wait for a stream that is held."""
    memory = (ctypes.c_uint32 * 4096).from_address(Pinned.allocate(4 * 4096))
    flags = np.frombuffer(memory, np.uint32).reshape(-1, 1)
    flags[:] = 0
    return iter(flags)
