"""File views, and the lists of runs that describe a part of one.

A view is a layout over a file. An *offset* counts the view's bytes, and a *position* the file's.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, intptr_t
from libc.string cimport memchr, memcpy, memset

from ucomm.core.datatype.layout cimport Layout, Node, block_layout, contiguous_run, pack, unpack

from ucomm.core.datatype import layout as layouts


cdef extern from "kernels/layout.h" nogil:
    ctypedef struct Loop:
        int64_t count
        int64_t stride
        int64_t nbytes

    ctypedef struct Block:
        int64_t displacement
        int64_t end
        const Tree* child

    ctypedef struct Tree "Node":
        int64_t nbytes
        int64_t displacement
        int64_t low
        int64_t high
        int64_t body_bytes
        int64_t block_count
        int64_t run_count
        const Block* blocks
        int loop_count
        Loop loops[1]

cdef extern from *:
    int trailing_zeros "__builtin_ctzll"(long long) nogil

cdef enum:
    KERNEL_RUNS = 8  # from so many in a vector, the layouts' strided copy is the faster

LAST_POSITION = 1 << 62  # which leaves room to add to one


@cython.final
cdef class RunList:
    """A growing list of vectors."""

    def __dealloc__(self):
        PyMem_Free(self.vectors)

    cdef int add(self, int64_t start, int64_t length, int64_t stride, int64_t count) except -1:
        """Append runs. A single one joins the last vector, if it continues that."""
        cdef Vector* last
        if self.length and count == 1:
            last = self.vectors + self.length - 1
            if last.count == 1 and last.start + last.length == start:
                last.length += length
                return 0
            if last.length == length and (
                    last.count == 1 or start == last.start + last.count * last.stride):
                if last.count == 1:
                    last.stride = start - last.start
                last.count += 1
                return 0
        if self.length == self.capacity:
            last = <Vector*>PyMem_Realloc(self.vectors, (2 * self.capacity + 8) * sizeof(Vector))
            if last == NULL:
                raise MemoryError()
            self.vectors, self.capacity = last, 2 * self.capacity + 8
        self.vectors[self.length] = Vector(start, length, stride, count)
        self.length += 1
        return 0


@cython.final
cdef class View:
    """The bytes that a layout names, from the position ``origin``. ``tiled`` repeats it."""

    def __cinit__(self, Layout layout not None, origin, bint tiled=False):
        low, high = layout.true_bounds
        if origin + low < 0 or origin + high > LAST_POSITION:
            raise ValueError(
                f"the view covers bytes {origin + low} to {origin + high}, which no file has")
        self.layout, self.origin = layout, origin
        if tiled and layout.nbytes and layout.extent > 0:
            self.layout = layouts.contiguous(
                1 + (LAST_POSITION - origin - high) // max(layout.extent, layout.nbytes), layout)
        cdef const Tree* tree = <Tree*>self.layout.tree
        self.nbytes, self.is_regular = tree.nbytes, tree.block_count == 0
        self.run_bytes = <double>tree.nbytes / tree.run_count if tree.nbytes else 1
        if ascends(<Tree*>layout.tree):
            self.ascending_bytes = self.nbytes if layout.extent >= high - low else layout.nbytes

    cdef int64_t run_at(self, int64_t offset, int64_t* length) noexcept:
        """Return the position of an offset, and set the length of the run from there."""
        return self.origin + <intptr_t>contiguous_run(NULL, self.layout.tree, offset, length)

    cpdef int64_t position_of(self, int64_t offset) noexcept:
        """Return the position of an offset."""
        cdef int64_t length
        return self.run_at(offset, &length)

    cpdef int64_t offset_of(self, int64_t position, int64_t low, int64_t high) noexcept:
        """Return the first offset from ``low`` that lies at or past a position; else ``high``."""
        cdef int64_t middle, found, length
        if low == high or self.position_of(high - 1) < position:
            return high
        while low < high:
            middle = low + (high - low) // 2
            found = self.run_at(middle, &length)
            if found >= position:
                high = middle
            elif position - found < length:
                return middle + position - found
            else:
                low = middle + length
        return high

    cdef int64_t sift(self, char* packed, const char* window, int64_t span, int64_t offset,
                      int64_t nbytes) noexcept:
        """Pack bytes from a copy of the file that starts at their first; return their number."""
        cdef int64_t position = self.position_of(offset)
        nbytes = self.offset_of(position + span, offset, offset + nbytes) - offset
        with nogil:
            pack(packed, window + (self.origin - position), self.layout.tree, offset, nbytes)
        return nbytes

    cdef Runs list_runs(self, RunList listed, int64_t offset, int64_t nbytes) except *:
        """Fill a list with the runs of some ascending bytes."""
        cdef const Tree* tree = <Tree*>self.layout.tree
        listed.length = 0
        if nbytes:
            list_loops(listed, self.origin + tree.displacement, tree, 0, offset, nbytes)
        return runs_of(listed)


def at_displacements(const int64_t[::1] displacements, Layout item not None):
    """Return the layout of an item at each displacement, with no Python object for each."""
    cdef Py_ssize_t count = len(displacements)
    return block_layout(count, &displacements[0], NULL, [item] * count)


cdef bint ascends(const Tree* tree) noexcept:
    """Whether each byte of a tree lies after the one before."""
    cdef int64_t low = 0, high = 0 if tree.block_count else tree.body_bytes
    cdef int64_t index, start
    cdef const Block* block
    for index in range(tree.block_count):
        block = tree.blocks + index
        start = block.displacement + (0 if block.child == NULL else block.child.low)
        if index == 0:
            low = start
        elif start < high:
            return False
        if block.child == NULL:
            high = start + block.end - (block[-1].end if index else 0)
        elif ascends(block.child):
            high = block.displacement + block.child.high
        else:
            return False
    for index in reversed(range(tree.loop_count)):
        if tree.loops[index].stride < high - low:
            return False
        high += (tree.loops[index].count - 1) * tree.loops[index].stride
    return True


cdef int list_loops(RunList listed, int64_t base, const Tree* tree, int level, int64_t offset,
                    int64_t nbytes) except -1:
    """List a range of the bytes that the loops from ``level`` inwards cover."""
    if level == tree.loop_count:
        if tree.block_count:
            return list_blocks(listed, base, tree, offset, offset + nbytes)
        return listed.add(base + offset, nbytes, 0, 1)
    cdef Loop loop = tree.loops[level]
    cdef int64_t count, part
    if offset:
        base += offset // loop.nbytes * loop.stride
        offset %= loop.nbytes
    while nbytes:
        count, part = 1, min(loop.nbytes - offset, nbytes)
        if part == loop.nbytes and level + 1 == tree.loop_count and not tree.block_count:
            count = nbytes // part
            listed.add(base, part, loop.stride, count)
        else:
            list_loops(listed, base, tree, level + 1, offset, part)
        nbytes -= count * part
        base += count * loop.stride if nbytes else 0
        offset = 0
    return 0


cdef int list_blocks(
        RunList listed, int64_t base, const Tree* tree, int64_t offset, int64_t end) except -1:
    cdef int64_t index = 0, last = tree.block_count - 1 if offset else 0, middle, part
    cdef const Block* block
    while index < last:
        middle = (index + last) // 2
        if tree.blocks[middle].end <= offset:
            index = middle + 1
        else:
            last = middle
    cdef int64_t skipped = offset - (tree.blocks[index - 1].end if index else 0)
    block = tree.blocks + index
    while offset < end:
        part = min(block.end, end) - offset
        if block.child == NULL:
            listed.add(base + block.displacement + skipped, part, 0, 1)
        else:
            list_loops(listed, base + block.displacement + block.child.displacement, block.child, 0,
                       skipped, part)
        offset, skipped = offset + part, 0
        block += 1
    return 0


cdef void move_runs(
        Runs runs, char* window, int64_t start, char* packed, bint packs) noexcept nogil:
    """Pack runs out of a copy of the file from the position ``start``, or unpack them into it."""
    cdef Tree[2] storage  # for a tree and its one loop
    cdef Vector vector
    cdef Py_ssize_t index
    cdef int64_t run
    cdef char* first
    memset(storage, 0, sizeof(storage))
    storage[0].loop_count = 1
    for index in range(runs.length):
        vector = runs.vectors[index]
        first = window + (vector.start - start)
        if vector.count >= KERNEL_RUNS:
            storage[0].nbytes, storage[0].body_bytes = vector.count * vector.length, vector.length
            (<Loop*>storage[0].loops)[0] = Loop(vector.count, vector.stride, vector.length)
            if packs:
                pack(packed, first, <Node*>storage, 0, storage[0].nbytes)
            else:
                unpack(first, <Node*>storage, 0, packed, storage[0].nbytes)
            packed += storage[0].nbytes
            continue
        for run in range(vector.count):
            if packs:
                memcpy(packed, first + run * vector.stride, vector.length)
            else:
                memcpy(first + run * vector.stride, packed, vector.length)
            packed += vector.length


cdef Runs unite(RunList united, const Runs* lists, int count, int64_t low, int64_t high) except *:
    """Fill a list with the bytes that any of some lists name, all from ``low`` to ``high``.

    Adding up their lengths would not show that there are no gaps, since they may overlap. So they
    are marked on a map, in the largest unit that divides them all.
    """
    cdef int64_t bits = 0, first, end
    cdef const Vector* vector
    cdef Py_ssize_t index
    cdef int source
    for source in range(count):
        for index in range(lists[source].length):
            vector = lists[source].vectors + index
            bits |= (vector.start - low) | vector.length | vector.stride
    cdef int shift = trailing_zeros(bits)
    cdef int64_t units = (high - low) >> shift
    storage = bytearray(units)
    cdef char* marks = storage
    for source in range(count):
        for index in range(lists[source].length):
            vector = lists[source].vectors + index
            mark(marks + ((vector.start - low) >> shift), vector.length >> shift,
                 vector.stride >> shift, vector.count)
    united.length = end = 0
    while end < units:
        first = find(marks, 1, end, units)
        end = find(marks, 0, first, units)
        united.add(low + (first << shift), (end - first) << shift, 0, 1)
    return runs_of(united)


cdef inline void mark(char* marks, int64_t length, int64_t stride, int64_t count) noexcept:
    cdef int64_t run
    if length == 1:
        for run in range(count):
            marks[run * stride] = 1
    else:
        for run in range(count):
            memset(marks + run * stride, 1, length)


cdef inline int64_t find(const char* marks, int wanted, int64_t start, int64_t end) noexcept:
    cdef const char* found = <char*>memchr(marks + start, wanted, end - start)
    return end if found == NULL else found - marks
