"""comm.save and comm.load, against np.save and np.load."""

import array
import io
import os
import struct

import numpy as np
import pytest
from support.ranks import assert_same, noise, on_ranks

import ucomm

RECORD = np.dtype([("id", ">i4"), ("at", "<f8", (2,)), ("inner", [("a", ">u2"), ("b", "S3")])])
DTYPES = ["?", "u1", "<f2", ">i4", "<f8", ">c16", "S5", ">U3", "<M8[s]", RECORD, [("温度", "<f4")]]


def filled(shape, dtype, seed=0):
    """An array of random bytes, which are compared as such."""
    dtype = np.dtype(dtype)
    random = noise(int(np.prod(shape)) * dtype.itemsize, seed)
    return (random % 2 if dtype.kind == "b" else random).view(dtype).reshape(shape)


def assert_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def tile_of(whole, dims, coords):
    for axis, (count, place) in enumerate(zip(dims, coords, strict=True)):
        whole = np.array_split(whole, count, axis)[place]
    return whole


def given(comm, path, whole, version=None):
    """Have NumPy write a file."""
    comm.barrier()
    if comm.rank == 0:
        with open(path, "wb") as file:
            np.lib.format.write_array(file, whole, version)
    comm.barrier()


@pytest.mark.parametrize("place", [(1, "shm"), (3, "shm"), (4, "tcp")], ids=str)
def test_parts_of_every_kind_make_the_file_that_numpy_writes(job, tmp_path, place):
    def body(comm):
        cart, path = comm.cart((0, 0)), tmp_path / "whole.npy"
        fewer = comm.split(comm.rank > 0)
        shapes = [(7, 5), (2, 300, 3), (0, 4), (5, 0), (600, 9)]
        for seed, dtype in enumerate(DTYPES):
            whole = filled(shapes[seed % len(shapes)], dtype, seed)
            rows = np.random.default_rng(seed).permutation(len(whole))[comm.rank :: comm.size]
            columns = np.s_[:, comm.rank :: comm.size]
            for saver, part, indices in [
                (comm, np.array_split(whole, comm.size)[comm.rank], None),
                (cart, np.asfortranarray(tile_of(whole, cart.dims, cart.coords)), None),
                (comm, whole[rows], rows),
                (comm, whole[columns], columns),
            ]:
                if indices is None or whole.size:
                    saver.save(path, part, indices=indices)
                    assert_bytes(np.load(path), whole)
                    assert_bytes(saver.load(path, indices=indices), part)
            assert_bytes(fewer.load(path), np.array_split(whole, fewer.size)[fewer.rank])
            if dtype != DTYPES[-1]:
                np.save(numpys := io.BytesIO(), whole)
                assert path.read_bytes() == numpys.getvalue()

    job(*place).run(body)
    assert os.listdir(tmp_path) == ["whole.npy"]


@pytest.mark.lengthy
@on_ranks(3, ["shm"])
def test_any_file_without_objects_loads(comm, folder):
    cart, path = comm.cart((1, 3)), folder / "given.npy"
    rows = [[4, -1, 4, 0], [], np.array([8, 2], "u1")][comm.rank]
    for seed, dtype in enumerate(DTYPES):
        for order in "CF":
            whole = filled((9, 7, 2), dtype, seed).copy(order)
            given(comm, path, whole, (3 if dtype == DTYPES[-1] else 1 + seed % 3, 0))
            assert_bytes(cart.load(path), tile_of(whole, cart.dims, cart.coords))
            for indices in rows, (rows, np.s_[1::2]), np.s_[-4:, : comm.rank], ...:
                assert_bytes(comm.load(path, indices=indices), whole[indices])
                native = whole[indices].astype(whole.dtype.newbyteorder("="))
                for wanted in native, whole[indices]:
                    frame = np.zeros(np.add(wanted.shape, 2), wanted.dtype)
                    out = frame[1:-1, 1:-1, 1:-1]
                    assert comm.load(path, indices=indices, out=out) is out
                    assert_bytes(out, wanted)
                    assert not any(frame[0].tobytes() + frame[:, :, -1].tobytes())
    given(comm, path, np.array(2.5))
    assert_same(cart.load(path), np.array(2.5))
    comm.save(path, np.zeros(1, []), indices=[2 - comm.rank])  # items of no bytes
    assert_bytes(comm.load(path, indices=[2, 0]), np.zeros(2, []))
    given(comm, path, np.ndarray(3, "S0"))
    assert_bytes(comm.load(path), np.ndarray(1, "S0"))
    wide = np.zeros(3, [(f"field{number}", "u1") for number in range(5000)])
    comm.save(path, wide[:1])  # whose header needs version 2.0
    assert_bytes(np.load(path, max_header_size=1 << 20), wide)
    assert_bytes(comm.load(path), wide[:1])


