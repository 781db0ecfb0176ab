cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.rma.state cimport UNLOCKED, Access, RmaArgs, RmaState, Target
from ucomm.core.rma.window cimport WinMemory, copy_items, update_items
from ucomm.core.transport.engine cimport DONE, PENDING
from ucomm.core.worker.request cimport Request


@cython.final
cdef class WindowState:
    cdef readonly Team team  # the window's own
    cdef WinMemory memory
    cdef RmaState* rma  # which `memory` owns
    cdef readonly str flavor
    cdef Buffer own  # None if the window is dynamic
    cdef list infos  # of each rank's array
    cdef object segment  # the memory of this host's ranks, if they share it
    cdef list views  # of it, by rank
    cdef list item_models  # by rank: a 0-d array of its dtype, made on first use
    cdef bint dynamic
    cdef list access_group  # the ranks that `start` named, until `complete`
    cdef list posts  # the receives of their posts
    cdef list completions  # the receives that `wait` needs, from `post` on
    cdef Request freeing
    cdef object __weakref__

    cdef Request start_barrier(self, int kind)
    cdef Request start_freeing(self)
    cdef int await_device(self) except -1


cdef class RmaRequest(Request):
    cdef Access access
    cdef WindowState state
    cdef str call
    cdef object source  # these three keep what its arguments point to
    cdef object output
    cdef object layout

    cdef int open(self, WindowState state, str call, int rank, int kind) except -1
    cdef int send(self) except -1
    cdef int start(self, WindowState state, str call, const RmaArgs* args) except -1


cdef FreeList new_request_pool(type kind)
cdef object access_error(str call, int64_t outcome, int rank)


cdef inline bint has_epoch(const RmaState* rma, int rank) noexcept:
    cdef const Target* target = &rma.targets[rank]
    return rma.fenced or target.lock_mode != UNLOCKED or target.started


cdef inline void init_args(RmaArgs* args, int rank, int op, bint atomic, bint fetches) noexcept:
    """Begin to describe an access. The type, the target's bytes and the views remain to be set."""
    args.rank, args.op, args.atomic, args.fetches = rank, op, atomic, fetches
    args.layout = NULL
    args.source.mem_info = args.result.mem_info = NULL


cdef inline bint complete_at_once(WindowState state, RmaArgs* args, double deadline) except -1:
    """Carry out an access if that takes no message. If this is False, start a request for it."""
    cdef RmaState* rma = state.rma
    args.outcome = rma.targets[args.rank].peer.departure
    if args.outcome != PENDING or (args.nbytes and not rma.direct):
        return False
    args.outcome = DONE
    if args.nbytes == 0:
        return True
    if args.atomic:
        return update_items(state.memory, args, deadline)
    copy_items(rma, args)
    return True
