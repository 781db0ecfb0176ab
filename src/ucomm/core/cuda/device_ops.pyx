"""The operations that the engine performs on device memory: waiting, copying and reducing.

They fill the engine's table of device functions, and run without the GIL. A function that returns a
bint returns False if the driver has failed.
"""

from libc.stdint cimport int64_t

from ucomm.core.cuda cimport pool
from ucomm.core.cuda.driver cimport (
    BOUNCE_BYTES, NOT_READY, Gpu, cuda, enter_context, leave_context, pthread_mutex_lock,
    pthread_mutex_unlock, succeeds)
from ucomm.core.cuda.launches cimport (
    CopyBatch, ReduceBatch, add_reduction, add_run, begin_copies, begin_reductions,
    enqueue_strided_copy, launch_copies, launch_reductions)
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport Backend, Block, Part, Residence
from ucomm.core.sys.system cimport add_relaxed

cdef enum:
    BATCHED_BELOW = 1048576  # bytes; a longer contiguous range gets a cuMemcpy of its own
    DEVICE_BOUNCE_BYTES = 16777216  # the largest block for a copy between two strided arrays


# Waiting for the work that the program has queued on an array

cdef bint check_events(Residence* residence, bint block) noexcept nogil:
    """Test an array's events, or with ``block`` wait for them, and destroy those that are done.

    Returns whether none is left. An error sets ``failed``.
    """
    cdef Residence* piece
    cdef void* event
    cdef int status = 0
    while residence.pieces_ready < residence.piece_count:
        piece = residence.pieces[residence.pieces_ready].residence
        if piece != NULL and not check_events(piece, block):
            return False
        residence.failed |= piece != NULL and piece.failed
        residence.pieces_ready += 1
    if residence.event_count == 0:
        return True
    if not enter_context(<Gpu*>residence.device):
        residence.failed = True
        return True
    while residence.event_count:
        event = residence.events[residence.event_count - 1]
        status = cuda.sync_event(event) if block else cuda.query_event(event)
        if status == NOT_READY:
            break
        residence.event_count -= 1
        residence.failed |= not succeeds(status, "cuEventSynchronize" if block else "cuEventQuery")
        residence.failed |= not succeeds(cuda.destroy_event(event), "cuEventDestroy")
    residence.failed |= not leave_context()
    return residence.event_count == 0


cdef bint is_ready(Residence* residence) noexcept nogil:
    return check_events(residence, False)


cdef bint wait_until_ready(Residence* residence) noexcept nogil:
    """Block until an array's events are done. False if it is marked as failed."""
    return residence == NULL or (check_events(residence, True) and not residence.failed)


cdef void drop_events(Residence* residence) noexcept nogil:
    """Destroy an array's events without waiting for them."""
    if residence.event_count and enter_context(<Gpu*>residence.device):
        while residence.event_count:
            residence.event_count -= 1
            succeeds(cuda.destroy_event(residence.events[residence.event_count]), "cuEventDestroy")
        leave_context()


# Enqueueing work. The device's context must be current.

cdef inline bint is_on_host(const Part* part) noexcept nogil:
    return part.residence == NULL or part.residence.pageable


cdef inline bint is_run_on(const Part* part, const Gpu* gpu) noexcept nogil:
    """Whether the data is one contiguous range of this GPU's memory."""
    return (not is_on_host(part) and part.residence.device == gpu and part.layout == NULL
            and part.residence.piece_count == 0)


