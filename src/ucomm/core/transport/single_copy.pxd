# Copies between two processes of a host with one pass over the data, by Linux's cross-memory
# attach (CMA): `process_vm_readv` and `process_vm_writev`.
#
# The kernel may forbid it, and a pid may mean another process in our namespace, or after the peer's
# death. So each read also fetches the peer's *cookie*, a random word that it clears before it gives
# up its buffers. A write is made only right after a pidfd has shown the peer to be alive, and the
# cookie that it has not become another program.

from libc.errno cimport EFAULT, errno
from libc.stdint cimport int64_t, uint64_t
from posix.uio cimport iovec
from posix.unistd cimport close

from ucomm.core.datatype.layout cimport contiguous_run
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys.system cimport (
    POLLIN, compare_and_swap, load_acquire, open_pidfd, pollfd, ppoll, store_release, timespec)


cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(int pid, const iovec* local, unsigned long local_count,
                             const iovec* remote, unsigned long remote_count, unsigned long flags)
    ssize_t process_vm_writev(int pid, const iovec* local, unsigned long local_count,
                              const iovec* remote, unsigned long remote_count, unsigned long flags)

cdef enum:
    MAX_RUNS = 12
    RUN_SLOTS = 13  # one more for the cookie
    SHORTEST_PIECE = 131072  # of a copy that both ends make, but for its last
    SENDER_MAY_HELP = 1  # in the lowest bit of `SharedCopy.unclaimed`

cdef struct Runs:  # a buffer as a list of contiguous runs of bytes
    int64_t count  # 0 if it cannot be copied in this way
    iovec items[RUN_SLOTS]

cdef struct ProcessId:  # what a process tells its peer about itself
    int64_t pid
    uint64_t* cookie_address
    uint64_t cookie

cdef struct RemoteProcess:
    ProcessId identity
    int pidfd  # -1 if there is none
    bint is_readable
    bint is_writable

# The copy that a receiver is making, in shared memory. The receiver claims pieces from the front,
# and the sender from the back. The other fields stay as they are while a claim is held.
cdef struct SharedCopy:
    int64_t unclaimed  # twice the bytes, and `SENDER_MAY_HELP`
    int64_t piece  # the most bytes of a claim
    int64_t written  # bytes of the sender's claims that it is done with
    int64_t has_failed  # the sender could not write one
    int64_t withdrawals  # how often the sender gave a pending send's buffer back to its program
    int64_t nbytes
    void* send  # the sender's name for the message
    Runs target


cdef inline void list_runs(Runs* runs, const BufferView* view) noexcept nogil:
    """List the runs of a view, if it is in host memory and has few."""
    cdef int64_t offset = 0
    cdef int64_t length
    runs.count = 0
    while view.mem_info == NULL and offset < view.descriptor.nbytes and runs.count < MAX_RUNS:
        runs.items[runs.count].iov_base = contiguous_run(view.data, view.layout, offset, &length)
        length = min(length, view.descriptor.nbytes - offset)
        runs.items[runs.count].iov_len = length
        runs.count += 1
        offset += length
    if offset < view.descriptor.nbytes:
        runs.count = 0


cdef inline void slice_runs(Runs* part, const Runs* whole, int64_t offset,
                            int64_t nbytes) noexcept nogil:
    cdef int64_t length
    cdef int index
    part.count = 0
    for index in range(min(whole.count, <int64_t>MAX_RUNS)):
        length = min(<int64_t>whole.items[index].iov_len - offset, nbytes)
        if length > 0:
            part.items[part.count].iov_base = <char*>whole.items[index].iov_base + offset
            part.items[part.count].iov_len = length
            part.count += 1
            nbytes -= length
        offset = max(0, offset - <int64_t>whole.items[index].iov_len)


cdef inline void append_word(Runs* runs, uint64_t* word) noexcept nogil:
    runs.items[runs.count].iov_base = word
    runs.items[runs.count].iov_len = sizeof(uint64_t)
    runs.count += 1


cdef inline bint read_range(const RemoteProcess* process, const Runs* target, const Runs* source,
                            int64_t offset, int64_t nbytes) noexcept nogil:
    """Copy a byte range of a peer's buffer to ours. False unless it is certain to be right."""
    cdef Runs local, remote
    cdef uint64_t cookie = 0
    slice_runs(&local, target, offset, nbytes)
    slice_runs(&remote, source, offset, nbytes)
    append_word(&local, &cookie)
    append_word(&remote, process.identity.cookie_address)
    return process_vm_readv(
        process.identity.pid, local.items, local.count, remote.items, remote.count, 0
    ) == nbytes + <int64_t>sizeof(cookie) and cookie == process.identity.cookie


cdef inline bint has_its_cookie(const RemoteProcess* process) noexcept nogil:
    cdef Runs nothing
    nothing.count = 0
    return read_range(process, &nothing, &nothing, 0, 0)


cdef inline void probe(RemoteProcess* process) noexcept nogil:
    """Find out whether a peer's memory can be reached."""
    process.pidfd = open_pidfd(process.identity.pid)  # first, so that the cookie vouches for it
    process.is_readable = has_its_cookie(process)
    if not process.is_readable:
        forget(process)
    process.is_writable = process.pidfd >= 0


cdef inline void forget(RemoteProcess* process) noexcept nogil:
    if process.pidfd >= 0:
        close(process.pidfd)
    process.pidfd = -1


cdef inline bint has_ended(const RemoteProcess* process, long nanoseconds) noexcept nogil:
    """Whether all threads of a process with a pidfd have ended, or do so within this time."""
    cdef pollfd watched = pollfd(process.pidfd, POLLIN, 0)
    cdef timespec limit = timespec(0, nanoseconds)
    return ppoll(&watched, 1, &limit, NULL) > 0


cdef inline int64_t claim(SharedCopy* copy, int64_t required_flags) noexcept nogil:
    """Claim a piece, and return its length; 0 if none is left.

    While the sender helps, the pieces shrink towards the end, so that both finish together.
    """
    cdef int64_t word, length
    while True:
        word = load_acquire(&copy.unclaimed)
        if word >> 1 == 0 or word & required_flags != required_flags:
            return 0
        length = min(word >> 1, load_acquire(&copy.piece))
        if word & SENDER_MAY_HELP and (required_flags or load_acquire(&copy.written)):
            length = min(length, max((word >> 1) // 3, <int64_t>SHORTEST_PIECE))
        if compare_and_swap(&copy.unclaimed, word, word - 2 * length):
            return length


cdef inline bint wants_help(const SharedCopy* copy) noexcept nogil:
    cdef int64_t word = load_acquire(&copy.unclaimed)
    return word >> 1 != 0 and word & SENDER_MAY_HELP


cdef inline bint write_claim(RemoteProcess* process, SharedCopy* copy, const Runs* source,
                             int64_t nbytes) noexcept nogil:
    """Write the piece that the sender has claimed to the receiver. False if that has failed."""
    cdef Runs local, remote
    cdef int64_t offset = copy.nbytes - copy.written - nbytes
    cdef int64_t done = 0
    slice_runs(&local, source, offset, nbytes)
    slice_runs(&remote, &copy.target, offset, nbytes)
    if not has_ended(process, 0) and has_its_cookie(process):
        done = process_vm_writev(
            process.identity.pid, local.items, local.count, remote.items, remote.count, 0)
    if done != nbytes:
        process.is_writable = done > 0 or errno == EFAULT  # which is this buffer's fault
        copy.has_failed = True
    store_release(&copy.written, copy.written + nbytes)
    return done == nbytes
