"""The window. Small accesses to mapped memory are done here, and all others in ``accesses``."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memmove

from ucomm._util.arguments cimport natural, rank_argument
from ucomm.collectives.base.signature cimport FENCE
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer, as_buffer, describe_plain
from ucomm.core.datatype.reduction cimport op_suits
from ucomm.core.datatype.view cimport OPAQUE, Part
from ucomm.core.rma.shm cimport release_guard, take_guard
from ucomm.core.rma.state cimport (
    EXCLUSIVE, KEEP, REPLACE, SHARED, SWAP_IF, UNLOCKED, Site, Target, combine)
from ucomm.core.rma.window cimport Attachment
from ucomm.core.sys.system cimport full_fence, now
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport LENGTHY_BYTES, NEVER, deadline_of
from ucomm.core.worker.worker cimport require_open
from ucomm.runtime.comm_create cimport group_of
from ucomm.runtime.p2p.payloads cimport start_receiving, start_sending
from ucomm.runtime.rma.create cimport allocating, exposable, exposing, exposing_nothing
from ucomm.runtime.rma.ops cimport (
    cell_for, convert, is_number, op_argument, start_exchanging, start_fetching, start_getting,
    start_putting)
from ucomm.runtime.rma.state cimport WindowState
from ucomm.runtime.rma.sync cimport acquire, flush, give_up_lock, release

from contextlib import suppress

from ucomm._util.weak_sets import WeakMembers
from ucomm.collectives.tasks.refusals import counting_refusals
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.worker.wait_any import wait_all
from ucomm.errors import ClosedError, Error, TimeoutError
from ucomm.runtime import finalize
from ucomm.runtime.group import Group

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object scalar_of "PyArray_Scalar"(void* item, cnp.dtype dtype, object base)

cdef enum:  # tags on the window's own communicator
    POSTED
    COMPLETED

cdef object live_states = WeakMembers()


def _team_of(window):
    cdef WindowState state = (<Window>window).state if type(window) is Window else None
    return None if state is None else state.team


_collective = counting_refusals(_team_of)


def making(Team team, array):
    return exposing(team, array, window_of)


def making_allocated(Team team, shape, dtype, bint shared):
    return allocating(team, shape, dtype, shared, window_of)


def making_dynamic(Team team):
    return exposing_nothing(team, window_of)


def window_of(WindowState state):
    cdef Window window = Window.__new__(Window)
    window.state = state
    live_states.add(state)
    return window


@finalize.before_leaving
def _free_all():
    """So a rank that has finished goes on serving its windows until the others have too."""
    cdef WindowState state
    for state in live_states:
        if state.freeing is None and not state.exposure.site.engine.leaving:
            with suppress(Error):
                state.exposure.site.closing = True  # to daemon threads
                flush(state, "the flush at exit", -1, NEVER)
            state.let_go()


cdef inline Target* mapped_target(WindowState state, rank) noexcept:
    """NULL unless the rank's memory may be reached directly, right now."""
    cdef Site* site = &state.exposure.site
    cdef int64_t number = natural(rank)
    if not (site.direct and 0 <= number < site.size):
        return NULL
    cdef Target* target = &site.targets[number]
    if target.peer.absence == PENDING and (state.fenced or target.lock_mode or target.started):
        return target
    return NULL


cdef inline char* mapped_items(Target* target, offset, int dtype, int64_t nbytes) noexcept:
    cdef int64_t first = natural(offset)
    if dtype != target.dtype or dtype == OPAQUE or not 0 <= first <= target.nbytes:
        return NULL
    first *= target.itemsize
    return target.data + first if first + nbytes <= target.nbytes else NULL


cdef inline bint copy_briefly(WindowState state, array, rank, offset, bint writes) noexcept:
    cdef Target* target = mapped_target(state, rank)
    cdef Part part
    if target == NULL or not describe_plain(&part, array, not writes):
        return False
    cdef int64_t nbytes = part.descriptor.nbytes
    cdef char* items = mapped_items(target, offset, part.descriptor.dtype, nbytes)
    if items == NULL:
        return False
    if nbytes <= LENGTHY_BYTES:
        memmove(items if writes else part.data, part.data if writes else items, nbytes)
    else:
        with nogil:
            memmove(items if writes else part.data, part.data if writes else items, nbytes)
    return True


