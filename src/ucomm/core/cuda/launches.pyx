"""Launches the copy and reduction kernels of kernels.cu.

A launch costs more than a small copy, so copies and reductions are collected in batches, which
launch whenever their arguments are full. The device's context must be current. Unless it says
otherwise, a function returns False if the driver has failed.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.core.cuda.driver cimport Gpu, cuda, succeeds
from ucomm.core.datatype.view cimport BufferView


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
