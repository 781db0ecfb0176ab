"""Every kind of payload arrives as what it was."""

import array
import collections
import ctypes
import dataclasses
import fractions
import mmap
import pickle
import subprocess
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.jobs import clean_environment
from support.ranks import LARGE, PATIENCE, assert_same, noise, on_ranks, passed_on

import ucomm

NUMERIC = [*"?bBhHiIlLqQefdgFDG", ml_dtypes.bfloat16]
OTHER = ["U3", "S5", "M8[ms]", "m8[D]", "V4", "i1,f8", ">i2,<f4", ml_dtypes.float8_e4m3fn]


class Tagged(np.ndarray):
    pass


class Blob(bytes):
    pass


class Samples(array.array):
    pass


@dataclasses.dataclass
class Record:
    field: int


def counted(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)) % 251).astype(dtype).reshape(shape)


def views_of(x):
    """Of an array of three dimensions."""
    read_only = x.copy()
    read_only.flags.writeable = False
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    unaligned[...] = x
    yield from (x, np.asfortranarray(x), x.transpose(1, 2, 0), x[::-1, ::2, 1:], x[:, 1, 2])
    yield from (x[1, 1, 1, ...], x[:0], x[:, :0, ::2], x[None, :, None, :, None, ::-1, None])
    yield from (read_only, unaligned, np.broadcast_to(x[0, 0], (3, x.shape[2])))


def assert_arrives_whole(comm, x):
    for result in passed_on(comm, x), passed_on(comm, {"inside": [x]})["inside"][0]:
        assert_same(result, x)
        assert result.flags.writeable and result.flags.aligned
        assert not np.shares_memory(result, x)


@pytest.mark.lengthy
@on_ranks(2)
def test_arrays_keep_dtype_shape_and_values_in_any_layout(comm):
    for dtype in [*NUMERIC, *OTHER, ">i4", ">f8", ">c8", ">U2"]:
        for x in views_of(counted((3, 4, 5), dtype)):
            assert_arrives_whole(comm, x)


@on_ranks(2)
def test_large_arrays_keep_their_values_in_any_layout(comm):
    for shape in (11, 13, 97), (31, 43, 97):
        for dtype in "f8", ">i4", "i1,f8":
            for x in views_of(counted(shape, dtype)):
                assert_arrives_whole(comm, x)


@on_ranks(2, ["shm"])
def test_unusual_arrays_arrive(comm):
    for x in (
        counted((2,) * 12, "i2").T,
        counted((1,) * 30 + (2, 3), "f4"),
        np.array([{"a": 1}, None, "text"], object),
        np.array(["short", "long" * 20], np.dtypes.StringDType()),
        np.zeros(3, []),
        np.array([(1, [[2, 3]], "x")], [("a", "u1"), ("b", "f4", (1, 2)), ("c", "O")]),
        counted((4,), "i1,i4,f8")[["f0", "f2"]],
        counted((5, 4), "i1,i4")["f1"],
    ):
        assert_arrives_whole(comm, x)


@on_ranks(2, ["shm"])
def test_subclasses_stay_what_they_are(comm, folder):
    for x in counted((2, 3), "f4").view(Tagged), counted((3,), "i4,f4").view(np.recarray):
        assert_same(passed_on(comm, x), x)
    for x in Blob(b"blob"), Samples("i", [1, 2]):
        assert (type(result := passed_on(comm, x)), result) == (type(x), x)
    assert passed_on(comm, np.ma.array([1, 2, 3], mask=[0, 1, 0])).tolist() == [1, None, 3]

    mapped = np.memmap(folder / str(comm.rank), "i4", "w+", shape=4)
    mapped[:] = range(4)
    assert_same(passed_on(comm, mapped), np.arange(4, dtype="i4"))
    assert_same(passed_on(comm, [mapped])[0], np.arange(4, dtype="i4"))


@on_ranks(2)
def test_standard_buffers_arrive_as_their_own_type(comm):
    payloads = [array.array(code, range(5)) for code in "bBhHiIlLfd"] + [array.array("d")]
    for nbytes in (0, 5, LARGE):
        payloads += [noise(nbytes).tobytes(), bytearray(noise(nbytes))]
    for x in payloads:
        result = passed_on(comm, x)
        assert type(result) is type(x) and result == x
        assert getattr(result, "typecode", None) == getattr(x, "typecode", None)
    grid = counted((4, 6), "i4")
    for x in memoryview(b"abcdef")[::-2], grid.data, grid.T.data, grid[:0].data:
        result = passed_on(comm, x)
        assert (type(result), result.shape, result.tolist()) == (memoryview, x.shape, x.tolist())


@on_ranks(2, ["shm"])
def test_other_exporters_arrive_as_numpy_arrays(comm):
    class Point(ctypes.Structure):
        _fields_ = (("x", ctypes.c_int32), ("y", ctypes.c_float))

    grid = ((ctypes.c_double * 2) * 2)((1, 2), (3, 4))
    assert_same(passed_on(comm, grid), np.array([[1.0, 2], [3, 4]]))
    assert_same(passed_on(comm, ctypes.c_int16(7)), np.array(7, "i2"))
    assert passed_on(comm, (ctypes.c_int32.__ctype_be__ * 2)(1, 2)).tolist() == [1, 2]
    assert passed_on(comm, (Point * 2)((1, 2.5), (3, 4.5))).tolist() == [(1, 2.5), (3, 4.5)]
    with mmap.mmap(-1, 5000) as mapped:
        mapped.write(noise(5000))
        assert_same(passed_on(comm, mapped), noise(5000))
    with pytest.raises(BufferError, match="buffer of this"):
        comm.send((ctypes.c_char_p * 2)(), 0)


