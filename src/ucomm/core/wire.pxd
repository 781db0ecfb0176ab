# What ranks send each other, as UCX active messages. Both ends have the same byte order.

from libc.stdint cimport int32_t, int64_t, uint64_t


cdef enum:  # active message ids
    ENVELOPE  # header: Envelope, descriptor, label; data: the first fragment, or a rendezvous
    FRAGMENT  # header: the sender's slot; data: the next bytes of its latest message
    CONTROL  # header: Control; data: depends on the kind

cdef enum:  # kinds of control message
    GREETING  # comes first; data: the sender's address
    CREDIT  # value: bytes
    NOTICE  # value: a context; data: for that context's listener
    LEAVING  # no envelope follows
    DISCARDING  # a rendezvous is about to be acknowledged unread
    CLOSED  # nothing at all follows
    ABORTING  # the process is ending with an error

cdef enum:
    MAX_LABEL = 1024
    MAX_HEADER = 1152
    EAGER_LIMIT = 262144
    EAGER_CREDIT = 8388608  # per pair of ranks
    MESSAGE_OVERHEAD = 384  # the credit that a message uses beside its data and label
    ANY_VALUE = -1  # as a source or tag. String keys have hashes below it as their tags.

cdef struct Envelope:
    uint64_t context  # odd for collectives
    int64_t tag
    int32_t slot
    int32_t rank

cdef struct Control:
    int32_t slot
    int32_t kind
    int64_t value
