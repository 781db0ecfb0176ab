"""Carries out the RMA requests that arrive for a window. Callers hold the engine's lock."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.core.datatype.reduction cimport CLONGDOUBLE, MEAN, UINT8, op_suits
from ucomm.core.datatype.view cimport is_plain_run, unpack_view
from ucomm.core.rma.lock cimport drop_request, evict, request_lock
from ucomm.core.rma.state cimport (
    ACCESS, ANSWER, COPY_ANSWER, EVICT, KEEP, LOCK, MESSAGE_BYTES, REPLACE, SINGLE_COPY, SWAP_IF,
    UNLOCK, Iov, Region, RmaHeader, RmaState, can_send_from, combine, is_answered, read_any,
    send_from, send_message)
from ucomm.core.transport.dispatch cimport read_from_peer
from ucomm.core.transport.engine cimport DISAGREED, DOES_NOT_FIT, DONE, PEER_DEVICE_FAILED

import numpy as np

from ucomm.core.datatype.reduction import DTYPE_NAMES

cdef int64_t[CLONGDOUBLE + 1] ITEMSIZES


cdef int fill_itemsizes() except -1:
    for code, name in enumerate(DTYPE_NAMES):
        ITEMSIZES[code] = 2 if name == "bfloat16" else np.dtype(name).itemsize
    return 0


fill_itemsizes()


cdef inline int64_t last_address(const Region* region) noexcept nogil:
    return region.address + max(region.view.descriptor.nbytes - 1, 0)


cdef int compare_regions(const void* first, const void* second) noexcept nogil:
    """Order regions by address. Two that overlap are equal, and an empty one takes up a byte."""
    return ((<Region*>first).address > last_address(<Region*>second)) - (
        (<Region*>second).address > last_address(<Region*>first))


cdef Region* region_for(RmaState* rma, const RmaHeader* header) noexcept nogil:
    cdef Region start
    start.address, start.view.descriptor.nbytes = header.low, 0
    cdef Region** found = <Region**>tfind(&start, &rma.regions, compare_regions)
    if found != NULL and (
            header.low <= header.high <= found[0].address + found[0].view.descriptor.nbytes):
        return found[0]
    return NULL


cdef inline bint types_agree(const Region* region, const RmaHeader* header) noexcept nogil:
    return region.view.descriptor.dtype == UINT8 or header.fingerprint == ANY_TYPE or (
        region.view.descriptor.dtype == header.dtype
        and region.view.descriptor.fingerprint == header.fingerprint)


cdef inline Iov run_at(const char* runs, int index) noexcept nogil:
    cdef Iov run
    memcpy(&run, runs + index * sizeof(Iov), sizeof(Iov))
    return run


cdef bint is_well_formed(
        const RmaHeader* header, const char* runs, int64_t body_length) noexcept nogil:
    cdef int64_t operand_bytes = 0 if header.op == KEEP else header.length
    cdef int64_t total = 0
    cdef Iov run
    cdef int index
    if not (0 < header.length <= MESSAGE_BYTES - <int64_t>sizeof(RmaHeader) and header.value > 0
            and header.run_count > 0 and body_length <= MESSAGE_BYTES):
        return False
    if not (REPLACE <= header.op <= SWAP_IF or (
            header.op != MEAN and op_suits(header.op, header.dtype)
            and header.value == ITEMSIZES[header.dtype])):
        return False
    if body_length != header.run_count * <int64_t>sizeof(Iov) + (
            2 * operand_bytes if header.op == SWAP_IF else operand_bytes):
        return False
    for index in range(header.run_count):
        run = run_at(runs, index)
        if not (header.low <= run.start <= header.high
                and 0 < run.length <= header.high - run.start):
            return False
        total += run.length
    return total == header.length


cdef bint move_runs(
        Region* region, const RmaHeader* header, const char* runs, char* packed,
        bint writes) noexcept nogil:
    """Copy between the runs and packed bytes. False if a device has failed."""
    cdef Iov run
    cdef int index
    for index in range(header.run_count):
        run = run_at(runs, index)
        if writes:
            unpack_view(&region.view, run.start - region.address, packed, run.length)
        elif not read_any(packed, &region.view, run.start - region.address, run.length):
            return False
        packed += run.length
    return region.view.mem_info == NULL or not region.view.mem_info.failed


cdef int64_t apply_access(
        RmaState* rma, const RmaHeader* header, const char* runs, size_t body_length,
        Region** unread) noexcept nogil:
    """Carry out an access, and return its outcome. The old items are left in the answer.

    For a get of one run, ``unread`` may instead be set to the region to send them from.
    """
    cdef Region* region = region_for(rma, header)
    cdef char* old = rma.answer + sizeof(RmaHeader)
    if region == NULL or not is_well_formed(header, runs, body_length):
        return DOES_NOT_FIT
    if not types_agree(region, header):
        return DISAGREED
    if header.op == KEEP and header.fetches and header.run_count == 1 and can_send_from(
            rma, header.rank, &region.view):
        unread[0] = region
        return DONE
    cdef char* operands = <char*>runs + header.run_count * sizeof(Iov)
    if (header.fetches or header.op != REPLACE) and not move_runs(region, header, runs, old, False):
        return PEER_DEVICE_FAILED
    if header.op == KEEP:
        return DONE
    region.written = True
    if header.op != REPLACE:
        operands = <char*>memcpy(rma.operands, operands, runs + body_length - operands)
        combine(header.op, header.dtype, operands, old, header.length, header.value)
    return DONE if move_runs(region, header, runs, operands, True) else PEER_DEVICE_FAILED


cdef void serve_single_copy(RmaState* rma, const RmaHeader* header) noexcept nogil:
    """Read a put's chunk from its origin, or say where a get's is.

    An answer without an address has the origin use messages, which also report any error.
    """
    cdef Region* region = region_for(rma, header)
    cdef RmaHeader answer = header[0]
    answer.kind, answer.address = COPY_ANSWER, NULL
    if (region != NULL and is_plain_run(&region.view) and types_agree(region, header)
            and 0 <= header.offset and 0 < header.length
            and header.offset <= header.high - header.low - header.length):
        answer.address = region.view.data + (header.low - region.address) + header.offset
        region.written |= not header.fetches
        if not (header.fetches or read_from_peer(
                rma.targets[header.rank].peer, answer.address, header.address, header.length)):
            answer.address = NULL
    send_message(rma, header.rank, &answer, sizeof(answer))


cdef void serve_request(
        RmaState* rma, const RmaHeader* header, const char* body, size_t length) noexcept nogil:
    cdef RmaHeader* answer = <RmaHeader*>rma.answer
    cdef int64_t outcome = DONE
    cdef Region* unread = NULL
    if header.kind == ACCESS:
        outcome = apply_access(rma, header, body, length, &unread)
    elif header.kind == SINGLE_COPY:
        serve_single_copy(rma, header)
    elif header.kind == LOCK:
        request_lock(rma, rma.locks, rma.rank, header.rank, header.value, header.low)
    elif header.kind == UNLOCK:
        drop_request(rma, rma.locks, rma.rank, header.rank)
    elif header.kind == EVICT and 0 <= header.value < rma.size:
        evict(rma, rma.locks, rma.rank, header.rank, header.value)
    if not is_answered(header.kind):
        return
    answer[0] = header[0]
    answer.kind = ANSWER
    answer.outcome = outcome
    answer.fetches = header.kind == ACCESS and header.fetches and outcome == DONE
    if unread != NULL:
        send_from(rma, header.rank, answer, sizeof(RmaHeader), &unread.view,
                  run_at(body, 0).start - unread.address, header.length)
    else:
        send_message(
            rma, header.rank, answer, sizeof(RmaHeader) + (header.length if answer.fetches else 0))
