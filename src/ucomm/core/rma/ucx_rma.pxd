from libc.stdint cimport int64_t, uint64_t

from ucomm.core.transport.engine cimport Completion, Engine, Mapping
from ucomm.core.ucx.ucp cimport ucp_ep_h, ucp_rkey_h


cdef struct RemoteMemory:
    Mapping mapping
    ucp_rkey_h key  # NULL unless it is open
    uint64_t address

cdef struct Rma:  # one put or get of UCX's
    Completion operation
    Engine* engine
    int requests
    bint failed
    bint orphaned


cdef bint open_remote(
    Engine* engine, RemoteMemory* remote, ucp_ep_h endpoint, const char* packed) noexcept nogil
cdef void close_remote(Mapping* remote) noexcept nogil
cdef Rma* start_rma(
    Engine* engine, ucp_ep_h endpoint, const RemoteMemory* remote, int64_t offset, char* data,
    int64_t nbytes, bint writes) noexcept nogil
cdef void release_rma(Rma* rma) noexcept nogil
