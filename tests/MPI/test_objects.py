"""Handles, datatypes, errors and the environment of ucomm.MPI, where mpi4py's suite is silent."""

import ast
import importlib.util
import pickle
from pathlib import Path

import pytest
from support.mpi_objects import refused
from support.ranks import on_ranks

import ucomm

on_one_rank = on_ranks(1, ["shm"])


def public_names(statements):
    """The public names that a part of a stub defines."""
    for statement in statements:
        if isinstance(statement, ast.If):
            continue
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        name = getattr(targets[0], "name", None) or getattr(targets[0], "id", "_")
        if not name.startswith("_"):
            yield name, statement


@on_one_rank
def test_the_public_names_are_mpi4pys_and_documented(comm):
    from ucomm import MPI

    stub = Path(importlib.util.find_spec("mpi4py").origin).with_name("MPI.pyi")
    theirs = dict(public_names(ast.parse(stub.read_text()).body))
    assert sorted(MPI.__all__) == sorted(theirs)
    lacking, undocumented = [], []
    for name, statement in theirs.items():
        ours = getattr(MPI, name)
        if isinstance(statement, ast.ClassDef | ast.FunctionDef) and not ours.__doc__:
            undocumented.append(name)
        for member, node in public_names(getattr(statement, "body", [])):
            if not hasattr(ours, member):
                lacking.append(f"{name}.{member}")
            elif isinstance(node, ast.FunctionDef) and not getattr(ours, member).__doc__:
                undocumented.append(f"{name}.{member}")
    assert (lacking, undocumented) == ([], [])


@on_one_rank
def test_numbers_stand_for_objects_until_they_are_freed(comm):
    from ucomm import MPI

    number = MPI.INT.Create_contiguous(3).handle
    datatype = MPI.Datatype.fromhandle(number)
    assert (datatype.size, datatype.py2f()) == (12, number)
    assert type(MPI.Comm.f2py(MPI.COMM_WORLD.py2f())) is MPI.Intracomm
    refused(MPI, MPI.ERR_COMM, "another MPI library", MPI.Comm.f2py, number)
    datatype.Free()
    refused(MPI, MPI.ERR_TYPE, "not the number", MPI.Datatype.fromhandle, number)


@on_one_rank
def test_ucomms_errors_become_mpis_and_stay_their_own(comm):
    from ucomm import MPI
    from ucomm.MPI._base.errors import translate

    codes = {
        ucomm.RankFailedError("gone", [2]): MPI.ERR_PROC_FAILED,
        ucomm.ClosedError("revoked"): MPI.ERR_REVOKED,
        ucomm.MismatchError("differ"): MPI.ERR_NOT_SAME,
        ucomm.TimeoutError("late"): MPI.ERR_PENDING,
        ucomm.DeadlockError("cycle"): MPI.ERR_OTHER,
    }
    for error, code in codes.items():
        error.add_note("a note")
        twin = pickle.loads(pickle.dumps(translate(error)))
        assert isinstance(twin, MPI.Exception) and isinstance(twin, type(error))
        assert (twin.error_class, str(twin), twin.__notes__) == (code, str(error), ["a note"])
        assert getattr(twin, "ranks", None) == getattr(error, "ranks", None)


@on_one_rank
def test_elements_are_counted_into_a_partly_filled_item(comm):
    from ucomm import MPI

    inner = MPI.SHORT.Create_vector(2, 1, 4)
    datatype = MPI.Datatype.Create_struct([1, 2, 1], [0, 8, 32], [MPI.CHAR, inner, MPI.DOUBLE_INT])
    ends = [0, 1, 3, 5, 7, 9, 17, 21]
    ends += [21 + end for end in ends[1:]]
    status = MPI.Status()
    for status.count in range(43):
        expected = ends.index(status.count) if status.count in ends else MPI.UNDEFINED
        assert status.Get_elements(datatype) == expected
    for elements, end in enumerate(ends):
        status.Set_elements(datatype, elements)
        assert status.count == end