@on_ranks(2)
def test_numbers_and_objects_keep_type_and_value(comm):
    payloads = [None, True, 0, -(2**200), 1.5, float("inf"), 2j, "", "鍵\ud800", ..., np.float32]
    payloads += [np.float32(1.5), np.int8(-3), np.bool_(True), np.datetime64("2020-01-02")]
    payloads += [fractions.Fraction(1, 3), (), [], {}, {1: {2}}, collections.OrderedDict(a=1)]
    for x in [*payloads, Record(3), range(4), "long" * 100_000]:
        result = passed_on(comm, x)
        assert type(result) is type(x) and result == x


@on_ranks(2, ["shm"])
def test_a_closure_brings_what_it_refers_to(comm):
    weights = np.arange(3) + comm.rank
    assert_same(passed_on(comm, lambda x: weights * x)(2), 2 * (np.arange(3) + 1 - comm.rank))


SCRIPT_WITH_CLASSES = """
import dataclasses, enum, ucomm

comm = ucomm.world()
Color = enum.Enum("Color", "RED GREEN")

@dataclasses.dataclass
class Task:
    color: Color

    def rank(self):
        return comm.rank

if comm.rank == 0:
    class OnlyHere:
        def answer(self):
            return 42

task, visitor = comm.bcast((Task(Color.GREEN), OnlyHere()) if comm.rank == 0 else None)
assert task == Task(Color.GREEN) and task.rank() == comm.rank
assert visitor.answer() == 42
"""


def test_instances_of_a_scripts_class_arrive_as_the_receivers_own_if_it_has_one(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT_WITH_CLASSES)
    command = [sys.executable, "-m", "ucomm.run", "-n", "2", script]
    subprocess.run(command, env=clean_environment(), timeout=2 * PATIENCE, check=True)


@on_ranks(2, ["shm"])
def test_an_object_that_answers_to_any_attribute_is_not_taken_for_an_array(comm):
    class Settings(dict):
        def __getattr__(self, name):
            return self.get(name)

        def __reduce__(self):
            return Settings, (dict(self),)

    assert passed_on(comm, Settings(rate=0.5)).rate == 0.5


@on_ranks(2)
def test_an_object_keeps_shared_references_cycles_and_fortran_order(comm):
    x = np.asfortranarray(counted((3, 4), "f8"))
    cycle = [x, x, *(np.arange(length) for length in range(500))]
    cycle.append(cycle)
    result = passed_on(comm, cycle)
    assert result[0] is result[1] and result[-1] is result and result[0].flags.f_contiguous
    for actual, expected in zip(result[:-1], cycle[:-1], strict=True):
        assert_same(actual, expected)


@on_ranks(2, ["shm"])
def test_a_class_can_send_its_own_buffers_out_of_band(comm):
    class Frame:
        def __init__(self, data):
            self.data = data

        def __reduce_ex__(self, protocol):
            return Frame, (pickle.PickleBuffer(self.data),)

    for data in b"", b"fixed", bytearray(noise(LARGE)):
        assert bytes(passed_on(comm, Frame(data)).data) == data


@on_ranks(2)
def test_the_arrays_of_an_object_are_never_copied_into_its_pickle(comm):
    x = np.arange(LARGE // 2).reshape(1000, -1)
    payload = {"c": x, "f": x.T, "strided": x[::-1, ::2], "dates": x.view("M8[s]")}
    payload["bfloat16"] = counted((LARGE,), ml_dtypes.bfloat16)
    passed_on(comm, [])
    tracemalloc.start()
    result = passed_on(comm, payload)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < LARGE // 4
    for key, expected in payload.items():
        assert_same(result[key], expected)


@on_ranks(2, ["shm"])
def test_an_object_that_cannot_be_pickled_sends_nothing(comm):
    other = 1 - comm.rank
    for payload in threading.Lock(), [np.arange(3), (x for x in ())], comm:
        with pytest.raises(TypeError, match="pickle"):
            comm.send(payload, other)
        with pytest.raises(TypeError, match="pickle"):
            comm.sendrecv(payload, dest=other, source=other)
    assert passed_on(comm, "next") == "next"


@on_ranks(2)
def test_a_pickle_that_fails_to_load_names_its_sender_and_harms_no_other_message(comm):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    other = 1 - comm.rank
    sends = [comm.isend(x, other) for x in (Unloadable(), [noise(LARGE), Unloadable()], "next")]
    request = comm.irecv(other)
    for call in request.wait, request.wait, comm.recv:
        with pytest.raises(ValueError, match=f"(?s)no number.*recv from rank {other}"):
            call()
    assert comm.recv() == "next"
    ucomm.wait_all(sends)
