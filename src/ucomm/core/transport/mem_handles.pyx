"""UCX's registrations of the pool's device blocks. Callers hold the engine's lock.

Those blocks are the only device memory that UCX is given. Without a handle it would detect and
export the memory anew for each message, and a peer's UCX never unmaps what it has once mapped.
"""

from libc.stdlib cimport free, malloc

from ucomm.core.datatype.view cimport ScratchBlock
from ucomm.core.transport.engine cimport Engine
from ucomm.core.ucx cimport ucp
from ucomm.core.ucx.cuda_calls cimport enter_ucx_cuda, leave_ucx_cuda
from ucomm.core.ucx.ucp cimport ucp_mem_h


# The registration of one block, in the engine's list.
cdef struct BlockHandle:
    BlockHandle* next
    const ScratchBlock* block
    ucp_mem_h memory


cdef ucp_mem_h handle_of(Engine* engine, const ScratchBlock* block) noexcept nogil:
    """Return the UCX memory handle of a pool block, which is registered on first use; or NULL."""
    cdef BlockHandle* handle = <BlockHandle*>engine.block_handles
    cdef ucp.ucp_mem_map_params_t params
    while handle != NULL:
        if handle.block == block:
            return handle.memory
        handle = handle.next
    handle = <BlockHandle*>malloc(sizeof(BlockHandle))
    if handle == NULL:
        return NULL
    params.field_mask = (
        ucp.UCP_MEM_MAP_PARAM_FIELD_ADDRESS | ucp.UCP_MEM_MAP_PARAM_FIELD_LENGTH
        | ucp.UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
    params.address = block.memory
    params.length = block.size
    params.memory_type = ucp.UCS_MEMORY_TYPE_CUDA
    cdef int mode = enter_ucx_cuda()
    cdef ucp.ucs_status_t status = ucp.ucp_mem_map(engine.context, &params, &handle.memory)
    leave_ucx_cuda(mode)
    if status != ucp.UCS_OK:
        free(handle)
        return NULL
    handle.block = block
    handle.next = <BlockHandle*>engine.block_handles
    engine.block_handles = handle
    return handle.memory


cdef void release_handles(Engine* engine) noexcept nogil:
    """Deregister all blocks. The worker must be destroyed first, as its requests use them."""
    cdef BlockHandle* handle
    while engine.block_handles != NULL:
        handle = <BlockHandle*>engine.block_handles
        engine.block_handles = handle.next
        ucp.ucp_mem_unmap(engine.context, handle.memory)
        free(handle)
