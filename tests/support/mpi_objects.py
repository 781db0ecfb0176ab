"""Programs on MPI's objects that run unchanged on mpi4py and on ucomm.MPI."""

import pickle
import random

import numpy as np

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def class_of_error(MPI, call, *arguments):
    """The name of the error class, or of the exception's type."""
    try:
        call(*arguments)
    except MPI.Exception as error:
        code = error.Get_error_class()
        return next(name for name in dir(MPI) if name[:4] == "ERR_" and getattr(MPI, name) == code)
    except Exception as error:
        return type(error).__name__
    return None


def refused(MPI, code, text, call, *arguments):
    import pytest  # which is slow, and of no use to the programs

    with pytest.raises(MPI.Exception, match=text) as caught:
        call(*arguments)
    assert caught.value.Get_error_class() == code


@case
def addresses(MPI):
    grid = np.zeros((4, 6))
    base = MPI.Get_address(grid)
    assert base == grid.ctypes.data
    return [
        [MPI.Aint_diff(MPI.Get_address(part), base) for part in (grid[2], grid.T, grid[3, 5:])],
        MPI.Aint_diff(base, MPI.Aint_add(base, np.int64(48))),
        MPI.Aint_add(base, -8) - base,
        [MPI.Get_address(nothing) for nothing in (None, MPI.BOTTOM)],
        [class_of_error(MPI, MPI.Get_address, bad) for bad in (grid[:, 0], [1, 2], 3)],
        class_of_error(MPI, MPI.Aint_add, base, "1"),
    ]


@case
def allocated_memory(MPI):
    comm = MPI.COMM_WORLD
    hints = MPI.Info.Create({"mpi_minimum_memory_alignment": "4096"})
    memory = MPI.Alloc_mem(1 << 20, hints)
    found = [type(memory).__name__, len(memory), memory.readonly, memory.address % 4096]
    address = memory.address
    del memory  # it stays until it is freed
    memory = MPI.buffer.fromaddress(address, 1 << 20)
    np.frombuffer(memory, "i")[:] = comm.rank
    comm.Bcast(memory, root=comm.size - 1)
    found.append(int(np.frombuffer(memory, "i").sum()))
    MPI.Free_mem(memory)
    return [*found, len(memory), memory.address, class_of_error(MPI, MPI.Alloc_mem, -1)]


@case
def groups(MPI):
    names = {MPI.IDENT: "ident", MPI.SIMILAR: "similar", MPI.UNEQUAL: "unequal"}
    whole = MPI.COMM_WORLD.Get_group()
    backwards, ends = whole.Range_incl([(2, 0, -1)]), whole.Excl([1])
    made = [
        *(whole, backwards, ends, whole.Range_excl([(0, 2, 2)]), whole.Incl([]), whole.Dup()),
        *(MPI.Group.Union(ends, backwards), MPI.Group.Intersection(backwards, ends)),
        *(MPI.Group.Difference(backwards, ends), MPI.COMM_SELF.Get_group(), MPI.GROUP_EMPTY),
    ]
    return [
        [[names[MPI.Group.Compare(first, second)] for second in made] for first in made],
        [(group.size, group.rank, group.Translate_ranks(None, backwards)) for group in made],
        [class_of_error(MPI, whole.Incl, ranks) for ranks in ([3], [-1], [0.5])],
        [class_of_error(MPI, whole.Compare, other) for other in (MPI.GROUP_NULL, MPI.COMM_WORLD)],
    ]


