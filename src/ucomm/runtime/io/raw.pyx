"""One rank's descriptor of a file, and the accesses that it makes without the other ranks.

Reading may cover the gaps between short runs, which is known as *data sieving*. Writing never
does, so it needs no locks.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, EIO, errno
from libc.stdint cimport int64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.uio cimport iovec
from posix.unistd cimport close, getpid, pread, pwrite

from ucomm.runtime.io.data cimport Data, Scratch
from ucomm.runtime.io.view cimport RunList, Runs, Vector, View, bytes_of, count_of, end_of

import os


cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(int, const iovec*, unsigned long, const iovec*, unsigned long, long)

cdef extern from "<sys/vfs.h>" nogil:
    struct statfs:
        long f_type
    int fstatfs(int descriptor, statfs* answer)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef enum:
    WINDOW_BYTES = 524288  # of the file, in one step of a read; they stay in the cache
    MAPPED_BYTES = 8388608  # the same for a write, in which the kernel can then use large pages
    LISTED_RUNS = 131072  # in one step
    LONG_RUN_BYTES = 65536
    CALL_BYTES = 67108864  # in one system call, which no signal ends
    MAPPED_RUNS = 16  # fewer do not pay for a mapping,
    MAPPED_SPACING = 2048  # and neither do those that are further apart, in bytes
    IOVECS = 1024  # the most that a system call takes
    POPULATE_WRITE = 23  # from Linux 5.14, and so not in all headers

# tmpfs, ext4, XFS, Btrfs, F2FS and overlayfs. All who use such a file share one copy of each page.
cdef frozenset LOCAL_FILE_SYSTEMS = frozenset(
    [0x01021994, 0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x794C7630])


cpdef object file_error(str call, int code, path, str text=None):
    """Return the OSError of an errno, which names the call and the file."""
    return OSError(code, f"{call}: {text or os.strerror(code)}", path)


@cython.final
cdef class RawFile:
    """Owns an open ``descriptor``. ``is_local`` says that the file is on this machine's disks."""

    def __cinit__(self, int descriptor, path):
        cdef statfs answer
        self.descriptor, self.path = descriptor, path
        self.is_local = fstatfs(descriptor, &answer) == 0 and answer.f_type in LOCAL_FILE_SYSTEMS

    def __dealloc__(self):
        if self.descriptor >= 0:
            close(self.descriptor)

    def close(self):
        """Close the file, unless that has been done. A file server may report lost writes now."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    cpdef int64_t size(self) except -1:
        """Return the file's size."""
        cdef struct_stat answer
        if fstat(self.descriptor, &answer):
            raise file_error("fstat", errno, self.path)
        return answer.st_size

    cpdef int64_t write(self, str call, View view, int64_t offset, Data data) except -1:
        """Write all of the data from an offset of the view, and return its size."""
        return self.transfer(call, view, offset, data, True)

    cpdef int64_t read(self, str call, View view, int64_t offset, Data data) except -1:
        """Read from an offset of the view, and return how many bytes lay before the file's end."""
        return self.transfer(call, view, offset, data, False)

    cdef int64_t transfer(
            self, str call, View view, int64_t offset, Data data, bint writes) except -1:
        """Go through an access in steps: a long run, or the short ones in a window of the file."""
        cdef int64_t total = data.view.descriptor.nbytes, done = 0, position, length, moved, span
        cdef int64_t window = MAPPED_BYTES if writes else WINDOW_BYTES
        cdef bint ascends = offset + total <= view.ascending_bytes, is_one_run
        cdef Scratch staging = None, sieve = None
        cdef RunList listed = None
        cdef char* packed
        while done < total:
            position = view.run_at(offset + done, &length)
            is_one_run = length >= min(total - done, <int64_t>LONG_RUN_BYTES) or not ascends
            if is_one_run:
                length = min(length, total - done)
            else:
                length = <int64_t>min(view.run_bytes * LISTED_RUNS, min(total - done, window))
                length = view.offset_of(position - position % window + window, offset + done,
                                        offset + done + length) - offset - done
            packed = data.find(done, length)
            if packed == NULL:
                length = min(length, window)
                staging = staging or Scratch.__new__(Scratch)
                packed = staging.reserve(min(total, window))
                if writes:
                    packed = data.fetch(done, length, packed)
            if is_one_run:
                moved = self.move_run(call, position, packed, length, writes)
            elif writes:
                listed, moved = listed or RunList.__new__(RunList), length
                self.write_runs(call, view.list_runs(listed, offset + done, length), packed)
            else:
                span = view.position_of(offset + done + length - 1) + 1 - position
                if span * view.run_bytes > length * SIEVE_BYTES:
                    listed = listed or RunList.__new__(RunList)
                    moved = self.move_each(
                        call, view.list_runs(listed, offset + done, length), packed, False)
                else:
                    sieve = sieve or Scratch.__new__(Scratch)
                    span = self.move_run(call, position, sieve.reserve(span), span, False)
                    moved = view.sift(packed, sieve.memory, span, offset + done, length)
            if not writes:
                data.store(done, packed, moved)
            done += moved
            if moved < length or done == total:
                break
            PyErr_CheckSignals()
        return done

    cdef int64_t move_run(
            self, str call, int64_t position, char* memory, int64_t nbytes, bint writes) except -1:
        """Write or read one run, and return its length; less where the file ends."""
        cdef int64_t done = 0, moved, part
        cdef int code
        while done < nbytes:
            part = min(nbytes - done, <int64_t>CALL_BYTES)
            with nogil:
                if writes:
                    moved = pwrite(self.descriptor, memory + done, part, position + done)
                else:
                    moved = pread(self.descriptor, memory + done, part, position + done)
                code = errno if moved < 0 else EIO
            if moved > 0:
                done += moved
            elif moved == 0 and not writes:
                break
            elif code != EINTR:
                raise file_error(call, code, self.path)
            if done < nbytes:
                PyErr_CheckSignals()
        return done

    cdef int64_t move_each(self, str call, Runs runs, char* packed, bint writes) except -1:
        """As `move_run`, for each of some runs."""
        cdef int64_t done = 0, moved, run
        cdef Vector vector
        cdef Py_ssize_t index
        for index in range(runs.length):
            vector = runs.vectors[index]
            for run in range(vector.count):
                moved = self.move_run(
                    call, vector.start + run * vector.stride, packed + done, vector.length, writes)
                done += moved
                if moved < vector.length:
                    return done
        return done

    cdef int write_runs(self, str call, Runs runs, char* packed) except -1:
        """Write some runs, and no byte between them."""
        cdef int64_t count = count_of(runs), end = end_of(runs)
        cdef bint is_stored = False
        if self.is_local and count >= MAPPED_RUNS and (
                end - runs.vectors.start <= count * MAPPED_SPACING):
            # A mapping cannot lengthen the file.
            self.move_run(call, end - 1, packed + bytes_of(runs) - 1, 1, True)
            with nogil:
                is_stored = store_in_mapping(self.descriptor, runs, packed)
        if not is_stored:
            self.move_each(call, runs, packed, True)  # which names what is wrong, if anything is
        return 0


