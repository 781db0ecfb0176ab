"""Holds one rank's records until they are uploaded. ``profiling/report/records.py`` has the format.

The GIL guards them: no method that changes them runs Python code midway.
"""

cimport cython
from cpython.array cimport array, extend_buffer, resize
from libc.stdint cimport INT64_MAX, int64_t

from ucomm.collectives.tasks.team cimport Algorithm, Team
from ucomm.core.transport.context_ids cimport team_id_of

import threading
import weakref

from ucomm.profiling.report.records import MOST_CHARACTERS

cdef enum:  # what keeps a batch within the size of a store's value
    MAX_EVENTS = 16384
    MAX_TEXTS = 4096
    MAX_LOGGED = 750000  # numbers in all the arrival logs
    EVENT_FIELDS = 10
    WAIT_FIELDS = 5


@cython.final
cdef class CallStats:
    """The totals of one kind of call and algorithm: a row of the profile's table."""


@cython.final
cdef class ArrivalLog:
    """When this rank entered each of a team's collectives, and how long the slow ones took.

    The collector compares the ranks' logs to find who waited for whom.
    """

    cdef str algorithms_run(self, Team team):
        """Return the names of the algorithms that have run since this was last called."""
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
cdef class CallRecord:
    """The record of one call; or of a request, from its start until it is seen to finish."""

    def __cinit__(self):
        self.peer = self.ordinal = ABSENT
        self.algorithm = ""


@cython.final
cdef class Recorder:
    """One rank's records, in a job of ``size``: totals, and the first ``events_left`` events."""

    def __init__(self, int size, int64_t events_left):
        self.size, self.events_left = size, events_left
        self.rows, self.threads, self.logs, self.waited, self.texts = {}, {}, {}, {}, {}
        self.origins = {}
        self.full_batches = []
        self.events = array("q")

    cdef ArrivalLog log_of(self, Team team):
        cdef int64_t context = team_id_of(team.queue.context)
        cdef ArrivalLog log = self.logs.get(context)
        if log is None:
            log = ArrivalLog.__new__(ArrivalLog)
            log.team, log.context, log.runs = weakref.ref(team), context, {}
            log.arrivals, log.waits = array("q"), array("q")
            if team.peer_indexes != tuple(range(self.size)):
                log.members = [peer for peer in team.peer_indexes if peer < self.size]
            log = self.logs.setdefault(context, log)
        return log

    cdef CallStats row_of(self, CallRecord call):
        key = call.name, call.algorithm
        cdef CallStats row = self.rows.get(key)
        if row is None:
            row = CallStats.__new__(CallStats)
            row.number = len(self.rows)
            self.rows[key] = row
        return row

    cdef int64_t thread_number(self, ident) except -1:
        known = self.threads.get(ident)
        if known is None:
            name = threading.current_thread().name[:MOST_CHARACTERS]
            known = self.threads[ident] = len(self.threads), name
        return known[0]

    cdef int64_t log_arrival(self, ArrivalLog log, int64_t moment) except -1:
        """Log that this rank has entered a collective, and return its ordinal in the team."""
        if self.log_values < MAX_LOGGED:
            self.log_values += 1
            extend_buffer(log.arrivals, <char*>&moment, 1)
        else:
            self.unmatched += 1
        log.next_ordinal += 1
        return log.next_ordinal - 1

    cdef int cancel_arrival(self, ArrivalLog log) except -1:
        """Undo ``log_arrival`` for a call that was refused before it became a collective."""
        log.next_ordinal -= 1
        log.first = min(log.first, log.next_ordinal)
        if len(log.arrivals) > log.next_ordinal - log.first:
            resize(log.arrivals, log.next_ordinal - log.first)
        return 0

    cdef int count(self, CallRecord call) except -1:
        """Add a finished call to the totals, and its wait to its collective's log."""
        cdef CallStats row = self.row_of(call)
        cdef int64_t time = call.end - call.start
        cdef CallRecord collective = call if call.awaited is None else call.awaited
        cdef int64_t[WAIT_FIELDS] wait
        row.calls += 1
        row.nbytes += call.nbytes
        row.time += time
        row.longest = max(row.longest, time)
        if call.waits_for_peer:
            self.count_waiting(call.peer, time)
        if collective.ordinal != ABSENT and time >= MIN_WAIT_NS and self.log_values < MAX_LOGGED:
            wait = [collective.ordinal, call.start, call.end, row.number, call.error is not None]
            self.log_values += WAIT_FIELDS
            extend_buffer(collective.log.waits, <char*>wait, WAIT_FIELDS)
        return 0

    cdef int count_bytes(self, CallRecord call) except -1:
        """Add a request's bytes to the totals. They were unknown when its call was counted."""
        cdef CallStats row = self.row_of(call)
        row.nbytes += call.nbytes
        return 0

    cdef int count_waiting(self, int64_t peer, int64_t time) except -1:
        """Charge a wait to a peer."""
        if peer != ABSENT and time >= MIN_WAIT_NS:
            self.waited[peer] = self.waited.get(peer, 0) + time
        return 0

    cdef int trace(self, CallRecord call) except -1:
        """Add a call to the timeline, unless that is full."""
        if self.events_left == 0:
            self.dropped += 1
            return 0
        self.events_left -= 1
        if len(self.events) >= MAX_EVENTS * EVENT_FIELDS or len(self.texts) >= MAX_TEXTS:
            close_batch(self)
        return append_event(self, self.events, call)

    cdef int64_t text_number(self, str text) except -1:
        return self.texts.setdefault(text, len(self.texts))

    @property
    def is_behind(self):
        """Whether there are more events than one batch takes."""
        return bool(self.full_batches)

    def take(self, list active_calls):
        """Return the next batch: the totals, and the oldest events that have not been taken."""
        cdef CallRecord call
        cdef CallStats row
        cdef array unfinished = array("q")
        cdef list awaited = []
        if not self.full_batches:
            for call in active_calls:
                if call.recorder is self and call.start:
                    append_event(self, unfinished, call)
                    awaited.append(awaited_by(call))
            close_batch(self)
        events, texts = self.full_batches.pop(0)
        return {
            "moment": now_ns(),
            "events": events,
            "unfinished": unfinished,
            "awaited": awaited,
            "texts": texts,
            "teams": take_logs(self),
            "rows": [
                [*key, row.calls, row.nbytes, row.time, row.longest]
                for key, row in list(self.rows.items())],
            "threads": [name for _, name in list(self.threads.values())],
            "waited": list(self.waited.items()),
            "dropped": self.dropped,
            "unmatched": self.unmatched,
        }