@on_one_rank
def test_external32_is_big_endian_without_gaps_and_loses_nothing(comm):
    import struct

    import numpy as np

    from ucomm import MPI

    record = np.dtype([("flag", "b"), ("count", "l"), ("wide", "g", 2)], align=True)
    members = [MPI.SIGNED_CHAR, MPI.LONG, MPI.LONG_DOUBLE]
    datatype = MPI.Datatype.Create_struct([1, 1, 2], [0, 8, 16], members).Commit()
    third = np.longdouble(1) / 3
    records = np.array([(1, -2, (-1.5, 0)), (3, 4, (third, np.inf))], record)
    packed, back = bytearray(74), np.zeros_like(records)
    assert datatype.Pack_external("external32", records, packed, 0) == 74
    assert packed[:37] == struct.pack(">biI28x", 1, -2, 0xBFFF8000)
    assert datatype.Unpack_external("external32", packed, 0, back) == 74
    assert (back == records).all()
    records["count"] = 2**40
    refused(
        MPI, MPI.ERR_CONVERSION, "INT64_T", datatype.Pack_external, "external32", records, packed, 0
    )


@on_one_rank
def test_packing_stays_within_its_buffer(comm):
    import numpy as np

    from ucomm import MPI

    x, packed, own = np.arange(3, dtype="i"), bytearray(16), MPI.COMM_SELF
    end = MPI.INT.Pack(x, packed, np.int32(4), own)
    assert type(end) is int and end == 16 and packed == bytes(4) + x.tobytes()
    refused(MPI, MPI.ERR_TRUNCATE, "12 bytes from position 5", MPI.INT.Pack, x, packed, 5, own)
    refused(MPI, MPI.ERR_ARG, "negative", MPI.INT.Unpack, packed, -1, x, own)
    refused(MPI, MPI.ERR_COUNT, "negative", MPI.INT.Pack_size, -1, own)
    refused(MPI, MPI.ERR_TYPE, "Commit", MPI.INT.Create_contiguous(3).Pack, x, packed, 0, own)
    refused(MPI, MPI.ERR_UNSUPPORTED_DATAREP, "native", MPI.INT.Pack_external_size, "native", 1)
    with pytest.raises(OverflowError):
        MPI.INT.Pack_size(2**70, own)


@on_one_rank
def test_misused_datatypes_are_refused(comm):
    from ucomm import MPI

    INT, block = MPI.INT, [MPI.DISTRIBUTE_BLOCK]
    refused(MPI, MPI.ERR_COUNT, "negative", INT.Create_contiguous, -1)
    refused(MPI, MPI.ERR_ARG, "negative", INT.Create_indexed, [-1], [0])
    refused(MPI, MPI.ERR_ARG, "64 bits", INT.Create_contiguous, 2**62)
    refused(MPI, MPI.ERR_ARG, "do not fit", INT.Create_subarray, [4], [3], [2])
    refused(MPI, MPI.ERR_ARG, "do not cover", INT.Create_darray, 2, 0, [9], block, [4], [2])
    refused(MPI, MPI.ERR_ARG, "no share", INT.Create_darray, 3, 0, [9], block, [5], [2])
    refused(MPI, MPI.ERR_TYPE, "DATATYPE_NULL", INT.Create_struct, [1], [0], [MPI.DATATYPE_NULL])
    refused(MPI, MPI.ERR_TRUNCATE, "exceed", INT.Pack, bytes(8), bytearray(9), 2, MPI.COMM_SELF)
    with pytest.raises(TypeError, match="displacements must be a sequence of integers"):
        INT.Create_indexed([1], [0.5])


@on_one_rank
def test_views_outlive_freed_memory(comm):
    import numpy as np

    from ucomm import MPI

    memory = MPI.Alloc_mem(1 << 22)
    view, part = np.frombuffer(memory, "B"), memory[5:]
    MPI.Free_mem(memory)
    view[:] = 7
    assert (part[-1], len(memory)) == (7, 0)
    refused(MPI, MPI.ERR_BASE, "freed already", MPI.Free_mem, view)


