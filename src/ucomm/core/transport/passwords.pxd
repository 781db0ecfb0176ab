# The password that ends the header of every active message to a worker on a network.
#
# UCX's RDMA transports accept messages from anybody on the fabric. So a worker on any network has a
# random secret, from which its password is derived. The secret is the start of its address, which
# reaches only processes that have proven the job's token. A worker on no network has a secret of
# zeros, and messages to it carry no password.

from libc.stdint cimport uint64_t

from ucomm.core.transport.engine cimport Secret


cdef extern from "sys/siphash.h" nogil:
    ctypedef struct Bits128:
        uint64_t low
        uint64_t high
    Bits128 siphash(Bits128 key, const uint64_t* words, size_t count)

cdef enum:
    SECRET_BYTES = 16
    PASSWORD_BYTES = 8


cdef inline uint64_t password_of(Secret secret) noexcept nogil:
    """Derive a worker's password from its secret; 0 if it needs none."""
    if secret.low == 0 and secret.high == 0:
        return 0
    return siphash(Bits128(secret.low, secret.high), NULL, 0).low or 1


cdef inline Secret masked(Secret senders, Secret receivers,
                          uint64_t senders_peer_index) noexcept nogil:
    """Encrypt or decrypt the sender's secret in a connect message, with the receiver's as key.

    If the receiver has ended, a stranger may have taken over its port and get the message. It must
    not learn from that how to reach the sender.
    """
    cdef Bits128 mask = siphash(Bits128(receivers.low, receivers.high), &senders_peer_index, 1)
    return Secret(senders.low ^ mask.low, senders.high ^ mask.high)
