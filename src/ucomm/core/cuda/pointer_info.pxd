cimport cython
from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Device
from ucomm.core.datatype.view cimport DeviceAllocation, DeviceOps, MemInfo


@cython.final
cdef class DeviceBuffer:
    cdef MemInfo mem_info
    cdef Device device
    cdef object kept  # the owner of the memory, which must outlive the work on it
    cdef tuple streams  # handles of the streams that may have work queued on it
    cdef bint is_tensor  # it is PyTorch's
    cdef bint is_stream_ordered  # it comes from cuMemAllocAsync or a memory pool
    cdef bint events_deferred  # a scope lists it, and no events are recorded yet
    cdef tuple latest  # (device, stream) of the last event
    cdef list queued  # (device, stream) of ucomm's own work on it
    cdef tuple model  # of an array that ucomm allocated: what `buffer_of` needs
    cdef object cached_destination  # the cached result of `destination`

    cdef int await_stream(self, Device device, size_t stream) except -1
    cdef size_t own_stream(self) except 0
    cpdef record_events(self)


cdef int describe_allocation(DeviceAllocation* allocation, const char* pointer) except -1
cdef const DeviceOps* device_backend() noexcept
cdef DeviceBuffer locate(exporter, char* low, char* high, tuple streams)
cdef DeviceBuffer join(list buffers, int64_t* nbytes)
