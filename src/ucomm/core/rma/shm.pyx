"""Accesses to a window whose memory this rank has mapped.

Atomic operations hold the target's guard, a spin lock in shared memory, for one chunk at a time.
Taking it acquires and leaving it releases, which orders the items between them on any processor.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport device_error, require_intact
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport Part, copy_part, describe_bytes, write_part
from ucomm.core.rma.state cimport KEEP, SWAP_IF, RmaArgs, Target, combine, read_any
from ucomm.core.rma.window cimport Exposure
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport is_interrupt, postpone, raise_at_next_bytecode
from ucomm.core.sys.system cimport load_acquire, relax, replace_zero_acquire
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport (
    LENGTHY_BYTES, NEVER, Request, before_returning, failure, wait_for)

from ucomm import errors

cdef enum:
    CHUNK_BYTES = 16384
    BRIEF_SPINS = 64

cdef double GUARD_NAP_SECONDS = 5e-6  # leaving the guard wakes nobody


cdef int require_live_guard(Exposure exposure, int rank) except -1:
    """A rank that dies with the guard leaves both the items and the queue for the lock stuck."""
    cdef Target* targets = exposure.site.targets
    cdef int64_t* guard = &targets[rank].locks.guard
    cdef int64_t holder = load_acquire(guard)
    if holder and targets[holder - 1].peer.absence != PENDING and load_acquire(guard) == holder:
        raise failure(
            f"an atomic operation on the window of rank {rank}", targets[holder - 1].peer.absence,
            holder - 1)
    return 0


@cython.final
cdef class GuardTaken(Request):
    cdef Exposure exposure
    cdef int rank

    cdef bint is_met(self) except -1:
        cdef int64_t* guard = &self.exposure.site.targets[self.rank].locks.guard
        cdef int _
        for _ in range(BRIEF_SPINS):
            if not load_acquire(guard) and replace_zero_acquire(guard, self.exposure.site.rank + 1):
                return True
            relax()
        require_live_guard(self.exposure, self.rank)
        return False

    cdef str describe(self):
        return f"an atomic operation on the window of rank {self.rank}"


cdef int await_guard(Exposure exposure, int rank, double deadline) except -1:
    cdef GuardTaken condition = GuardTaken.__new__(GuardTaken)
    condition.worker = exposure.worker
    condition.exposure = exposure
    condition.rank = rank
    try:
        if not wait_for(condition, deadline, GUARD_NAP_SECONDS):
            raise errors.TimeoutError(f"timed out in {condition.describe()}")
    except BaseException:
        before_returning(exposure.worker)
        raise
    return 0


cdef int copy_without_gil(char* items, RmaArgs* args) except -1:
    cdef Part place
    cdef bint copied = True
    describe_bytes(&place, items, args.nbytes)
    place.layout = args.layout
    with nogil:
        if is_one_copy(args):
            copy_run(items, args)
        elif args.fetches:
            copied = copy_part(&args.result, &place)
        else:
            copied = copy_part(&place, &args.source)
    if not copied:
        raise device_error("copying a device array")
    return require_intact(&args.result)


cdef inline int update_chunk(
        Exposure exposure, RmaArgs* args, int64_t offset, int64_t length,
        double deadline) except -1:
    cdef long double[CHUNK_BYTES >> 4] old_items, operand_items  # aligned for any dtype
    cdef char* old = <char*>old_items
    cdef char* operands = <char*>operand_items
    cdef Target* target = &exposure.site.targets[args.rank]
    cdef char* items = target.data + args.start
    if args.op != KEEP and not read_any(
            operands, &args.source, offset, 2 * length if args.op == SWAP_IF else length):
        raise device_error("reading a device array")
    take_guard(exposure, args.rank, deadline)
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
    release_guard(target)
    if args.fetches:
        write_part(&args.result, offset, old, length)
    return 0


cdef bint update_items(Exposure exposure, RmaArgs* args, double deadline) except -1:
    """Carry out an atomic operation. False if an interrupt has been postponed meanwhile."""
    cdef int64_t chunk = args.nbytes if args.nbytes <= CHUNK_BYTES else (
        CHUNK_BYTES // args.itemsize * args.itemsize)
    update_chunk(exposure, args, 0, chunk, deadline)
    cdef bint undisturbed = chunk == args.nbytes or update_rest(exposure, args, chunk)
    require_intact(&args.result)
    before_returning(exposure.worker)
    return undisturbed


cdef bint update_rest(Exposure exposure, RmaArgs* args, int64_t chunk) except -1:
    """Go on despite one interrupt, since calling again would apply the first chunks twice."""
    cdef int64_t done = chunk
    interrupt = None
    while done < args.nbytes:
        if args.nbytes > LENGTHY_BYTES:
            with nogil:
                relax()  # other threads' turn
        try:
            update_chunk(exposure, args, done, min(chunk, args.nbytes - done), NEVER)
            done += chunk
        except BaseException as error:
            if interrupt is not None or not is_interrupt(error):
                raise
            interrupt = error
    if interrupt is not None:
        postpone(interrupt)
        raise_at_next_bytecode()
    return interrupt is None
