"""NCCL, called through ucomm's table of its functions: the real one on hardware, else simulated."""

import ctypes
import functools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import nccl, simulator
from support.device_process import device_environment
from support.devices import assert_holds, get, pointer_of, put, total, use_device, values
from support.nccl import IN_PROGRESS, INVALID_ARGUMENT, INVALID_USAGE
from support.ranks import PATIENCE

import ucomm

pytestmark = pytest.mark.gpu

DTYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
FLOAT = DTYPES.index("f4")
SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE = range(5)
TABLE = "all_reduce reduce reduce_scatter broadcast all_gather send recv group_start group_end"
TABLE = [*TABLE.split(), "async_error", "abort"]


def exported(name):
    """The address of something that nccl.pxd declares."""
    import ucomm.collectives  # noqa: F401 (it loads UCX)
    from ucomm.core.cuda.nccl import nccl as module

    capsule, api = module.__pyx_capi__[name], ctypes.pythonapi
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", api))(capsule, label(capsule))


def call(name, *arguments):
    words = [pointer_of(each) if hasattr(each, "shape") else each for each in arguments]
    address = (ctypes.c_void_p * len(TABLE)).from_address(exported("nccl"))[TABLE.index(name)]
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(words))(address)(*words)


def error_for(name, status):
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_int)
    return signature(exported("error_for"))(name, status)


def unique_id():
    import ucomm.collectives  # noqa: F401 (it loads UCX)
    from ucomm.core.cuda.nccl import nccl as module

    return module.unique_id()


class Communicator:
    """One of NCCL's, with a stream."""

    def __init__(self, name, size, rank, blocking=False):
        import cupy

        types = ctypes.c_void_p, ctypes.py_object, ctypes.c_int, ctypes.c_int, ctypes.c_void_p
        create = ctypes.PYFUNCTYPE(*types)(exported("create_communicator"))
        optional = (ctypes.c_int * 2)(1, True) if blocking else None  # their count, then each
        self.handle = create(name, size, rank, optional)
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def state(self):
        status = ctypes.c_int()
        assert call("async_error", self.handle, ctypes.addressof(status)) == 0
        return status.value

    def settle(self):
        until(lambda: self.state() != IN_PROGRESS)
        return self.state()

    def start(self, name, *arguments):
        return call(name, *arguments, self.handle, self.stream.ptr)

    def enqueue(self, name, *arguments):
        assert self.start(name, *arguments) in (0, IN_PROGRESS)
        assert self.settle() == 0

    def abort(self):
        handle, self.handle = self.handle, None
        assert call("abort", handle) == 0

    def __enter__(self):
        assert self.settle() == 0
        self.stream.__enter__()
        return self

    def __exit__(self, *failure):
        self.stream.__exit__(*failure)
        if failure[0] is None:
            self.stream.synchronize()
            self.abort()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def stays_stuck(stream):
    return not any(time.sleep(0.02) or stream.done for _ in range(10))


def joined(comm, **options):
    return Communicator(comm.bcast(comm.rank or unique_id()), comm.size, comm.rank, **options)


def prepare(comm):
    nccl.pose_as_host(comm.rank)
    use_device(0)


def environment():
    return device_environment() | nccl.environment()


def on_ranks(size, *cases):
    """Make a test of ``body(comm)``, or of ``body(comm, case)`` for each case."""

    def decorate(body):
        @pytest.mark.parametrize("case", [(case,) for case in cases] or [()], ids=str)
        def test(job, case):
            job(size, environment=environment(), prepare=prepare).run(body, *case)

        return test

    return decorate


# ---- Finding the library ----

SHOW = """
    import ucomm.collectives  # which loads UCX
    from ucomm.core.cuda.nccl import nccl
    print(nccl.load(), nccl.version())
    print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line})
"""


def test_the_library_is_found(python):
    found, version, _ = python(SHOW, env=environment()).succeed().split()
    assert found == "True" and int(version) >= 21400


@pytest.mark.simulator
@pytest.mark.parametrize(("version", "expected"), [(21304, "False 0"), (21400, "True 21400")])
def test_a_library_without_nonblocking_communicators_is_refused(python, version, expected):
    added = {"UCOMM_SIMULATOR_NCCL_VERSION": str(version)}
    code = f"""{SHOW}
    import ucomm
    try:
        print(len(nccl.unique_id()))
    except ucomm.ConfigError as error:
        print(error)
    """
    first, _, last = python(code, env=environment() | added).succeed().splitlines()
    assert first == expected
    assert last == "128" if version == 21400 else "NCCL 2.14 or later: pip install" in last


