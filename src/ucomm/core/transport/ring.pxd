# Rings of active messages in shared memory. Two ranks have one for each direction, so each has one
# writer, and no other process's death can block it.
#
# A message takes a *cell*, which holds its header and data if they are small. Up to a few KiB lie
# in a circular *area*, at a place that both ends work out alike. Longer data takes a *bounce
# buffer*.
#
# The reader keeps that buffer for its own next message, and hands back the one that it has held
# longest. Memory that a core has just read is in its cache, so writing there is about a quarter
# faster than writing to memory that the other core has.
#
# The writer fills a message and then stores its cell's `word` with release order. The reader is
# done with a message before it stores its counters with release order.

from libc.stdint cimport int64_t, uint8_t, uint64_t

from ucomm.core.sys.system cimport load_acquire, prefetch, store_release
from ucomm.core.transport.inbox_segment cimport InboxAddress
from ucomm.core.transport.single_copy cimport ProcessId, SharedCopy


cdef enum:
    CONTROL_BYTES = 4096  # taken by a `RingControl`
    CELL_BYTES = 256
    CELL_SPACE = 248
    LINE_BYTES = 64
    MOST_IN_AREA = 2048  # bytes of data
    LEAST_BUFFER = 8192
    MOST_IN_BUFFER = 32768  # short, so that the reader copies one while the writer copies the next
    BUFFER_EXTRA = 128  # so that a window's request fits as well
    MAX_BUFFERS = 64  # in one ring. A rank numbers its outbox's from 0, and its inbox's from here.

cdef struct Cell:
    int64_t word  # from the top: number (16 bits), buffer (8), kind (4), header (12), data (24)
    char space[CELL_SPACE]

# The start of a ring. Each group has a pair of cache lines to itself.
cdef struct RingControl:
    int64_t cells_read
    int64_t bytes_read  # of the area
    int64_t buffers_returned
    uint8_t returned[MAX_BUFFERS]  # the latest of those, by the writer's numbers
    char first_padding[40]
    int64_t is_polled  # by the reader; if not, the writer rings the doorbell
    int64_t is_refused  # the reader has no way back, for lack of memory or descriptors
    InboxAddress way_back  # the writer sets this and the next two before its first message
    ProcessId writer
    uint64_t writers_wake_name
    char second_padding[48]
    SharedCopy copy

cdef struct Ring:  # one end's private view
    RingControl* control  # NULL if there is no ring
    Cell* cells
    char* area
    char* buffers
    int64_t cell_count  # a power of two, as is
    int64_t area_bytes
    int64_t buffer_bytes  # also the longest data of a message
    int64_t buffer_count
    int64_t cells_used  # ever, by this end
    int64_t bytes_used
    int64_t buffers_returned  # by the reader; or as far as the writer has taken them back
    int64_t cells_read  # of the writer: the reader's counters, as last seen
    int64_t bytes_read

cdef struct RingPair:
    Ring inbox
    Ring outbox
    uint8_t free_buffers[MAX_BUFFERS]  # a circular deque, whose newest may be in our cache
    uint64_t oldest
    uint64_t free_count

cdef struct Record:  # where one message lies
    unsigned kind
    char* header
    int64_t header_length
    char* data
    int64_t length
    int64_t taken  # bytes of the area, with those skipped at its end
    unsigned buffer  # if it has one


