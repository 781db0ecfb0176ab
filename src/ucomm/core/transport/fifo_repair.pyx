"""Unblocks a rank's shared-memory FIFOs after a peer has died while writing to one.

All ranks of a machine write to the same UCX FIFO of a receiver: each claims a slot, fills it, and
marks it as written. UCX reads in order, so it would wait for ever at a slot whose writer has died.
Such a *gap* is filled with an empty message.

A slot does not say who claimed it, and a live writer may be paused for any time. But a rank writes
only while it holds its engine's lock. So each live rank is first asked to take and release that
lock, which is called *quiescing* it. If the slot is still unwritten afterwards, its writer is dead.

Callers do not hold the engine's lock.
"""

from libc.errno cimport ECONNREFUSED, EINVAL, errno
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport FILE, fclose, ferror, fgets, fopen, snprintf, sscanf
from libc.stdlib cimport calloc
from libc.string cimport strstr
from posix.unistd cimport close, geteuid, usleep

from ucomm.core.sys.sockets cimport (
    AF_UNIX, MSG_DONTWAIT, SHUT_RDWR, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_STREAM,
    SOMAXCONN, accept4, bind, connect, listen, sendto, shutdown, sockaddr, sockaddr_un, socket)
from ucomm.core.sys.system cimport POLLIN, full_fence, load_acquire, pollfd, ppoll, timespec
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport Engine, lock, unlock, unlock_after_change
from ucomm.core.transport.protocol cimport CONTROL

import os

from ucomm.errors import ConfigError

# Quiescing. Each engine listens on an abstract Unix socket, and hangs up on a caller after taking
# and releasing its lock. No data is sent. A connection to a dead engine is refused, but so is one
# to another network namespace. So this is sound only if all writers share ours.


cdef timespec NAP = timespec(0, 10000000)
cdef int NAPS_PER_CONNECTION = 100  # before connecting afresh


cdef unsigned write_address(sockaddr_un* address, uint64_t name) noexcept nogil:
    """Fill in the abstract socket address for a name, and return its length."""
    address.sun_family = AF_UNIX
    address.sun_path[0] = 0
    return sizeof(address.sun_family) + 1 + snprintf(
        &address.sun_path[1], 32, "ucomm-echo-%016llx", <unsigned long long>name)


cdef int start_quiesce_thread(Engine* engine, uint64_t name) except -1:
    """Start the thread that answers quiesce requests under this name.

    It must precede the engine's first endpoint, or peers would take the engine for dead while it
    writes.
    """
    cdef sockaddr_un address
    cdef unsigned length = write_address(&address, name)
    cdef int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)
    cdef int error
    if listener < 0 or bind(listener, <sockaddr*>&address, length) or listen(listener, SOMAXCONN):
        error = errno
        close(listener)
        raise ConfigError(f"this rank cannot listen on a Unix socket: {os.strerror(error)}")
    engine.quiesce_listener = listener
    if not start_native_thread(answer_quiesce, engine):
        close_quiesce_listener(engine)
        raise ConfigError("this process cannot start another thread; raise `ulimit -u`")
    return 0


cdef void* answer_quiesce(void* argument) noexcept nogil:
    """Thread body: for each connection, take and release the engine's lock, and hang up."""
    cdef Engine* engine = <Engine*>argument
    cdef pollfd listener = pollfd(engine.quiesce_listener, POLLIN, 0)
    cdef int connection
    while True:
        if ppoll(&listener, 1, NULL, NULL) < 0:  # waiting in accept would hold a descriptor
            continue
        connection = accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC)
        if connection >= 0:
            lock(engine)
            unlock(engine)
            shutdown(connection, SHUT_RDWR)  # a child may have been forked meanwhile
            close(connection)
        elif errno == EINVAL or engine.worker == NULL:
            break
        else:
            ppoll(NULL, 0, &NAP, NULL)
    lock(engine)
    close_quiesce_listener(engine)
    unlock(engine)
    return NULL


cdef void stop_quiesce_thread(Engine* engine) noexcept nogil:
    """Let the thread end. The engine must have stopped writing."""
    if engine.quiesce_listener >= 0:
        shutdown(engine.quiesce_listener, SHUT_RDWR)


cdef void close_quiesce_listener(Engine* engine) noexcept nogil:
    """Close the listener. A forked child must too, or it would keep requests waiting."""
    if engine.quiesce_listener >= 0:
        close(engine.quiesce_listener)
        engine.quiesce_listener = -1