@pytest.mark.simulator
@pytest.mark.parametrize(
    "present",
    [["nvidia/nccl/lib"], ["torch/lib", "nvidia/nccl/lib"], ["loaded", "torch/lib"]],
    ids=str,
)
def test_the_copy_is_the_one_that_pytorch_has_or_would_load(python, tmp_path, present):
    for folder in present:
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(nccl._folder() / nccl.NAME, tmp_path / folder)
    first = str(tmp_path / present[0] / nccl.NAME)
    code = f"""
    import ctypes, sys
    sys.path.insert(0, {str(tmp_path)!r})
    if {"loaded" in present}:
        ctypes.CDLL({first!r})
    {SHOW}"""
    on_the_loaders_path = {"LD_LIBRARY_PATH": nccl.environment()["LD_LIBRARY_PATH"]}
    assert python(code, env=on_the_loaders_path).succeed().splitlines()[1] == first


# ---- Operations ----


@pytest.mark.lengthy
@on_ranks(3, 1, 100_000)
def test_each_collective(comm, count):
    rank, each = comm.rank, [values(count, rank) for rank in range(comm.size)]
    with joined(comm) as group:
        x, y = put(each[rank], "cupy"), put(np.zeros(count, "f4"), "cupy")
        wide = put(np.zeros((comm.size, count), "f4"), "cupy")
        group.enqueue("reduce", x, y, count, FLOAT, MAXIMUM, 1)
        assert_holds(y, np.max(each, 0) * (rank == 1))
        group.enqueue("broadcast", x, y, count, FLOAT, 2)
        assert_holds(y, each[2])
        group.enqueue("all_gather", x, wide, count, FLOAT)
        assert_holds(wide, np.stack(each))
        group.enqueue("reduce_scatter", wide, y, count, FLOAT, SUM)
        assert_holds(y, comm.size * each[rank])
        group.enqueue("all_reduce", x, x, count, FLOAT, SUM)
        assert_holds(x, total(comm, count))