@case
def floats_for_integers(MPI):
    """Programs from Python 2's days say ``rank / 2``, and mpi4py cuts that to an integer."""
    world = MPI.COMM_WORLD
    half = world.Split(world.rank / 2, -float(world.rank))
    both = half.Create_intercomm(0.0, world, 2.0 if world.rank < 2 else 1.0, 7.5)
    line, ring = world.Create_cart([3], [True]), world.Create_graph([1, 2, 3], [1, 2, 0])
    win = MPI.Win.Allocate_shared(8.0, comm=world)
    win.Fence(0.0)
    found = [
        half.allgather(world.rank),
        both.allgather(world.rank),
        world.Split(np.bool_(world.rank)).size,
        world.Split_type(MPI.COMM_TYPE_SHARED, -1.5 * world.rank).rank,
        world.Create_group(world.group, [1, 1.0, 1.5][world.rank]).size,
        [line.Shift(0.0, 1.5), line.Get_coords(1.0), ring.Get_neighbors(np.float32(1))],
        MPI.Compute_dims(12 / 2, 2),
        world.group.Range_incl([(0.0, 2.0, 2.0)]).size,
        len(win.Shared_query(1.0)[0]),
        len(MPI.buffer.allocate(16 / 2)),
        MPI.Info.Create({"key": "value"}).Get_nthkey(0.0),
        MPI.Datatype.Match_size(MPI.TYPECLASS_REAL, 8.0).size,
        class_of_error(MPI, world.Split, "1"),
    ]
    win.Free()
    return found


@case
def shared_window(MPI):
    """Rank 0 gives no memory, and the others' parts adjoin."""
    comm = MPI.COMM_WORLD
    win = MPI.Win.Allocate_shared(24 * comm.rank, 8 if comm.rank else 1, comm=comm)
    own = win.tomemory()
    np.frombuffer(own)[:] = comm.rank
    win.Fence()
    first, unit = win.Shared_query(MPI.PROC_NULL)
    parts = [win.Shared_query(rank) for rank in range(1, comm.size)]
    found = [
        (len(first), unit, len(own), memoryview(win).nbytes, len(win.Shared_query(0)[0])),
        [(part.address - first.address, np.frombuffer(part).tolist(), u) for part, u in parts],
        np.frombuffer(MPI.buffer.fromaddress(first.address, 72)).tolist(),
        not comm.rank
        or win.Get_attr(MPI.WIN_BASE) == own.address == parts[comm.rank - 1][0].address,
        [win.Get_attr(MPI.WIN_SIZE), win.Get_attr(MPI.WIN_DISP_UNIT)],
        win.Get_attr(MPI.WIN_CREATE_FLAVOR) == MPI.WIN_FLAVOR_SHARED,
        win.Get_attr(MPI.WIN_MODEL) == MPI.WIN_UNIFIED,
        MPI.Group.Compare(win.Get_group(), comm.Get_group()) == MPI.IDENT,
    ]
    win.Fence()
    win.Free()
    return found


def each_window(MPI, nbytes, unit):
    """Each flavor of window with its memory, and a function for a rank's displacements."""
    comm = MPI.COMM_WORLD
    for flavor in "create", "allocate", "shared", "dynamic":
        memory = np.zeros(nbytes, "B")
        bases = comm.allgather(MPI.Get_address(memory))
        if flavor == "create":
            win = MPI.Win.Create(memory, unit, comm=comm)
        elif flavor == "dynamic":
            win = MPI.Win.Create_dynamic(comm=comm)
            win.Attach(memory)
        else:
            win = getattr(MPI.Win, "Allocate" + "_shared" * (flavor == "shared"))(
                nbytes, unit, comm=comm
            )
            memory = np.frombuffer(win, "B")
        memory[:] = 0

        def place(rank, disp, dynamic=flavor == "dynamic", bases=bases):
            return MPI.Aint_add(bases[rank], disp * unit) if dynamic else disp

        yield win, memory, place
        if flavor == "dynamic":
            win.Detach(memory)
        win.Free()


@case
def datatypes_in_windows(MPI):
    comm, found = MPI.COMM_WORLD, []
    right = (comm.rank + 1) % comm.size
    column = MPI.DOUBLE.Create_vector(4, 1, 5).Commit()
    corner = MPI.DOUBLE.Create_subarray([4, 5], [2, 2], [1, 3]).Commit()
    for win, memory, place in each_window(MPI, 160, 8):
        grid, before, after = np.arange(20.0) + 100 * comm.rank, np.zeros(20), np.zeros(4)
        win.Fence()
        win.Put([grid, 1, corner], right, (place(right, 1), 1, column))
        win.Accumulate([grid[:4], MPI.DOUBLE], 0, (place(0, 0), 1, corner))
        win.Fence()
        target = place(right, 1), 1, column
        win.Get_accumulate(grid[4:8], [before, 1, corner], right, target, MPI.PROD)
        win.Fence()
        win.Get(after, right, target)
        win.Fence(MPI.MODE_NOSUCCEED)
        found.append([memory.view("d").tolist(), before.tolist(), after.tolist()])
    return found


