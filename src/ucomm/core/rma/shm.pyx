"""Accesses to a window whose memory this rank has mapped.

Atomic operations hold the target's spinlock, which is in shared memory, for one chunk at a time.
Taking it acquires and leaving it releases, which orders the items between them on any processor.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport device_error, require_intact
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport BufferView, copy_data, describe_bytes, unpack_view
from ucomm.core.rma.state cimport KEEP, SWAP_IF, RmaArgs, Target, combine, read_any
from ucomm.core.rma.window cimport WinMemory
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport is_interrupt, postpone, raise_at_next_bytecode
from ucomm.core.sys.system cimport load_acquire, relax, replace_zero_acquire
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport (
    NEVER, NOGIL_BYTES, Request, before_returning, failure, wait_for)

from ucomm import errors

cdef enum:
    CHUNK_BYTES = 16384
    BRIEF_SPINS = 64

cdef double SPINLOCK_NAP_SECONDS = 5e-6  # leaving the spinlock wakes nobody


cdef int require_live_holder(WinMemory memory, int rank) except -1:
    """Raise if the holder of a spinlock has died, which blocks the atomics and the lock queue."""
    cdef Target* targets = memory.rma.targets
    cdef int64_t* spinlock = &targets[rank].locks.spinlock
    cdef int64_t holder = load_acquire(spinlock)
    if holder and targets[
            holder - 1].peer.departure != PENDING and load_acquire(spinlock) == holder:
        raise failure(f"an atomic operation on the window of rank {rank}",
                      targets[holder - 1].peer.departure, holder - 1)
    return 0


@cython.final
cdef class SpinlockWait(Request):
    """A wait that ends when this rank has taken the spinlock of a target."""

    cdef WinMemory memory
    cdef int rank

    cdef bint is_met(self) except -1:
        cdef int64_t* spinlock = &self.memory.rma.targets[self.rank].locks.spinlock
        cdef int64_t holder = self.memory.rma.rank + 1
        cdef int _
        for _ in range(BRIEF_SPINS):
            if not load_acquire(spinlock) and replace_zero_acquire(spinlock, holder):
                return True
            relax()
        require_live_holder(self.memory, self.rank)
        return False

    cdef str describe(self):
        return f"an atomic operation on the window of rank {self.rank}"


cdef int await_spinlock(WinMemory memory, int rank, double deadline) except -1:
    cdef SpinlockWait condition = SpinlockWait.__new__(SpinlockWait)
    condition.worker = memory.worker
    condition.memory = memory
    condition.rank = rank
    try:
        if not wait_for(condition, deadline, SPINLOCK_NAP_SECONDS):
            raise errors.TimeoutError(f"timed out in {condition.describe()}")
    except BaseException:
        before_returning(memory.worker)
        raise
    return 0


cdef int copy_without_gil(char* items, RmaArgs* args) except -1:
    cdef BufferView place
    cdef bint copied = True
    describe_bytes(&place, items, args.nbytes)
    place.layout = args.layout
    with nogil:
        if is_one_copy(args):
            copy_run(items, args)
        elif args.fetches:
            copied = copy_data(&args.result, &place)
        else:
            copied = copy_data(&place, &args.source)
    if not copied:
        raise device_error("copying a device array")
    return require_intact(&args.result)


cdef inline int update_chunk(
        WinMemory memory, RmaArgs* args, int64_t offset, int64_t length,
        double deadline) except -1:
    cdef long double[CHUNK_BYTES >> 4] old_items, operand_items  # aligned for any dtype
    cdef char* old = <char*>old_items
    cdef char* operands = <char*>operand_items
    cdef Target* target = &memory.rma.targets[args.rank]
    cdef char* items = target.data + args.start
    if args.op != KEEP and not read_any(
            operands, &args.source, offset, 2 * length if args.op == SWAP_IF else length):
        raise device_error("reading a device array")
    take_spinlock(memory, args.rank, deadline)
    if args.layout == NULL:
        memcpy(old, items + offset, length)
    else:
        pack(old, items, args.layout, offset, length)
    if args.op != KEEP:
        combine(args.op, args.dtype, operands, old, length, args.itemsize)
        if args.layout == NULL:
            memcpy(items + offset, operands, length)
        else:
            unpack(items, args.layout, offset, operands, length)
    release_spinlock(target)
    if args.fetches:
        unpack_view(&args.result, offset, old, length)
    return 0


cdef bint update_items(WinMemory memory, RmaArgs* args, double deadline) except -1:
    """Carry out an atomic operation. False if an interrupt has been postponed meanwhile."""
    cdef int64_t chunk = args.nbytes if args.nbytes <= CHUNK_BYTES else (
        CHUNK_BYTES // args.itemsize * args.itemsize)
    update_chunk(memory, args, 0, chunk, deadline)
    cdef bint undisturbed = chunk == args.nbytes or update_rest(memory, args, chunk)
    require_intact(&args.result)
    before_returning(memory.worker)
    return undisturbed


cdef bint update_rest(WinMemory memory, RmaArgs* args, int64_t chunk) except -1:
    """Apply the remaining chunks, postponing one interrupt: a retry would apply some twice."""
    cdef int64_t done = chunk
    interrupt = None
    while done < args.nbytes:
        if args.nbytes > NOGIL_BYTES:
            with nogil:
                relax()  # other threads' turn
        try:
            update_chunk(memory, args, done, min(chunk, args.nbytes - done), NEVER)
            done += chunk
        except BaseException as error:
            if interrupt is not None or not is_interrupt(error):
                raise
            interrupt = error
    if interrupt is not None:
        postpone(interrupt)
        raise_at_next_bytecode()
    return interrupt is None
