"""The memory side of a file access: any host or device buffer, as a stream of packed bytes."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport Buffer, as_buffer, as_output, device_error, require_intact
from ucomm.core.datatype.layout cimport Layout, contiguous_run
from ucomm.core.datatype.reduction cimport BFLOAT16
from ucomm.core.datatype.view cimport allocate, deallocate, download_view, pack_view, unpack_view

import numpy as np

from ucomm.core.arrays.subclasses import own_hooks
from ucomm.core.datatype.layout import strided

cnp.import_array()


@cython.final
cdef class Scratch:
    """Memory that is reused from one step of an access to the next."""

    def __dealloc__(self):
        deallocate(self.memory)

    cdef char* reserve(self, int64_t nbytes) except NULL:
        """Return room for so many bytes. What it held may be lost."""
        if self.memory == NULL or nbytes > self.capacity:
            deallocate(self.memory)
            self.memory, self.capacity = allocate(nbytes), nbytes
            if self.memory == NULL:
                raise MemoryError(f"no memory for {nbytes} bytes on their way to or from a file")
        return self.memory


@cython.final
@cython.freelist(8)
cdef class Data:
    """What is written to a file or read from one. `data_of` makes it from an array."""

    @property
    def nbytes(self):
        return self.view.descriptor.nbytes

    @property
    def on_device(self):
        return self.view.mem_info != NULL

    @property
    def array(self):
        """A NumPy view of the array. On a device, it serves only for its dtype and shape."""
        return (<Buffer?>self.owner).array

    def finish(self):
        """Return the array, once it has been filled."""
        return (<Buffer?>self.owner).result()

    def transposed(self):
        """Return the same array's items in Fortran order."""
        array = self.array.T
        cdef Layout layout = strided(array.shape, array.strides, array.itemsize)
        cdef Data data = Data.__new__(Data)
        data.view, data.owner, data.layout = self.view, self.owner, layout
        data.view.layout = layout.node
        return data

    def pack(self, int64_t offset, int64_t nbytes):
        """Return a copy of some of the bytes."""
        cdef cnp.ndarray packed = np.empty(nbytes, np.uint8)
        if nbytes:
            copy_out(self, offset, nbytes, packed.data)
        return packed

    def unpack(self, int64_t offset, const unsigned char[::1] packed):
        """Overwrite some of the bytes."""
        self.store(offset, <const char*>&packed[0], len(packed))

    cdef char* find(self, int64_t offset, int64_t nbytes) noexcept:
        """Return the address of some bytes if they are one run of host memory, and else NULL."""
        cdef int64_t length
        cdef char* run = contiguous_run(self.view.data, self.view.layout, offset, &length)
        return run if length >= nbytes and self.view.mem_info == NULL else NULL

    cdef char* fetch(self, int64_t offset, int64_t nbytes, char* spare) except? NULL:
        """Return some bytes: where they lie if `find` can, or else packed into ``spare``."""
        cdef char* run = self.find(offset, nbytes)
        if run != NULL or nbytes == 0:
            return run
        copy_out(self, offset, nbytes, spare)
        return spare

    cdef int store(self, int64_t offset, const char* packed, int64_t nbytes) except -1:
        """Unpack some bytes, unless they were read to where they belong."""
        if nbytes and packed != self.find(offset, nbytes):
            with nogil:
                unpack_view(&self.view, offset, packed, nbytes)
        return require_intact(&self.view)


cdef int copy_out(Data data, int64_t offset, int64_t nbytes, char* packed) except -1:
    cdef bint copied = True
    with nogil:
        if data.view.mem_info == NULL:
            pack_view(packed, &data.view, offset, nbytes)
        else:
            copied = download_view(packed, &data.view, offset, nbytes)
    if not copied:
        raise device_error("reading a device array")
    return 0


def data_of(array, str name, bint writable=False):
    """Describe an argument that is an array of any library, with its bytes as they lie."""
    if own_hooks(type(array)):
        raise TypeError(
            f"{name} is a {type(array).__name__}, whose items mean more than the numbers that a "
            "file holds; pass a plain view")
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        array = array.view(array.dtype.newbyteorder("="))  # or all of it would be copied
    cdef Buffer buffer = as_output(array, name) if writable else as_buffer(array)
    if buffer is None:
        kind = f"of dtype {array.dtype}" if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"{name} must be an array of plain data, not {kind}")
    if buffer.view.descriptor.dtype == BFLOAT16:
        raise TypeError(f"{name} is of bfloat16, which a .npy file cannot name; view it as int16")
    cdef Data data = Data.__new__(Data)
    data.view, data.owner = buffer.view, buffer
    return data
