from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Gpu
from ucomm.core.datatype.view cimport BufferView, DeviceOps, MemInfo


cdef void fill_device_ops(DeviceOps* backend) noexcept
cdef bint wait_until_ready(MemInfo* mem_info) noexcept nogil
cdef int enqueue_event_waits(const MemInfo* mem_info, void* stream) except -1
cdef void drop_events(MemInfo* mem_info) noexcept nogil
cdef bint enqueue_copy(Gpu* gpu, void* stream, char* packed, bint on_host, const BufferView* view,
                       int64_t offset, int64_t nbytes, bint packs) noexcept nogil