@on_ranks(2, ["shm"])
def test_uneven_parts_and_other_kinds_of_array(comm, folder):
    path = folder / "uneven.npy"
    comm.save(path, array.array("i", [[1], [2, 3, 4]][comm.rank]))
    out = array.array("i", [0] * [3, 1][comm.rank])
    assert comm.load(path, out=out).tolist() == [[1, 2, 3], [4]][comm.rank]
    records = np.zeros(2, "i4,f8,i4")
    comm.save(path, np.ones(2, records[["f0", "f2"]].dtype))
    records["f1"] = 5
    comm.load(path, out=records[["f0", "f2"]])
    assert records.tolist() == [(1, 5, 1)] * 2
    start = np.uint8(200 * comm.rank)  # in which the part's end would wrap around
    comm.save(path, np.arange(400)[start:][:200], indices=np.s_[start:])
    assert_same(np.load(path), np.arange(400))


@on_ranks(2, ["shm"])
def test_parts_may_differ_in_byte_order(comm, folder):
    for dtype in np.dtype(">i4"), RECORD, np.dtype([("at", ">f8", (2,))]):
        whole = np.arange(6).astype(dtype)
        native = whole.astype(dtype.newbyteorder("="))
        for other in range(2):
            part = (whole if comm.rank == other else native)[comm.rank :: 2]
            comm.save(folder / "mixed.npy", part, indices=np.arange(comm.rank, 6, 2))
            assert_bytes(np.load(folder / "mixed.npy"), native)