cdef inline void init_ring(Ring* ring, char* memory, int64_t nbytes) noexcept nogil:
    """Lay out a ring in ``nbytes`` of zeros, a power of two from 64 KiB."""
    ring.control = <RingControl*>memory
    ring.cells = <Cell*>(<char*>ring.control + CONTROL_BYTES)
    ring.cell_count = nbytes // (8 * CELL_BYTES)
    ring.area = <char*>(ring.cells + ring.cell_count)
    ring.area_bytes = nbytes // 8
    ring.buffers = ring.area + ring.area_bytes
    ring.buffer_bytes = BUFFER_EXTRA + min(
        max(nbytes // 16, <int64_t>LEAST_BUFFER), <int64_t>MOST_IN_BUFFER)
    ring.buffer_count = min((<char*>ring.control + nbytes - ring.buffers) // ring.buffer_bytes,
                            <int64_t>MAX_BUFFERS)


# Bounce buffers

cdef inline char* buffer_at(const RingPair* rings, unsigned buffer) noexcept nogil:
    cdef const Ring* ring = &rings.outbox if buffer < MAX_BUFFERS else &rings.inbox
    return ring.buffers + buffer % MAX_BUFFERS * ring.buffer_bytes


cdef inline void add_newest(RingPair* rings, unsigned buffer) noexcept nogil:
    rings.free_buffers[(rings.oldest + rings.free_count) % MAX_BUFFERS] = buffer
    rings.free_count += 1


cdef inline unsigned take_newest(RingPair* rings) noexcept nogil:
    rings.free_count -= 1
    return rings.free_buffers[(rings.oldest + rings.free_count) % MAX_BUFFERS]


cdef inline unsigned take_oldest(RingPair* rings) noexcept nogil:
    rings.oldest += 1
    rings.free_count -= 1
    return rings.free_buffers[(rings.oldest - 1) % MAX_BUFFERS]


cdef inline void start_writing(RingPair* rings) noexcept nogil:
    """Take the buffers of an outbox that has just been attached."""
    cdef unsigned buffer
    for buffer in range(rings.outbox.buffer_count):
        add_newest(rings, buffer)


cdef inline void take_back_buffers(RingPair* rings) noexcept nogil:
    cdef Ring* ring = &rings.outbox
    cdef int64_t returned = load_acquire(&ring.control.buffers_returned)
    while ring.buffers_returned < returned:
        rings.oldest -= 1
        rings.free_count += 1
        rings.free_buffers[rings.oldest % MAX_BUFFERS] = ring.control.returned[
            ring.buffers_returned % MAX_BUFFERS]
        ring.buffers_returned += 1


cdef inline void return_buffer(RingPair* rings, unsigned buffer) noexcept nogil:
    """Give the writer a buffer in exchange for one that has been read."""
    cdef Ring* ring = &rings.inbox
    cdef unsigned kept = buffer
    cdef bint may_swap = ring.buffer_bytes == rings.outbox.buffer_bytes
    if may_swap and 2 * rings.free_count <= <uint64_t>rings.outbox.buffer_count:
        take_back_buffers(rings)  # or the oldest might be in our cache too
    if may_swap and rings.free_count:
        buffer = take_oldest(rings)
        add_newest(rings, kept)
    ring.control.returned[ring.buffers_returned % MAX_BUFFERS] = buffer ^ MAX_BUFFERS
    ring.buffers_returned += 1
    store_release(&ring.control.buffers_returned, ring.buffers_returned)


# Messages

cdef inline Cell* next_cell(const Ring* ring) noexcept nogil:
    return &ring.cells[ring.cells_used & (ring.cell_count - 1)]


cdef inline uint64_t next_number(const Ring* ring) noexcept nogil:
    return (ring.cells_used + 1) & 0xffff


cdef inline int64_t whole_lines(int64_t nbytes) noexcept nogil:
    return (nbytes + LINE_BYTES - 1) & -<int64_t>LINE_BYTES


cdef inline bint takes_buffer(const Record* record) noexcept nogil:
    return record.length > MOST_IN_AREA


cdef inline void place(const Ring* ring, Record* record) noexcept nogil:
    """Find the addresses in the cell and the area for the next message, given its lengths."""
    record.header = next_cell(ring).space
    record.data = record.header + record.header_length
    record.taken = 0
    if record.header_length + record.length <= CELL_SPACE:
        return
    cdef int64_t position = ring.bytes_used & (ring.area_bytes - 1)
    cdef int64_t data_bytes = 0 if takes_buffer(record) else whole_lines(record.length)
    record.taken = data_bytes
    if record.header_length > CELL_SPACE:
        record.taken += whole_lines(record.header_length)
    if position + record.taken > ring.area_bytes:
        record.taken += ring.area_bytes - position
        position = 0
    record.data = ring.area + position
    if record.header_length > CELL_SPACE:
        record.header = record.data + data_bytes


cdef inline bint has_space(const Ring* ring, const Record* record) noexcept nogil:
    return (ring.cells_used - ring.cells_read < ring.cell_count
            and ring.bytes_used + record.taken - ring.bytes_read <= ring.area_bytes)


cdef inline bint reserve(RingPair* rings, Record* record) noexcept nogil:
    """Find the place to write a message of a record's lengths. False if the outbox is too full."""
    cdef Ring* ring = &rings.outbox
    place(ring, record)
    if not has_space(ring, record):
        ring.cells_read = load_acquire(&ring.control.cells_read)
        ring.bytes_read = load_acquire(&ring.control.bytes_read)
        if not has_space(ring, record):
            return False
    record.buffer = 0
    if takes_buffer(record):
        if rings.free_count == 0:
            take_back_buffers(rings)
        if rings.free_count == 0:
            return False
        record.buffer = take_newest(rings)
        record.data = buffer_at(rings, record.buffer)
    return True


cdef inline void publish(RingPair* rings, const Record* record) noexcept nogil:
    """Hand the message that has been written to the reader."""
    cdef Ring* ring = &rings.outbox
    store_release(&next_cell(ring).word, next_number(ring) << 48 | <uint64_t>record.buffer << 40
                  | <uint64_t>record.kind << 36 | record.header_length << 24 | record.length)
    ring.cells_used += 1
    ring.bytes_used += record.taken


cdef inline bint has_message(const RingPair* rings) noexcept nogil:
    return <uint64_t>load_acquire(&next_cell(&rings.inbox).word) >> 48 == next_number(&rings.inbox)


cdef inline void peek(const RingPair* rings, Record* record) noexcept nogil:
    """Describe the message that has arrived."""
    cdef uint64_t word = next_cell(&rings.inbox).word
    record.buffer = (word >> 40 & 0xff) ^ MAX_BUFFERS
    record.kind = word >> 36 & 0xf
    record.header_length = word >> 24 & 0xfff
    record.length = word & 0xffffff
    place(&rings.inbox, record)
    if takes_buffer(record):
        record.data = buffer_at(rings, record.buffer)
        prefetch(&rings.inbox.cells[(rings.inbox.cells_used + 1) & (rings.inbox.cell_count - 1)])


cdef inline void consume(RingPair* rings, const Record* record) noexcept nogil:
    """Give a message's memory back to the writer."""
    cdef Ring* ring = &rings.inbox
    if takes_buffer(record):
        return_buffer(rings, record.buffer)
    ring.cells_used += 1
    ring.bytes_used += record.taken
    store_release(&ring.control.bytes_read, ring.bytes_used)
    store_release(&ring.control.cells_read, ring.cells_used)
