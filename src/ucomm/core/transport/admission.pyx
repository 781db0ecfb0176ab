"""The keys with which workers authenticate their TCP connections; see ``admission.h``.

A worker's address consists of its secret (see ``passwords``), its UCX address, and its key if it
listens on TCP. So an address is a credential, and must not reach a stranger.
"""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport malloc

from ucomm.core.transport.engine cimport Engine
from ucomm.core.transport.passwords cimport SECRET_BYTES
from ucomm.core.ucx.hooks cimport guard_descriptors, guarded_accept

from ucomm.core.ucx import loader
from ucomm.errors import ConfigError


cdef extern from "transport/admission.h" nogil:
    ctypedef struct Bits128:
        pass
    ctypedef struct Keyring:
        Bits128 own_key
    Keyring* opening
    bint redirect_socket_calls(uintptr_t inside, void* accept_call)
    void lock_keyrings()
    void unlock_keyrings()
    Keyring* keyring_of(const void* owner)
    Keyring* add_keyring(const void* owner, const void* key)
    void empty_keyring(const void* owner)
    bint add_key(Keyring* ring, const void* key, const void* address, size_t length)

cdef enum:
    KEY_BYTES = 16

cdef bytes MARK = b"ucomm/a1"  # comes between UCX's address and the key

cdef object is_redirected = None


cdef int begin_listening(Engine* engine, bytes key) except -1:
    """Guard with this key the TCP ports that UCX opens on this thread until ``end_listening``."""
    global is_redirected, opening
    if len(key) != KEY_BYTES:
        raise ValueError(f"a worker's key has {KEY_BYTES} bytes, not {len(key)}")
    if is_redirected is None:
        guard_descriptors()  # first, or it would replace our accept
        is_redirected = redirect_socket_calls(
            loader.address_of("ucs_socket_accept"), guarded_accept())
    if not is_redirected:
        raise ConfigError(
            "this UCX's TCP ports cannot be closed to strangers; use a UCX that is linked "
            "dynamically, or leave TCP out with UCX_TLS=^tcp")
    cdef const char* raw = key
    lock_keyrings()
    opening = add_keyring(engine, raw)
    unlock_keyrings()
    if opening == NULL:
        raise MemoryError()
    return 0


cdef void end_listening() noexcept:
    global opening
    opening = NULL


def open_with_key(open_worker, bytes key):
    """Call ``open_worker``, which creates a plain UCX worker, and guard its ports for good."""
    cdef void* owner = malloc(1)  # in place of an engine
    if owner == NULL:
        raise MemoryError()
    begin_listening(<Engine*>owner, key)
    try:
        return open_worker()
    finally:
        end_listening()


cdef bytes with_key(Engine* engine, bytes address):
    """Return the address with the engine's key appended, if it has one."""
    lock_keyrings()
    cdef Keyring* ring = keyring_of(engine)
    unlock_keyrings()
    return address if ring == NULL else address + MARK + (<char*>&ring.own_key)[:KEY_BYTES]


def without_key(bytes address):
    """Return a worker's address without its key, for peers that have the key already."""
    if address[:-KEY_BYTES].endswith(MARK):
        return address[:-KEY_BYTES - len(MARK)]
    return address


def ucx_address(bytes address):
    """Return the UCX address within a worker's address."""
    return without_key(address)[SECRET_BYTES:]


cdef bytes take_key(Engine* engine, bytes address):
    """Add the key in another worker's address to our keyring, and return the rest."""
    cdef bytes bare = without_key(address)
    if len(bare) == len(address):
        return address
    cdef const char* start = address
    cdef size_t length = len(bare), key_offset = len(address) - KEY_BYTES
    lock_keyrings()
    cdef Keyring* ring = keyring_of(engine)
    cdef bint is_kept = ring == NULL or add_key(ring, start + key_offset, start, length)
    unlock_keyrings()
    if not is_kept:
        raise MemoryError()
    return bare


cdef void forget_keys(Engine* engine) noexcept:
    lock_keyrings()
    empty_keyring(engine)
    unlock_keyrings()
