"""Compiles a schedule into the C arrays that the executors read without the GIL."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from ucomm.collectives.algorithms import schedule as schedules


@cython.final
cdef class CompiledSchedule:
    """A schedule as C arrays. A reduction runs it once for every ``chunk_bytes`` of its data."""

    def __init__(self, schedule, int64_t chunk_bytes):
        kinds = (schedules.Send, schedules.Receive, schedules.Copy, schedules.Reduce,
                 schedules.SendBlocks, schedules.ReceiveBlocks)
        cdef Steps* code = &self.code
        cdef list slice_ranges = [(0, start, stop) for start, stop in schedule.temporaries]
        cdef list first_operands = []
        cdef Step* compiled
        cdef int transfers
        code.steps = <Step*>calloc(1 + sum(map(len, schedule.rounds)), sizeof(Step))
        if code.steps == NULL:
            raise MemoryError()
        self.peers = set()
        for steps in schedule.rounds:
            transfers = 0
            for step in steps:
                compiled = &code.steps[code.step_count]
                code.step_count += 1
                compiled.kind = kinds.index(type(step))
                first = len(slice_ranges)
                first_operands.append(first)
                if compiled.kind == COPY or compiled.kind == REDUCE:
                    compiled.target = to_range(step.target)
                    slice_ranges += [step.source] if compiled.kind == COPY else step.sources
                    compiled.final = compiled.kind == REDUCE and step.final
                else:
                    compiled.peer = step.peer
                    self.peers.add(step.peer)
                    if compiled.kind == SEND or compiled.kind == RECEIVE:
                        compiled.target = to_range(step.data)
                    else:
                        slice_ranges += [(view, 0, 0) for view in step.blocks]
                    transfers += 1 + len(slice_ranges) - first
                compiled.count = len(slice_ranges) - first
                code.most_operands = max(code.most_operands, compiled.count)
            compiled.ends_round = True
            code.most_transfers = max(code.most_transfers, transfers)

        self.slice_ranges = <SliceRange*>calloc(1 + len(slice_ranges), sizeof(SliceRange))
        if self.slice_ranges == NULL:
            raise MemoryError()
        for index, slices in enumerate(slice_ranges):
            self.slice_ranges[index] = to_range(slices)
        for index, first in enumerate(first_operands):
            code.steps[index].operands = self.slice_ranges + <Py_ssize_t>first
        code.temporaries = self.slice_ranges
        code.temporary_count = len(schedule.temporaries)
        code.slices = schedule.slices
        code.views = schedule.blocks
        code.chunk_bytes = chunk_bytes

    def __dealloc__(self):
        free(self.code.steps)
        free(self.slice_ranges)


cdef SliceRange to_range(slices):
    return SliceRange(slices[0], slices[1], slices[2])
