"""The target's side of a window's notes. Callers hold the engine's lock."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.core.datatype.reduction cimport CLONGDOUBLE, MEAN, UINT8, op_suits
from ucomm.core.datatype.view cimport write_part
from ucomm.core.rma.lock cimport claim_lock, drop_claim, evict
from ucomm.core.rma.state cimport (
    ACCESS, ANSWER, EVICT, KEEP, LOCK, NOTE_BYTES, REPLACE, SWAP_IF, UNLOCK, Note, Region, Run,
    Site, combine, is_answered, read_any, send_note)
from ucomm.core.sys.list cimport Link
from ucomm.core.transport.engine cimport DISAGREED, DONE, MISFIT, PEER_DEVICE_FAILED

import numpy as np

from ucomm.core.datatype.reduction import DTYPE_NAMES

cdef int64_t[CLONGDOUBLE + 1] ITEMSIZES


cdef int fill_itemsizes() except -1:
    for code, name in enumerate(DTYPE_NAMES):
        ITEMSIZES[code] = 2 if name == "bfloat16" else np.dtype(name).itemsize
    return 0


fill_itemsizes()


cdef Region* region_for(Site* site, const Note* note) noexcept nogil:
    cdef Link* link = site.regions.next
    cdef Region* region
    while link != &site.regions:
        region = <Region*>link
        if region.address <= note.low <= note.high <= (
                region.address + region.part.descriptor.nbytes):
            return region
        link = link.next
    return NULL


cdef inline Run run_at(const char* runs, int index) noexcept nogil:
    cdef Run run
    memcpy(&run, runs + index * sizeof(Run), sizeof(Run))
    return run


cdef bint is_well_formed(const Note* note, const char* runs, int64_t body_length) noexcept nogil:
    cdef int64_t operand_bytes = 0 if note.op == KEEP else note.length
    cdef int64_t total = 0
    cdef Run run
    cdef int index
    if not (0 < note.length <= NOTE_BYTES - <int64_t>sizeof(Note) and note.value > 0
            and note.run_count > 0 and body_length <= NOTE_BYTES):
        return False
    if not (REPLACE <= note.op <= SWAP_IF or (
            note.op != MEAN and op_suits(note.op, note.dtype)
            and note.value == ITEMSIZES[note.dtype])):
        return False
    if body_length != note.run_count * <int64_t>sizeof(Run) + (
            2 * operand_bytes if note.op == SWAP_IF else operand_bytes):
        return False
    for index in range(note.run_count):
        run = run_at(runs, index)
        if not (note.low <= run.start <= note.high and 0 < run.length <= note.high - run.start):
            return False
        total += run.length
    return total == note.length


cdef bint move_runs(
        Region* region, const Note* note, const char* runs, char* packed,
        bint writes) noexcept nogil:
    """False if a device has failed."""
    cdef Run run
    cdef int index
    for index in range(note.run_count):
        run = run_at(runs, index)
        if writes:
            write_part(&region.part, run.start - region.address, packed, run.length)
        elif not read_any(packed, &region.part, run.start - region.address, run.length):
            return False
        packed += run.length
    return region.part.residence == NULL or not region.part.residence.failed


cdef int64_t carry_out(
        Site* site, const Note* note, const char* runs, size_t body_length) noexcept nogil:
    """The old items go where the answer's data belongs."""
    cdef Region* region = region_for(site, note)
    cdef char* old = site.answer + sizeof(Note)
    if region == NULL or not is_well_formed(note, runs, body_length):
        return MISFIT
    if region.part.descriptor.dtype != UINT8 and note.fingerprint != ANY_TYPE and (
            region.part.descriptor.dtype != note.dtype
            or region.part.descriptor.fingerprint != note.fingerprint):
        return DISAGREED
    cdef char* operands = <char*>runs + note.run_count * sizeof(Run)
    if (note.fetches or note.op != REPLACE) and not move_runs(region, note, runs, old, False):
        return PEER_DEVICE_FAILED
    if note.op == KEEP:
        return DONE
    region.written = True
    if note.op != REPLACE:
        operands = <char*>memcpy(site.operands, operands, runs + body_length - operands)
        combine(note.op, note.dtype, operands, old, note.length, note.value)
    return DONE if move_runs(region, note, runs, operands, True) else PEER_DEVICE_FAILED


cdef void serve_note(Site* site, const Note* note, const char* body, size_t length) noexcept nogil:
    cdef Note* answer = <Note*>site.answer
    cdef int64_t outcome = DONE
    if note.kind == ACCESS:
        outcome = carry_out(site, note, body, length)
    elif note.kind == LOCK:
        claim_lock(site, site.locks, site.rank, note.rank, note.value, note.low)
    elif note.kind == UNLOCK:
        drop_claim(site, site.locks, site.rank, note.rank)
    elif note.kind == EVICT and 0 <= note.value < site.size:
        evict(site, site.locks, site.rank, note.rank, note.value)
    if not is_answered(note.kind):
        return
    answer[0] = note[0]
    answer.kind = ANSWER
    answer.outcome = outcome
    answer.fetches = note.kind == ACCESS and note.fetches and outcome == DONE
    send_note(site, note.rank, answer, sizeof(Note) + (note.length if answer.fetches else 0))
