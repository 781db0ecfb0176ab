from libc.stdint cimport int32_t, int64_t, uint64_t

from ucomm.core.sys.list cimport Entry, Link
from ucomm.core.transport.engine cimport Activity, Engine, Mapping, Operation
from ucomm.core.ucx.ucp cimport ucp_ep_h


cdef struct HandleId:  # random, so that it is also the right to the memory
    uint64_t high
    int64_t low

cdef struct Served:  # the memory of a handle
    Entry entry  # among the engine's listeners, until it is revoked
    char* data
    int64_t nbytes

cdef struct Chunk:  # the header of a stretch of an access, and of its answer
    HandleId handle
    int64_t serial  # of the access
    int64_t start  # in the handle's memory
    int64_t length
    uint64_t route  # the origin's number for it
    int32_t writes
    int32_t refused  # in an answer

cdef struct RemoteAccess:  # one put or get. It ends with MISFIT if the owner refuses it.
    Operation operation
    Link link
    HandleId handle
    char* data
    int64_t start
    int64_t nbytes
    bint writes
    bint refused
    int64_t serial
    int64_t sent
    int64_t answered

cdef struct Route:  # to the worker of one owner
    Activity activity
    Mapping mapping
    Entry entry  # among the engine's listeners
    Engine* engine
    ucp_ep_h endpoint
    bint broken
    Link unsent
    Link unanswered
    int64_t owed  # the cost of the chunks that the owner has yet to answer
    int64_t serials


cdef int install_access_handlers(Engine* engine) except -1
cdef void start_serving(Engine* engine, Served* served, HandleId handle) noexcept nogil
cdef void revoke(Engine* engine, Served* served) noexcept nogil
cdef bint open_route(
    Engine* engine, Route* route, uint64_t number, const void* address) noexcept nogil
cdef void close_route(Route* route) noexcept nogil
cdef void start_access(Route* route, RemoteAccess* access) noexcept nogil
