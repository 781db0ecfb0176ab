# What ranks send each other, as active messages. Both ends have the same byte order.
# A receiver checks every length, and fails a peer whose header breaks these rules.

from libc.stdint cimport int32_t, int64_t, uint64_t

from ucomm.core.sys.system cimport mix


cdef enum:  # active message ids
    ENVELOPE  # header: Envelope, descriptor, extra header; data: first fragment or rendezvous
    FRAGMENT  # header: the sender's peer index; data: the next bytes of its latest message
    CONTROL  # header: Control; data: depends on the kind
    MESSAGE_PART  # only in a ring; data: the start of the next message's, which is too long for it
    RENDEZVOUS_RTS  # see ``shm_rendezvous``
    RENDEZVOUS_STEP
    HANDLE_ACCESS  # see ``rma/rkey``
    HANDLE_ANSWER

cdef enum:  # kinds of control message
    CONNECT  # connects, and comes first; data: the sender's address; value: its checksum
    CREDIT  # value: bytes
    CONTEXT_MESSAGE  # value: a context; data: for that context's control handler
    LEAVING  # no envelope follows
    DISCARDING  # a rendezvous is about to be acknowledged unread
    CLOSED  # nothing at all follows
    ABORTING  # the process is ending with an error; the value says whether a peer failed first
    DETACHED_HEADER  # data: the header of the next envelope, whose own is only a peer index

cdef enum:
    MAX_EXTRA_HEADER = 1024
    MAX_HEADER = 1152
    EAGER_LIMIT = 262144
    # Per pair of ranks. A receiver holds back up to a quarter before returning it. The rest covers
    # the 8 MiB that may lie unreceived, and one more message.
    EAGER_CREDIT = 11796480
    # A large job's pairs get less, so that all senders together have a budget at each receiver.
    CREDIT_BUDGET = 1073741824
    LEAST_CREDIT = 524288  # which still leaves room for any one eager message
    MESSAGE_OVERHEAD = 384  # the credit that a message uses beside its data
    # An unmatched rendezvous with a long header would pin a segment of its receiver's shared
    # memory, and UCX crashes when that runs out. So beyond a few, the header goes ahead.
    FEW_WAITING_SENDS = 16
    # Once there are many, small messages may overdraw instead, which takes less memory.
    MANY_WAITING_SENDS = 1024
    OVERDRAWING_LIMIT = 2048
    OVERDRAFT = 6  # times the full credit
    ANY_VALUE = -1  # as a source or tag. String keys have hashes below it as their tags.

cdef enum:  # kinds of control message between the two ends of a pipeline
    NEVER_RECEIVED  # the receiver is leaving, so the send fails
    DROPPED  # the receiver has taken the message unread, so the send succeeds
    CHUNKS_ON_HOST  # a clear-to-send. Value: the most bytes of a chunk
    CHUNKS_ON_DEVICE
    CUDA_FAILED  # so chunks that are under way may never arrive
    RECEIVER_LEADS  # the receiver proposes a handoff. Data: its Origin
    SENDER_LEADS
    NO_HANDOFF  # from the sender. A receiver declines by naming chunks after all.
    OFFERED  # by the follower. Value: where the range starts; data: as ``cuda/handoff`` makes it
    ENQUEUED  # the leader's answer

cdef struct PipelineControl:
    int64_t kind
    int64_t value

cdef struct Origin:  # of one end of a pipeline. It ends an envelope's header with FROM_DEVICE.
    uint64_t gpu  # a hash of its UUID; 0 if this end takes no handoff
    uint64_t process
    int64_t ordered  # its call has a CUDA stream

cdef struct Envelope:
    int32_t peer_index
    int32_t rank
    uint64_t context  # see ``context_ids``
    int64_t tag

cdef struct Control:
    int32_t peer_index
    int32_t kind
    int64_t value


cdef inline int64_t credit_among(int64_t ranks) noexcept nogil:
    """Return the credit of a pair of ranks, given the size of the larger of their jobs."""
    return max(<int64_t>LEAST_CREDIT, min(<int64_t>EAGER_CREDIT, CREDIT_BUDGET // ranks))


cdef inline int64_t checksum(const void* data, size_t length) noexcept nogil:
    cdef uint64_t hashed = length
    cdef size_t index
    for index in range(length):
        hashed = mix(hashed, (<const unsigned char*>data)[index] + 1)
    return <int64_t>hashed