@case
def atomic_operations(MPI):
    comm, found = MPI.COMM_WORLD, []
    pair = np.dtype([("value", "d"), ("index", "i")], align=True)
    for win, memory, place in each_window(MPI, 64, 8):
        comm.Barrier()
        one, tickets, old = np.ones(1, "q"), np.zeros(20, "q"), np.zeros(1, "q")
        pairs = np.array([(comm.rank % 2 + 1, comm.rank), (5.0, 9 - comm.rank)], pair)
        win.Lock_all()
        for turn in range(len(tickets)):
            win.Fetch_and_op(one, tickets[turn : turn + 1], 1, place(1, 0))
        win.Compare_and_swap(7 * one, 0 * one, old, 2, place(2, 1))
        win.Accumulate([pairs, MPI.DOUBLE_INT], 0, place(0, 2), MPI.MAXLOC)
        win.Unlock_all()
        every, olds = comm.allreduce(tickets.tolist()), comm.allreduce(old.tolist())
        win.Lock(comm.rank)
        found.append(
            [sorted(every), sorted(olds), memory[:16].tolist(), memory[16:48].view(pair).tolist()]
        )
        win.Unlock(comm.rank)
    return found


def random_datatype(MPI, chance, depth):
    if depth == 0:
        return chance.choice([MPI.CHAR, MPI.SHORT, MPI.INT, MPI.DOUBLE, MPI.C_FLOAT_COMPLEX])
    item, pick = random_datatype(MPI, chance, depth - 1), chance.randint

    def several(low, high, unit=1):
        return [unit * pick(low, high) for _ in range(count)]

    count, order = pick(1, 3), chance.choice([MPI.ORDER_C, MPI.ORDER_F])
    match pick(0, 10):
        case 0:
            return item.Create_contiguous(count)
        case 1:
            return item.Create_vector(count, pick(1, 3), pick(-4, 6))
        case 2:
            return item.Create_hvector(count, pick(1, 3), 8 * pick(-4, 9))
        case 3:
            return item.Create_indexed(several(1, 3), several(-5, 9))
        case 4:
            return item.Create_hindexed(several(1, 3), several(-5, 9, 8))
        case 5:
            return item.Create_indexed_block(pick(1, 3), several(-5, 9))
        case 6:
            return item.Create_hindexed_block(pick(1, 3), several(-5, 9, 8))
        case 7:
            others = [random_datatype(MPI, chance, 0) for _ in range(count)]
            made = MPI.Datatype.Create_struct(several(1, 3), several(-5, 9, 8), others)
            if item.is_predefined:
                return made
            # MPICH does not let a resized member's bounds override the others, as MPI says.
            both = MPI.Datatype.Create_struct([1, 2], [8 * pick(0, 9), 0], [made, item])
            return both.Create_resized(both.true_lb, 8 * pick(1, 20))
        case 8:
            return item.Create_subarray(several(3, 4), several(1, 2), several(0, 1), order)
        case 9:
            grid = several(1, 2)
            ways = [chance.choice([MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC]) for _ in grid]
            blocks = [
                pick(1, 2) if way == MPI.DISTRIBUTE_CYCLIC else MPI.DISTRIBUTE_DFLT_DARG
                for way in ways
            ]
            size = int(np.prod(grid))
            rank = pick(0, size - 1)
            return item.Create_darray(size, rank, several(3, 5), ways, blocks, grid, order)
    return item.Create_resized(8 * pick(-2, 2), 8 * pick(1, 9))