cdef int append_event(Recorder recorder, array events, CallRecord call) except -1:
    cdef int64_t tag = ABSENT
    if type(call.tag) is str:
        tag = -2 - recorder.text_number((<str>call.tag)[:MOST_CHARACTERS])
    elif type(call.tag) is int and 0 <= call.tag <= INT64_MAX:
        tag = call.tag
    cdef int64_t row = recorder.row_of(call).number
    cdef int64_t error = ABSENT if call.error is None else recorder.text_number(call.error)
    cdef int64_t context = ABSENT if call.log is None else call.log.context
    cdef int64_t[EVENT_FIELDS] event = [
        row, call.thread, call.start, call.end, call.nbytes, call.peer, context, call.ordinal, tag,
        error]
    return extend_buffer(events, <char*>event, EVENT_FIELDS)


cdef list awaited_by(CallRecord call):
    """What an unfinished call waits for: a peer, or a collective's context and ordinal."""
    cdef CallRecord collective = call if call.awaited is None else call.awaited
    if collective.ordinal == ABSENT:
        return [call.peer if call.waits_for_peer else ABSENT, None, ABSENT]
    return [ABSENT, collective.log.context, collective.ordinal]


cdef int close_batch(Recorder recorder) except -1:
    """Set the events so far aside as one batch, with the texts that they refer to."""
    recorder.full_batches.append((recorder.events, list(recorder.texts)))
    recorder.events, recorder.texts = array("q"), {}
    return 0


cdef list take_logs(Recorder recorder):
    cdef ArrivalLog log
    cdef list taken = []
    for log in list(recorder.logs.values()):
        if len(log.arrivals) or len(log.waits):
            taken.append(
                [log.context, log.members, log.first, log.arrivals, log.waits])
            log.arrivals, log.waits = array("q"), array("q")
        log.first = log.next_ordinal
        if log.team() is None:
            del recorder.logs[log.context]
    recorder.log_values = 0
    return taken
