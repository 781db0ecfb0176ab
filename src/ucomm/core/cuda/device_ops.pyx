"""The operations that the engine performs on device memory: waiting, copying and reducing.

They fill the engine's table of device functions, and run without the GIL. A function that returns a
bint returns False if the driver has failed.
"""

from libc.stdint cimport int64_t

from ucomm.core.cuda cimport pool
from ucomm.core.cuda.driver cimport (
    BOUNCE_BYTES, NOT_READY, Gpu, cuda, enter_context, leave_context, pthread_mutex_lock,
    pthread_mutex_unlock, require, succeeds)
from ucomm.core.cuda.launches cimport (
    CopyBatch, ReduceBatch, add_reduction, add_run, begin_copies, begin_reductions,
    enqueue_strided_copy, launch_copies, launch_reductions)
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport BufferView, DeviceOps, MemInfo, ScratchBlock
from ucomm.core.sys.system cimport add_relaxed

cdef enum:
    BATCHED_BELOW = 1048576  # bytes; a longer contiguous range gets a cuMemcpy of its own
    DEVICE_BOUNCE_BYTES = 16777216  # the largest block for a copy between two strided arrays


# Waiting for the work that the program has queued on an array

cdef bint check_events(MemInfo* mem_info, bint block) noexcept nogil:
    """Test an array's events, or with ``block`` wait for them, and destroy those that are done.

    Returns whether none is left. An error sets ``failed``.
    """
    cdef MemInfo* piece
    cdef void* event
    cdef int status = 0
    while mem_info.pieces_ready < mem_info.piece_count:
        piece = mem_info.pieces[mem_info.pieces_ready].mem_info
        if piece != NULL and not check_events(piece, block):
            return False
        mem_info.failed |= piece != NULL and piece.failed
        mem_info.pieces_ready += 1
    if mem_info.event_count == 0:
        return True
    if not enter_context(<Gpu*>mem_info.device):
        mem_info.failed = True
        return True
    while mem_info.event_count:
        event = mem_info.events[mem_info.event_count - 1]
        status = cuda.sync_event(event) if block else cuda.query_event(event)
        if status == NOT_READY:
            break
        mem_info.event_count -= 1
        mem_info.failed |= not succeeds(status, "cuEventSynchronize" if block else "cuEventQuery")
        mem_info.failed |= not succeeds(cuda.destroy_event(event), "cuEventDestroy")
    mem_info.failed |= not leave_context()
    return mem_info.event_count == 0


cdef bint is_ready(MemInfo* mem_info) noexcept nogil:
    return check_events(mem_info, False)


cdef bint wait_until_ready(MemInfo* mem_info) noexcept nogil:
    """Block until an array's events are done. False if it is marked as failed."""
    return mem_info == NULL or (check_events(mem_info, True) and not mem_info.failed)


cdef void drop_events(MemInfo* mem_info) noexcept nogil:
    """Destroy an array's events without waiting for them."""
    if mem_info.event_count and enter_context(<Gpu*>mem_info.device):
        while mem_info.event_count:
            mem_info.event_count -= 1
            succeeds(cuda.destroy_event(mem_info.events[mem_info.event_count]), "cuEventDestroy")
        leave_context()


# Enqueueing work. The device's context must be current.

cdef int enqueue_event_waits(const MemInfo* mem_info, void* stream) except -1:
    """Make a stream wait for an array's own events, which leaves out those of its pieces."""
    cdef int index
    for index in range(mem_info.event_count):
        require(cuda.wait_for_event(stream, mem_info.events[index], 0), "cuStreamWaitEvent")
    return 0


cdef inline bint is_on_host(const BufferView* view) noexcept nogil:
    return view.mem_info == NULL or view.mem_info.pageable


cdef inline bint is_run_on(const BufferView* view, const Gpu* gpu) noexcept nogil:
    """Whether the data is one contiguous range of this GPU's memory."""
    return (not is_on_host(view) and view.mem_info.device == gpu and view.layout == NULL
            and view.mem_info.piece_count == 0)


