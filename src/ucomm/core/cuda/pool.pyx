"""A pool of scratch blocks for each device, in device memory or pinned host memory.

Blocks are never freed, because cuMemFree waits for the whole device. The pool is bounded, and a
caller that gets no block takes a slower route instead of waiting.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from ucomm.core.cuda.driver cimport (
    NON_BLOCKING, NOT_READY, PORTABLE_AND_MAPPED, Gpu, cuda, enter_context, leave_context,
    pthread_mutex_lock, pthread_mutex_unlock, record_failure, succeeds)
from ucomm.core.datatype.view cimport MemInfo, ScratchBlock
from ucomm.core.ucx.cuda_calls cimport watch_ucx_cuda

cdef enum:
    MIN_BLOCK_BYTES = 262144  # all sizes are powers of two
    MAX_ON_DEVICE = 536870912
    MAX_PINNED = 134217728

watch_ucx_cuda(record_failure)


cdef ScratchBlock* reuse(Gpu* gpu, int64_t least, int64_t most, bint pinned) noexcept nogil:
    """Take the smallest free block of ``least`` to ``most`` bytes; NULL if there is none."""
    cdef ScratchBlock** place = &gpu.free_blocks
    cdef ScratchBlock** best = NULL
    while place[0] != NULL:
        if place[0].pinned == pinned and least <= place[0].size <= most:
            best = place
            most = place[0].size - 1
        place = &place[0].next
    if best == NULL:
        return NULL
    cdef ScratchBlock* block = best[0]
    best[0] = block.next
    return block


cdef ScratchBlock* create(Gpu* gpu, int64_t size, bint pinned) noexcept nogil:
    """Allocate a block and its stream; NULL if that fails or would exceed the pool's limit."""
    cdef ScratchBlock* block = NULL
    if gpu.pooled[pinned] + size > (MAX_PINNED if pinned else MAX_ON_DEVICE) or not enter_context(
            gpu):
        return NULL
    block = <ScratchBlock*>calloc(1, sizeof(ScratchBlock))
    if block != NULL and cuda.create_stream(&block.stream, NON_BLOCKING) == 0:
        if (cuda.allocate_pinned(&block.memory, size, PORTABLE_AND_MAPPED) if pinned
                else cuda.allocate(&block.memory, size)) == 0:
            block.size = size
            block.pinned = pinned
            gpu.pooled[pinned] += size
        else:
            succeeds(cuda.destroy_stream(block.stream), "cuStreamDestroy")
    leave_context()
    if block == NULL or block.size == 0:
        free(block)
        return NULL
    return block


cdef ScratchBlock* take_block(MemInfo* home, int64_t nbytes, bint pinned) noexcept nogil:
    """Take a block of at least ``nbytes`` for the device of ``home``; NULL if none can be had."""
    cdef Gpu* gpu = <Gpu*>home.device
    cdef int64_t size = MIN_BLOCK_BYTES
    while size < nbytes:
        size *= 2
    pthread_mutex_lock(&gpu.pool_lock)
    cdef ScratchBlock* block = reuse(gpu, size, 4 * size, pinned)
    if block == NULL:
        block = create(gpu, size, pinned)
    if block == NULL:
        block = reuse(gpu, size, MAX_ON_DEVICE, pinned)
    pthread_mutex_unlock(&gpu.pool_lock)
    if block != NULL:
        block.mem_info.backend = home.backend
        block.mem_info.device = gpu
        block.mem_info.shareable = block.mem_info.pooled = True
        block.mem_info.failed = False
    return block


cdef bint drain(void* stream) noexcept nogil:
    """Synchronize a stream before the memory that it writes is reused. False if that failed."""
    if succeeds(cuda.sync_stream(stream), "cuStreamSynchronize"):
        return True
    cuda.sync_stream(stream)  # again, or pending work could overwrite the next user's data
    return False


cdef void give_back(ScratchBlock* block) noexcept nogil:
    """Return a block to the pool, after waiting for any work left by a failed operation."""
    cdef Gpu* gpu = <Gpu*>block.mem_info.device
    if block.lost:
        return
    if enter_context(gpu):
        drain(block.stream)
        leave_context()
    pthread_mutex_lock(&gpu.pool_lock)
    block.next = gpu.free_blocks
    gpu.free_blocks = block
    pthread_mutex_unlock(&gpu.pool_lock)


cdef bint is_idle(ScratchBlock* block) noexcept nogil:
    """Whether the block's stream has finished its work. Also True if it has failed."""
    cdef int status = 0
    if enter_context(<Gpu*>block.mem_info.device):
        status = cuda.query_stream(block.stream)
        block.mem_info.failed |= not (status == NOT_READY or succeeds(status, "cuStreamQuery"))
        block.mem_info.failed |= not leave_context()
    else:
        block.mem_info.failed = True
    return status != NOT_READY
