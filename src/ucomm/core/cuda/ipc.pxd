cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.cuda.device_ops cimport Strided
from ucomm.core.cuda.driver cimport Device, IpcHandle
from ucomm.core.datatype.view cimport BufferView, DeviceAllocation, MemInfo


# An array in an offer, or a byte range of one.
cdef struct IpcView:
    Strided strided
    int64_t nbytes
    int allocation  # index into the offer's exports; negative if no mapping is needed
    int peer  # this field and the next two are the caller's to fill and read
    int position
    bint is_output

# An allocation, with the handle by which another process can map it.
cdef struct IpcExport:
    DeviceAllocation allocation
    IpcHandle handle


@cython.final
cdef class IpcOffer:
    cdef Device device
    cdef bint is_local  # the receiver is in this process
    cdef IpcView* views
    cdef int count  # of views
    cdef int capacity
    cdef dict indices  # indices into `exports`, by buffer id
    cdef list exports  # encoded IpcExport structs, on the sender
    cdef list mappings  # one for each export, on the receiver

    cdef bint can_offer(self, const BufferView* view) except -1
    cdef IpcView* add(self, const BufferView* view) except NULL
    cdef IpcView* add_run(self, MemInfo* mem_info, char* data, int64_t nbytes) except NULL
    cdef bytes encode(self)
    cdef int release(self) except -1


cdef IpcOffer new_offer(Device device, bint is_local)
cdef IpcOffer open_offer(Device device, uint64_t process, const char* encoded)