cdef object update_briefly(
        WindowState state, str call, value, expected, rank, offset, int op, double deadline):
    """The old item; or None, having done nothing, unless the operands are plain numbers."""
    cdef Target* target = mapped_target(state, rank)
    cdef long double[2] old
    cdef long double[4] operands
    if target == NULL or not (is_number(value) and is_number(expected)) or not (
            op >= REPLACE or op_suits(op, target.dtype)):
        return None
    cdef char* item = mapped_items(target, offset, target.dtype, target.itemsize)
    if item == NULL:
        return None
    cdef int number = target - state.exposure.site.targets
    cdef cnp.ndarray cell = cell_for(state, number)
    convert(<char*>operands, cell, target.dtype, number, value, call)
    if op == SWAP_IF:
        convert(<char*>operands + target.itemsize, cell, target.dtype, number, expected, call)
    take_guard(state.exposure, number, deadline)
    memcpy(old, item, target.itemsize)
    if op != KEEP:
        combine(op, target.dtype, <char*>operands, <char*>old, target.itemsize, target.itemsize)
        memcpy(item, operands, target.itemsize)
    release_guard(target)
    return scalar_of(old, cell.descr, cell)


cdef inline WindowState state_of(Window window):
    if window.state is None:
        raise ClosedError("this window has been freed")
    require_open(window.state.exposure.worker)
    return window.state


cdef inline int target_rank(WindowState state, rank, str call) except -1:
    return rank_argument(rank, state.exposure.site.size, call, "rank")


cdef list ranks_argument(WindowState state, ranks, str call):
    if isinstance(ranks, Group):
        listed = ranks.translate(range(ranks.size), group_of(state.team))
        if None in listed:
            raise ValueError(f"{call}: rank {listed.index(None)} of the group is not in the window")
        return listed
    if not hasattr(ranks, "__iter__"):
        raise TypeError(f"{call}: expected a Group or a list of ranks, not {ranks!r}")
    return list(dict.fromkeys([target_rank(state, rank, call) for rank in ranks]))


cdef int require_unlocked(WindowState state, str call) except -1:
    cdef int rank
    for rank in range(state.exposure.site.size):
        if state.exposure.site.targets[rank].lock_mode != UNLOCKED:
            raise ValueError(f"{call}: this rank holds the lock on rank {rank}; unlock it first")
        if state.exposure.site.targets[rank].claiming:
            raise ValueError(f"{call}: another thread is waiting for the lock on rank {rank}")
    return 0


cdef int give_up_locks(WindowState state, ranks) except -1:
    """On the way out of a call that has failed already, so no target is waited for."""
    for rank in ranks:
        with suppress(Error):
            give_up_lock(state, rank, NEVER)
    return 0


cdef object time_until(double deadline):
    return None if deadline == NEVER else max(deadline - now(), 0)


@cython.final
cdef class Unlocking:
    """What ``lock`` returns: the end of its ``with`` block unlocks."""

    cdef Window window
    cdef object rank  # None for all

    def __enter__(self):
        return self.window

    def __exit__(self, kind, *_):
        cdef WindowState state
        if kind is not None and issubclass(kind, (TimeoutError, KeyboardInterrupt)):
            state = state_of(self.window)
            give_up_locks(state, range(state.team.size) if self.rank is None else [self.rank])
        elif self.rank is None:
            self.window.unlock_all()
        else:
            self.window.unlock(self.rank)


cdef Unlocking unlocking(Window window, rank):
    cdef Unlocking ending = Unlocking.__new__(Unlocking)
    ending.window = window
    ending.rank = rank
    return ending


