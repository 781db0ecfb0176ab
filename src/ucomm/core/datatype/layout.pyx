"""Layouts: the description of noncontiguous data, and the routines that pack and unpack it.

A layout says where in memory each byte of the *packed* form lies. It is an immutable tree of
strided loops and block lists, which describes array views, lists of arrays and MPI's derived
datatypes alike. A *run* is a contiguous range of bytes. Strides and displacements are always in
bytes. The work is done in ``kernels/layout*.c``.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport ENOMEM, errno
from libc.stdint cimport INT64_MAX, int64_t, uintptr_t
from libc.stdlib cimport free


cdef extern from "kernels/layout.h" nogil:
    bint ucomm_is_run(const Node* node)
    Node* ucomm_build_loops(int, const int64_t*, const int64_t*, const Node*, int64_t)
    Node* ucomm_build_blocks(int64_t, const int64_t*, const int64_t*, const Node**)
    void ucomm_pack(char*, const char*, const Node*, int64_t, int64_t)
    void ucomm_pack_for_peer(CopyTuner*, char*, const char*, const Node*, int64_t, int64_t)
    void ucomm_unpack(char*, const Node*, int64_t, const char*, int64_t)
    void ucomm_copy_between(char*, const Node*, const char*, const Node*, int64_t)
    char* ucomm_contiguous_run(char*, const Node*, int64_t, int64_t*)

cdef extern from "kernels/copy.h" nogil:
    void ucomm_stream_copy(char*, const char*, int64_t)


cdef enum:
    MAX_DEPTH = 256  # Packing recurses into block lists, and must fit the stack of any thread.

cdef Node EMPTY_TREE  # what a new Layout points to until `adopt` gives it a tree


@cython.final
@cython.no_gc
@cython.auto_pickle(False)
@cython.freelist(16)
cdef class Layout:
    """An arrangement of `nbytes` bytes around a base address, made by this module's functions.

    `lower_bound` and `extent` are MPI's: they say how far apart repetitions lie. The methods that
    touch memory take a contiguous buffer, and as `origin` the offset of the base address in it.
    """

    def __cinit__(self):
        self.tree = &EMPTY_TREE
        self.alignment = 1

    def __init__(self):
        raise TypeError("layouts are made by run(), strided(), vector() and their like")

    def __dealloc__(self):
        if self.tree != &EMPTY_TREE:
            free(self.tree)

    @property
    def true_bounds(self):
        """The displacement of the lowest byte, and that of the byte after the highest."""
        return self.tree.low, self.tree.high

    @property
    def structure(self):
        """The number of loops and of blocks in the root node, after normalization."""
        return self.tree.loop_count, self.tree.block_count

    def run_at(self, int64_t offset):
        """Return the displacement of a packed offset, and the length of the run from there."""
        cdef int64_t length
        check_range(self, offset, 1)
        cdef char* address = contiguous_run(NULL, self.tree, offset, &length)
        return <int64_t><uintptr_t>address, length

    def pack(self, memory, int64_t offset, int64_t nbytes, *, int64_t origin=0):
        """Return `nbytes` of the packed stream, from `offset`."""
        check_range(self, offset, nbytes)
        packed = PyBytes_FromStringAndSize(NULL, nbytes)
        cdef char* base = base_address(self, memory, origin, PyBUF_SIMPLE)
        pack(PyBytes_AS_STRING(packed), base, self.node, offset, nbytes)
        return packed

    def pack_for_peer(
        self, packed, memory, int64_t offset, *, bint streaming,
        bint trial, int64_t origin=0,
    ):
        """Pack as into a peer's shared memory, with the tuner's choice forced; for tests."""
        cdef CopyTuner copy_tuner = CopyTuner(0 if trial else INT64_MAX, 2 if streaming else -1)
        cdef int64_t nbytes = memoryview(packed).nbytes
        check_range(self, offset, nbytes)
        cdef char* target = base_address(run(nbytes), packed, 0, PyBUF_WRITABLE)
        cdef char* base = base_address(self, memory, origin, PyBUF_SIMPLE)
        pack_for_peer(&copy_tuner, target, base, self.node, offset, nbytes)

    def unpack(self, memory, int64_t offset, bytes packed not None, *, int64_t origin=0):
        """Unpack `packed`, which holds the packed form from `offset` on, into `memory`."""
        check_range(self, offset, len(packed))
        cdef char* base = base_address(self, memory, origin, PyBUF_WRITABLE)
        unpack(base, self.node, offset, packed, len(packed))

    def copy_from(
        self, memory, Layout source not None, source_memory, int64_t nbytes, *,
        int64_t origin=0, int64_t source_origin=0,
    ):
        """Fill the first `nbytes` of this layout from those of `source`."""
        check_range(self, 0, nbytes)
        check_range(source, 0, nbytes)
        cdef char* target_base = base_address(self, memory, origin, PyBUF_WRITABLE)
        cdef char* source_base = base_address(source, source_memory, source_origin, PyBUF_SIMPLE)
        copy_between(target_base, self.node, source_base, source.node, nbytes)


# ---- For other compiled modules ----

pack = ucomm_pack
pack_for_peer = ucomm_pack_for_peer
stream_copy = ucomm_stream_copy
unpack = ucomm_unpack
copy_between = ucomm_copy_between
contiguous_run = ucomm_contiguous_run


cdef Layout strided_layout(
    int ndim, const int64_t* shape, const int64_t* strides, int64_t itemsize
):
    cdef int axis
    check_size(itemsize)
    for axis in range(ndim):
        check_size(shape[axis])
    return adopt(ucomm_build_loops(ndim, shape, strides, NULL, itemsize), None)


cdef Layout block_layout(
    Py_ssize_t count, const int64_t* displacements, const int64_t* lengths, list children
):
    cdef Py_ssize_t index
    cdef const Node** trees = NULL
    cdef tuple borrowed = None
    if children is not None:
        borrowed = tuple(children)
        if len(borrowed) != count:
            raise ValueError(f"{count} blocks cannot have {len(borrowed)} children")
        storage = bytearray(count * sizeof(Node*))
        trees = <const Node**><char*>storage
    for index in range(count):
        if borrowed is None or borrowed[index] is None:
            check_size(lengths[index])
        else:
            trees[index] = (<Layout?>borrowed[index]).tree
    return adopt(ucomm_build_blocks(count, displacements, lengths, trees), borrowed)


# ---- Constructors ----


def run(int64_t nbytes, int64_t alignment=1):
    """Return a contiguous run, such as one number. `struct` pads its extent to `alignment`."""
    if alignment < 1:
        raise ValueError(f"the alignment must be positive, not {alignment}")
    cdef Layout layout = strided_layout(0, NULL, NULL, nbytes)
    layout.alignment = alignment
    return layout


def strided(shape, strides, int64_t itemsize):
    """Return the layout of an array's items, in C order."""
    check_same_length(dict(shape=shape, strides=strides))
    cdef Integers counts = Integers(shape), steps = Integers(strides)
    return strided_layout(counts.count, counts.values, steps.values, itemsize)


