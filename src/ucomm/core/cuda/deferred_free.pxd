from ucomm.core.cuda.driver cimport Device


cdef int defer_free(Device device, owner) except -1
cdef int free_deferred() except -1