@cython.final
cdef class Window:
    """Memory that the other ranks of a communicator read and write without its rank's help.

    Get one from ``comm.window``, ``comm.allocate_window`` or ``comm.dynamic_window``. An access
    needs an epoch: one that ``fence``, ``lock``, ``lock_all`` or ``start`` has opened. Its
    ``offset`` counts the target's items in C order, or is a NumPy index of slices and integers.
    """

    def __init__(self):
        raise TypeError("windows come from comm.window() and comm.allocate_window()")

    def __repr__(self):
        if self.state is None:
            return "<ucomm.Window, freed>"
        site = f"rank {self.state.team.rank} of {self.state.team.size}"
        return f"<ucomm.Window, {self.state.flavor}, {site}>"

    def __reduce__(self):
        raise TypeError("a window cannot be pickled or copied; each rank has its own")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.free()
        else:
            self.state = None  # the others may never come

    # What it is

    @property
    def array(self):
        """This rank's memory; None if the window is dynamic."""
        cdef Buffer own = state_of(self).own
        return None if own is None else own.source

    @property
    def base(self):
        """The address of this rank's first item; 0 if it has none."""
        return <size_t>self.state.own.part.data if self.nbytes else 0

    @property
    def size(self):
        """The number of this rank's items."""
        return self.nbytes // max(self.itemsize, 1)

    @property
    def itemsize(self):
        """The bytes in one of them."""
        return state_of(self).specs[self.state.team.rank].dtype.itemsize

    @property
    def nbytes(self):
        """The bytes in all of them."""
        return state_of(self).specs[self.state.team.rank].nbytes

    @property
    def flavor(self):
        """How it was made: ``"create"``, ``"allocate"``, ``"shared"`` or ``"dynamic"``."""
        return state_of(self).flavor

    @property
    def group(self):
        """The Group of its ranks."""
        return group_of(state_of(self).team)

    @property
    def is_direct(self):
        """Whether accesses go straight to shared memory, rather than through the target."""
        return bool(state_of(self).exposure.site.direct)

    def shared_array(self, rank):
        """Return a NumPy view of the memory of a rank on this host. It outlives the window."""
        cdef WindowState state = state_of(self)
        cdef int number = target_rank(state, rank, "shared_array")
        if state.flavor != "shared":
            raise ValueError("shared_array needs a window from allocate_window(..., shared=True)")
        if state.views[number] is None:
            raise ValueError(
                f"shared_array: rank {number} is on another host; use get, or make the window "
                "on comm.split_by_host()")
        return state.views[number][...]

    def attach(self, array):
        """Expose an array in a dynamic window. Returns its address, the offset of its first item.
        """
        cdef WindowState state = state_of(self)
        cdef Attachment other
        if not state.dynamic:
            raise ValueError("attach needs a window from dynamic_window()")
        cdef Buffer buffer = exposable(array, "attach")
        cdef int64_t address = <int64_t>buffer.part.data
        if buffer.part.layout != NULL:
            raise ValueError(
                "attach: the array must be C-contiguous, since addresses name its items")
        for other in state.exposure.attachments.values():
            if (address - other.region.address < max(other.region.part.descriptor.nbytes, 1)
                    and other.region.address - address < max(buffer.part.descriptor.nbytes, 1)):
                raise ValueError("attach: the array overlaps one that is attached already")
        state.exposure.attach(buffer, address)
        return address

    def detach(self, array):
        """Stop exposing an array. Later accesses to it raise at their origin."""
        cdef WindowState state = state_of(self)
        cdef Buffer buffer = as_buffer(plain_view(array))
        if not state.dynamic or buffer is None or (
                <int64_t>buffer.part.data not in state.exposure.attachments):
            raise ValueError("detach: that is not an array that was attached to this window")
        state.exposure.withdraw(<int64_t>buffer.part.data)

    def free(self, *, timeout=None):
        """Complete this rank's accesses, and end the window once every rank has called this."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = self.state
        if state is not None:
            require_unlocked(state_of(self), "free")
            state.exposure.site.closing = True  # or another thread's access could outlast it
            try:
                flush(state, "free", -1, deadline)
            except BaseException:
                state.exposure.site.closing = False
                raise
            self.state = None
            state.start_freeing().run(deadline)

    # Accesses

    def put(self, x, rank, offset=0, *, timeout=None):
        """Write ``x`` to a rank's window. It has arrived after a flush, or when the epoch ends."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        if not copy_briefly(state, x, rank, offset, True):
            start_putting(state, "put", x, rank, offset, REPLACE, False, deadline).run(deadline)

    def iput(self, x, rank, offset=0):
        """Start ``put``, and return its Request."""
        return start_putting(
            state_of(self), "put", x, rank, offset, REPLACE, False, NEVER).release_to_caller()

    def get(self, out, rank, offset=0, *, timeout=None):
        """Fill ``out`` from a rank's window, and return it."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        if copy_briefly(state, out, rank, offset, False):
            return out
        return start_getting(state, out, rank, offset, deadline).run(deadline)

    def iget(self, out, rank, offset=0):
        """Start ``get``, and return its Request."""
        return start_getting(state_of(self), out, rank, offset, NEVER).release_to_caller()

    def accumulate(self, x, rank, offset=0, op="sum", *, timeout=None):
        """Combine ``x`` into a rank's window, each item atomically. It arrives as a put does.

        ``op`` is one of the reductions' but ``mean``, or ``replace`` or ``no_op``.
        """
        cdef double deadline = deadline_of(timeout)
        start_putting(
            state_of(self), "accumulate", x, rank, offset, op_argument(op, "accumulate"), True,
            deadline).run(deadline)

    def iaccumulate(self, x, rank, offset=0, op="sum"):
        """Start ``accumulate``, and return its Request."""
        return start_putting(
            state_of(self), "accumulate", x, rank, offset, op_argument(op, "accumulate"), True,
            NEVER).release_to_caller()

    def get_accumulate(self, x, rank, offset=0, op="sum", *, out=None, timeout=None):
        """Like ``accumulate``, but return the items that were there before."""
        cdef double deadline = deadline_of(timeout)
        return start_exchanging(
            state_of(self), x, rank, offset, op_argument(op, "get_accumulate"), out, deadline
        ).run(deadline)

    def iget_accumulate(self, x, rank, offset=0, op="sum", *, out=None):
        """Start ``get_accumulate``, and return its Request."""
        return start_exchanging(
            state_of(self), x, rank, offset, op_argument(op, "get_accumulate"), out, NEVER
        ).release_to_caller()

    def fetch_and_op(self, value, rank, offset=0, op="sum", *, timeout=None):
        """Combine a number into one item atomically, and return the old one as a NumPy scalar."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        cdef int code = op_argument(op, "fetch_and_op")
        old = update_briefly(state, "fetch_and_op", value, 0, rank, offset, code, deadline)
        return old if old is not None else start_fetching(
            state, "fetch_and_op", (value,), rank, offset, code, deadline).run(deadline)

    def ifetch_and_op(self, value, rank, offset=0, op="sum"):
        """Start ``fetch_and_op``, and return its Request."""
        return start_fetching(
            state_of(self), "fetch_and_op", (value,), rank, offset,
            op_argument(op, "fetch_and_op"), NEVER).release_to_caller()

    def compare_and_swap(self, expected, value, rank, offset=0, *, timeout=None):
        """Write ``value`` to one item if that is ``expected``, and return what it was."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        old = update_briefly(
            state, "compare_and_swap", value, expected, rank, offset, SWAP_IF, deadline)
        return old if old is not None else start_fetching(
            state, "compare_and_swap", (value, expected), rank, offset, SWAP_IF, deadline
        ).run(deadline)

    def icompare_and_swap(self, expected, value, rank, offset=0):
        """Start ``compare_and_swap``, and return its Request."""
        return start_fetching(
            state_of(self), "compare_and_swap", (value, expected), rank, offset, SWAP_IF, NEVER
        ).release_to_caller()

    # Epochs

    def flush(self, rank=None, *, timeout=None):
        """Wait until this rank's accesses to one rank, or to all, are complete there."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        flush(state, "flush", -1 if rank is None else target_rank(state, rank, "flush"), deadline)

    @_collective
    def fence(self, *, bint last=False, timeout=None):
        """Complete all ranks' accesses, and open an epoch unless this is the ``last`` fence.

        Every rank must call this.
        """
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        require_unlocked(state, "fence")
        flush(state, "fence", -1, deadline)
        state.await_device()
        state.fenced = not last
        state.start_barrier(FENCE).run(deadline)
        full_fence()

    def lock(self, rank, *, bint shared=False, timeout=None):
        """Wait for the lock on a rank's window, until ``unlock`` or the end of a ``with`` block.

        A ``shared`` lock keeps out only those who want an exclusive one.
        """
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        cdef int number = target_rank(state, rank, "lock")
        acquire(state, number, SHARED if shared else EXCLUSIVE, deadline)
        return unlocking(self, number)

    def unlock(self, rank, *, timeout=None):
        """Complete the accesses to a rank, and give up the lock on it."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        release(state, target_rank(state, rank, "unlock"), deadline)

    def lock_all(self, *, timeout=None):
        """Take a shared lock on every rank, until ``unlock_all`` or the end of a ``with`` block."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        cdef int rank = 0
        require_unlocked(state, "lock_all")
        try:
            for rank in range(state.exposure.site.size):
                acquire(state, rank, SHARED, deadline)
        except BaseException:
            give_up_locks(state, range(rank))
            raise
        return unlocking(self, None)

    def unlock_all(self, *, timeout=None):
        """Complete all accesses, and give up every lock that this rank holds."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        cdef int rank
        cdef Target* targets = state.exposure.site.targets
        held = [rank for rank in range(state.exposure.site.size)
                if targets[rank].lock_mode != UNLOCKED or targets[rank].releasing]
        if not held:
            raise ValueError("unlock_all: this rank holds no lock")
        failures = []
        for rank in held:
            try:
                release(state, rank, deadline)
            except Error as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def post(self, ranks):
        """Let these ranks, a Group or a list, ``start`` an epoch on this one, until ``wait``."""
        cdef WindowState state = state_of(self)
        cdef list origins = ranks_argument(state, ranks, "post")
        if self.completions is not None:
            raise ValueError("post: the last post has not been ended by wait")
        state.await_device()
        full_fence()
        self.completions = [
            start_receiving(state.team, rank, <int>COMPLETED, None, None, "the window's wait")
            .release_to_caller() for rank in origins]
        for rank in origins:
            start_sending(state.team, None, rank, <int>POSTED, "post").release_to_caller()

    def start(self, ranks, *, timeout=None):
        """Open an epoch on these ranks, once each has called ``post``, until ``complete``."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        cdef list targets = ranks_argument(state, ranks, "start")
        if self.access_group is not None and (self.permissions is None
                                              or self.access_group != targets):
            raise ValueError("start: the last start has not been ended by complete")
        if self.access_group is None:  # otherwise this repeats a call that gave up
            self.access_group = targets
            self.permissions = [
                start_receiving(state.team, rank, <int>POSTED, None, None, "the window's start")
                .release_to_caller() for rank in targets]
        wait_all(self.permissions, time_until(deadline))
        self.permissions = None
        full_fence()
        for rank in targets:
            state.exposure.site.targets[<int>rank].started = True

    def complete(self, *, timeout=None):
        """Complete the accesses since ``start``, and end that epoch."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        if self.access_group is None or self.permissions is not None:
            raise ValueError("complete: no epoch has been started")
        flush(state, "complete", -1, deadline)
        targets, self.access_group = self.access_group, None
        for rank in targets:
            state.exposure.site.targets[<int>rank].started = False
            start_sending(state.team, None, rank, <int>COMPLETED, "complete").release_to_caller()

    def wait(self, *, timeout=None):
        """Wait until the ranks that ``post`` named have each called ``complete``."""
        state_of(self)
        if self.completions is None:
            raise ValueError("wait: there has been no post")
        wait_all(self.completions, timeout)
        self.completions = None
        full_fence()