def blocks(displacements, contents):
    """Return blocks in the order given. Each of `contents` is a layout, or a number of bytes."""
    check_same_length(dict(displacements=displacements, contents=contents))
    cdef Integers places = Integers(displacements)
    cdef Integers lengths = Integers([0 if isinstance(each, Layout) else each for each in contents])
    children = [each if isinstance(each, Layout) else None for each in contents]
    return block_layout(places.count, places.values, lengths.values, children)


def contiguous(int64_t count, Layout item not None):
    """Return `count` items, one extent apart, as `MPI_Type_contiguous` does."""
    return repeat(count, item.extent, item)


def vector(int64_t count, int64_t block_length, int64_t stride, Layout item not None):
    """Return evenly spaced blocks of items, as `MPI_Type_create_hvector` does."""
    return repeat(count, stride, repeat(block_length, item.extent, item))


def indexed(block_lengths, displacements, Layout item not None):
    """Return blocks of items at any displacements, as `MPI_Type_create_hindexed` does."""
    check_same_length(dict(block_lengths=block_lengths, displacements=displacements))
    return combine(block_lengths, displacements, [item] * len(displacements))


def struct(block_lengths, displacements, items):
    """Return blocks of different items, as `MPI_Type_create_struct` does.

    Unless a member was resized, the extent is padded to the strictest alignment among them.
    """
    check_same_length(dict(block_lengths=block_lengths, displacements=displacements, items=items))
    cdef Layout layout = combine(block_lengths, displacements, items)
    if not layout.is_resized:
        low, extent = <object>layout.lower_bound, <object>layout.extent
        set_bounds(layout, low, extent + -extent % layout.alignment)
    return layout


def subarray(sizes, subsizes, starts, Layout item not None, order="C"):
    """Return a box within an array, as `MPI_Type_create_subarray` does; `order` is C or F."""
    check_same_length(dict(sizes=sizes, subsizes=subsizes, starts=starts))
    if order not in ("C", "F"):
        raise ValueError(f"the order must be 'C' or 'F', not {order!r}")
    cdef Integers whole = Integers(sizes), inner = Integers(subsizes), first = Integers(starts)
    cdef Layout box = item
    cdef object stride = item.extent, displacement = 0
    for axis in reversed(range(whole.count)) if order == "C" else range(whole.count):
        size, subsize, start = whole[axis], inner[axis], first[axis]
        if not 0 <= start <= start + subsize <= size:
            raise ValueError(f"{subsize} items from {start} do not fit axis {axis} of size {size}")
        box = repeat(subsize, stride, box)
        displacement += start * stride
        stride *= size
    return resized(combine([1], [displacement], [box]), 0, stride)


def resized(Layout item not None, lower_bound, extent):
    """Return the same data with other bounds, as `MPI_Type_create_resized` does."""
    cdef Layout layout = repeat(1, 0, item)
    set_bounds(layout, lower_bound, extent)
    layout.is_resized = True
    return layout


# ---- Helpers. Bounds are worked out in Python's integers, so that overflow raises. ----