cdef int piece_at(const Residence* residence, int64_t offset) noexcept nogil:
    """Return the index of the piece of a concatenation that holds this byte offset."""
    cdef int low = 0
    cdef int high = residence.piece_count - 1
    while low < high:
        if residence.ends[(low + high) // 2] > offset:
            high = (low + high) // 2
        else:
            low = (low + high) // 2 + 1
    return low


cdef bint enqueue_pieces(
        Gpu* gpu, void* stream, char* packed, bint on_host, const Residence* residence,
        int64_t offset, int64_t nbytes, bint packs) noexcept nogil:
    """As ``enqueue_copy``, for a concatenation of arrays. Small ones share a kernel launch."""
    cdef int index = piece_at(residence, offset)
    cdef const Part* piece
    cdef int64_t within, length
    cdef CopyBatch batch
    begin_copies(&batch, gpu, stream)
    while nbytes > 0:
        piece = &residence.pieces[index]
        within = offset - (residence.ends[index] - piece.descriptor.nbytes)
        length = min(nbytes, piece.descriptor.nbytes - within)
        if is_run_on(piece, gpu) and 0 < length < BATCHED_BELOW:
            add_relaxed(&gpu.staged_bytes, on_host * length)
            if not (add_run(&batch, packed, piece.data + within, length) if packs
                    else add_run(&batch, piece.data + within, packed, length)):
                return False
        elif not enqueue_copy(gpu, stream, packed, on_host, piece, within, length, packs):
            return False
        packed += length
        offset += length
        nbytes -= length
        index += 1
    return launch_copies(&batch)


cdef bint copy_on_other_gpu(
        char* pinned, const Part* part, int64_t offset, int64_t nbytes, bint packs) noexcept nogil:
    """Copy a piece that lies on another GPU than the rest of its concatenation, and wait."""
    cdef Gpu* gpu = <Gpu*>part.residence.device
    if not enter_context(gpu):
        return False
    return leave_after(sync_after(
        gpu, enqueue_copy(gpu, gpu.stream, pinned, True, part, offset, nbytes, packs)))


cdef bint enqueue_copy(
        Gpu* gpu, void* stream, char* packed, bint on_host, const Part* part, int64_t offset,
        int64_t nbytes, bint packs) noexcept nogil:
    """Enqueue a copy of a byte range of ``part`` to ``packed`` if ``packs``, or else from it.

    ``packed`` is pinned host memory if ``on_host``, and else device memory. A ``mixed`` array is
    partly copied by the CPU at once, so it needs pinned memory that the stream is not using.
    """
    if nbytes == 0:
        return True
    if is_on_host(part) and on_host:
        if packs:
            pack(packed, part.data, part.layout, offset, nbytes)
        else:
            unpack(part.data, part.layout, offset, packed, nbytes)
        return True
    if not is_on_host(part) and part.residence.piece_count:
        return enqueue_pieces(gpu, stream, packed, on_host, part.residence, offset, nbytes, packs)
    if not is_on_host(part) and part.residence.device != gpu:
        return copy_on_other_gpu(packed, part, offset, nbytes, packs)
    add_relaxed(&gpu.staged_bytes, (on_host or is_on_host(part)) * nbytes)
    if part.layout != NULL:
        return enqueue_strided_copy(gpu, stream, packed, part, offset, nbytes, packs)
    return succeeds(cuda.copy(packed, part.data + offset, nbytes, stream) if packs else cuda.copy(
        part.data + offset, packed, nbytes, stream), "cuMemcpyAsync")


cdef inline bint sync_after(Gpu* gpu, bint queued) noexcept nogil:
    """Wait for the device's own stream, even if enqueueing failed halfway."""
    return pool.drain(gpu.stream) and queued


cdef inline bint leave_after(bint done) noexcept nogil:
    """Pop the context, and pass on the result of the call that ran in it."""
    return leave_context() and done


cdef void start_copy(Block* block, char* packed, const Part* part, int64_t offset, int64_t nbytes,
                     bint packs) noexcept nogil:
    """Enqueue a copy on the block's stream. A failure marks the block."""
    cdef Gpu* gpu = <Gpu*>block.residence.device
    if block.residence.failed or (part.residence != NULL and part.residence.failed) or not (
            enter_context(gpu) and leave_after(enqueue_copy(
                gpu, block.stream, packed, block.pinned, part, offset, nbytes, packs))):
        block.residence.failed = True


cdef void start_fold(
        Block* block, void* kernel, char* target, const void** sources, int source_count,
        int64_t count, int64_t itemsize, int64_t divisor) noexcept nogil:
    """Enqueue a reduction on the block's stream. A failure marks the block."""
    cdef Gpu* gpu = <Gpu*>block.residence.device
    cdef ReduceBatch batch
    begin_reductions(&batch, gpu, block.stream, kernel, itemsize, source_count, 1, divisor)
    if not (enter_context(gpu) and leave_after(
            add_reduction(&batch, <char**>sources, &target, count) and launch_reductions(&batch))):
        block.residence.failed = True


# Synchronous copies

cdef inline bint is_accessible(const Part* part, const Gpu* gpu) noexcept nogil:
    """Whether this GPU's kernels can access all of the data."""
    return not is_on_host(part) and part.residence.device == gpu and not part.residence.mixed


cdef bint move_through(
        Gpu* gpu, char* bounce, int64_t bounce_bytes, bint on_host, Part* target,
        int64_t target_offset, const Part* source, int64_t source_offset,
        int64_t nbytes) noexcept nogil:
    """Copy in chunks through a bounce buffer of ``bounce_bytes`` bytes."""
    cdef int64_t done = 0
    cdef int64_t length
    while done < nbytes:
        length = min(bounce_bytes, nbytes - done)
        if not sync_after(gpu, enqueue_copy(
                gpu, gpu.stream, bounce, on_host, source, source_offset + done, length, True)):
            return False
        if not sync_after(gpu, enqueue_copy(
                gpu, gpu.stream, bounce, on_host, target, target_offset + done, length, False)):
            return False
        done += length
    return True


cdef bint move_on(Gpu* gpu, Part* target, int64_t target_offset, const Part* source,
                  int64_t source_offset, int64_t nbytes) noexcept nogil:
    """Copy directly if one side is contiguous and both are on this GPU, and else by bouncing."""
    cdef Block* block = NULL
    cdef bint done
    if is_accessible(source, gpu) and is_accessible(target, gpu):
        if is_run_on(source, gpu):
            return sync_after(gpu, enqueue_copy(
                gpu, gpu.stream, source.data + source_offset, False, target, target_offset, nbytes,
                False))
        if is_run_on(target, gpu):
            return sync_after(gpu, enqueue_copy(
                gpu, gpu.stream, target.data + target_offset, False, source, source_offset, nbytes,
                True))
        block = pool.take_block(source.residence, min(nbytes, DEVICE_BOUNCE_BYTES), False)
    if block != NULL:
        done = move_through(gpu, block.memory, block.size, False, target, target_offset, source,
                            source_offset, nbytes)
        pool.give_back(block)
        return done
    pthread_mutex_lock(&gpu.bounce_lock)
    done = move_through(
        gpu, gpu.bounce, BOUNCE_BYTES, True, target, target_offset, source, source_offset, nbytes)
    pthread_mutex_unlock(&gpu.bounce_lock)
    return done


cdef bint move(Part* target, int64_t target_offset, const Part* source, int64_t source_offset,
               int64_t nbytes) noexcept nogil:
    """Wait for both arrays, copy a byte range, and wait for the copy.

    A failure marks the target.
    """
    cdef const Residence* home = target.residence if source.residence == NULL else source.residence
    cdef Gpu* gpu = <Gpu*>home.device
    if nbytes == 0 or (
            wait_until_ready(source.residence) and wait_until_ready(target.residence)
            and enter_context(gpu)
            and leave_after(move_on(gpu, target, target_offset, source, source_offset, nbytes))):
        return True
    if target.residence != NULL:
        target.residence.failed = True
    return False


cdef void fill_device_ops(Backend* backend) noexcept:
    """Fill in the engine's table of device functions, except for ``release``."""
    backend.is_ready = is_ready
    backend.move = move
    backend.take_block = pool.take_block
    backend.give_back = pool.give_back
    backend.start_copy = start_copy
    backend.start_fold = start_fold
    backend.is_idle = pool.is_idle
