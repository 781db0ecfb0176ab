cimport cython

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.rma.state cimport RmaState
from ucomm.core.rma.window cimport WinMemory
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
