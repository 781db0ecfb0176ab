"""The state of an MPI.Win, and the calls that create it, free it and attach memory to it."""

cimport cython

from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective
from ucomm.core.buffers.buffer cimport Buffer, as_buffer
from ucomm.core.transport.engine cimport is_pending
from ucomm.core.worker.request cimport NEVER, Request
from ucomm.core.worker.worker cimport require_open
from ucomm.MPI._base.comm_state cimport CommState
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.buffer cimport buffer, exporter_of
from ucomm.runtime.rma cimport create, sync
from ucomm.runtime.rma.window cimport WindowState
from ucomm.runtime.team_calls cimport group_of

import functools
import mmap
from contextlib import suppress

import numpy as np

from ucomm.core.arrays.subclasses import plain_view
from ucomm.errors import Error
from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._base.info import alignment_of
from ucomm.MPI._datatype.buffer import DeviceBytes


def new_state(CommState comm, str call, str flavor, memory, disp_unit, dict hints):
    """Return the state of a new window. ``memory`` is a buffer, or the size to allocate."""
    cdef Collective creation
    require_open(comm.team.worker)
    wrap = functools.partial(WinState, call, memory if flavor == "create" else None, hints)
    if flavor == "create":
        creation = create.create_window(
            comm.team, as_array(memory), exporter_of(memory), disp_unit, wrap)
    elif flavor == "dynamic":
        creation = create.create_dynamic_window(comm.team, wrap)
    else:
        creation = create.allocate_window(
            comm.team, memory, np.uint8, flavor == "shared", disp_unit, wrap,
            min(alignment_of(hints), mmap.PAGESIZE))
    return start(creation).run(NEVER)


cpdef WinState live_state(Handle win, str call):
    """Return a window's state, or raise if it is null or freed, or if this rank has finalized."""
    cdef WinState state = win._live(call)
    if state.inner.freeing is not None:
        raise failure(constants.ERR_WIN, f"{call}: the window has been freed")
    require_open(state.inner.memory.worker)
    return state


@cython.final
cdef class WinState:
    """What the handles of one window share. ``inner`` is the part that both APIs have."""

    def __cinit__(self, str call, buffer memory, dict hints, WindowState inner not None):
        cdef int rank
        self.units = [spec.disp_unit for spec in inner.infos]
        if not 0 < min(self.units) <= max(self.units) < 2**31:
            raise failure(constants.ERR_DISP, f"{call}: the ranks' disp_units are {self.units}")
        for rank, unit in enumerate(self.units):
            inner.rma.targets[rank].disp_unit = unit
        if memory is None:
            memory = buffer() if inner.dynamic else buffer(inner.own.source)
        self.inner, self.memory, self.hints = inner, memory, hints
        self.rma, self.rank = inner.rma, inner.rma.rank
        self.attributes, self.unanswered, self.name = {}, [], ""

    @property
    def group(self):
        return group_of(self.inner.team)

    @property
    def sizes(self):
        return [info.nbytes for info in self.inner.infos]

    def attach(self, buffer memory not None):
        if memory.view.len:
            create.attach(self.inner, as_array(memory), exporter_of(memory))

    def detach(self, buffer memory not None):
        if memory.view.len:
            create.detach(self.inner, as_array(memory))

    def free(self):
        """Complete this rank's accesses, and wait until every rank has done the same."""
        if self.inner.freeing is None:
            require_open(self.inner.memory.worker)
            sync.end_accesses(self.inner, NEVER)
            self.inner.start_freeing().run(NEVER)

    def view_of(self, int rank):
        """Return a rank's memory; None if this one has not mapped it."""
        if rank == self.rank:
            return self.memory[:]
        view = None if self.inner.views is None else self.inner.views[rank]
        return None if view is None else buffer(view)

    cpdef int refuse_rank(self, rank, str call) except -1:
        raise failure(
            constants.ERR_RANK, f"{call}: a window of {len(self.units)} ranks has no rank {rank}")

    cdef int remember(self, Request access) except -1:
        self.unanswered.append(access)
        if len(self.unanswered) > self.next_pruning:
            prune(self)
        return 0

    cpdef int raise_failures(self) except -1:
        """Raise the first error among the accesses that have finished."""
        cdef Request access
        if not self.unanswered:
            return 0
        accesses, self.unanswered = self.unanswered, []
        finished = []
        for access in accesses:
            (self.unanswered if is_pending(access.operation) else finished).append(access)
        for access in finished:
            access.outcome()
        return 0


cdef int prune(WinState state) except -1:
    """Drop the accesses that have succeeded, so a long epoch keeps only the buffers in use."""
    cdef Request access
    accesses, state.unanswered = state.unanswered, []
    for access in accesses:
        if not is_pending(access.operation):
            with suppress(Error):
                access.outcome()
                continue
        state.unanswered.append(access)
    state.next_pruning = 2 * len(state.unanswered) + 64
    return 0


cdef object as_array(buffer memory):
    """Return the same bytes as an array that can be exposed; None if there are none."""
    if memory.view.len == 0:
        return None
    if not memory.on_device:
        return np.frombuffer(memory, np.uint8)
    cdef Buffer whole = as_buffer(plain_view(memory.obj))
    if (whole is not None and whole.view.layout == NULL and whole.view.data == memory.view.buf
            and whole.view.descriptor.nbytes == memory.view.len):
        return memory.obj  # so that a fence waits for the stream that its library uses then
    return DeviceBytes(memory.address, memory.nbytes, 1, memory)