@pytest.mark.lengthy
@on_ranks(2)
def test_each_dtype_and_operator(comm):
    with joined(comm) as group:
        for code, dtype in enumerate(DTYPES):
            left, right = (values(100, rank, "i1") % 6 * 2 for rank in range(2))
            results = left + right, left * right, np.maximum(left, right), np.minimum(left, right)
            for op, expected in enumerate([*results, (left + right) // 2]):
                x = put([left, right][comm.rank].astype(dtype).view("u1"), "cupy")
                group.enqueue("all_reduce", x, x, 100, code, op)
                assert_holds(get(x).view(dtype), expected.astype(dtype))


@pytest.mark.lengthy
@pytest.mark.simulator
@on_ranks(3, "f2", "bfloat16", "f4")
def test_floats_are_rounded_at_each_step_and_not_in_rank_order(comm, name):
    dtype = ml_dtypes.bfloat16 if name == "bfloat16" else name
    nbytes = 20_000 * np.dtype(dtype).itemsize
    each = [np.frombuffer(np.random.default_rng(r).bytes(nbytes), dtype) for r in range(3)]
    with joined(comm) as group, np.errstate(all="ignore"):
        for op, function in (SUM, np.add), (PRODUCT, np.multiply), (MAXIMUM, np.fmax):
            quiet = [np.where(np.isnan(x), np.array(np.nan, dtype), x) for x in each]
            x = put(quiet[comm.rank].view("u1"), "cupy")
            group.enqueue("all_reduce", x, x, 20_000, DTYPES.index(dtype), op)
            assert_holds(get(x).view(dtype), functools.reduce(function, quiet[::-1]))
        assert not np.array_equal(sum(each), sum(each[::-1]), equal_nan=True)


@on_ranks(3, "cupy", "pinned", "managed")
def test_a_group_of_messages_includes_the_rank_itself(comm, place):
    with joined(comm) as group:
        sent = [put(values(1000 + to, 3 * comm.rank + to), place) for to in range(3)]
        rooms = [put(np.zeros(1000 + comm.rank, "f4"), place) for _ in range(3)]
        sizes = [1000 + to for to in range(3)]
        assert call("group_start") == 0
        for peer in range(3):
            address = pointer_of(sent[peer]), pointer_of(rooms[peer])
            assert group.start("send", address[0], sizes[peer], FLOAT, peer) == 0
            assert group.start("recv", address[1], sizes[comm.rank], FLOAT, peer) == 0
        assert call("group_end") in (0, IN_PROGRESS) and group.settle() == 0
        group.stream.synchronize()
        assert_holds(rooms, [values(sizes[comm.rank], 3 * rank + comm.rank) for rank in range(3)])


@on_ranks(2, False, True)
def test_a_graph_is_replayed_between_eager_calls(comm, blocking):
    with joined(comm, blocking=blocking) as group:
        x, y, z = (put(values(1000, comm.rank), "cupy") for _ in range(3))
        group.enqueue("all_reduce", x, y, 1000, FLOAT, SUM)
        group.stream.begin_capture()
        group.enqueue("all_reduce", x, y, 1000, FLOAT, SUM)
        group.enqueue("all_reduce", y, y, 1000, FLOAT, SUM)
        graph = group.stream.end_capture()
        for turn in range(3):
            x.set(values(1000, comm.rank) + turn)
            graph.launch()
            graph.launch()
            group.enqueue("all_reduce", y, z, 1000, FLOAT, MINIMUM)
            assert_holds(z, 2 * (total(comm, 1000) + 2 * turn))
        del graph


@pytest.mark.simulator
@on_ranks(2)
def test_a_held_stream_keeps_only_its_own_communicator_waiting(comm):
    with joined(comm) as slow, joined(comm) as fast:
        x, y = (put(values(1000, comm.rank), "cupy") for _ in range(2))
        fast.stream.synchronize()
        with simulator.Hold(slow.stream.ptr, 0 if comm.rank else PATIENCE):
            slow.enqueue("all_reduce", x, x, 1000, FLOAT, SUM)
            fast.enqueue("all_reduce", y, y, 1000, FLOAT, SUM)
            assert_holds(y, total(comm, 1000))
            assert stays_stuck(slow.stream)
            comm.barrier()
        slow.stream.synchronize()
        assert_holds(x, total(comm, 1000))


@pytest.mark.two_gpus
@on_ranks(1)
def test_ranks_may_be_threads(_comm):
    def rank_on(device, name):
        use_device(device)
        with Communicator(name, 2, device) as group:
            x = put(values(1000, device), "cupy")
            group.enqueue("all_reduce", x, x, 1000, FLOAT, SUM)
            return get(x)

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(rank_on, range(2), [unique_id()] * 2))
    assert_holds(results, [values(1000, 0) + values(1000, 1)] * 2)


# ---- Failures ----


def test_two_ranks_on_one_gpu_are_refused(job):
    def body(comm):
        use_device(0)
        group = joined(comm)
        error = error_for("joining", group.settle())
        comm.barrier()
        group.abort()
        assert isinstance(error, ucomm.TransportError)
        assert str(error).startswith("joining failed: invalid usage")
        assert "Duplicate GPU detected" in str(error)

    job(2, environment=environment()).run(body)


@on_ranks(1)
def test_bad_arguments_for_a_communicator_raise(_comm):
    with pytest.raises(ValueError, match="128 bytes, not 5"):
        Communicator(b"short", 1, 0)
    with pytest.raises(ucomm.TransportError, match="ncclCommInitRankConfig failed: invalid arg"):
        Communicator(unique_id(), 2, 2)


@on_ranks(1)
def test_joining_can_be_aborted(_comm):
    group = Communicator(unique_id(), 2, 0)
    time.sleep(0.1)
    assert group.state() == IN_PROGRESS
    group.abort()


@pytest.mark.simulator
@on_ranks(1)
def test_a_call_in_progress_has_enqueued_nothing_and_admits_no_other(_comm):
    x = put(values(10), "cupy")
    group = Communicator(unique_id(), 2, 0)
    assert group.start("all_reduce", x, x, 10, FLOAT, SUM) == INVALID_ARGUMENT == group.state()
    group.abort()
    with Communicator(unique_id(), 1, 0) as group:
        before = nccl.calls()
        for _ in range(3):
            assert group.start("all_reduce", x, x, 10, FLOAT, SUM) == IN_PROGRESS
            assert group.settle() == 0
        assert (nccl.calls() - before)["ncclAllReduce"] == 3
        group.stream.synchronize()  # after an error, the work that is under way never finishes
        nccl.fail("ncclSend")
        assert group.start("send", x, 10, FLOAT, 0) == nccl.SYSTEM_ERROR


@pytest.mark.simulator
@on_ranks(1)
def test_what_nccl_lacks_is_refused(_comm):
    x, host = put(values(10), "cupy"), values(10)
    for status, *arguments in [
        (INVALID_ARGUMENT, "all_reduce", x, x, 10, FLOAT, AVERAGE + 1),
        (INVALID_ARGUMENT, "all_reduce", x, x, 10, 12, SUM),
        (INVALID_ARGUMENT, "broadcast", x, x, 10, FLOAT, 1),
        (INVALID_ARGUMENT, "all_gather", host.ctypes.data, x, 10, FLOAT),
        (INVALID_USAGE, "send", x, 10, FLOAT, 0),
    ]:
        with Communicator(unique_id(), 1, 0, blocking=True) as group:
            assert group.start(*arguments) == status


@pytest.mark.simulator
@on_ranks(2, "all_reduce", "message")
def test_mismatched_sizes_are_reported(comm, kind):
    with joined(comm) as group:
        x, count = put(values(20), "cupy"), 10 + comm.rank
        if kind == "message":
            group.start("recv" if comm.rank else "send", x, count, FLOAT, 1 - comm.rank)
        else:
            group.start("all_reduce", x, x, count, FLOAT, SUM)
        until(lambda: group.state() == INVALID_USAGE)
        assert "mismatch" in str(error_for(kind, INVALID_USAGE))
        assert stays_stuck(group.stream)
        comm.barrier()
        group.abort()


def survive_a_peer(comm):
    prepare(comm)
    group = joined(comm).__enter__()
    x = put(values(1000), "cupy")
    group.enqueue("all_reduce", x, x, 1000, FLOAT, SUM)
    group.stream.synchronize()
    comm.barrier()
    if comm.rank:
        os._exit(0)
    group.enqueue("all_reduce", x, x, 1000, FLOAT, SUM)
    stuck = stays_stuck(group.stream)
    group.abort()
    group.stream.synchronize()
    print(stuck, get(put(values(5), "cupy")).tolist() == values(5).tolist(), flush=True)
    os._exit(0)


@pytest.mark.lengthy
@pytest.mark.simulator
def test_a_dead_peer_leaves_the_stream_stuck_until_the_abort(launch):
    code = f"""
    import runpy, ucomm
    runpy.run_path({__file__!r})["survive_a_peer"](ucomm.world())
    """
    assert launch(2, code, "--keep-going", env=environment()).finish().out == "True True\n"


@on_ranks(2)
def test_an_abort_frees_a_graphs_stream_but_waits_for_the_graphs_end(comm):
    group = joined(comm).__enter__()
    x = put(values(1000), "cupy")
    group.enqueue("all_reduce", x, x, 1000, FLOAT, SUM)
    group.stream.begin_capture()
    group.enqueue("all_reduce", x, x, 1000, FLOAT, SUM)
    graph = group.stream.end_capture()
    aborting = threading.Thread(target=group.abort)
    if comm.rank == 0:
        graph.launch()
        assert stays_stuck(group.stream)
    comm.barrier()
    aborting.start()
    group.stream.synchronize()
    aborting.join(0.3)
    assert aborting.is_alive()
    del graph
    aborting.join(PATIENCE)
    assert not aborting.is_alive()
    group.stream.__exit__()


@pytest.mark.lengthy
@pytest.mark.simulator
def test_an_abort_returns_in_a_ruined_context(python):
    code = f"""
    import runpy
    globals().update(runpy.run_path({__file__!r}))
    use_device(0)
    group = Communicator(unique_id(), 1, 0).__enter__()
    x = put(values(10), "cupy")
    simulator.Hold(group.stream.ptr)
    group.enqueue("all_reduce", x, x, 10, FLOAT, SUM)
    simulator.ruin_context()
    group.abort()
    """
    python(code, env=environment()).succeed()
