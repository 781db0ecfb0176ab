"""The calls of MPI.Win that must be quick: its accesses, and those for passive targets."""

from ucomm.core.rma.state cimport EXCLUSIVE, SHARED, UNLOCKED
from ucomm.core.sys.system cimport full_fence
from ucomm.core.worker.request cimport NEVER, before_returning
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._rma.ops cimport (
    FETCHES, PROC_NULL, SINGLE, WITH_REQUEST, compare_and_swap, get, put, start_copy, update)
from ucomm.MPI._rma.state cimport WinState, state_of
from ucomm.runtime.rma.sync cimport acquire, flush, release

from ucomm.errors import Error
from ucomm.MPI._base import constants
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import failure
from ucomm.MPI._coll import ops

cdef int LOCK_EXCLUSIVE = constants.LOCK_EXCLUSIVE, LOCK_SHARED = constants.LOCK_SHARED


cdef int synchronize(Handle win, str call, int rank, int lock_mode, bint unlocks) except -1:
    """Lock, unlock or flush one rank."""
    cdef WinState state
    try:
        state = state_of(win, call)
        if rank == PROC_NULL:
            return 0
        if not 0 <= rank < state.rma.size:
            state.refuse_rank(rank, call)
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


cdef class WinOps(Handle):
    """The base class of Win, with its compiled methods.

    A ``target`` is a displacement, or ``(displacement, count, datatype)``.
    """

    def Put(self, origin, int target_rank, target=None):
        """Write to a rank's window."""
        put(self, origin, target_rank, target)

    def Get(self, origin, int target_rank, target=None):
        """Read from a rank's window. The data is there after a flush, or when the epoch ends."""
        get(self, origin, target_rank, target)

    def Accumulate(self, origin, int target_rank, target=None, op=ops.SUM):
        """Combine items into a rank's window, each atomically."""
        update(self, "Accumulate", 0, origin, None, target_rank, target, op)

    def Get_accumulate(self, origin, result, int target_rank, target=None, op=ops.SUM):
        """Like ``Accumulate``, and read the items that were there before into ``result``."""
        update(self, "Get_accumulate", FETCHES, origin, result, target_rank, target, op)

    def Fetch_and_op(self, origin, result, int target_rank, target_disp=0, op=ops.SUM):
        """``Get_accumulate`` for one item."""
        update(self, "Fetch_and_op", FETCHES | SINGLE, origin, result, target_rank,
               int(target_disp), op)

    def Compare_and_swap(self, origin, compare, result, int target_rank, target_disp=0):
        """Write one item if it equals ``compare``, and read what it was into ``result``."""
        compare_and_swap(self, origin, compare, result, target_rank, int(target_disp))

    def Rput(self, origin, int target_rank, target=None):
        """``Put``, with a request that finishes when ``origin`` may be reused."""
        return start_copy(self, "Rput", 0, origin, target_rank, target)

    def Rget(self, origin, int target_rank, target=None):
        """``Get``, with a request that finishes when the data is there."""
        return start_copy(self, "Rget", FETCHES, origin, target_rank, target)

    def Raccumulate(self, origin, int target_rank, target=None, op=ops.SUM):
        """``Accumulate``, with a request that finishes when ``origin`` may be reused."""
        return update(self, "Raccumulate", WITH_REQUEST, origin, None, target_rank, target, op)

    def Rget_accumulate(self, origin, result, int target_rank, target=None, op=ops.SUM):
        """``Get_accumulate``, with a request that finishes when ``result`` is there."""
        return update(self, "Rget_accumulate", FETCHES | WITH_REQUEST, origin, result, target_rank,
                      target, op)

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
        state.inner.memory.count_writes()
        before_returning(state.inner.memory.worker)