cdef int piece_at(const MemInfo* mem_info, int64_t offset) noexcept nogil:
    """Return the index of the piece of a concatenation that holds this byte offset."""
    cdef int low = 0
    cdef int high = mem_info.piece_count - 1
    while low < high:
        if mem_info.ends[(low + high) // 2] > offset:
            high = (low + high) // 2
        else:
            low = (low + high) // 2 + 1
    return low


cdef bint enqueue_pieces(Gpu* gpu, void* stream, char* packed, bint on_host,
                         const MemInfo* mem_info, int64_t offset, int64_t nbytes,
                         bint packs) noexcept nogil:
    """As ``enqueue_copy``, for a concatenation of arrays. Small ones share a kernel launch."""
    cdef int index = piece_at(mem_info, offset)
    cdef const BufferView* piece
    cdef int64_t within, length
    cdef CopyBatch batch
    begin_copies(&batch, gpu, stream)
    while nbytes > 0:
        piece = &mem_info.pieces[index]
        within = offset - (mem_info.ends[index] - piece.descriptor.nbytes)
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


cdef bint copy_on_other_gpu(char* pinned, const BufferView* view, int64_t offset, int64_t nbytes,
                            bint packs) noexcept nogil:
    """Copy a piece that lies on another GPU than the rest of its concatenation, and wait."""
    cdef Gpu* gpu = <Gpu*>view.mem_info.device
    if not enter_context(gpu):
        return False
    return leave_after(sync_after(
        gpu, enqueue_copy(gpu, gpu.stream, pinned, True, view, offset, nbytes, packs)))


cdef bint enqueue_copy(Gpu* gpu, void* stream, char* packed, bint on_host, const BufferView* view,
                       int64_t offset, int64_t nbytes, bint packs) noexcept nogil:
    """Enqueue a copy of a byte range of ``view`` to ``packed`` if ``packs``, or else from it.

    ``packed`` is pinned host memory if ``on_host``, and else device memory. A ``mixed`` array is
    partly copied by the CPU at once, so it needs pinned memory that the stream is not using.
    """
    if nbytes == 0:
        return True
    if is_on_host(view) and on_host:
        if packs:
            pack(packed, view.data, view.layout, offset, nbytes)
        else:
            unpack(view.data, view.layout, offset, packed, nbytes)
        return True
    if not is_on_host(view) and view.mem_info.piece_count:
        return enqueue_pieces(gpu, stream, packed, on_host, view.mem_info, offset, nbytes, packs)
    if not is_on_host(view) and view.mem_info.device != gpu:
        return copy_on_other_gpu(packed, view, offset, nbytes, packs)
    add_relaxed(&gpu.staged_bytes, (on_host or is_on_host(view)) * nbytes)
    if view.layout != NULL:
        return enqueue_strided_copy(gpu, stream, packed, view, offset, nbytes, packs)
    return succeeds(cuda.copy(packed, view.data + offset, nbytes, stream) if packs else cuda.copy(
        view.data + offset, packed, nbytes, stream), "cuMemcpyAsync")


cdef inline bint sync_after(Gpu* gpu, bint queued) noexcept nogil:
    """Wait for the device's own stream, even if enqueueing failed halfway."""
    return pool.drain(gpu.stream) and queued


cdef inline bint leave_after(bint done) noexcept nogil:
    """Pop the context, and pass on the result of the call that ran in it."""
    return leave_context() and done


cdef void start_copy(ScratchBlock* block, char* packed, const BufferView* view, int64_t offset,
                     int64_t nbytes, bint packs) noexcept nogil:
    """Enqueue a copy on the block's stream. A failure marks the block."""
    cdef Gpu* gpu = <Gpu*>block.mem_info.device
    if block.mem_info.failed or (view.mem_info != NULL and view.mem_info.failed) or not (
            enter_context(gpu) and leave_after(enqueue_copy(
                gpu, block.stream, packed, block.pinned, view, offset, nbytes, packs))):
        block.mem_info.failed = True


cdef void start_reduce(ScratchBlock* block, void* kernel, char* target, const void** sources,
                       int source_count, int64_t count, int64_t itemsize,
                       int64_t divisor) noexcept nogil:
    """Enqueue a reduction on the block's stream. A failure marks the block."""
    cdef Gpu* gpu = <Gpu*>block.mem_info.device
    cdef ReduceBatch batch
    begin_reductions(&batch, gpu, block.stream, kernel, itemsize, source_count, 1, divisor)
    if not (enter_context(gpu) and leave_after(
            add_reduction(&batch, <char**>sources, &target, count) and launch_reductions(&batch))):
        block.mem_info.failed = True


# Synchronous copies

cdef inline bint is_accessible(const BufferView* view, const Gpu* gpu) noexcept nogil:
    """Whether this GPU's kernels can access all of the data."""
    return not is_on_host(view) and view.mem_info.device == gpu and not view.mem_info.mixed


cdef bint move_through(Gpu* gpu, char* bounce, int64_t bounce_bytes, bint on_host,
                       BufferView* target, int64_t target_offset, const BufferView* source,
                       int64_t source_offset, int64_t nbytes) noexcept nogil:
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


cdef bint move_on(Gpu* gpu, BufferView* target, int64_t target_offset, const BufferView* source,
                  int64_t source_offset, int64_t nbytes) noexcept nogil:
    """Copy directly if one side is contiguous and both are on this GPU, and else by bouncing."""
    cdef ScratchBlock* block = NULL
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
        block = pool.take_block(source.mem_info, min(nbytes, DEVICE_BOUNCE_BYTES), False)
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


cdef bint move(BufferView* target, int64_t target_offset, const BufferView* source,
               int64_t source_offset, int64_t nbytes) noexcept nogil:
    """Wait for both arrays, copy a byte range, and wait for the copy.

    A failure marks the target.
    """
    cdef const MemInfo* home = target.mem_info if source.mem_info == NULL else source.mem_info
    cdef Gpu* gpu = <Gpu*>home.device
    if nbytes == 0 or (
            wait_until_ready(source.mem_info) and wait_until_ready(target.mem_info)
            and enter_context(gpu)
            and leave_after(move_on(gpu, target, target_offset, source, source_offset, nbytes))):
        return True
    if target.mem_info != NULL:
        target.mem_info.failed = True
    return False


cdef void fill_device_ops(DeviceOps* backend) noexcept:
    """Fill in the engine's table of device functions, except for ``release``."""
    backend.is_ready = is_ready
    backend.move = move
    backend.take_block = pool.take_block
    backend.give_back = pool.give_back
    backend.start_copy = start_copy
    backend.start_reduce = start_reduce
    backend.is_idle = pool.is_idle
