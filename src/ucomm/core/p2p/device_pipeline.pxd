from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport Descriptor, Part
from ucomm.core.transport.engine cimport Engine, Operation, Transfer
from ucomm.core.transport.protocol cimport Origin


cdef struct Delegation:  # the part of a stream that code with the GIL works from
    Transfer* transfer
    const char* landed  # the data, if it is in host memory and only has to be uploaded
    bint sending
    bint leads
    bint shares_gpu
    bint shares_process
    int news  # the kind of the notice that is yet to be read; 0 if there is none
    int64_t value
    char* data
    Origin other
    Operation* waiter  # completed when there is news, or the peer is gone

cdef struct Errand:  # has the streams of an engine delegated
    Operation operation
    void* owner  # its Python object
    bint is_due  # it is among the finished, or running
    int64_t claimed  # delegations that have not ended


cdef int install_streams(Engine* engine) except -1
cdef void refuse_unwanted_streams(Engine* engine) noexcept nogil
cdef Transfer* next_without_room(Engine* engine, Descriptor* wanted) noexcept nogil
cdef void provide_room(Engine* engine, Transfer* receive, const Part* room) noexcept nogil

cdef Delegation* claim_delegation(Engine* engine) noexcept nogil
cdef void tell_other_end(
    Delegation* delegation, int kind, int64_t value, const char* data, size_t length) noexcept nogil
cdef void end_delegation(Delegation* delegation, int64_t outcome) noexcept nogil
cdef void abandon_delegations(Engine* engine) noexcept nogil
