"""Accesses to a window whose memory this rank has mapped.

Atomic operations hold the target's guard, a spin lock in shared memory, for one chunk at a time.
Taking it acquires and leaving it releases, which orders the items between them on any processor.
"""

cimport cython
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport Part, copy_part, describe_bytes, write_part
from ucomm.core.rma.state cimport KEEP, SWAP_IF, Access, Target, combine, read_any
from ucomm.core.rma.window cimport Exposure
from ucomm.core.sys.interrupts cimport is_interrupt, postpone, raise_at_next_bytecode
from ucomm.core.sys.system cimport load_acquire, relax, replace_zero_acquire
from ucomm.core.transport.engine cimport DONE, PENDING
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


cdef bint copy_plainly(Access* access, char* base) noexcept nogil:
    cdef Part place
    describe_bytes(&place, base, access.nbytes)
    place.layout = access.layout
    return copy_part(access.result, &place) if access.fetches else copy_part(&place, access.source)


cdef int update_chunk(
        Exposure exposure, int rank, Access* access, int64_t length, double deadline) except -1:
    cdef long double[CHUNK_BYTES >> 4] old_items, operand_items  # aligned for any dtype
    cdef char* old = <char*>old_items
    cdef char* operands = <char*>operand_items
    cdef Target* target = &exposure.site.targets[rank]
    cdef char* base = target.data + access.start
    if access.op != KEEP and not read_any(
            operands, access.source, access.sent, 2 * length if access.op == SWAP_IF else length):
        raise device_error("reading a device array")
    take_guard(exposure, rank, deadline)
    pack(old, base, access.layout, access.sent, length)
    if access.op != KEEP:
        combine(access.op, access.dtype, operands, old, length, access.itemsize)
        unpack(base, access.layout, access.sent, operands, length)
    release_guard(target)
    if access.fetches:
        write_part(access.result, access.sent, old, length)
    return before_returning(exposure.worker)


cdef int access_directly(Exposure exposure, int rank, Access* access, double deadline) except -1:
    cdef char* base = exposure.site.targets[rank].data + access.start
    cdef int64_t length
    cdef bint copied
    interrupt = None
    if not access.atomic:
        with nogil:
            copied = copy_plainly(access, base)
        if not copied:
            raise device_error("copying a device array")
        access.sent = access.nbytes
    while access.sent < access.nbytes:
        length = min(access.nbytes - access.sent, CHUNK_BYTES // access.itemsize * access.itemsize)
        try:  # once it has begun it is finished, or calling again would apply a part twice
            update_chunk(exposure, rank, access, length, NEVER if access.sent else deadline)
        except BaseException as error:
            if not access.sent or interrupt is not None or not is_interrupt(error):
                raise
            interrupt = error
            continue
        access.sent += length
        if access.nbytes > LENGTHY_BYTES:
            with nogil:
                relax()  # other threads' turn
    access.operation.outcome = DONE
    if interrupt is not None:
        postpone(interrupt)
        raise_at_next_bytecode()
    return 0
