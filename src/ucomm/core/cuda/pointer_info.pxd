cimport cython
from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Device
from ucomm.core.datatype.view cimport Backend, DeviceAllocation, Residence


@cython.final
cdef class Resident:
    cdef Residence residence
    cdef Device device
    cdef object kept  # what must outlive the work on it
    cdef tuple streams
    cdef bint is_tensor
    cdef bint is_stream_ordered  # from one of the driver's memory pools
    cdef bint defers  # no events are recorded for the streams yet, since a scope lists it
    cdef tuple latest  # (device, stream) of the last event
    cdef list queued  # (device, stream) of ucomm's own work on it
    cdef tuple model  # of a new array: what its Buffer is made from
    cdef object landing

    cdef int await_stream(self, Device device, size_t stream) except -1
    cdef size_t own_stream(self) except 0
    cpdef record_events(self)


cdef int describe_allocation(DeviceAllocation* allocation, const char* pointer) except -1
cdef const Backend* device_backend() noexcept
cdef Resident locate(exporter, char* low, char* high, tuple streams)
cdef Resident join(list buffers, int64_t* nbytes)
