# The password that every active message to a networked worker ends its header with.
#
# UCX's RDMA transports accept messages from anybody on the fabric. So a worker that is on any
# network has a random secret, from which its password follows. Its address starts with that
# secret, and reaches only those who have proven the token. A worker on no network has zeros there,
# and messages to it carry nothing extra.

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
    """0 if the worker asks for none."""
    if secret.low == 0 and secret.high == 0:
        return 0
    return siphash(Bits128(secret.low, secret.high), NULL, 0).low or 1


cdef inline Secret masked(Secret senders, Secret receivers, uint64_t senders_slot) noexcept nogil:
    """Encrypt the secret in a greeting, or decrypt it.

    Whoever has taken over the port of a receiver that has ended gets the greeting, and must not
    learn from it how to reach the sender.
    """
    cdef Bits128 mask = siphash(Bits128(receivers.low, receivers.high), &senders_slot, 1)
    return Secret(senders.low ^ mask.low, senders.high ^ mask.high)
