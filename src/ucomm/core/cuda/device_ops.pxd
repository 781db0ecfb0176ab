from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Gpu
from ucomm.core.datatype.view cimport Backend, Part, Residence


cdef void fill_device_ops(Backend* backend) noexcept
cdef bint wait_until_ready(Residence* residence) noexcept nogil
cdef void drop_events(Residence* residence) noexcept nogil
cdef bint enqueue_copy(
    Gpu* gpu, void* stream, char* packed, bint on_host, const Part* part, int64_t offset,
    int64_t nbytes, bint packs) noexcept nogil
