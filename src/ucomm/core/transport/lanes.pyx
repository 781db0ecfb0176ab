"""Finds out which transports an endpoint's lanes use, and how messages should be sent over them."""

from libc.stdint cimport INT64_MAX, int64_t, uintptr_t
from libc.string cimport memset, strcmp, strncmp, strncpy

from ucomm.core.transport.engine cimport Engine, Peer
from ucomm.core.ucx cimport ucp


cdef extern from "<linux/futex.h>" nogil:
    enum:
        FUTEX_WAKE_OP_PRIVATE
        FUTEX_OP_OR
        FUTEX_OP_CMP_EQ
    int FUTEX_OP(int op, int operand, int comparison, int compared)

cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_futex

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)

cdef enum:
    MAX_LANES = 64

# the fragment size for RC and DC: the least of this process's workers
cdef int64_t rc_fragment = INT64_MAX


cdef void limit_rc_fragment(int64_t nbytes) noexcept:
    global rc_fragment
    rc_fragment = min(rc_fragment, nbytes)


cdef inline bint is_shared_memory(const char* transport) noexcept nogil:
    return strcmp(transport, "sysv") == 0 or strcmp(transport, "posix") == 0


cdef inline bint is_rc_or_dc(const char* transport) noexcept nogil:
    return strncmp(transport, "rc_", 3) == 0 or strncmp(transport, "dc_", 3) == 0


cdef inline bint has_rdma(const char* transport) noexcept nogil:
    return is_rc_or_dc(transport) or strcmp(transport, "srd") == 0


cdef void record_lanes(Peer* peer, const ucp.ucp_transport_entry_t* lanes,
                       unsigned count) noexcept nogil:
    """Set a peer's transport name, fragment size and capabilities from its endpoint's lanes."""
    cdef const char* for_messages = lanes[0].transport_name if count else <const char*>""
    cdef const char* name
    cdef unsigned lane
    for lane in range(count):
        name = lanes[lane].transport_name
        # Over any other, UCX would stage it in small fragments, detecting the memory for each.
        peer.takes_device_memory |= has_rdma(name) or strcmp(name, "cuda_ipc") == 0
        # Lanes for RMA come before that of active messages, which prefers shared memory.
        if is_shared_memory(name) and has_rdma(for_messages):
            for_messages = name
    peer.shares_memory = is_shared_memory(for_messages)
    strncpy(peer.transport, <const char*>"shm" if peer.shares_memory else for_messages,
            sizeof(peer.transport) - 1)
    peer.fragment = peer.engine.fragment  # which on InfiniBand is UD's: one packet
    if peer.shares_memory:
        peer.fragment = max(peer.fragment, peer.engine.shm_fragment)
    elif strcmp(for_messages, "tcp") == 0:
        peer.fragment = max(peer.fragment, peer.engine.tcp_fragment)
    elif is_rc_or_dc(for_messages) and rc_fragment != INT64_MAX:
        peer.fragment = max(peer.fragment, rc_fragment)


cdef void learn_transport(Peer* peer) noexcept nogil:
    """Query a new endpoint's lanes, and update its peer accordingly."""
    cdef ucp.ucp_transport_entry_t[MAX_LANES] lanes
    cdef ucp.ucp_ep_attr_t attributes
    attributes.field_mask = ucp.UCP_EP_ATTR_FIELD_TRANSPORTS
    attributes.transports.entries = lanes
    attributes.transports.num_entries = MAX_LANES
    attributes.transports.entry_size = sizeof(lanes[0])
    if ucp.ucp_ep_query(peer.endpoint, &attributes) != ucp.UCS_OK:
        attributes.transports.num_entries = 0
    record_lanes(peer, lanes, attributes.transports.num_entries)


cdef inline bint is_writable(const char* place) noexcept nogil:
    """Whether the word at this address is writable, found out without changing it or faulting.

    A futex operation has the kernel atomically OR zero into it.
    """
    cdef int unwatched = 0
    cdef uintptr_t word = <uintptr_t>place & ~(<uintptr_t>3)
    return syscall(
        SYS_futex, &unwatched, <long>FUTEX_WAKE_OP_PRIVATE, <long>0, <long>0, word,
        <long>FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0)) >= 0


cdef bint can_register(const char* data, int64_t nbytes) noexcept nogil:
    """Whether UCX can register this memory. It asks for write access, even to send."""
    return is_writable(data) and is_writable(data + nbytes - 1)


cdef bint must_pack(
        const Peer* peer, const char* data, int64_t nbytes, bint rendezvous) noexcept nogil:
    """Whether to have UCX copy contiguous host data, since registering it could fail or be slow."""
    if peer.shares_memory or strcmp(peer.transport, "tcp") == 0:
        # Only a rendezvous would take a further lane.
        return rendezvous and peer.takes_device_memory and not can_register(data, nbytes)
    return not (rendezvous and can_register(data, nbytes))  # to copy a fragment is quicker


def plan_send(transports, int64_t fragment, size_t address, int64_t nbytes, bint rendezvous):
    """Return the transport, fragment size and ``must_pack`` for made-up lanes; for tests."""
    cdef ucp.ucp_transport_entry_t[MAX_LANES] lanes
    cdef Engine engine
    cdef Peer peer
    cdef list names = [name.encode() for name in transports[:MAX_LANES]]
    memset(&engine, 0, sizeof(engine))
    memset(&peer, 0, sizeof(peer))
    engine.fragment = fragment
    peer.engine = &engine
    for lane, name in enumerate(names):
        lanes[<int>lane].transport_name = <bytes>name
    record_lanes(&peer, lanes, len(names))
    packs = must_pack(&peer, <const char*>address, nbytes, rendezvous)
    return (<char*>peer.transport).decode(), peer.fragment, packs
