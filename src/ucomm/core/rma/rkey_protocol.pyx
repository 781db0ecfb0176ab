"""The active messages behind MemoryHandle and RemoteKey.

The origin splits a put or get into chunks, with a bounded amount unanswered, and the owner's engine
checks and answers each. UCX's own put is not used, because its software emulation writes to any
address that it is sent. The owner answers on UCX's reply endpoint, so it keeps no state per origin.
Callers hold the engine's lock.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ucomm.core.sys.list cimport (
    Entry, Key, Link, add_entry, detach, find_entry, insert_before, is_empty, make_empty,
    remove_entry)
from ucomm.core.transport.endpoint cimport (
    set_unchecked_handler, start_catching_log, stop_catching_log)
from ucomm.core.transport.endpoint_params cimport create_endpoint
from ucomm.core.transport.engine cimport (
    DONE, MISFIT, PEER_FAILED, Activity, Engine, Mapping, complete)
from ucomm.core.ucx cimport ucp


cdef extern from "<ucp/api/ucp.h>" nogil:
    enum:
        UCP_AM_SEND_FLAG_REPLY
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP
    ctypedef struct ReplyParam "ucp_am_recv_param_t":
        ucp.ucp_ep_h reply_ep

cdef enum:  # active message ids, distinct from those in ``transport.protocol``
    ACCESS = 30
    ANSWER = 31

cdef enum:  # the `source` of a key in the engine's table of control handlers
    A_HANDLE = -2
    A_ROUTE = -3

cdef enum:
    CHUNK_BYTES = 32768  # with its header, it fits a segment of shared memory
    CHUNK_COST = 512  # counted for each chunk, beside its data
    MOST_OWED = 1048576  # the most unanswered cost on one endpoint


cdef void on_sent(void* request, ucp.ucs_status_t _status, void* copy) noexcept nogil:
    free(copy)
    ucp.ucp_request_free(request)


cdef bint send_chunk(
        ucp.ucp_ep_h endpoint, unsigned kind, const Chunk* chunk, const char* data,
        size_t length) noexcept nogil:
    """Send a chunk or its answer; False on failure.

    UCX gets a copy of the data, since it can hold sends to a dead peer for longer than their arrays
    live.
    """
    cdef ucp.ucp_request_param_t param
    cdef Chunk* copy = <Chunk*>malloc(sizeof(Chunk) + length)
    if copy == NULL:
        return False
    copy[0] = chunk[0]
    if length:
        memcpy(copy + 1, data, length)
    param.op_attr_mask = (
        ucp.UCP_OP_ATTR_FIELD_CALLBACK | ucp.UCP_OP_ATTR_FIELD_USER_DATA
        | ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE | ucp.UCP_OP_ATTR_FIELD_FLAGS)
    param.memory_type = ucp.UCS_MEMORY_TYPE_HOST
    param.flags = ucp.UCP_AM_SEND_FLAG_EAGER
    if kind == ACCESS:
        param.flags |= UCP_AM_SEND_FLAG_REPLY
    param.cb.send = on_sent
    param.user_data = copy
    cdef void* request = ucp.ucp_am_send_nbx(
        endpoint, kind, copy, sizeof(Chunk), copy + 1, length, &param)
    if request == NULL or ucp.UCS_PTR_IS_ERR(request):
        free(copy)
    return not ucp.UCS_PTR_IS_ERR(request)


cdef inline bint read_chunk(
        Chunk* chunk, const void* header, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Copy out a message's header, and return whether it is well-formed."""
    if length != sizeof(Chunk) or param.recv_attr & ucp.UCP_AM_RECV_ATTR_FLAG_RNDV:
        return False
    memcpy(chunk, header, sizeof(Chunk))
    return 0 <= chunk.length <= CHUNK_BYTES


cdef inline void* listener_at(Engine* engine, Key key) noexcept nogil:
    """Return the handle's memory or the endpoint that is registered under a key, or NULL."""
    cdef Entry* entry = find_entry(&engine.listeners, &key, NULL)
    return NULL if entry == NULL else entry.owner


