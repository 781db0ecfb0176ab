"""A pool of scratch blocks for each device, in device memory or pinned host memory.

Blocks are never freed, because cuMemFree waits for the whole device. The pool is bounded, and a
caller that gets no block takes a slower route instead of waiting.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from ucomm.core.cuda.driver cimport (
    NON_BLOCKING, NOT_READY, PORTABLE_AND_MAPPED, Gpu, cuda, enter_context, leave_context,
    note_failure, pthread_mutex_lock, pthread_mutex_unlock, succeeds)
from ucomm.core.datatype.view cimport Block, Residence
from ucomm.core.ucx.cuda_calls cimport watch_ucx_cuda

cdef enum:
    MIN_BLOCK_BYTES = 262144  # all sizes are powers of two
    MAX_ON_DEVICE = 536870912
    MAX_PINNED = 134217728

watch_ucx_cuda(note_failure)


cdef Block* reuse(Gpu* gpu, int64_t least, int64_t most, bint pinned) noexcept nogil:
    """Take the smallest free block of ``least`` to ``most`` bytes; NULL if there is none."""
    cdef Block** place = &gpu.free_blocks
    cdef Block** best = NULL
    while place[0] != NULL:
        if place[0].pinned == pinned and least <= place[0].size <= most:
            best = place
            most = place[0].size - 1
        place = &place[0].next
    if best == NULL:
        return NULL
    cdef Block* block = best[0]
    best[0] = block.next
    return block


cdef Block* create(Gpu* gpu, int64_t size, bint pinned) noexcept nogil:
    """Allocate a block and its stream; NULL if that fails or would exceed the pool's limit."""
    cdef Block* block = NULL
    if gpu.pooled[pinned] + size > (MAX_PINNED if pinned else MAX_ON_DEVICE) or not enter_context(
            gpu):
        return NULL
    block = <Block*>calloc(1, sizeof(Block))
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


cdef Block* take_block(Residence* home, int64_t nbytes, bint pinned) noexcept nogil:
    """Take a block of at least ``nbytes`` for the device of ``home``; NULL if none can be had."""
    cdef Gpu* gpu = <Gpu*>home.device
    cdef int64_t size = MIN_BLOCK_BYTES
    while size < nbytes:
        size *= 2
    pthread_mutex_lock(&gpu.pool_lock)
    cdef Block* block = reuse(gpu, size, 4 * size, pinned)
    if block == NULL:
        block = create(gpu, size, pinned)
    if block == NULL:
        block = reuse(gpu, size, MAX_ON_DEVICE, pinned)
    pthread_mutex_unlock(&gpu.pool_lock)
    if block != NULL:
        block.residence.backend = home.backend
        block.residence.device = gpu
        block.residence.shareable = block.residence.pooled = True
        block.residence.failed = False
    return block


cdef bint drain(void* stream) noexcept nogil:
    """Synchronize a stream before the memory that it writes is reused. False if that failed."""
    if succeeds(cuda.sync_stream(stream), "cuStreamSynchronize"):
        return True
    cuda.sync_stream(stream)  # again, or pending work could overwrite the next user's data
    return False


cdef void give_back(Block* block) noexcept nogil:
    """Return a block to the pool, after waiting for any work left by a failed operation."""
    cdef Gpu* gpu = <Gpu*>block.residence.device
    if block.lost:
        return
    if enter_context(gpu):
        drain(block.stream)
        leave_context()
    pthread_mutex_lock(&gpu.pool_lock)
    block.next = gpu.free_blocks
    gpu.free_blocks = block
    pthread_mutex_unlock(&gpu.pool_lock)


cdef bint is_idle(Block* block) noexcept nogil:
    """Whether the block's stream has finished its work. Also True if it has failed."""
    cdef int status = 0
    if enter_context(<Gpu*>block.residence.device):
        status = cuda.query_stream(block.stream)
        block.residence.failed |= not (status == NOT_READY or succeeds(status, "cuStreamQuery"))
        block.residence.failed |= not leave_context()
    else:
        block.residence.failed = True
    return status != NOT_READY
