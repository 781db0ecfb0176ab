cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.cuda.driver cimport Device, IpcHandle
from ucomm.core.cuda.launches cimport Strided
from ucomm.core.datatype.view cimport DeviceAllocation, Part, Residence


cdef struct View:  # one array, or a stretch of one
    Strided strided
    int64_t nbytes
    int allocation  # its number in the offer; negative if nothing has to be mapped
    int peer  # these three are for whoever makes and reads the offer
    int position
    bint is_output

cdef struct Export:
    DeviceAllocation allocation
    IpcHandle handle


@cython.final
cdef class Offer:
    cdef Device device
    cdef bint is_local  # its reader is in this process
    cdef View* views
    cdef int count
    cdef int capacity
    cdef dict numbers  # of the allocations, by identity
    cdef list exports
    cdef list mappings

    cdef bint can_offer(self, const Part* part) except -1
    cdef View* add(self, const Part* part) except NULL
    cdef View* add_run(self, Residence* residence, char* data, int64_t nbytes) except NULL
    cdef bytes encode(self)
    cdef int release(self) except -1


cdef Offer new_offer(Device device, bint is_local)
cdef Offer open_offer(Device device, uint64_t process, const char* encoded)
