"""``ucomm.Window``: memory that the other ranks of a communicator read and write."""

cimport cython

from ucomm._util.arguments cimport rank_argument
from ucomm.collectives.tasks.team cimport Team
from ucomm.comm cimport window_ops
from ucomm.comm.window_ops cimport NONBLOCKING
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.rma.state cimport EXCLUSIVE, SHARED
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.worker.request cimport deadline_of
from ucomm.core.worker.worker cimport require_open
from ucomm.runtime.rma cimport create, sync
from ucomm.runtime.rma.window cimport WindowState
from ucomm.runtime.team_calls cimport group_of

from ucomm.collectives.tasks.team import counting_refusals
from ucomm.errors import ClosedError, TimeoutError


def _team_of(window):
    cdef WindowState state = (<Window>window).state if type(window) is Window else None
    return None if state is None else state.team


_collective = counting_refusals(_team_of)


def create_window(Team team, array):
    return create.create_window(team, array, array, None, window_of)


def allocate_window(Team team, shape, dtype, bint shared):
    return create.allocate_window(team, shape, dtype, shared, None, window_of)


def create_dynamic_window(Team team):
    return create.create_dynamic_window(team, window_of)


def window_of(WindowState state):
    cdef Window window = Window.__new__(Window)
    window.state = state
    return window


cdef inline WindowState state_of(Window window):
    if window.state is None:
        raise ClosedError("this window has been freed")
    if window.state.rma.engine.leaving:
        require_open(window.state.memory.worker)
    return window.state


cdef inline int target_rank(WindowState state, rank, str call) except -1:
    return rank_argument(rank, state.rma.size, call, "rank")


@cython.final
cdef class LockGuard:
    """The context manager that ``lock`` returns. The end of its ``with`` block unlocks."""

    cdef Window window
    cdef object rank  # None for all

    def __enter__(self):
        return self.window

    def __exit__(self, kind, *_):
        cdef WindowState state
        if kind is not None and issubclass(kind, (TimeoutError, KeyboardInterrupt)):
            state = state_of(self.window)
            sync.release_all_without_waiting(
                state, range(state.team.size) if self.rank is None else [self.rank])
        elif self.rank is None:
            self.window.unlock_all()
        else:
            self.window.unlock(self.rank)


