"""A device's scratch memory. Blocks are kept for good, because freeing one would wait for the whole
device. Whoever gets none takes a slower route, so nobody waits for the pool.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from ucomm.core.cuda.driver cimport (
    NON_BLOCKING, NOT_READY, PORTABLE_AND_MAPPED, Gpu, cuda, enter, leave, note_failure,
    pthread_mutex_lock, pthread_mutex_unlock, succeeds)
from ucomm.core.datatype.view cimport Block, Residence
from ucomm.core.ucx.cuda_calls cimport watch_ucx_cuda

import ucomm.core.cuda.origins  # no-cython-lint; the engine needs it for any device array

cdef enum:
    SMALLEST = 262144
    MOST_ON_DEVICE = 536870912
    MOST_PINNED = 134217728

watch_ucx_cuda(note_failure)


cdef Block* reuse(Gpu* gpu, int64_t least, int64_t most, bint pinned) noexcept nogil:
    """The smallest free block within these sizes."""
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
    cdef Block* block = NULL
    if gpu.pooled[pinned] + size > (MOST_PINNED if pinned else MOST_ON_DEVICE) or not enter(gpu):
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
    leave()
    if block == NULL or block.size == 0:
        free(block)
        return NULL
    return block


cdef Block* take_block(Residence* home, int64_t nbytes, bint pinned) noexcept nogil:
    cdef Gpu* gpu = <Gpu*>home.device
    cdef int64_t size = SMALLEST
    while size < nbytes:
        size *= 2
    pthread_mutex_lock(&gpu.pool_lock)
    cdef Block* block = reuse(gpu, size, 4 * size, pinned)
    if block == NULL:
        block = create(gpu, size, pinned)
    if block == NULL:
        block = reuse(gpu, size, MOST_ON_DEVICE, pinned)
    pthread_mutex_unlock(&gpu.pool_lock)
    if block != NULL:
        block.residence.backend = home.backend
        block.residence.device = gpu
        block.residence.shareable = block.residence.pooled = True
        block.residence.failed = False
    return block


cdef bint drain(void* stream) noexcept nogil:
    """Wait for a stream that works on scratch memory. False if that failed."""
    if succeeds(cuda.finish_stream(stream), "cuStreamSynchronize"):
        return True
    cuda.finish_stream(stream)  # or its work could overwrite the next user's data
    return False


cdef void give_back(Block* block) noexcept nogil:
    """Its stream is idle, unless an operation has been cut short."""
    cdef Gpu* gpu = <Gpu*>block.residence.device
    if block.lost:
        return
    if enter(gpu):
        drain(block.stream)
        leave()
    pthread_mutex_lock(&gpu.pool_lock)
    block.next = gpu.free_blocks
    gpu.free_blocks = block
    pthread_mutex_unlock(&gpu.pool_lock)


cdef bint is_idle(Block* block) noexcept nogil:
    """Also True after a failure."""
    cdef int status = 0
    if enter(<Gpu*>block.residence.device):
        status = cuda.query_stream(block.stream)
        block.residence.failed |= not (status == NOT_READY or succeeds(status, "cuStreamQuery"))
        block.residence.failed |= not leave()
    else:
        block.residence.failed = True
    return status != NOT_READY
