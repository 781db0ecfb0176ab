"""The state of an MPI.Win."""

cimport cython

from ucomm.comm.window cimport Window
from ucomm.core.buffers.buffer cimport Buffer, as_buffer
from ucomm.core.rma.state cimport Target
from ucomm.core.transport.engine cimport is_pending
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport require_open
from ucomm.MPI._datatype.buffer cimport buffer

from contextlib import suppress

import numpy as np

from ucomm.core.arrays.subclasses import plain_view
from ucomm.errors import Error
from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._datatype.exporters import DeviceBytes


@cython.final
cdef class WinState:
    def __cinit__(self, Window native not None, buffer memory not None, list units, dict hints):
        self.native, self.inner = native, native.state
        self.memory, self.units, self.hints = memory, units, hints
        self.rank = self.inner.exposure.site.rank
        self.attributes, self.unanswered, self.name = {}, [], ""

    def view_of(self, int rank):
        """A rank's memory; None if this one has not mapped it."""
        if rank == self.rank:
            return self.memory[:]
        view = None if self.inner.views is None else self.inner.views[rank]
        return None if view is None else buffer(view)

    cdef int require_live(self, str call) except -1:
        if self.native.state is None:
            raise failure(constants.ERR_WIN, f"{call}: the window has been freed")
        require_open(self.inner.exposure.worker)
        return 0

    cdef Target* target(self, int rank, str call) except NULL:
        if not 0 <= rank < len(self.units):
            raise failure(
                constants.ERR_RANK,
                f"{call}: a window of {len(self.units)} ranks has no rank {rank}")
        return &self.inner.exposure.site.targets[rank]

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
    """So that a long epoch keeps only the buffers that are in use."""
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


def exposable(buffer memory not None):
    """The same bytes as an array for ucomm's own windows; None if there are none."""
    if memory.view.len == 0:
        return None
    if not memory.on_device:
        return np.frombuffer(memory, np.uint8)
    cdef Buffer whole = as_buffer(plain_view(memory.obj))
    if (whole is not None and whole.part.layout == NULL and whole.part.data == memory.view.buf
            and whole.part.descriptor.nbytes == memory.view.len):
        return memory.obj  # so that a fence waits for the stream that its library uses then
    return DeviceBytes(memory.address, memory.nbytes, 1, memory)