cdef bint store_in_mapping(int descriptor, Runs runs, char* packed) noexcept nogil:
    """Copy runs into the page cache, many to a system call. False if any may be missing.

    The kernel does the copying, so that a full disk or a shortened file is no SIGBUS.
    """
    cdef iovec[IOVECS] targets
    cdef iovec source = iovec(packed, 0)
    cdef int64_t low = runs.vectors.start - runs.vectors.start % getpagesize()
    cdef int64_t nbytes = end_of(runs) - low, run
    cdef char* mapping = <char*>mmap(
        NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, low)
    if mapping == <char*>MAP_FAILED:
        return False
    madvise(mapping, nbytes, POPULATE_WRITE)
    cdef bint succeeded = True
    cdef int count = 0, process = getpid()
    cdef Vector vector
    cdef Py_ssize_t index
    for index in range(runs.length):
        vector = runs.vectors[index]
        for run in range(vector.count):
            targets[count] = iovec(mapping + (vector.start - low + run * vector.stride),
                                   vector.length)
            source.iov_len += vector.length
            count += 1
            if count == IOVECS or (index + 1 == runs.length and run + 1 == vector.count):
                succeeded = succeeded and (
                    process_vm_readv(process, targets, count, &source, 1, 0)
                    == <ssize_t>source.iov_len)
                source, count = iovec(<char*>source.iov_base + source.iov_len, 0), 0
    munmap(mapping, nbytes)
    return succeeded