@case
def random_datatypes(MPI):
    comm, found = MPI.COMM_WORLD, []
    for seed in range(comm.rank, 450, comm.size):
        chance = random.Random(seed)
        datatype = random_datatype(MPI, chance, chance.randint(1, 3)).Commit()
        margin = abs(datatype.true_lb) + datatype.true_extent + datatype.extent
        memory = np.frombuffer(chance.randbytes(3 * margin), "B")[margin:]
        packed, status = bytearray(2 * datatype.size), MPI.Status()
        comm.Sendrecv([memory, 2, datatype], comm.rank, 0, [packed, MPI.PACKED], comm.rank, 0)
        status.Set_elements(MPI.BYTE, 3 * datatype.size)
        bounds = datatype.size, datatype.Get_extent(), datatype.Get_true_extent()
        twin = pickle.loads(pickle.dumps(datatype))
        assert (twin.size, twin.Get_extent(), twin.Get_true_extent()) == bounds
        marked = np.zeros(3 * margin, "B")
        datatype.Unpack(b"1" * datatype.size, 0, marked[margin:][: datatype.extent], comm)
        low, *_, high = [int(place) - margin for place in np.flatnonzero(marked).repeat(2)]
        if MPI.get_vendor()[0] == "ucomm":  # MPICH's true bounds of a darray can be too wide
            assert (datatype.true_lb, datatype.true_ub) == (low, high + 1)
        bounds = bounds[:2], low, high
        found.append((seed, datatype.decode()[1], bounds, status.Get_count(datatype), packed.hex()))
    return found


@case
def packing(MPI):
    record = np.dtype([("flag", "b"), ("place", "d", 2), ("count", "h")], align=True)
    members = [MPI.SIGNED_CHAR, MPI.DOUBLE, MPI.SHORT]
    struct = MPI.Datatype.Create_struct([1, 2, 1], [0, 8, 24], members).Commit()
    samples = [(np.array([(1, (2.5, -3), 4), (-5, (6, 7e99), -8)], record), struct)]
    for code in "bhilqHILfdFD":
        samples.append((np.array([1, 100, 77], code), MPI.Datatype.fromcode(code)))
    found = []
    for array, datatype in samples:
        packed, back = bytearray(100), np.zeros_like(array)
        end = datatype.Pack(array, packed, 3, MPI.COMM_SELF)
        assert datatype.Unpack(packed, 3, back, MPI.COMM_SELF) == end
        found.append((end, packed.hex(), bool((back == array).all())))
        if datatype is not struct:  # which MPICH lays out with gaps
            end = datatype.Pack_external("external32", array, packed, 0)
            found.append((end, datatype.Pack_external_size("external32", 3), packed[:end].hex()))
    return found


@case
def reductions(MPI):
    """A user's operation sees the datatype's own layout, and its operands in rank order."""
    comm = MPI.COMM_WORLD
    diagonal = MPI.INT.Create_vector(2, 1, 3).Commit()

    def append_digits(left, right, datatype):
        left, right = (np.frombuffer(side, "i").reshape(-1, 4)[:, ::3] for side in (left, right))
        right += 10 * left

    op = MPI.Op.Create(append_digits)
    left, right = np.arange(8, dtype="i"), np.full(8, comm.rank, "i")
    op.Reduce_local([left, 2, diagonal], [right, 2, diagonal])
    pair = np.dtype([("value", "h"), ("index", "i")], align=True)
    found = [right.tolist()]
    for extreme in MPI.MINLOC, MPI.MAXLOC:
        first, second = np.array([[(1, 5), (2, 5), (3, 9)], [(2, 4), (2, 6), (3, 8)]], pair)
        extreme.Reduce_local([first, MPI.SHORT_INT], [second, MPI.SHORT_INT])
        found.append(second.tolist())
    numbers = np.ones(2)
    unsuited = [
        class_of_error(MPI, o.Reduce_local, numbers, +numbers) for o in (MPI.BOR, MPI.MAXLOC)
    ]
    return [*found, unsuited]
