"""The calls of MPI.Win that must be quick: its accesses, and those for passive targets."""

from ucomm.core.rma.state cimport EXCLUSIVE, KEEP, REPLACE, SHARED, SWAP_IF, UNLOCKED
from ucomm.core.sys.system cimport full_fence
from ucomm.core.worker.request cimport NEVER, before_returning
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.typemap cimport OpState
from ucomm.MPI._p2p.requests cimport pending
from ucomm.MPI._rma.direct_access cimport copy_briefly, update_briefly
from ucomm.MPI._rma.ops cimport PROC_NULL, conclude, start_comparing, start_copying, start_updating
from ucomm.MPI._rma.state cimport WinState
from ucomm.runtime.rma.sync cimport acquire, flush, release

from ucomm.errors import Error
from ucomm.MPI._base import constants
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import failure
from ucomm.MPI._coll import ops

cdef int LOCK_EXCLUSIVE = constants.LOCK_EXCLUSIVE, LOCK_SHARED = constants.LOCK_SHARED
cdef object REPLACING = ops.REPLACE._state, KEEPING = ops.NO_OP._state


cdef inline WinState state_of(Handle win, str call):
    cdef WinState state = <WinState>(win._live(call) if win._state is None else win._state)
    state.require_live(call)
    return state


cdef int synchronize(Handle win, str call, int rank, int lock_mode, bint unlocks) except -1:
    """Lock, unlock or flush one rank."""
    cdef WinState state
    try:
        state = state_of(win, call)
        if rank == PROC_NULL:
            return 0
        state.target(rank, call)
        if lock_mode != UNLOCKED:
            return acquire(state.inner, rank, lock_mode, NEVER)
        if unlocks:
            release(state.inner, rank, NEVER)
        else:
            flush(state.inner, call, rank, NEVER)
        return state.raise_failures()
    except Error as error:
        raise report(win, error) from None
    except ValueError as error:
        raise report(win, failure(constants.ERR_RMA_SYNC, str(error))) from None


cdef class Accesses(Handle):
    """A ``target`` is a displacement, or ``(displacement, count, datatype)``."""

    def Put(self, origin, int target_rank, target=None):
        """Write to a rank's window."""
        cdef WinState state
        try:
            state = state_of(self, "Put")
            if not copy_briefly(state, origin, target_rank, target, True):
                conclude(start_copying(state, "Put", origin, target_rank, target, True), state)
        except Error as error:
            raise report(self, error) from None

    def Get(self, origin, int target_rank, target=None):
        """Read from a rank's window. The data is there after a flush, or when the epoch ends."""
        cdef WinState state
        try:
            state = state_of(self, "Get")
            if not copy_briefly(state, origin, target_rank, target, False):
                conclude(start_copying(state, "Get", origin, target_rank, target, False), state)
        except Error as error:
            raise report(self, error) from None

    def Accumulate(self, origin, int target_rank, target=None, op=ops.SUM):
        """Combine items into a rank's window, each atomically."""
        update(self, "Accumulate", origin, None, False, target_rank, target, op, False)

    def Get_accumulate(self, origin, result, int target_rank, target=None, op=ops.SUM):
        """Like ``Accumulate``, and read the items that were there before into ``result``."""
        update(self, "Get_accumulate", origin, result, True, target_rank, target, op, False)

    def Fetch_and_op(self, origin, result, int target_rank, target_disp=0, op=ops.SUM):
        """``Get_accumulate`` for one item."""
        update(self, "Fetch_and_op", origin, result, True, target_rank, int(target_disp), op, True)

    def Compare_and_swap(self, origin, compare, result, int target_rank, target_disp=0):
        """Write one item if it equals ``compare``, and read what it was into ``result``."""
        cdef WinState state
        try:
            state = state_of(self, "Compare_and_swap")
            if not update_briefly(
                    state, origin, compare, result, True, target_rank, target_disp, SWAP_IF, True):
                conclude(start_comparing(
                    state, origin, compare, result, target_rank, target_disp), state)
        except Error as error:
            raise report(self, error) from None

    def Rput(self, origin, int target_rank, target=None):
        """``Put``, with a request that finishes when ``origin`` may be reused."""
        return requested_copy(self, "Rput", origin, target_rank, target, True)

    def Rget(self, origin, int target_rank, target=None):
        """``Get``, with a request that finishes when the data is there."""
        return requested_copy(self, "Rget", origin, target_rank, target, False)

    def Raccumulate(self, origin, int target_rank, target=None, op=ops.SUM):
        """``Accumulate``, with a request that finishes when ``origin`` may be reused."""
        return requested_update(self, "Raccumulate", origin, None, False, target_rank, target, op)

    def Rget_accumulate(self, origin, result, int target_rank, target=None, op=ops.SUM):
        """``Get_accumulate``, with a request that finishes when ``result`` is there."""
        return requested_update(
            self, "Rget_accumulate", origin, result, True, target_rank, target, op)

    def Lock(self, int rank, int lock_type=constants.LOCK_EXCLUSIVE, int assertion=0):
        """Wait for the lock on a rank's window. LOCK_SHARED keeps out only exclusive ones."""
        if lock_type != LOCK_EXCLUSIVE and lock_type != LOCK_SHARED:
            raise report(self, failure(
                constants.ERR_LOCKTYPE, f"Lock: {lock_type} is not LOCK_EXCLUSIVE or LOCK_SHARED"))
        synchronize(self, "Lock", rank, SHARED if lock_type == LOCK_SHARED else EXCLUSIVE, False)

    def Unlock(self, int rank):
        """Complete the accesses to a rank, and give up the lock on it."""
        synchronize(self, "Unlock", rank, UNLOCKED, True)

    def Flush(self, int rank):
        """Wait until this rank's accesses to a rank are complete there."""
        synchronize(self, "Flush", rank, UNLOCKED, False)

    def Flush_local(self, int rank):
        """Wait until the buffers of this rank's accesses to a rank may be used."""
        synchronize(self, "Flush_local", rank, UNLOCKED, False)

    def Sync(self):
        """Order this rank's own loads and stores with the other ranks'."""
        cdef WinState state = state_of(self, "Sync")
        state.inner.await_device()
        full_fence()
        before_returning(state.inner.exposure.worker)


cdef inline int engine_op(op) noexcept:
    """-1 if the engine has none such."""
    state = (<Handle>op)._state if isinstance(op, Handle) else None
    if type(state) is not OpState:
        return -1
    return REPLACE if state is REPLACING else KEEP if state is KEEPING else (<OpState>state).code


cdef int update(
        Handle win, str call, origin, result, bint fetches, int rank, target, op,
        bint single) except -1:
    cdef WinState state
    try:
        state = state_of(win, call)
        if update_briefly(
                state, origin, None, result, fetches, rank, target, engine_op(op), single):
            return 0
        return conclude(
            start_updating(state, call, origin, result, fetches, rank, target, op, single), state)
    except Error as error:
        raise report(win, error) from None


cdef object requested_copy(Handle win, str call, origin, int rank, target, bint writes):
    try:
        return pending(start_copying(
            state_of(win, call), call, origin, rank, target, writes).release_to_caller(), win)
    except Error as error:
        raise report(win, error) from None


cdef object requested_update(
        Handle win, str call, origin, result, bint fetches, int rank, target, op):
    try:
        return pending(start_updating(
            state_of(win, call), call, origin, result, fetches, rank, target, op, False
        ).release_to_caller(), win)
    except Error as error:
        raise report(win, error) from None
