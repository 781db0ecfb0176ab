"""Programs on MPI's messages and collectives that run unchanged on mpi4py and on ucomm.MPI."""

import ctypes
import functools
import pickle
import random

import numpy as np

from support.mpi_objects import case, class_of_error


def scattered(MPI, rank, peer, fill):
    """Three arrays apart in memory, and the struct of their absolute addresses."""
    length = (rank + peer) % 3 + 1
    arrays = [np.zeros(length, "i"), np.zeros((length, 4)), np.zeros(5000 * length, "h")]
    for array in arrays if fill else ():
        array.flat = np.arange(array.size) % 999 + 1000 * rank + 7 * fill
    types = [MPI.INT, MPI.DOUBLE.Create_vector(length, 2, 4), MPI.SHORT]
    addresses = [MPI.Get_address(array) for array in arrays]
    return arrays, MPI.Datatype.Create_struct([length, 1, 5000 * length], addresses, types).Commit()


def exchange_at_bottom(MPI, call, rank, sources, destinations):
    sent = [scattered(MPI, rank, max(0, peer), 1 + k) for k, peer in enumerate(destinations)]
    rooms = [scattered(MPI, rank, max(0, peer), 0) for peer in sources]
    request = call(
        *(
            [MPI.BOTTOM, [1] * len(side), [0] * len(side), [struct for _, struct in side]]
            for side in (sent, rooms)
        )
    )
    for _, struct in sent + rooms:
        struct.Free()  # which a pending operation survives
    if isinstance(request, MPI.Prequest):
        request.Start()
    if request is not None:
        request.Wait()
        request.free()
    return [[array.tolist() for array in arrays] for arrays, _ in rooms]


@case
def alltoallw_at_bottom(MPI):
    comm, everyone = MPI.COMM_WORLD, range(MPI.COMM_WORLD.size)
    calls = comm.Alltoallw, comm.Ialltoallw, comm.Alltoallw_init
    return [exchange_at_bottom(MPI, call, comm.rank, everyone, everyone) for call in calls]


@case
def neighbor_alltoallw_at_bottom(MPI):
    """On a line with ends, a ring, and a graph with a loop, a double edge and a silent rank."""
    world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    sources, destinations = [[0], [0, 0], []][rank], [[1, 0, 1], [], []][rank]
    return [
        exchange_at_bottom(MPI, call, rank, comm.inedges, comm.outedges)
        for comm in (
            world.Create_cart([3], [False]),
            world.Create_cart([3], [True]),
            world.Create_dist_graph_adjacent(sources, destinations),
        )
        for call in (comm.Neighbor_alltoallw, comm.Ineighbor_alltoallw)
    ]


@case
def one_array_under_two_datatypes(MPI):
    """The usual halo exchange, in which a rank may be its own neighbour."""
    comm, found = MPI.COMM_WORLD, []
    edge, ghost = (MPI.DOUBLE.Create_subarray([4, 6], [4, 1], [0, k]).Commit() for k in (4, 0))
    for step in 0, 1:
        grid = np.arange(24.0) + 100 * comm.rank
        dest, source = (comm.rank + step) % 3, (comm.rank - step) % 3
        comm.Sendrecv([grid, 1, edge], dest, 0, [grid, 1, ghost], source, 0)
        found.append(grid.tolist())
    return found


@case
def what_mpi_allows(MPI):
    """Types of one signature, bytes, a receive that is too long, and reaching past a view."""
    comm, status, found = MPI.COMM_WORLD, MPI.Status(), []
    pairs = MPI.INT.Create_contiguous(2).Commit()
    gaps = MPI.INT.Create_vector(3, 2, 3).Commit()
    x = np.arange(12, dtype="i") + 20 * comm.rank
    forms = [[6, MPI.INT], [3, pairs], [1, gaps], [24, MPI.BYTE], [24, MPI.PACKED]]
    for sent in forms:
        for wanted in [*forms, [12, MPI.INT]]:
            y = np.zeros(12, "i")
            comm.Sendrecv([x[:1], *sent], (comm.rank + 1) % 3, 5, [y, *wanted], status=status)
            found.append([y.tolist(), status.source, status.tag, status.Get_count(MPI.INT)])
    for root, form in enumerate(forms[:3]):
        y = x.copy()
        comm.Bcast([y, *(form if comm.rank == root else forms[(root + 1) % 3])], root)
        whole = np.zeros(18, "i")
        comm.Allgather([x, *forms[comm.rank]], [whole, 3, pairs])
        found.append([y.tolist(), whole.tolist()])
    return found


@case
def random_collectives(MPI):
    """Each call twice, with new arrays the second time, so that stale state would show."""
    comm, chance, found = MPI.COMM_WORLD, random.Random(1), []
    names = "Allreduce Reduce Scan Allgather Gather Scatter Alltoall Bcast Reduce_scatter_block"
    for turn in range(120):
        name, code = chance.choice(names.split()), chance.choice("bhiqfdD")
        count, root = chance.choice([0, 1, 5, 3000]), chance.randrange(3)
        in_place = chance.random() < 0.3 and name != "Bcast"
        spread, collected = name == "Scatter", name.endswith("ather")
        many_in = spread or name in ("Alltoall", "Reduce_scatter_block")
        for repeat in range(2):
            x = (np.arange(count * (3 if many_in else 1)) % 7 + comm.rank + repeat).astype(code)
            y = (np.arange(count * (3 if collected or name == "Alltoall" else 1)) % 5).astype(code)
            rooted = {"root": root} if name in ("Reduce", "Gather", "Scatter", "Bcast") else {}
            arguments = [x] if name == "Bcast" else [x, y]
            if in_place and (not rooted or root == comm.rank):
                y = x if name == "Reduce_scatter_block" else y
                arguments = [x, MPI.IN_PLACE] if spread else [MPI.IN_PLACE, y]
            getattr(comm, name)(*arguments, **rooted)
            result = x if name == "Bcast" else y[:count] if y is x else y
            found.append((turn, name, result.tobytes()))
    return found