cdef bint quiesce(
        uint64_t name, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Quiesce the engine with this name, waiting for as long as it is paused.

    Returns False early if ``is_wanted`` does. The caller must hold no engine's lock.
    """
    cdef sockaddr_un address
    cdef unsigned length = write_address(&address, name)
    cdef pollfd connection = pollfd(-1, POLLIN, 0)
    cdef bint answered = False
    cdef int naps = 0
    while not answered and is_wanted(argument):
        if connection.fd < 0:
            connection.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)
            if connection.fd >= 0 and connect(connection.fd, <sockaddr*>&address, length):
                answered = errno == ECONNREFUSED
                close(connection.fd)
                connection.fd = -1
        answered = answered or ppoll(&connection, 1, &NAP, NULL) > 0
        naps += 1
        # a dead rank's child may hold this one
        if connection.fd >= 0 and naps % NAPS_PER_CONNECTION == 0:
            close(connection.fd)
            connection.fd = -1
    if connection.fd >= 0:
        close(connection.fd)
    return answered


cdef bint quiesce_family(
        uint32_t family, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Quiesce every engine in /proc/net/unix whose name has ``family`` as its upper half."""
    cdef char[512] row
    cdef const char* path
    cdef unsigned long long name
    cdef bint answered = True
    cdef FILE* table = fopen("/proc/net/unix", "re")
    if table == NULL:
        return False
    while answered and fgets(row, sizeof(row), table) != NULL:
        path = strstr(row, " @ucomm-echo-")
        if path != NULL and sscanf(path, " @ucomm-echo-%llx", &name) == 1 and name >> 32 == family:
            answered = quiesce(name, is_wanted, argument)
    answered = answered and not ferror(table)
    fclose(table)
    return answered


# The control block of a UCX FIFO (uct_mm_fifo_ctl_t), whose layout `fifo_layout` has checked.
cdef struct FifoControl:
    int64_t claimed  # slots claimed so far; the top bit asks the next writer to signal
    uint32_t signal_address_length
    char signal_address[116]  # the address of the socket that wakes the reader
    int64_t released  # slots that may be reused; the reader may be further on

# An element of a UCX FIFO (uct_mm_fifo_element_t), followed by UCP's active message header.
cdef packed struct FifoSlot:
    uint8_t flags
    uint8_t protocol
    uint16_t length
    char buffer[24]
    uint16_t handler  # the first field of an inline message
    uint16_t message_flags
    uint32_t header_length

cdef enum:
    ODD_LAP = 1  # a flag that writers flip on each lap, which marks the slot as written
    INLINE_MESSAGE = 2  # a flag: the message is inline
    WHOLE_ACTIVE_MESSAGE = 23  # UCP_AM_ID_AM_SINGLE
    EMPTY_MESSAGE_BYTES = 8
    POLL_MICROSECONDS = 250000

# One of the engine's receive FIFOs.
cdef struct Fifo:
    FifoControl* control
    char* slots
    int64_t stride  # bytes per slot
    int64_t size  # the number of slots, a power of two

# The slots of a FIFO that had been claimed at some moment.
cdef struct ClaimedRange:
    Engine* engine
    Fifo* fifo
    int64_t end  # the number of the first slot that had not


cdef int set_fifos(Engine* engine, list queues) except -1:
    """Give the engine the FIFOs that ``fifo_layout`` has found."""
    cdef Fifo* kept = <Fifo*>calloc(len(queues) + 1, sizeof(Fifo))
    cdef int index
    if kept == NULL:
        raise MemoryError()
    for index, (control, slots, stride, size) in enumerate(queues):
        kept[index] = Fifo(<FifoControl*><size_t>control, <char*><size_t>slots, stride, size)
    engine.queues = kept
    engine.queue_count = len(queues)
    return 0


cdef ClaimedRange claimed_by_now(Engine* engine, int index) noexcept nogil:
    """Return the slots claimed so far in one of the engine's FIFOs."""
    cdef ClaimedRange claims = ClaimedRange(engine, <Fifo*>engine.queues + index, 0)
    lock(engine)
    if engine.worker != NULL and index < engine.queue_count:
        claims.end = load_acquire(&claims.fifo.control.claimed) & INT64_MAX
    unlock(engine)
    return claims


cdef inline FifoSlot* slot_at(const Fifo* fifo, int64_t number) noexcept nogil:
    return <FifoSlot*>(fifo.slots + number % fifo.size * fifo.stride)


cdef inline uint8_t lap_flag(const Fifo* fifo, int64_t number) noexcept nogil:
    return ODD_LAP if number & fifo.size else 0


cdef int64_t first_gap(const ClaimedRange* claims) noexcept nogil:
    """Return the number of the first unwritten slot, or -1.

    The caller holds the engine's lock, so no slot is released and reused meanwhile.
    """
    cdef Fifo* fifo = claims.fifo
    cdef int64_t number
    if claims.engine.worker != NULL:
        for number in range(fifo.control.released, claims.end):
            if slot_at(fifo, number).flags & ODD_LAP != lap_flag(fifo, number):
                return number
    return -1


cdef bint has_gap(void* argument) noexcept nogil:
    cdef ClaimedRange* claims = <ClaimedRange*>argument
    lock(claims.engine)
    cdef bint found = first_gap(claims) >= 0
    unlock(claims.engine)
    return found


cdef bint has_gaps(Engine* engine) noexcept nogil:
    """Whether any claimed slot is unwritten. Usually its writer is alive and about to finish."""
    cdef ClaimedRange claims
    cdef int index
    for index in range(engine.queue_count):
        claims = claimed_by_now(engine, index)
        if has_gap(&claims):
            return True
    return False


cdef bint is_abandoned(ClaimedRange* claims) noexcept nogil:
    """Quiesce every peer, and return whether a gap remains, which is then a dead writer's."""
    cdef Engine* engine = claims.engine
    cdef uint64_t name
    cdef int slot
    for slot in range(engine.peer_count):
        lock(engine)
        name = 0 if engine.worker == NULL else engine.peers[slot].quiesce_name
        unlock(engine)
        if not quiesce(name, has_gap, claims):
            return False
    return True


cdef void close_gaps(const ClaimedRange* claims) noexcept nogil:
    """Fill each unwritten slot with an empty message, and mark it as written."""
    cdef FifoSlot* slot
    lock(claims.engine)
    cdef int64_t number = first_gap(claims)
    while number >= 0:
        slot = slot_at(claims.fifo, number)
        slot.protocol = WHOLE_ACTIVE_MESSAGE
        slot.length = EMPTY_MESSAGE_BYTES
        slot.handler = CONTROL  # which ignores a message that names no sender
        slot.message_flags = slot.header_length = 0
        full_fence()
        slot.flags = INLINE_MESSAGE | lap_flag(claims.fifo, number)
        number = first_gap(claims)
    unlock_after_change(claims.engine)


cdef void repair_fifos(Engine* engine) noexcept nogil:
    """Repair the engine's FIFOs. On return, every slot claimed before the call can be read."""
    cdef ClaimedRange claims
    cdef int index
    for index in range(engine.queue_count):
        claims = claimed_by_now(engine, index)
        if is_abandoned(&claims):
            close_gaps(&claims)


cdef void signal_fifos(Engine* engine) noexcept nogil:
    """Signal the FIFOs' wake-up sockets in place of a dead writer.

    UCX ignores an unused FIFO until its first writer signals, and that one may have died before it
    could.
    """
    cdef FifoControl* control
    cdef int index
    if engine.queue_count == 0:
        return
    cdef int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
    lock(engine)
    for index in range(0 if engine.worker == NULL else engine.queue_count):
        control = (<Fifo*>engine.queues)[index].control
        sendto(
            sender, b"", 1, MSG_DONTWAIT, <sockaddr*>control.signal_address,
            control.signal_address_length)
    unlock(engine)
    close(sender)


# Engines without a table of peers, as those of memory handles. Nothing tells them of a death, or
# who writes to them. So they poll for gaps, and quiesce all such engines of this user.

cdef uint32_t FAMILY = 0x6b657973 ^ geteuid()  # the upper half of such engines' socket names


cdef int repair_without_peers(Engine* engine) except -1:
    """Start answering quiesce requests, and a thread that repairs the engine's FIFOs."""
    start_quiesce_thread(engine, <uint64_t>FAMILY << 32 | <uint64_t>int.from_bytes(os.urandom(4)))
    if engine.queue_count and not start_native_thread(poll_fifos, engine):
        raise ConfigError("this process cannot start another thread; raise `ulimit -u`")
    return 0


cdef void* poll_fifos(void* argument) noexcept nogil:
    """Thread body: look for gaps four times a second, until the worker is destroyed."""
    cdef Engine* engine = <Engine*>argument
    cdef ClaimedRange claims
    cdef int64_t claimed, claimed_earlier = 0
    cdef int index
    while engine.worker != NULL:
        claimed = 0
        for index in range(engine.queue_count):
            claims = claimed_by_now(engine, index)
            claimed += claims.end
            usleep(POLL_MICROSECONDS)
            # Twice, since the kernel's list may skip a socket if another closes meanwhile.
            if has_gap(&claims) and quiesce_family(FAMILY, has_gap, &claims) and quiesce_family(
                    FAMILY, has_gap, &claims):
                close_gaps(&claims)
        if claimed != claimed_earlier:
            signal_fifos(engine)  # in place of a writer that died before it could
        claimed_earlier = claimed
    return NULL