# The owner's side

cdef void start_serving(Engine* engine, Served* served, HandleId handle) noexcept nogil:
    """Accept puts and gets to this memory under the handle's id."""
    served.entry.key = Key(handle.high, handle.low, A_HANDLE)
    served.entry.owner = served
    add_entry(&engine.listeners, &served.entry)


cdef void revoke(Engine* engine, Served* served) noexcept nogil:
    """Stop serving the memory. Nothing reads or writes it after this."""
    if served.entry.link.next != NULL:
        remove_entry(&engine.listeners, &served.entry)


cdef ucp.ucs_status_t on_access(
        void* engine, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Carry out a chunk of a put or get, if its handle and range are valid, and answer it."""
    cdef Chunk chunk
    if not (read_chunk(&chunk, header, header_length, param)
            and param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP):
        return ucp.UCS_OK
    cdef ucp.ucp_ep_h origin = (<const ReplyParam*>param).reply_ep
    cdef Served* served = <Served*>listener_at(
        <Engine*>engine, Key(chunk.handle.high, chunk.handle.low, A_HANDLE))
    chunk.refused = (
        served == NULL or not 0 <= chunk.start <= served.nbytes - chunk.length
        or <int64_t>length != (chunk.length if chunk.writes else 0))
    if chunk.refused:
        send_chunk(origin, ANSWER, &chunk, NULL, 0)
    elif chunk.writes:
        memcpy(served.data + chunk.start, data, length)
        send_chunk(origin, ANSWER, &chunk, NULL, 0)
    else:
        send_chunk(origin, ANSWER, &chunk, served.data + chunk.start, chunk.length)
    return ucp.UCS_OK


# The origin's side

cdef inline RemoteAccess* access_at(Link* link) noexcept nogil:
    return <RemoteAccess*>(<char*>link - sizeof((<RemoteAccess*>NULL).operation))


cdef inline void finish(Route* route, RemoteAccess* access, int64_t outcome) noexcept nogil:
    detach(&access.link)
    complete(route.engine, &access.operation, outcome)


cdef inline void keep_advancing(Route* route) noexcept nogil:
    """Register the endpoint's progress hook, unless it is already."""
    if route.activity.link.next == NULL:
        insert_before(&route.engine.activities, &route.activity.link)


cdef RemoteAccess* find_access(Link* queue, int64_t serial) noexcept nogil:
    cdef Link* link = queue.next
    while link != queue and access_at(link).serial != serial:
        link = link.next
    return NULL if link == queue else access_at(link)


cdef ucp.ucs_status_t on_answer(
        void* engine, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    cdef Chunk chunk
    if not read_chunk(&chunk, header, header_length, param):
        return ucp.UCS_OK
    cdef Route* route = <Route*>listener_at(<Engine*>engine, Key(chunk.route, 0, A_ROUTE))
    if route == NULL:
        return ucp.UCS_OK
    route.owed -= chunk.length + CHUNK_COST
    cdef RemoteAccess* access = find_access(&route.unanswered, chunk.serial)
    if access == NULL:
        access = find_access(&route.unsent, chunk.serial)
    if access == NULL:
        return ucp.UCS_OK
    if chunk.refused:
        access.refused = True
    elif not access.writes:
        if <int64_t>length != chunk.length or not (
                access.start <= chunk.start <= access.start + access.nbytes - chunk.length):
            route.broken = True
            return ucp.UCS_OK
        memcpy(access.data + (chunk.start - access.start), data, length)
    access.answered += chunk.length
    if access.answered == access.nbytes:
        finish(route, access, MISFIT if access.refused else DONE)
    return ucp.UCS_OK


cdef void send_next_chunk(Route* route) noexcept nogil:
    cdef RemoteAccess* access = access_at(route.unsent.next)
    cdef int64_t length = min(access.nbytes - access.sent, <int64_t>CHUNK_BYTES)
    cdef const char* data = access.data + access.sent
    cdef Chunk chunk = Chunk(
        access.handle, access.serial, access.start + access.sent, length, route.entry.key.context,
        access.writes, False)
    access.sent += length
    route.owed += length + CHUNK_COST
    if access.sent == access.nbytes:
        detach(&access.link)
        insert_before(&route.unanswered, &access.link)
    if not send_chunk(route.endpoint, ACCESS, &chunk, data, length if chunk.writes else 0):
        route.broken = True


cdef bint advance_route(Activity* activity) noexcept nogil:
    """Progress hook: send chunks as far as the limit allows, and close a broken endpoint."""
    cdef Route* route = <Route*>activity
    cdef bint moved = False
    while not (route.broken or is_empty(&route.unsent)) and route.owed < MOST_OWED:
        send_next_chunk(route)
        moved = True
    if route.broken:
        close_route(route)
    elif is_empty(&route.unsent) and is_empty(&route.unanswered):
        detach(&activity.link)
    else:
        return moved
    return True


cdef void start_access(Route* route, RemoteAccess* access) noexcept nogil:
    if route.endpoint == NULL:
        complete(route.engine, &access.operation, PEER_FAILED)
        return
    route.serials += 1
    access.serial = route.serials
    insert_before(&route.unsent, &access.link)
    keep_advancing(route)
    advance_route(&route.activity)


cdef void on_route_error(void* route, ucp.ucp_ep_h _ep, ucp.ucs_status_t _status) noexcept nogil:
    (<Route*>route).broken = True
    keep_advancing(<Route*>route)


cdef void release_route(Mapping* mapping) noexcept nogil:
    close_route(<Route*>(<char*>mapping - sizeof(Activity)))


cdef bint open_route(
        Engine* engine, Route* route, uint64_t number, const void* address) noexcept nogil:
    """Connect to a worker; False if UCX cannot. Answers find the endpoint by its ``number``."""
    route.engine = engine
    route.activity.advance = advance_route
    make_empty(&route.unsent)
    make_empty(&route.unanswered)
    start_catching_log()
    route.broken = not create_endpoint(
        engine.worker, address, &route.endpoint, on_route_error, route)
    stop_catching_log()
    if route.broken:
        return False
    route.mapping.release = release_route
    insert_before(&engine.mappings, &route.mapping.link)
    route.entry.key = Key(number, 0, A_ROUTE)
    route.entry.owner = route
    add_entry(&engine.listeners, &route.entry)
    return True


cdef void close_route(Route* route) noexcept nogil:
    """Close the endpoint at once, and fail its puts and gets."""
    cdef ucp.ucp_request_param_t param
    if route.endpoint == NULL:
        return
    param.op_attr_mask = ucp.UCP_OP_ATTR_FIELD_FLAGS
    param.flags = ucp.UCP_EP_CLOSE_FLAG_FORCE
    cdef void* request = ucp.ucp_ep_close_nbx(route.endpoint, &param)
    if request != NULL and not ucp.UCS_PTR_IS_ERR(request):
        ucp.ucp_request_free(request)
    route.endpoint = NULL
    route.broken = True
    detach(&route.mapping.link)
    remove_entry(&route.engine.listeners, &route.entry)
    if route.activity.link.next != NULL:
        detach(&route.activity.link)
    while not is_empty(&route.unanswered):
        finish(route, access_at(route.unanswered.next), PEER_FAILED)
    while not is_empty(&route.unsent):
        finish(route, access_at(route.unsent.next), PEER_FAILED)


cdef int install_access_handlers(Engine* engine) except -1:
    """Set the handlers. They need no password, as handle ids and endpoint numbers are random."""
    set_unchecked_handler(engine, ACCESS, on_access, engine)
    return set_unchecked_handler(engine, ANSWER, on_answer, engine)
