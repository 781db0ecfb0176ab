"""Tells the engine which GPU and process a device array is in, so that peers can compare theirs."""

from libc.stdint cimport uint64_t
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from ucomm.core.cuda.driver cimport Gpu
from ucomm.core.cuda.flags cimport this_process
from ucomm.core.datatype.view cimport Residence
from ucomm.core.p2p cimport matching
from ucomm.core.sys.system cimport mix
from ucomm.core.transport.protocol cimport Origin

cdef enum:
    API_VERSION = 12000  # from which on the MIG instances of one GPU have different UUIDs
    MAX_DEVICES = 64

cdef uint64_t process = this_process()
cdef uint64_t[MAX_DEVICES] hashes  # of the UUIDs, by ordinal


cdef uint64_t hash_of_uuid(int ordinal) noexcept nogil:
    """Return a nonzero hash of a device's UUID; 0 if the driver does not tell it."""
    cdef int (*look_up)(const char*, void** function, int, uint64_t, int*) noexcept nogil
    cdef int (*get_uuid)(uint64_t* uuid, int device) noexcept nogil
    cdef uint64_t[2] uuid
    (<void**>&look_up)[0] = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2")
    if (look_up == NULL or look_up("cuDeviceGetUuid", <void**>&get_uuid, API_VERSION, 0, NULL) != 0
            or get_uuid == NULL or get_uuid(uuid, ordinal) != 0):
        return 0
    return mix(mix(0, uuid[0]), uuid[1]) | 1


cdef void locate_origin(Origin* origin, const Residence* residence) noexcept nogil:
    """Fill in which GPU and process hold an array, for a peer to compare with its own."""
    cdef int ordinal = (<Gpu*>residence.device).ordinal
    if ordinal < MAX_DEVICES:
        hashes[ordinal] = hashes[ordinal] or hash_of_uuid(ordinal)
        origin.gpu, origin.process = hashes[ordinal], process


matching.locate_origin = locate_origin
