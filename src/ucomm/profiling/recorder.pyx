"""What one rank's calls have left to report. ``profiling/report/records.py`` has the format.

The GIL guards it: no method that changes it runs Python code midway.
"""

cimport cython
from cpython.array cimport array, extend_buffer, resize
from libc.stdint cimport INT64_MAX, int64_t

from ucomm.collectives.tasks.team cimport Algorithm, Team

import threading
import weakref

from ucomm.profiling.report.records import MOST_CHARACTERS

cdef enum:  # what keeps a batch within the size of a store's value
    MOST_EVENTS = 16384
    MOST_TEXTS = 4096
    MOST_MARKS = 750000  # numbers in all the ledgers
    EVENT_FIELDS = 10
    WAIT_FIELDS = 5


@cython.final
cdef class Row:
    """The totals of one call and algorithm."""


@cython.final
cdef class Ledger:
    """When this rank came to a team's collectives, and how long it stayed in the slow ones."""

    cdef str algorithms_run(self, Team team):
        """Those that have run since this was last asked."""
        cdef Algorithm algorithm
        cdef str names = ""
        for algorithm in team.algorithms.values():
            if algorithm.calls > <int64_t>self.runs.get(algorithm, 0):
                self.runs[algorithm] = algorithm.calls
                if not names:
                    names = algorithm.name
                elif algorithm.name not in names.split("+"):
                    names = f"{names}+{algorithm.name}"
        return names


@cython.final
@cython.freelist(8)
cdef class Call:
    """One call, while it runs; or while the request that it started does."""

    def __cinit__(self):
        self.peer = self.ordinal = ABSENT
        self.algorithm = ""


@cython.final
cdef class Recorder:
    """For a rank in a job of ``size``. It keeps ``room`` events, and totals without end."""

    def __init__(self, int size, int64_t room):
        self.size, self.room = size, room
        self.rows, self.threads, self.ledgers, self.waited, self.texts = {}, {}, {}, {}, {}
        self.origins = {}
        self.sealed = []
        self.events = array("q")

    cdef Ledger ledger_of(self, Team team):
        cdef int64_t context = team.queue.context >> 1
        cdef Ledger ledger = self.ledgers.get(context)
        if ledger is None:
            ledger = Ledger.__new__(Ledger)
            ledger.team, ledger.context, ledger.runs = weakref.ref(team), context, {}
            ledger.arrivals, ledger.waits = array("q"), array("q")
            if team.slots != tuple(range(self.size)):
                ledger.members = [slot for slot in team.slots if slot < self.size]
            ledger = self.ledgers.setdefault(context, ledger)
        return ledger

    cdef Row row_of(self, Call call):
        key = call.name, call.algorithm
        cdef Row row = self.rows.get(key)
        if row is None:
            row = Row.__new__(Row)
            row.number = len(self.rows)
            self.rows[key] = row
        return row

    cdef int64_t thread_number(self, ident) except -1:
        known = self.threads.get(ident)
        if known is None:
            name = threading.current_thread().name[:MOST_CHARACTERS]
            known = self.threads[ident] = len(self.threads), name
        return known[0]

    cdef int64_t arrive(self, Ledger ledger, int64_t moment) except -1:
        """Returns the collective's ordinal."""
        if self.marks < MOST_MARKS:
            self.marks += 1
            extend_buffer(ledger.arrivals, <char*>&moment, 1)
        else:
            self.unmatched += 1
        ledger.following += 1
        return ledger.following - 1

    cdef int withdraw_arrival(self, Ledger ledger) except -1:
        """The call was refused before it became a collective."""
        ledger.following -= 1
        ledger.first = min(ledger.first, ledger.following)
        if len(ledger.arrivals) > ledger.following - ledger.first:
            resize(ledger.arrivals, ledger.following - ledger.first)
        return 0

    cdef int count(self, Call call) except -1:
        cdef Row row = self.row_of(call)
        cdef int64_t time = call.end - call.start
        cdef Call collective = call if call.awaited is None else call.awaited
        cdef int64_t[WAIT_FIELDS] wait
        row.calls += 1
        row.nbytes += call.nbytes
        row.time += time
        row.longest = max(row.longest, time)
        if call.waits_for_peer:
            self.note_waiting(call.peer, time)
        if collective.ordinal != ABSENT and time >= NOTABLE_NS and self.marks < MOST_MARKS:
            wait = [collective.ordinal, call.start, call.end, row.number, call.error is not None]
            self.marks += WAIT_FIELDS
            extend_buffer(collective.ledger.waits, <char*>wait, WAIT_FIELDS)
        return 0

    cdef int count_bytes(self, Call call) except -1:
        """Those of a request, which were unknown when its call was counted."""
        cdef Row row = self.row_of(call)
        row.nbytes += call.nbytes
        return 0

    cdef int note_waiting(self, int64_t peer, int64_t time) except -1:
        if peer != ABSENT and time >= NOTABLE_NS:
            self.waited[peer] = self.waited.get(peer, 0) + time
        return 0

    cdef int trace(self, Call call) except -1:
        if self.room == 0:
            self.dropped += 1
            return 0
        self.room -= 1
        if len(self.events) >= MOST_EVENTS * EVENT_FIELDS or len(self.texts) >= MOST_TEXTS:
            seal(self)
        return append_event(self, self.events, call)

    cdef int64_t text_number(self, str text) except -1:
        return self.texts.setdefault(text, len(self.texts))

    @property
    def is_behind(self):
        """Whether there are more events than one batch takes."""
        return bool(self.sealed)

    def take(self, list under_way):
        """Hand over the totals, and the oldest of what is new."""
        cdef Call call
        cdef Row row
        cdef array unfinished = array("q")
        cdef list awaited = []
        if not self.sealed:
            for call in under_way:
                if call.recorder is self and call.start:
                    append_event(self, unfinished, call)
                    awaited.append(awaited_by(call))
            seal(self)
        events, texts = self.sealed.pop(0)
        return {
            "moment": now_ns(),
            "events": events,
            "unfinished": unfinished,
            "awaited": awaited,
            "texts": texts,
            "teams": take_ledgers(self),
            "rows": [
                [*key, row.calls, row.nbytes, row.time, row.longest]
                for key, row in list(self.rows.items())],
            "threads": [name for _, name in list(self.threads.values())],
            "waited": list(self.waited.items()),
            "dropped": self.dropped,
            "unmatched": self.unmatched,
        }


