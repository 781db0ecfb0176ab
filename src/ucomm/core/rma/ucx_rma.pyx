"""Registers host memory with UCX, and puts and gets contiguous data by UCX's RMA.

Callers of the functions hold the engine's lock.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ucomm.core.sys.list cimport detach, insert_before
from ucomm.core.transport.engine cimport (
    DONE, PEER_FAILED, Engine, Mapping, complete, is_pending, lock, unlock)
from ucomm.core.transport.ucx_endpoint cimport check, start_catching_log, stop_catching_log
from ucomm.core.ucx cimport ucp
from ucomm.core.ucx.cuda_contexts cimport HiddenContexts, hide_cuda_contexts, restore_cuda_contexts
from ucomm.core.ucx.ucp cimport ucp_ep_h
from ucomm.core.worker.worker cimport Worker, require_open


cdef struct Registered:
    Mapping mapping
    Engine* engine
    ucp.ucp_mem_h memory


cdef void unregister(Mapping* mapping) noexcept nogil:
    ucp.ucp_mem_unmap((<Registered*>mapping).engine.context, (<Registered*>mapping).memory)
    detach(&mapping.link)


@cython.final
cdef class Registration:
    """A registration of memory with UCX. The memory must outlive it.

    A peer needs the remote key in ``packed``, which is empty if the worker has no RMA.
    """

    cdef Registered state
    cdef Worker worker
    cdef readonly bytes packed

    def __init__(self, Worker worker, size_t address, size_t nbytes):
        cdef Engine* engine = worker.engine
        cdef ucp.ucp_mem_map_params_t params
        cdef ucp.ucs_status_t status = ucp.UCS_OK
        cdef void* key = NULL
        cdef size_t length = 0
        cdef HiddenContexts hidden
        params.field_mask = ucp.UCP_MEM_MAP_PARAM_FIELD_ADDRESS | ucp.UCP_MEM_MAP_PARAM_FIELD_LENGTH
        params.address = <void*>address
        params.length = nbytes
        self.worker = worker
        self.state.engine = engine
        self.state.mapping.release = unregister
        with nogil:
            hide_cuda_contexts(&hidden)
            lock(engine)
            start_catching_log()
            if not engine.leaving:
                status = ucp.ucp_mem_map(engine.context, &params, &self.state.memory)
                if status == ucp.UCS_OK:
                    insert_before(&engine.mappings, &self.state.mapping.link)
                    status = ucp.ucp_rkey_pack(engine.context, self.state.memory, &key, &length)
            stop_catching_log()
            unlock(engine)
            restore_cuda_contexts(&hidden)
        check(status, f"register {nbytes} bytes")
        if key == NULL:
            require_open(worker)
        try:
            start = (<char*>&params.address)[:sizeof(uint64_t)]
            self.packed = start + (<char*>key)[:length] if worker.has_rma else b""
        finally:
            ucp.ucp_rkey_buffer_release(key)

    def __dealloc__(self):
        if self.state.engine != NULL and not self.state.engine.inherited:
            lock(self.state.engine)
            if self.state.mapping.link.next != NULL:
                unregister(&self.state.mapping)
            unlock(self.state.engine)


cdef bint open_remote(
        Engine* engine, RemoteMemory* remote, ucp_ep_h endpoint, const char* packed) noexcept nogil:
    """Unpack a peer's address and remote key from ``Registration.packed``. False if UCX cannot."""
    memcpy(&remote.address, packed, sizeof(uint64_t))
    start_catching_log()
    if ucp.ucp_ep_rkey_unpack(endpoint, packed + sizeof(uint64_t), &remote.key) == ucp.UCS_OK:
        remote.mapping.release = close_remote
        insert_before(&engine.mappings, &remote.mapping.link)
    else:
        remote.key = NULL
    stop_catching_log()
    return remote.key != NULL


cdef void close_remote(Mapping* mapping) noexcept nogil:
    cdef RemoteMemory* remote = <RemoteMemory*>mapping
    if remote.key != NULL:
        ucp.ucp_rkey_destroy(remote.key)
        remote.key = NULL
        detach(&mapping.link)


cdef void end_request(Rma* rma, bint failed) noexcept nogil:
    rma.failed |= failed
    rma.requests -= 1
    if rma.requests == 0 and rma.orphaned:
        free(rma)
    elif rma.requests == 0:
        complete(rma.engine, &rma.operation, PEER_FAILED if rma.failed else DONE)


cdef void on_done(void* handle, ucp.ucs_status_t status, void* rma) noexcept nogil:
    end_request(<Rma*>rma, status != ucp.UCS_OK)
    ucp.ucp_request_free(handle)


cdef inline void count_request(Rma* rma, void* handle) noexcept nogil:
    rma.failed |= ucp.UCS_PTR_IS_ERR(handle)
    rma.requests += handle != NULL and not ucp.UCS_PTR_IS_ERR(handle)


cdef Rma* start_rma(
        Engine* engine, ucp_ep_h endpoint, const RemoteMemory* remote, int64_t offset, char* data,
        int64_t nbytes, bint writes) noexcept nogil:
    """Start a put or a get, which finishes when the data has arrived. NULL if out of memory."""
    cdef ucp.ucp_request_param_t param
    cdef Rma* rma = <Rma*>calloc(1, sizeof(Rma))
    if rma == NULL:
        return NULL
    rma.engine = engine
    rma.requests = 1  # so that it cannot finish before the flush has started
    param.op_attr_mask = (
        ucp.UCP_OP_ATTR_FIELD_CALLBACK | ucp.UCP_OP_ATTR_FIELD_USER_DATA
        | ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE)
    param.memory_type = ucp.UCS_MEMORY_TYPE_HOST
    param.cb.send = on_done
    param.user_data = rma
    if writes:
        count_request(rma, ucp.ucp_put_nbx(
            endpoint, data, nbytes, remote.address + offset, remote.key, &param))
        count_request(rma, ucp.ucp_ep_flush_nbx(endpoint, &param))
    else:
        count_request(rma, ucp.ucp_get_nbx(
            endpoint, data, nbytes, remote.address + offset, remote.key, &param))
    end_request(rma, False)
    return rma


cdef void release_rma(Rma* rma) noexcept nogil:
    """Free an operation. A pending one must be to a dead peer, as UCX still points at its data."""
    if is_pending(&rma.operation):
        rma.orphaned = True
    else:
        free(rma)
