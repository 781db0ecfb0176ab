"""DLPack capsules, built by hand so that they can be old, odd or wrong."""

import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest
from support.ranks import LARGE, assert_same, eventually, noise, on_ranks, passed_on

READ_ONLY, IS_A_COPY = 1, 2
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
TENSOR = [
    *[("data", "u8"), ("device", "i4"), ("device_id", "i4"), ("ndim", "i4")],
    *[("code", "u1"), ("bits", "u1"), ("lanes", "u2")],
    *[("shape", "u8"), ("strides", "u8"), ("byte_offset", "u8")],
]
OWNER = [("context", "u8"), ("deleter", "u8")]
CAPSULES = {
    "old": (b"dltensor", [*TENSOR, *OWNER]),
    "versioned": (
        b"dltensor_versioned",
        [("major", "u4"), ("minor", "u4"), *OWNER, ("flags", "u8"), *TENSOR],
    ),
}


class Exporter:
    """Exports a NumPy array and nothing else of it. ``changes`` overwrite fields of the capsule."""

    def __init__(self, array, kind, **changes):
        self.array, self.kind = array, kind
        self.exports = self.deletions = 0
        self.deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.delete)
        self.shape = np.array(array.shape, np.int64)
        self.strides = np.array(array.strides, np.int64) // array.itemsize
        self.name, fields = CAPSULES[kind]
        values = {
            "major": 1,
            "data": array.ctypes.data - 64,
            "byte_offset": 64,
            "device": 1,
            "ndim": array.ndim,
            "code": TYPE_CODES[array.dtype.kind],
            "bits": 8 * array.itemsize,
            "lanes": 1,
            "shape": self.shape.ctypes.data,
            "strides": self.strides.ctypes.data,
            "deleter": ctypes.cast(self.deleter, ctypes.c_void_p).value,
        } | changes
        self.managed = np.array(tuple(values.get(name, 0) for name, _ in fields), fields)

    def delete(self, address):
        self.deletions += address == self.managed.ctypes.data

    def __dlpack__(self, **options):
        if options and self.kind == "old":
            raise TypeError("__dlpack__ takes no keywords")
        self.exports += 1
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(self.managed.ctypes.data, self.name, None)

    def __reduce__(self):
        return str, ("pickled",)

    def assert_released(self):
        gc.collect(0)
        eventually(lambda: self.deletions == self.exports > 0)


@on_ranks(2)
def test_capsules_are_read_and_written_in_any_layout_and_released_once(comm):
    for kind in CAPSULES:
        for dtype in "?bBhHiIlLefdFD":
            grid = (np.arange(24) % 7).astype(dtype).reshape(2, 3, 4)
            for x in grid, grid.T, grid[::-1, 1:, ::2], grid[1, 1, 1, ...], grid[:0]:
                room = np.zeros((*x.shape, 2), dtype)
                source, out = Exporter(x, kind), Exporter(room[..., 1], kind)
                assert_same(passed_on(comm, source), x)
                assert passed_on(comm, source, out=out) is out
                assert_same(out.array, x)
                assert not room[..., 0].any()
                source.assert_released()
                out.assert_released()


@on_ranks(2, ["shm"])
def test_optional_fields_of_a_capsule_may_be_null(comm):
    x = np.arange(6.0).reshape(2, 3)
    for kind in CAPSULES:
        exporters = [Exporter(x, kind, strides=0, deleter=0), Exporter(x[:0], kind, data=0)]
        exporters += [Exporter(x[1, 1, ...], kind, shape=0, strides=0), Exporter(x, kind, device=3)]
        for exporter in exporters:
            assert_same(passed_on(comm, exporter), exporter.array)


@on_ranks(2, ["shm"])
def test_bfloat16_is_read_and_types_that_numpy_lacks_are_pickled(comm):
    x = np.arange(6).astype(ml_dtypes.bfloat16)
    exporter = Exporter(x.view("u2"), "versioned", code=4)
    assert_same(passed_on(comm, exporter), x)
    for changes in {"lanes": 2}, {"bits": 4}, {"code": 99}:
        exporter = Exporter(np.arange(4), "old", **changes)
        assert passed_on(comm, exporter) == "pickled"
        exporter.assert_released()


@on_ranks(2)
def test_a_capsule_is_held_until_its_message_has_gone(comm):
    exporter = Exporter(noise(LARGE), "versioned")
    comm.isend(exporter, 1 - comm.rank)
    gc.collect(0)
    assert (exporter.exports, exporter.deletions) == (1, 0)
    comm.barrier()
    assert_same(comm.recv(), noise(LARGE))
    exporter.assert_released()


@on_ranks(2, ["shm"])
def test_a_read_only_or_copied_capsule_can_be_sent_but_not_written(comm):
    for flags in READ_ONLY, IS_A_COPY:
        exporter = Exporter(np.arange(3), "versioned", flags=flags)
        assert_same(passed_on(comm, exporter), np.arange(3))
        with pytest.raises(ValueError, match="read-only Exporter"):
            comm.irecv(out=exporter)
        exporter.assert_released()


@on_ranks(2, ["shm"])
def test_malformed_capsules_are_refused_and_still_released(comm):
    negative, vast = np.array([-1, 2]), np.array([2**62, 2**62])
    for kind in CAPSULES:
        for text, changes in [
            ("valid shape", {"ndim": -1}),
            ("valid shape", {"ndim": 65}),
            ("valid shape", {"shape": 0}),
            ("negative dimension", {"shape": negative.ctypes.data}),
            ("too big", {"shape": vast.ctypes.data}),
            ("no memory", {"data": 0}),
            ("device memory", {"device": 2}),
            *[("DLPack 2, not version 1", {"major": 2})] * (kind == "versioned"),
        ]:
            exporter = Exporter(np.zeros((2, 2)), kind, **changes)
            with pytest.raises((BufferError, ValueError), match=text):
                comm.send(exporter, comm.rank)
            exporter.assert_released()
    assert comm.probe(block=False) is None


@on_ranks(2, ["shm"])
def test_anything_but_a_fresh_capsule_is_refused(comm):
    class Repeater:
        def __init__(self, capsule):
            self.capsule = capsule

        def __dlpack__(self):
            return self.capsule

    used = Repeater(np.arange(3).__dlpack__())
    assert_same(passed_on(comm, used), np.arange(3))
    for exporter in used, Repeater(None):
        with pytest.raises(BufferError, match="not a fresh DLPack capsule"):
            comm.send(exporter, comm.rank)


@on_ranks(2, ["shm"])
def test_arrays_of_other_devices_are_refused_without_being_exported(comm):
    class OnAnAmdGpu:
        def __dlpack_device__(self):
            return 10, 0

        def __dlpack__(self):
            raise AssertionError("exported")

    text = "OnAnAmdGpu is in device memory.*copy it to the host"
    with pytest.raises(BufferError, match=text):
        comm.send(OnAnAmdGpu(), comm.rank)
    with pytest.raises(BufferError, match=text):
        comm.irecv(out=OnAnAmdGpu())
    with pytest.raises(BufferError, match=text):
        comm.allreduce(OnAnAmdGpu())