cdef Layout adopt(Node* tree, borrowed):
    """Wrap a tree from one of the C builders in a Layout, whose bounds are those of the data."""
    if tree == NULL:
        if errno == ENOMEM:
            raise MemoryError()
        raise OverflowError("the layout's size or addresses do not fit in 64 bits")
    cdef Layout layout = Layout.__new__(Layout)
    layout.tree = tree
    if tree.depth > MAX_DEPTH:
        raise ValueError(f"a layout cannot nest more than {<int>MAX_DEPTH} irregular levels")
    layout.node = NULL if ucomm_is_run(tree) and tree.displacement == 0 else tree
    layout.nbytes = tree.nbytes
    layout.lower_bound = tree.low
    layout.extent = tree.high - tree.low
    # A tree without block lists points into no other.
    layout.borrowed = borrowed if tree.block_count else None
    return layout


cdef Layout repeat(int64_t count, int64_t stride, Layout item):
    """Return `count` copies of `item`, `stride` bytes apart."""
    check_size(count)
    # Borrow from the owner of the block list itself, so that no long chain has to be freed.
    owner = item.borrowed if isinstance(item.borrowed, Layout) else item
    cdef Layout layout = adopt(ucomm_build_loops(1, &count, &stride, item.tree, 0), owner)
    if count and has_bounds(item):
        reach = <object>(count - 1) * <object>stride
        low, extent = <object>item.lower_bound, <object>item.extent
        set_bounds(layout, low + min(reach, 0), extent + abs(reach))
        layout.alignment = item.alignment
        layout.is_resized = item.is_resized
    return layout


cdef Layout combine(block_lengths, displacements, items):
    """Return blocks of items at the given displacements, with the bounds that MPI defines."""
    cdef Layout member
    cdef Integers places = Integers(displacements)
    cdef list members = []
    # Equal blocks share one layout, which lets the builder see when they form a loop.
    cdef dict known = {}
    for key in zip(block_lengths, items):
        if key not in known:
            known[key] = contiguous(*key)
        members.append(known[key])
    cdef Layout layout = block_layout(places.count, places.values, NULL, members)

    for member in known.values():
        layout.alignment = max(layout.alignment, member.alignment)
        layout.is_resized |= member.is_resized
    lows, highs = [], []
    for index, member in enumerate(members):
        # In MPI, bounds that were set by resizing override all others.
        if has_bounds(member) and member.is_resized == layout.is_resized:
            low = places[index] + <object>member.lower_bound
            lows.append(low)
            highs.append(low + <object>member.extent)
    if lows:
        set_bounds(layout, min(lows), max(highs) - min(lows))
    return layout


cdef set_bounds(Layout layout, lower_bound, extent):
    if max(abs(lower_bound), abs(extent)) > INT64_MAX:
        raise OverflowError(f"lower bound {lower_bound} and extent {extent} do not fit in 64 bits")
    layout.lower_bound = lower_bound
    layout.extent = extent


cdef bint has_bounds(Layout layout) noexcept:
    """Whether a layout counts towards the bounds of another. An empty one does only if resized."""
    return layout.nbytes > 0 or layout.is_resized


@cython.final
@cython.internal
@cython.auto_pickle(False)
cdef class Integers:
    """A sequence of Python integers as a C array."""

    cdef bytearray storage
    cdef int64_t* values
    cdef Py_ssize_t count

    def __cinit__(self, sequence):
        cdef tuple numbers = tuple(sequence)
        cdef Py_ssize_t index
        self.count = len(numbers)
        self.storage = bytearray(self.count * sizeof(int64_t))
        self.values = <int64_t*><char*>self.storage
        for index in range(self.count):
            self.values[index] = numbers[index]

    def __getitem__(self, Py_ssize_t index):
        return self.values[index]


cdef check_same_length(dict sequences):
    if len({len(sequence) for sequence in sequences.values()}) > 1:
        lengths = ", ".join([f"{len(value)} {name}" for name, value in sequences.items()])
        raise ValueError(f"the sequences differ in length: {lengths}")


cdef inline int check_size(int64_t size) except -1:
    if size < 0:
        raise ValueError(f"a count or length in a layout cannot be negative, but one is {size}")
    return 0


cdef int check_range(Layout layout, int64_t offset, int64_t nbytes) except -1:
    if offset < 0 or nbytes < 0 or nbytes > layout.nbytes - offset:
        raise ValueError(
            f"{nbytes} bytes from offset {offset} are not within a layout of {layout.nbytes} bytes"
        )
    return 0


cdef char* base_address(Layout layout, memory, int64_t origin, int flags) except? NULL:
    """Return the address of `origin` in a buffer, after checking that the layout fits in it."""
    cdef Py_buffer view
    PyObject_GetBuffer(memory, &view, flags)
    cdef uintptr_t start = <uintptr_t>view.buf
    length = <object>view.len
    PyBuffer_Release(&view)
    low, high = [bound + <object>origin for bound in layout.true_bounds]
    if layout.nbytes and (low < 0 or high > length):
        raise ValueError(f"the layout covers bytes {low} to {high} of a buffer of {length}")
    return <char*>(start + <uintptr_t>origin)