cdef LockGuard lock_guard(Window window, rank):
    cdef LockGuard guard = LockGuard.__new__(LockGuard)
    guard.window = window
    guard.rank = rank
    return guard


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
        place = f"rank {self.state.team.rank} of {self.state.team.size}"
        return f"<ucomm.Window, {self.state.flavor}, {place}>"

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
        return <size_t>self.state.own.view.data if self.nbytes else 0

    @property
    def size(self):
        """The number of this rank's items."""
        return self.nbytes // max(self.itemsize, 1)

    @property
    def itemsize(self):
        """The size of one item, in bytes."""
        return state_of(self).infos[self.state.team.rank].dtype.itemsize

    @property
    def nbytes(self):
        """The size of this rank's memory, in bytes."""
        return state_of(self).infos[self.state.team.rank].nbytes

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
        return bool(state_of(self).memory.rma.direct)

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
        if not state.dynamic:
            raise ValueError("attach needs a window from dynamic_window()")
        return create.attach(state, array, array)

    def detach(self, array):
        """Stop exposing an array. Later accesses to it raise at their origin."""
        create.detach(state_of(self), array)

    def free(self, *, timeout=None):
        """Complete this rank's accesses, and end the window once every rank has called this."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = self.state
        if state is not None:
            sync.end_accesses(state_of(self), deadline)
            self.state = None
            state.start_freeing().run(deadline)

    # Accesses

    def put(self, x, rank, offset=0, *, timeout=None):
        """Write ``x`` to a rank's window. It has arrived after a flush, or when the epoch ends."""
        window_ops.put(state_of(self), x, rank, offset, deadline_of(timeout))

    def iput(self, x, rank, offset=0):
        """Start ``put``, and return its Request."""
        return window_ops.put(state_of(self), x, rank, offset, NONBLOCKING)

    def get(self, out, rank, offset=0, *, timeout=None):
        """Fill ``out`` from a rank's window, and return it."""
        return window_ops.get(state_of(self), out, rank, offset, deadline_of(timeout))

    def iget(self, out, rank, offset=0):
        """Start ``get``, and return its Request."""
        return window_ops.get(state_of(self), out, rank, offset, NONBLOCKING)

    def accumulate(self, x, rank, offset=0, op="sum", *, timeout=None):
        """Combine ``x`` into a rank's window, each item atomically. It arrives as a put does.

        ``op`` is one of the reductions' but ``mean``, or ``replace`` or ``no_op``.
        """
        window_ops.accumulate(state_of(self), x, rank, offset, op, deadline_of(timeout))

    def iaccumulate(self, x, rank, offset=0, op="sum"):
        """Start ``accumulate``, and return its Request."""
        return window_ops.accumulate(state_of(self), x, rank, offset, op, NONBLOCKING)

    def get_accumulate(self, x, rank, offset=0, op="sum", *, out=None, timeout=None):
        """Like ``accumulate``, but return the items that were there before."""
        return window_ops.get_accumulate(
            state_of(self), x, rank, offset, op, out, deadline_of(timeout))

    def iget_accumulate(self, x, rank, offset=0, op="sum", *, out=None):
        """Start ``get_accumulate``, and return its Request."""
        return window_ops.get_accumulate(state_of(self), x, rank, offset, op, out, NONBLOCKING)

    def fetch_and_op(self, value, rank, offset=0, op="sum", *, timeout=None):
        """Combine a number into one item atomically, and return the old one as a NumPy scalar."""
        return window_ops.fetch_and_op(
            state_of(self), value, rank, offset, op, deadline_of(timeout))

    def ifetch_and_op(self, value, rank, offset=0, op="sum"):
        """Start ``fetch_and_op``, and return its Request."""
        return window_ops.fetch_and_op(state_of(self), value, rank, offset, op, NONBLOCKING)

    def compare_and_swap(self, expected, value, rank, offset=0, *, timeout=None):
        """Write ``value`` to one item if that is ``expected``, and return what it was."""
        return window_ops.compare_and_swap(
            state_of(self), expected, value, rank, offset, deadline_of(timeout))

    def icompare_and_swap(self, expected, value, rank, offset=0):
        """Start ``compare_and_swap``, and return its Request."""
        return window_ops.compare_and_swap(
            state_of(self), expected, value, rank, offset, NONBLOCKING)

    # Epochs

    def flush(self, rank=None, *, timeout=None):
        """Wait until this rank's accesses to one rank, or to all, are complete there."""
        cdef WindowState state = state_of(self)
        cdef int number = -1 if rank is None else target_rank(state, rank, "flush")
        sync.flush(state, "flush", number, deadline_of(timeout))

    @_collective
    def fence(self, *, bint last=False, timeout=None):
        """Complete all ranks' accesses, and open an epoch unless this is the ``last`` fence.

        Every rank must call this.
        """
        sync.fence(state_of(self), last, deadline_of(timeout))

    def lock(self, rank, *, bint shared=False, timeout=None):
        """Wait for the lock on a rank's window, until ``unlock`` or the end of a ``with`` block.

        A ``shared`` lock keeps out only those who want an exclusive one.
        """
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        cdef int number = target_rank(state, rank, "lock")
        sync.acquire(state, number, SHARED if shared else EXCLUSIVE, deadline)
        return lock_guard(self, number)

    def unlock(self, rank, *, timeout=None):
        """Complete the accesses to a rank, and give up the lock on it."""
        cdef double deadline = deadline_of(timeout)
        cdef WindowState state = state_of(self)
        sync.release(state, target_rank(state, rank, "unlock"), deadline)

    def lock_all(self, *, timeout=None):
        """Take a shared lock on every rank, until ``unlock_all`` or the end of a ``with`` block."""
        sync.lock_all(state_of(self), deadline_of(timeout))
        return lock_guard(self, None)

    def unlock_all(self, *, timeout=None):
        """Complete all accesses, and give up every lock that this rank holds."""
        sync.unlock_all(state_of(self), deadline_of(timeout))

    def post(self, ranks):
        """Let these ranks, a Group or a list, ``start`` an epoch on this one, until ``wait``."""
        sync.post(state_of(self), ranks)

    def start(self, ranks, *, timeout=None):
        """Open an epoch on these ranks, once each has called ``post``, until ``complete``."""
        sync.start(state_of(self), ranks, deadline_of(timeout))

    def complete(self, *, timeout=None):
        """Complete the accesses since ``start``, and end that epoch."""
        sync.complete(state_of(self), deadline_of(timeout))

    def wait(self, *, timeout=None):
        """Wait until the ranks that ``post`` named have each called ``complete``."""
        sync.wait(state_of(self), timeout)
