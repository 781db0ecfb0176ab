"""Device arrays in files, by both APIs."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.devices import LARGE, assert_holds, on_device_ranks, put, values

pytestmark = pytest.mark.gpu


def in_shared_folder(comm, body):
    folder = Path(comm.bcast(tempfile.mkdtemp() if comm.rank == 0 else None))
    try:
        body(folder / "file")
        comm.barrier()
    finally:
        if comm.rank == 0:
            shutil.rmtree(folder)


@on_device_ranks(2, ["direct"], place=["cupy", "torch"])
def test_mpi_file(comm, place):
    from ucomm import MPI

    def body(path):
        info = MPI.Info.Create({"collective_buffering": "true"})
        file = MPI.File.Open(MPI.COMM_WORLD, path, MPI.MODE_CREATE | MPI.MODE_RDWR, info)
        every_other = MPI.FLOAT.Create_resized(0, 8).Commit()
        for seed, (datarep, write, read) in enumerate(
            [
                ("native", file.Write_all, file.Read_at),
                ("native", lambda x: file.Iwrite(x).Wait(), file.Read_at_all),
                ("external32", file.Write_all, lambda *each: file.Iread_at_all(*each).Wait()),
            ]
        ):
            whole = values(2 * LARGE, seed)
            file.Set_view(4 * comm.rank, MPI.FLOAT, every_other, datarep)
            write([put(np.roll(whole, -comm.rank), place), every_other])
            file.Sync()
            assert np.array_equal(np.fromfile(path, "f4" if datarep == "native" else ">f4"), whole)
            back = put(np.zeros(LARGE, "f4"), place)
            read(0, back)
            assert_holds(back, whole[comm.rank :: 2])
        file.Close()

    in_shared_folder(comm, body)


@on_device_ranks(2, ["direct"], place=["cupy", "torch"])
def test_save_and_load(comm, place):
    def body(path):
        cart, whole = comm.cart((1, 2)), values(LARGE).reshape(-1, 10)
        tile = np.s_[:, 5 * comm.rank : 5 * comm.rank + 5]
        rows = np.arange(len(whole))[::-1][comm.rank :: 2]
        for part, indices in (put(whole, place)[tile], None), (put(whole[rows], place), rows):
            cart.save(path, part, indices=indices)
            assert np.array_equal(np.load(path), whole)
        for stored in whole, np.asfortranarray(whole), whole.astype(">f4"):
            comm.barrier()
            if comm.rank == 0:
                with open(path, "wb") as file:
                    np.save(file, stored)
            comm.barrier()
            frame, expected = put(np.zeros_like(whole), place), np.zeros_like(whole)
            cart.load(path, out=frame[tile])
            expected[tile] = whole[tile]
            assert_holds(frame, expected)
            out = put(np.zeros_like(whole[rows]), place)
            assert comm.load(path, indices=rows, out=out) is out
            assert_holds(out, whole[rows])

    in_shared_folder(comm, body)