@on_one_rank
def test_there_are_as_many_operations_and_handlers_as_a_program_wants(comm):
    from ucomm import MPI

    ops = [MPI.Op.Create(lambda x, y, _, step=step: x + y + step) for step in range(100)]
    assert [op(0, 0) for op in ops] == list(range(100))
    seen, own = [], MPI.COMM_SELF.Dup()
    for _ in range(100):
        own.Set_errhandler(own.Create_errhandler(lambda *arguments: seen.append(arguments)))
    refused(MPI, MPI.ERR_KEYVAL, "Create_keyval", own.Set_attr, MPI.TAG_UB, 1)
    assert seen == [(own, MPI.ERR_KEYVAL)]


def test_finalizing_deletes_the_attributes_of_comm_self_newest_first(launch):
    code = """
        os.environ["MPI4PY_RC_INITIALIZE"] = str(rank == 0)
        from ucomm import MPI
        assert MPI.Is_initialized() == (rank == 0)
        if rank:
            assert MPI.Init_thread(MPI.THREAD_SINGLE) == MPI.THREAD_MULTIPLE

        def delete(comm, keyval, value):
            values = MPI.COMM_WORLD.allgather((value, MPI.Is_finalized()))
            if rank == 0:
                print(values)

        for value in "ab":
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=delete), value)
        if rank:  # the other leaves it to its exit
            MPI.Finalize()
            assert MPI.Is_finalized() and MPI.Is_initialized()
    """
    assert launch(2, code).succeed().splitlines() == [str([(v, False)] * 2) for v in "ba"]


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [
        ("MPI._set_abort_status(7)", 7, "abort(7)"),
        ("comm.Set_errhandler(MPI.ERRORS_ARE_FATAL); comm.Get_attr(-5)", 36, "-5 is not a live"),
    ],
    ids=["abort status", "fatal error"],
)
def test_one_rank_ends_the_job(launch, ending, status, text):
    code = f"""
        from ucomm import MPI
        comm = MPI.COMM_WORLD
        if rank:
            time.sleep(600)
        {ending}
    """
    finished = launch(2, code).finish()
    assert finished.returncode == status and text in finished.err


def test_windows_and_the_other_api_load_on_first_use(python):
    saved = python("import pickle; from ucomm import MPI; print(pickle.dumps(MPI.WIN_NULL).hex())")
    code = f"""
        import pickle, sys
        from ucomm import MPI

        def loaded(*parts):
            return [name for name in sys.modules if "ucomm" in name and any(map(name.count, parts))]

        assert loaded("algorithms.catalogue") == []
        MPI.COMM_WORLD.Dup().Split().Create_cart([1]).Sub([True]).Shrink().Barrier()
        assert loaded("ucomm.comm", "rma.", "runtime.dpm", "io.") == [] and "Win" in dir(MPI)
        assert pickle.loads(bytes.fromhex({saved.succeed().strip()!r})) is MPI.WIN_NULL
        MPI.Win.Allocate(8).Free()
        assert loaded("rma.") and loaded("ucomm.comm") == []
    """
    python(code).succeed()


def test_a_port_opened_before_init_does_not_leave_the_job(python):
    code = """
        import os
        os.environ["MPI4PY_RC_INITIALIZE"] = "0"
        from ucomm import MPI
        MPI.Close_port(MPI.Open_port())
        MPI.Init()
        print(MPI.COMM_WORLD.allreduce(2))
    """
    assert python(code).succeed() == "2\n"


@pytest.mark.parametrize("uses_mpi", [False, True])
def test_the_world_lasts_as_long_as_either_api_holds_it(python, uses_mpi):
    code = f"""
        import gc, weakref, ucomm
        team = weakref.ref(ucomm.world()._team)
        if {uses_mpi}:
            assert ucomm.MPI.COMM_WORLD.to_ucomm()._team is team()
        ucomm.world().free()
        gc.collect()
        print(team() is not None and ucomm.MPI.COMM_WORLD.allreduce(2))
    """
    assert python(code).succeed() == ("2\n" if uses_mpi else "False\n")