cdef int append_event(Recorder recorder, array events, Call call) except -1:
    cdef int64_t tag = ABSENT
    if type(call.tag) is str:
        tag = -2 - recorder.text_number((<str>call.tag)[:MOST_CHARACTERS])
    elif type(call.tag) is int and 0 <= call.tag <= INT64_MAX:
        tag = call.tag
    cdef int64_t row = recorder.row_of(call).number
    cdef int64_t error = ABSENT if call.error is None else recorder.text_number(call.error)
    cdef int64_t context = ABSENT if call.ledger is None else call.ledger.context
    cdef int64_t[EVENT_FIELDS] event = [
        row, call.thread, call.start, call.end, call.nbytes, call.peer, context, call.ordinal, tag,
        error]
    return extend_buffer(events, <char*>event, EVENT_FIELDS)


cdef list awaited_by(Call call):
    cdef Call collective = call if call.awaited is None else call.awaited
    if collective.ordinal == ABSENT:
        return [call.peer if call.waits_for_peer else ABSENT, None, ABSENT]
    return [ABSENT, collective.ledger.context, collective.ordinal]


cdef int seal(Recorder recorder) except -1:
    recorder.sealed.append((recorder.events, list(recorder.texts)))
    recorder.events, recorder.texts = array("q"), {}
    return 0


cdef list take_ledgers(Recorder recorder):
    cdef Ledger ledger
    cdef list taken = []
    for ledger in list(recorder.ledgers.values()):
        if len(ledger.arrivals) or len(ledger.waits):
            taken.append(
                [ledger.context, ledger.members, ledger.first, ledger.arrivals, ledger.waits])
            ledger.arrivals, ledger.waits = array("q"), array("q")
        ledger.first = ledger.following
        if ledger.team() is None:
            del recorder.ledgers[ledger.context]
    recorder.marks = 0
    return taken
