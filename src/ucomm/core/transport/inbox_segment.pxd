# The segment that holds a rank's *inboxes*: the rings that the other ranks of its host write to.
#
# It starts with a header, a *doorbell* with one bit for each ring, and a list of the rings'
# writers. A reader polls only the doorbell and the rings that were used lately. Whoever writes to
# another ring sets its bit, and wakes a sleeping reader with an empty datagram.
#
# A reader stores a flag, fences, and looks again; a writer publishes, fences, and reads the flag.
# So at least one of the two sees the other's store. No step leaves anything for another writer to
# wait for, so a writer may die or be paused anywhere.

from libc.errno cimport EAGAIN, errno
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdio cimport snprintf
from posix.unistd cimport close

from ucomm.core.sys.segments cimport SegmentName, attach_segment, detach_segment
from ucomm.core.sys.sockets cimport (
    AF_UNIX, MSG_DONTWAIT, SOCK_CLOEXEC, SOCK_DGRAM, sendto, sockaddr, sockaddr_un, socket)
from ucomm.core.sys.system cimport compare_and_swap, full_fence, load_acquire, set_bits


cdef enum:
    DOORBELL_OFFSET = 256
    RING_ALIGNMENT = 4096

cdef struct InboxHeader:
    uint64_t cookie
    uint64_t wake_name  # of the reader's socket
    int64_t ring_count
    int64_t ring_bytes
    char padding[96]
    int64_t sleep_number  # of the reader's latest sleep; 0 once a writer has woken it

cdef struct InboxAddress:  # what a writer needs in order to attach the segment
    SegmentName segment
    uint64_t cookie  # random, since a stale name may lead to another segment


cdef inline int64_t rounded_up(int64_t nbytes, int64_t unit) noexcept nogil:
    return (nbytes + unit - 1) // unit * unit


cdef inline int64_t doorbell_words(int64_t ring_count) noexcept nogil:
    return (ring_count + 63) >> 6


cdef inline int64_t writers_offset(int64_t ring_count) noexcept nogil:
    return DOORBELL_OFFSET + rounded_up(doorbell_words(ring_count) * sizeof(int64_t), 128)


cdef inline int64_t ring_offset(
        int64_t ring_count, int64_t ring_bytes, int64_t slot) noexcept nogil:
    """Return where a ring starts. With ``ring_count`` as the slot, that is the segment's size."""
    return slot * ring_bytes + rounded_up(
        writers_offset(ring_count) + ring_count * sizeof(int32_t), RING_ALIGNMENT)


cdef inline int64_t* doorbell_of(InboxHeader* header) noexcept nogil:
    return <int64_t*>(<char*>header + DOORBELL_OFFSET)


cdef inline int32_t* writers_of(InboxHeader* header) noexcept nogil:
    """Return each ring's writer, by its peer index in the reader's table."""
    return <int32_t*>(<char*>header + writers_offset(header.ring_count))


cdef inline char* ring_at(InboxHeader* header, int64_t slot) noexcept nogil:
    return <char*>header + ring_offset(header.ring_count, header.ring_bytes, slot)


cdef inline InboxHeader* attach_inboxes(
        const InboxAddress* address, int32_t writer, int64_t* slot) noexcept nogil:
    """Attach a peer's segment, and find the index (*slot*) of a writer's ring; or NULL."""
    cdef InboxHeader* header = <InboxHeader*>attach_segment(&address.segment)
    cdef int64_t index
    if header != NULL and header.cookie == address.cookie:
        for index in range(header.ring_count):
            if writers_of(header)[index] == writer:
                slot[0] = index
                return header
    detach_segment(header, address.segment.nbytes)
    return NULL


cdef inline unsigned write_wake_address(sockaddr_un* address, uint64_t name) noexcept nogil:
    """Fill in the abstract socket address for a name, and return its length."""
    address.sun_family = AF_UNIX
    address.sun_path[0] = 0
    return sizeof(address.sun_family) + 1 + snprintf(
        &address.sun_path[1], 32, "ucomm-wake-%016llx", <unsigned long long>name)


cdef inline bint wake(int own_socket, uint64_t name) noexcept nogil:
    """Send a rank the datagram that wakes it, and return whether that has worked."""
    cdef sockaddr_un address
    cdef unsigned length = write_wake_address(&address, name)
    cdef bint failed = sendto(own_socket, b"", 0, MSG_DONTWAIT, <sockaddr*>&address, length)
    cdef int spare
    if failed and errno == EAGAIN:
        # Unread datagrams count against their socket, which hundreds of busy peers can fill.
        spare = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
        failed = sendto(spare, b"", 0, MSG_DONTWAIT, <sockaddr*>&address, length)
        close(spare)
    return not failed


cdef inline void set_doorbell(InboxHeader* header, int64_t slot, int own_socket) noexcept nogil:
    """Tell a reader that a ring has a message, and wake it if it sleeps."""
    set_bits(&doorbell_of(header)[slot >> 6], <int64_t>(<uint64_t>1 << (slot & 63)))
    full_fence()
    cdef int64_t sleep_number = load_acquire(&header.sleep_number)
    if sleep_number and wake(own_socket, header.wake_name):
        compare_and_swap(&header.sleep_number, sleep_number, 0)