@pytest.mark.slow
@on_ranks(2, ["shm"])
def test_many_listed_rows_go_in_batches(comm, folder):
    whole = np.arange(400_000.0)
    rows = np.split(np.random.default_rng(0).permutation(len(whole)), [100_000])[comm.rank]
    comm.save(folder / "many.npy", whole[rows], indices=rows)
    assert_same(np.load(folder / "many.npy"), whole)
    assert_same(comm.load(folder / "many.npy", indices=rows // 2), whole[rows // 2])


@on_ranks(2, ["shm"])
def test_links_permissions_and_long_names_are_kept(comm, folder):
    target, link = folder / ("n" * 251 + ".npy"), folder / "link"
    comm.save(target, np.zeros(1))
    if comm.rank == 0:
        target.chmod(0o640)
        link.symlink_to(target.name)
    comm.barrier()
    comm.save(os.fsencode(link), np.ones(1))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert np.load(target).tolist() == [1, 1]


def test_the_same_people_may_use_the_new_file(job, tmp_path):
    def access():
        found, lists = path.stat(), [name for name in os.listxattr(path) if "acl" in name]
        return found.st_uid, found.st_gid, found.st_mode, [os.getxattr(path, x) for x in lists]

    def body(comm):
        before = access()
        comm.save(path, np.ones(1))
        assert access() == before
        comm.barrier()
        if comm.rank == 0:
            os.removexattr(path, "system.posix_acl_access")
            os.setxattr(tmp_path, "system.posix_acl_default", acl)
        comm.barrier()
        comm.save(path, np.ones(1))
        assert access() == (*before[:3], [])

    # The owner and a named user may write and the group nothing, though the mode shows 660.
    entries = (1, 6, -1), (2, 6, os.getuid()), (4, 0, -1), (16, 6, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    path = tmp_path / "shared.npy"
    path.touch()
    os.chown(path, *((1, 1) if os.getuid() == 0 else (-1, max(os.getgroups(), default=-1))))
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError as error:
        pytest.skip(f"the file system has no access control lists: {error}")
    job(2, "shm").run(body)


@on_ranks(2)
def test_mistakes_raise_on_all_ranks_and_leave_the_old_file(comm, folder):
    from numpy._core._rational_tests import rational

    path, rank, x = folder / "old.npy", comm.rank, np.zeros((2, 3))
    comm.save(path, x + 1)
    for kind, text, part, indices in [
        (TypeError, "plain data", [x, x.astype(object)][rank], None),
        (TypeError, "MaskedArray", [x, np.ma.array(x)][rank], None),
        (TypeError, "cannot name the dtype", np.zeros(2, rational), None),
        (TypeError, "cannot name the dtype", np.zeros(2, "i4,f4")[["f1", "f0"]], None),
        (ValueError, "too few axes", np.array(1), None),
        (ucomm.MismatchError, "float64.*float32", x.astype("df"[rank]), None),
        (ucomm.MismatchError, r"needs \(2, 3\)", x[:, rank:], None),
        (ucomm.MismatchError, "None on rank 0", x, [None, [2, 3]][rank]),
        (ucomm.MismatchError, "12 items, and not 15", x, [[0, 1], [2, 4]][rank]),
        (ucomm.MismatchError, "some of them twice", x, [[0, 3], [3, 0]][rank]),
        (ValueError, "2 items along axis 0, but indices 1", x, [[0, 1], [2]][rank]),
        (IndexError, "from the end", x, [[0, 1], [2, -1]][rank]),
        (TypeError, "integers", x, [[0, 1], [2.0, 3.0]][rank]),
    ]:
        with pytest.raises(kind, match=text):
            comm.save(path, part, indices=indices)
    with pytest.raises(ucomm.MismatchError, match="path is"):
        comm.save(folder / f"{rank}.npy", x)
    for kind, text, indices, out in [
        (IndexError, "has 4, but the array has 4 rows", [4 * rank], None),
        (ValueError, "must ascend", np.s_[:: 1 - 2 * rank], None),
        (TypeError, "integers", np.ones(4, bool), None),
        (TypeError, "load: a slice in indices must be of integers", np.s_[: [2, 2.0][rank]], None),
        (ucomm.MismatchError, "dtype float64, but out int64", None, x.astype(int)),
        (ucomm.MismatchError, r"make up the shape \(3, 3\)", None, x[rank:]),
        (ucomm.MismatchError, r"but out \(2, 3\)", [0], x),
        (ValueError, "read-only", None, [x, np.broadcast_to(x, x.shape)][rank]),
    ]:
        with pytest.raises(kind, match=text):
            comm.load(path, indices=indices, out=out)
    assert_same(comm.load(path), x + 1)
    assert os.listdir(folder) == ["old.npy"]


@on_ranks(2, ["shm"])
def test_damaged_files_are_refused(comm, folder):
    def loads(content):
        if comm.rank == 0:
            (folder / "bad.npy").write_bytes(content)
        comm.barrier()
        comm.load(folder / "bad.npy")

    np.save(file := io.BytesIO(), np.arange(4))
    whole = file.getvalue()
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="truncated" if length >= 128 else "not a whole .npy"):
            loads(whole[:length])
    for old, new, text in [
        (b"\x01\x00v", b"\x04\x00v", "version"),
        (b"\x01\x00v", b"\x02\x00v", "limit"),
        (b"'<i8'", b"'|O' ", "objects"),
        (b"'<i8'", b"'<x8'", "descr"),
        (b"(4,), }", b"(-4,),}", "no array has"),
        (b"(4,), }" + b" " * 30, b"(%s,), }" % (b"9" * 31), "truncated"),
        (b"(4,)", b"(4,(", "not a whole"),
    ]:
        assert old in whole
        with pytest.raises(ValueError, match=text):
            loads(whole.replace(old, new))
    loads(whole + b"more")
