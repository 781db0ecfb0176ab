"""The operations that the engine performs on device memory: waiting, copying and reducing.

They fill the engine's table of device functions, and run without the GIL. A function that returns
a bint returns False if the driver has failed.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ucomm.core.cuda.driver cimport (
    BOUNCE_BYTES, LAZY_PEER_ACCESS, NON_BLOCKING, NOT_READY, PORTABLE_AND_MAPPED, Gpu, IpcHandle,
    cuda, enter_context, leave_context, pthread_mutex_lock, pthread_mutex_unlock, record_failure,
    require, succeeds, this_process)
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport BufferView, DeviceOps, MemInfo, RemoteRun, ScratchBlock
from ucomm.core.sys.system cimport add_relaxed
from ucomm.core.ucx.cuda_calls cimport watch_ucx_cuda


# Launches the copy and reduction kernels of kernels.cu.
#
# A launch costs more than a small copy, so copies and reductions are collected in batches, which
# launch whenever their arguments are full. The device's context must be current. Unless it says
# otherwise, a function returns False if the driver has failed.

cdef extern from "kernels/layout.h":
    ctypedef struct Loop:
        int64_t count
        int64_t stride
    ctypedef struct Tree "Node":
        int64_t displacement
        int64_t body_bytes
        int64_t block_count
        int loop_count
        Loop* loops

cdef extern from "cuda/kernels.h":
    ctypedef struct GridArguments:
        char* packed
        char* base
        long long offset
        long long nbytes
        long long run_bytes
        int width
        int packs
        int loop_count
        long long* counts
        long long* strides

cdef enum:
    VECTOR_BYTES = 16
    LONGEST_VIEW_COPY = 1073741824  # bytes, so that its units can be counted in 32 bits


cdef inline int64_t blocks_for(int64_t threads, int64_t most) noexcept nogil:
    return max(1, min((threads + UCOMM_THREADS_PER_BLOCK - 1) // UCOMM_THREADS_PER_BLOCK, most))


cdef inline bint launch(
        void* stream, void* kernel, void* arguments, unsigned blocks, unsigned rows) noexcept nogil:
    return succeeds(cuda.launch(
        kernel, blocks, rows, 1, UCOMM_THREADS_PER_BLOCK, 1, 1, 0, stream, &arguments, NULL),
        "cuLaunchKernel")


cdef bint describe_strided(Strided* strided, const BufferView* view) noexcept nogil:
    """Describe one array for the kernels. False if its layout is too complex for ``Strided``."""
    cdef const Tree* tree = <const Tree*>view.layout
    cdef int index
    if tree == NULL:
        describe_run(strided, view.data, view.descriptor.nbytes)
        return True
    if tree.block_count or tree.loop_count > UCOMM_MAX_VIEW_LOOPS:
        return False
    describe_run(strided, view.data + tree.displacement, tree.body_bytes)
    strided.loop_count = tree.loop_count
    for index in range(tree.loop_count):
        strided.counts[index] = tree.loops[index].count
        strided.strides[index] = tree.loops[index].stride
    return True


cdef bint enqueue_strided_copy(Gpu* gpu, void* stream, char* packed, const BufferView* view,
                               int64_t offset, int64_t nbytes, bint packs) noexcept nogil:
    """Enqueue the packing or unpacking of a byte range of a strided array.

    Its layout must be nested loops around one contiguous run.
    """
    cdef const Tree* tree = <const Tree*>view.layout
    cdef GridArguments arguments
    cdef int index
    arguments.packed = packed
    arguments.base = view.data + tree.displacement
    arguments.offset = offset
    arguments.nbytes = nbytes
    arguments.run_bytes = tree.body_bytes
    arguments.packs = packs
    arguments.loop_count = tree.loop_count
    cdef size_t bits = (
        VECTOR_BYTES | <size_t>packed | <size_t>arguments.base | offset | nbytes | tree.body_bytes)
    for index in range(tree.loop_count):
        arguments.counts[index] = tree.loops[index].count
        arguments.strides[index] = tree.loops[index].stride
        bits |= tree.loops[index].stride
    arguments.width = bits & -bits
    return launch(stream, gpu.copy_grid, &arguments,
                  blocks_for(nbytes // arguments.width, gpu.max_blocks), 1)


# Copies

cdef bint launch_rows(
        CopyBatch* batch, void* kernel, void* arguments, int* rows,
        int64_t* longest) noexcept nogil:
    """Launch a copy kernel with one grid row for each copy, and reset the batch's counters."""
    cdef unsigned count = rows[0]
    cdef int64_t threads = longest[0]
    rows[0] = longest[0] = 0
    return count == 0 or launch(
        batch.stream, kernel, arguments, blocks_for(threads, batch.gpu.max_blocks // count), count)


cdef inline bint launch_runs(CopyBatch* batch) noexcept nogil:
    return launch_rows(
        batch, batch.gpu.copy_runs, &batch.run_arguments, &batch.runs, &batch.longest_run)


cdef inline bint launch_views(CopyBatch* batch) noexcept nogil:
    return launch_rows(
        batch, batch.gpu.copy_views, &batch.view_arguments, &batch.views, &batch.longest_view)


cdef bint launch_copies(CopyBatch* batch) noexcept nogil:
    """Launch the copies that are left in the batch."""
    return launch_runs(batch) and launch_views(batch)


cdef bint add_run(
        CopyBatch* batch, char* target, const char* source, int64_t nbytes) noexcept nogil:
    """Add a contiguous copy to the batch."""
    cdef RunToCopy* run = &batch.run_arguments.runs[batch.runs]
    run.target, run.source, run.nbytes = target, source, nbytes
    batch.runs += 1
    batch.longest_run = max(batch.longest_run, nbytes // VECTOR_BYTES)
    return batch.runs < UCOMM_MAX_RUNS or launch_runs(batch)


cdef inline size_t alignment_bits(const Strided* view, int64_t offset) noexcept nogil:
    """Return the OR of an array's addresses and strides, whose lowest bit is its alignment."""
    cdef size_t bits = <size_t>view.base | offset | (view.run_bytes if view.loop_count else 0)
    cdef int index
    for index in range(view.loop_count):
        bits |= view.strides[index]
    return bits


cdef bint add_copy(CopyBatch* batch, const Strided* target, int64_t target_offset,
                   const Strided* source, int64_t source_offset, int64_t nbytes) noexcept nogil:
    """Add a copy between two strided arrays. It is skipped if both start at the same address."""
    cdef ViewToCopy* copy
    cdef size_t bits
    cdef int64_t length
    if nbytes == 0 or (target.base == source.base and target_offset == source_offset):
        return True
    if target.loop_count == 0 and source.loop_count == 0:
        return add_run(batch, target.base + target_offset, source.base + source_offset, nbytes)
    bits = (VECTOR_BYTES | nbytes | alignment_bits(target, target_offset)
            | alignment_bits(source, source_offset))
    while nbytes:
        length = min(nbytes, LONGEST_VIEW_COPY)
        copy = &batch.view_arguments.views[batch.views]
        copy.target, copy.target_offset = target[0], target_offset
        copy.source, copy.source_offset = source[0], source_offset
        copy.width = bits & -bits
        copy.units = length // copy.width
        batch.views += 1
        batch.longest_view = max(batch.longest_view, <int64_t>copy.units)
        if batch.views == UCOMM_MAX_VIEW_COPIES and not launch_views(batch):
            return False
        target_offset += length
        source_offset += length
        nbytes -= length
    return True


# Reductions

cdef bint launch_reductions(ReduceBatch* batch) noexcept nogil:
    """Launch the reductions that are left in the batch."""
    cdef int count = batch.arguments.reduction_count
    cdef bint launched = count == 0 or launch(
        batch.stream, batch.kernel, &batch.arguments, batch.arguments.end_blocks[count - 1], 1)
    batch.arguments.reduction_count = 0
    return launched


cdef bint add_reduction(
        ReduceBatch* batch, char** sources, char** targets, int64_t count) noexcept nogil:
    """Add a reduction of ``count`` items, which gets thread blocks in proportion to its size."""
    cdef ReduceArguments* arguments = &batch.arguments
    cdef int width = arguments.source_count + arguments.target_count
    cdef int index = arguments.reduction_count
    cdef char** addresses = &arguments.addresses[index * width]
    memcpy(addresses, sources, arguments.source_count * sizeof(char*))
    memcpy(addresses + arguments.source_count, targets, arguments.target_count * sizeof(char*))
    arguments.counts[index] = count
    arguments.end_blocks[index] = (arguments.end_blocks[index - 1] if index else 0) + blocks_for(
        count * batch.itemsize // VECTOR_BYTES, 2 * batch.gpu.max_blocks)
    arguments.reduction_count += 1
    return (index + 1 < UCOMM_MAX_REDUCTIONS and (index + 2) * width <= UCOMM_MAX_ADDRESSES) or (
        launch_reductions(batch))


# A pool of scratch blocks for each device, in device memory or pinned host memory.
#
# Blocks are never freed, because cuMemFree waits for the whole device. The pool is bounded, and a
# caller that gets no block takes a slower route instead of waiting.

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


# The engine's table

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
    return drain(gpu.stream) and queued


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
        block = take_block(source.mem_info, min(nbytes, DEVICE_BOUNCE_BYTES), False)
    if block != NULL:
        done = move_through(gpu, block.memory, block.size, False, target, target_offset, source,
                            source_offset, nbytes)
        give_back(block)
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


# Copies out of the blocks of other ranks on this host. Blocks are never freed, so each is mapped
# once and for good.

cdef struct RemoteBlock:
    RemoteBlock* next
    uint64_t process
    char* original  # its address in that process
    char* memory  # and in ours; NULL if the driver has refused

cdef uint64_t process = this_process()


cdef bint export_run(const BufferView* view, RemoteRun* run) noexcept nogil:
    cdef ScratchBlock* block = <ScratchBlock*>view.mem_info
    if block.exported.process == 0 and enter_context(<Gpu*>block.mem_info.device):
        if cuda.ipc_get_handle(<IpcHandle*>block.exported.handle, block.memory) == 0:
            block.exported.process, block.exported.block = process, block.memory
        leave_context()
    run[0] = block.exported
    run.offset = view.data - block.memory
    return run.process != 0


cdef char* map_block(Gpu* gpu, const RemoteRun* run) noexcept nogil:
    """Return our address of the block that a run lies in, or NULL. The context must be current."""
    if run.process == process:
        return run.block
    pthread_mutex_lock(&gpu.pool_lock)
    cdef RemoteBlock* block = <RemoteBlock*>gpu.remote_blocks
    while block != NULL and (block.process != run.process or block.original != run.block):
        block = block.next
    if block == NULL:
        block = <RemoteBlock*>calloc(1, sizeof(RemoteBlock))
        if block != NULL:
            block[0] = RemoteBlock(<RemoteBlock*>gpu.remote_blocks, run.process, run.block, NULL)
            gpu.remote_blocks = block
            if cuda.ipc_open(&block.memory, (<const IpcHandle*>run.handle)[0], LAZY_PEER_ACCESS):
                block.memory = NULL
    pthread_mutex_unlock(&gpu.pool_lock)
    return NULL if block == NULL else block.memory


cdef bint copy_remote(BufferView* target, const RemoteRun* run) noexcept nogil:
    """Copy from another rank's block, and wait. A failure of the copy itself marks the target."""
    cdef Gpu* gpu = <Gpu*>target.mem_info.device
    if not enter_context(gpu):
        return False
    cdef char* block = map_block(gpu, run)
    if not leave_after(block == NULL or sync_after(gpu, enqueue_copy(
            gpu, gpu.stream, block + run.offset, False, target, 0, target.descriptor.nbytes,
            False))):
        target.mem_info.failed = True
    return block != NULL


cdef void fill_device_ops(DeviceOps* backend) noexcept:
    """Fill in the engine's table of device functions, except for ``release``."""
    backend.is_ready = is_ready
    backend.move = move
    backend.take_block = take_block
    backend.give_back = give_back
    backend.start_copy = start_copy
    backend.start_reduce = start_reduce
    backend.is_idle = is_idle
    backend.export_run = export_run
    backend.copy_remote = copy_remote