@case
def users_reductions(MPI):
    """Products of matrices, which do not commute: a few, and enough to be folded in shares."""
    comm, found = MPI.COMM_WORLD, []
    matrix = MPI.INT64_T.Create_contiguous(4).Commit()

    def multiply(left, right, datatype):
        left, right = (np.frombuffer(side, "q").reshape(-1, 2, 2) for side in (left, right))
        right[:] = left @ right

    op = MPI.Op.Create(multiply)
    for count in 3, 3000:
        x = np.random.default_rng(comm.rank).integers(0, 9, (count, 2, 2))
        for call in comm.Allreduce, comm.Scan, comm.Exscan, functools.partial(comm.Reduce, root=1):
            y = np.zeros_like(x)
            call([x, matrix], [y, matrix], op)
            found.append(y.tobytes() if comm.rank or call != comm.Exscan else None)
        y = np.zeros_like(x[: count // 3])
        comm.Ireduce_scatter_block([x, matrix], [y, matrix], op).Wait()
        found.append(y.tobytes())
    return found


@case
def objects_as_bytes(MPI):
    """A program may receive an object into a buffer, and unpickle it itself."""
    comm, status = MPI.COMM_WORLD, MPI.Status()
    sent = {"large": np.arange(50_000.0) + comm.rank, "F": np.eye(200, 300, order="F"), "n": 1}
    request = comm.isend(sent, (comm.rank + 1) % 3)
    sent["large"][:] = 0  # isend has taken a copy
    message = comm.Mprobe(status=status)
    data = bytearray(status.Get_count())
    message.Recv(data)
    request.wait()
    return {name: np.asarray(value).tobytes("A") for name, value in pickle.loads(data).items()}


@case
def misuse(MPI):
    comm, x = MPI.COMM_SELF, np.zeros(4)
    loose = MPI.DOUBLE.Create_contiguous(2)
    calls = [
        (comm.Send, x, 1),
        (comm.Send, x, 0, -5),
        (comm.Recv, x, 7),
        (comm.Bcast, x, 1),
        (comm.Isend, [x, 1, loose], 0),
        (comm.Isend, [x, 1, MPI.DATATYPE_NULL], 0),
        (comm.Allreduce, x, +x, MPI.BAND),
        (comm.Allreduce, x, +x, MPI.OP_NULL),
        (comm.Allreduce, x, x[:2].copy()),
        (comm.Sendrecv, x, 0, 0, x[:2].copy()),
        (comm.Send, x[::2], 0),
        (comm.Send, np.zeros(2, object), 0),
        (comm.Recv, b"12", 0),
        (comm.Send, [1.0, 2.0], 0),
        (comm.scatter, [1, 2]),
        (comm.Create_cart([1]).Get_cart_rank, [1]),
        (MPI.COMM_NULL.Barrier,),
    ]
    return [class_of_error(MPI, *call) for call in calls]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset_context_deleter", ctypes.c_uint64 * 3),
    )


class ByDLPack:
    def __init__(self, ndim=2, shape=(2, 3), strides=None, name=b"dltensor", device=(1, 0)):
        self.array, self.name, self.device = np.zeros(12, "i"), name, device
        lists = [each and (ctypes.c_int64 * len(each))(*each) for each in (shape, strides)]
        self.tensor = Tensor(self.array.ctypes.data, (1, 0), ndim, 1 << 16 | 32 << 8, *lists)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        kinds = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*kinds)(("PyCapsule_New", ctypes.pythonapi))
        return self.name and new(ctypes.addressof(self.tensor), self.name, None)


class ByInterface:
    def __init__(self, **changes):
        self.array = np.zeros((2, 3), "i")
        fields = {"version": 2, "data": (self.array.ctypes.data, changes.pop("read_only", False))}
        fields |= {"shape": (2, 3), "typestr": "<i4"} | changes
        self.__cuda_array_interface__ = {k: v for k, v in fields.items() if v is not ...}


@case
def malformed_exports(MPI):
    faults = {
        ByDLPack: {
            "name": [b"dltensor", b"used_dltensor", b"other", None],
            "device": [None, (1,), (1, 0, 0), (None, 0), (1, "0")],
            "ndim": [-1, 0, 1],
            "shape": [None, (2, -3), (0, 3)],
            "strides": [(3, 1), (1, 2), (6, 2), (-3, 1), (0, 1), (4, 1)],
        },
        ByInterface: {
            "data": [..., None, 0, (), (8,), (8, False, 0)],
            "read_only": [True],
            "typestr": [..., None, 4, "<iX", ">i4", "#i4", "|i4", "|V4"],
            "shape": [..., None, 6, (2, -3), (), (2.0, 3)],
            "strides": [None, 4, (12, 4), (4, 8), (24, 4), (12, 8)],
            "mask": [None, True],
            "descr": [None, 4, [("", "<i4")]],
        },
    }
    receive = functools.partial(MPI.COMM_SELF.Sendrecv, [None, "B"], 0, 0)
    return [
        (kind.__name__, field, repr(value), class_of_error(MPI, receive, kind(**{field: value})))
        for kind, fields in faults.items()
        for field, values in fields.items()
        for value in values
    ]
