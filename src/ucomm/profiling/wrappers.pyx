"""The wrappers that time the public calls, and the recorder that holds one rank's records.

This is loaded only if a profile is asked for. The wrappers are compiled, so they add no frame to
the source lines that errors and warnings name. ``report/records.py`` has the records' format.
"""

cimport cython
from cpython.array cimport array, extend_buffer, resize
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.type cimport PyType_Modified
from libc.stdint cimport INT64_MAX, int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Algorithm, Team
from ucomm.comm.communicator cimport Comm
from ucomm.comm.window cimport Window
from ucomm.core.sys.list cimport is_empty
from ucomm.core.transport.context_ids cimport team_id_of
from ucomm.core.transport.engine cimport DONE, is_pending
from ucomm.core.worker.message_task cimport MessageTask
from ucomm.core.worker.request cimport Request
from ucomm.runtime.p2p.requests cimport RecvRequest, SendRecvRequest, Status

import functools
import itertools
import operator
import threading
import weakref


cdef extern from "Python.h":
    """
    #define DICTIONARY_OF(type) (((PyTypeObject*)(type))->tp_dict)
    """
    PyObject* dictionary_of "DICTIONARY_OF"(type cls)
    object PyMethod_New(function, instance)

cdef enum:  # what keeps a batch within the size of a store's value
    MAX_EVENTS = 16384
    MAX_TEXTS = 4096
    MAX_LOGGED = 750000  # numbers in all the arrival logs
    EVENT_FIELDS = 10
    WAIT_FIELDS = 5
    MOST_CHARACTERS = 100  # of a tag or a thread's name

cdef enum:
    MAX_ITEMS = 10000  # that are looked at, to find the size of a payload
    MAX_DEPTH = 16
    MAX_ORIGINS = 100000
    MAX_NAMES = 3
    MIN_WAIT_NS = 20000  # a shorter call has waited for nobody
    REQUESTS = -1  # as a thread: the event spans a request's life

cdef list KINDS = "other collective message receive poll wait test preparation start".split()
cdef type VALUES = type({}.values())

recorders = {}  # by worker
active_calls = {}  # each thread's outermost call
nvtx_ranges = []  # functions that open and close a range of NVTX, if that was asked for

cdef dict RECORDERS = recorders
cdef dict ACTIVE_CALLS = active_calls
cdef list NVTX_RANGES = nvtx_ranges


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec moment
    clock_gettime(CLOCK_MONOTONIC, &moment)
    return moment.tv_sec * <int64_t>1000000000 + moment.tv_nsec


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
    """One rank's records, in a job of ``size``: totals, and the first ``events_left`` events.

    The GIL guards them: no method that changes them runs Python code midway.
    """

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
            taken.append([log.context, log.members, log.first, log.arrivals, log.waits])
            log.arrivals, log.waits = array("q"), array("q")
        log.first = log.next_ordinal
        if log.team() is None:
            del recorder.logs[log.context]
    recorder.log_values = 0
    return taken


# The wrappers

def replace(type cls, str name, value):
    """Set an attribute of a class, even of a compiled one."""
    (<dict>dictionary_of(cls))[name] = value
    PyType_Modified(cls)


cdef class Parameter:
    """Finds an argument in a call: that for the first of ``names`` which the function has."""

    def __init__(self, function, str names):
        code = function.__code__
        parameters = code.co_varnames[:code.co_argcount + code.co_kwonlyargcount]
        self.position = ABSENT
        for name in reversed(names.split()):
            if name in parameters:
                self.name = name
                self.position = parameters.index(name)
        if self.position >= code.co_argcount:
            self.position = ABSENT

    cdef object of(self, tuple args, dict kwargs):
        if 0 <= self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name) if kwargs else None


cdef class ProfiledCall:
    """Wraps ``function``, and records each call of it under ``name``.

    The names of its parameters tell which argument is the payload, the peer and so on. Calls that
    it makes in turn are not recorded.
    """

    def __init__(self, function, str name, str kind):
        functools.update_wrapper(self, function)
        self.function, self.name, self.kind = function, name, KINDS.index(kind)
        self.subject = Parameter(function, "requests comm self")
        self.payload = Parameter(
            function, "x parts send_views value buf sendbuf obj sendobj origin")
        self.output = Parameter(function, "out recvbuf")
        self.peer = Parameter(function, "source dest rank target_rank")
        self.tag = Parameter(function, "tag recvtag")
        self.status = Parameter(function, "status")

    def __get__(self, instance, _owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __reduce__(self):
        return self.__qualname__

    def __call__(self, *args, **kwargs):
        thread = PyThread_get_thread_ident()
        if thread in ACTIVE_CALLS:
            return self.function(*args, **kwargs)
        cdef CallRecord call = CallRecord.__new__(CallRecord)
        cdef Team team = None
        cdef list awaited = None
        cdef int64_t sequence = 0
        call.name = self.name
        subject = self.subject.of(args, kwargs)
        result = status = None
        if self.kind in (WAIT, TEST, START):
            if hasattr(subject, "__next__"):
                subject = list(subject)
                args = with_argument(self.subject, subject, args, kwargs)
            awaited = begin_waiting(self, call, subject)
        else:
            team = self.team_of(subject)
            if team is not None:
                call.recorder = RECORDERS.get(team.worker)
        if call.recorder is not None:
            call.thread = call.recorder.thread_number(thread)
            if team is not None:
                describe(self, call, team, subject, args, kwargs)
                sequence = team.queue.sequence
            if self.kind == RECEIVE and self.status.name is not None:
                status = self.status.of(args, kwargs)
                if status is None:
                    status = self.new_status(call)
                    args = with_argument(self.status, status, args, kwargs)
        if NVTX_RANGES:
            NVTX_RANGES[0](self.name)
        ACTIVE_CALLS[thread] = call
        try:
            call.start = now_ns()
            if self.kind == COLLECTIVE and call.recorder is not None:
                call.ordinal = call.recorder.log_arrival(call.log, call.start)
            result = self.function(*args, **kwargs)
            return result
        except BaseException as error:
            call.error = type(error).__name__
            if call.ordinal != ABSENT and team.queue.sequence == sequence and (
                    is_empty(&team.queue.tasks) or isinstance(error, (TypeError, ValueError))):
                call.recorder.cancel_arrival(call.log)
                call.ordinal = ABSENT
            raise
        finally:
            call.end = now_ns()
            del ACTIVE_CALLS[thread]
            if NVTX_RANGES:
                NVTX_RANGES[1]()
            if call.recorder is None:
                pass
            elif awaited is None:
                record_call(self, call, team, subject, result, status)
            elif self.kind == START:
                record_start(self, call, awaited)
            else:
                record_wait(self, call, awaited)

    cdef Team team_of(self, subject):
        """The team of the object that the method is called on, or None."""
        if isinstance(subject, Comm):
            return (<Comm>subject).team
        if isinstance(subject, Window) and (<Window>subject).state is not None:
            return (<Window>subject).state.team
        return None

    cdef int64_t rank_in_team(self, subject, int64_t rank) except? -2:
        return rank

    cdef Request request_of(self, handle):
        """The engine's request behind an argument or a result, if there is one."""
        return handle if isinstance(handle, Request) else None

    cdef object key_of(self, handle):
        """The key under which a persistent request's record is kept."""
        return None

    cdef int64_t bytes_passed(self, tuple args, dict kwargs) except -2:
        """The size of the call's payload; ABSENT if it is not known until it is received."""
        payload = self.payload.of(args, kwargs)
        if payload is None and self.kind != RECEIVE:
            payload = self.output.of(args, kwargs)
        return ABSENT if payload is None else size_of(payload)

    cdef object new_status(self, CallRecord call):
        """Return a status to learn the source from, or None if the call names that."""
        return Status() if call.peer == ABSENT else None

    cdef int64_t bytes_received(self, result, status) except -1:
        return size_of(result)


cdef tuple with_argument(Parameter parameter, value, tuple args, dict kwargs):
    """Replace one argument of a call, and return the positional ones."""
    if 0 <= parameter.position < len(args):
        return args[:parameter.position] + (value,) + args[parameter.position + 1:]
    kwargs[parameter.name] = value
    return args


cdef int64_t rank_in_job(Recorder recorder, Team team, int64_t rank) noexcept:
    if not 0 <= rank < team.remote_size or team.remote_peers[rank].peer_index >= recorder.size:
        return ABSENT
    return team.remote_peers[rank].peer_index


cdef int64_t peer_of(ProfiledCall method, CallRecord call, Team team, subject, rank) except? -2:
    if rank is None:
        return ABSENT
    try:
        return rank_in_job(call.recorder, team, method.rank_in_team(subject, operator.index(rank)))
    except (TypeError, OverflowError):  # a wildcard, or what the call will refuse
        return ABSENT


cdef int describe(
        ProfiledCall method, CallRecord call, Team team, subject, tuple args,
        dict kwargs) except -1:
    """Fill in a record from the call's arguments, before it runs."""
    call.log = call.recorder.log_of(team)
    call.peer = peer_of(method, call, team, subject, method.peer.of(args, kwargs))
    call.tag = method.tag.of(args, kwargs)
    call.waits_for_peer = method.kind in (MESSAGE, RECEIVE)
    if method.payload.name or method.output.name or method.name.endswith("recv"):
        call.nbytes = method.bytes_passed(args, kwargs)
    if method.kind == COLLECTIVE:
        call.log.algorithms_run(team)
    return 0


cdef int record_call(
        ProfiledCall method, CallRecord call, Team team, subject, result, status) except -1:
    """Record a call that has returned or raised. If it started a request, remember that."""
    cdef Recorder recorder = call.recorder
    cdef Request request = method.request_of(result)
    cdef CallRecord origin
    if method.kind == COLLECTIVE:
        call.algorithm = call.log.algorithms_run(team)
    if call.error is not None:
        call.nbytes = 0
    elif request is not None or method.kind == PREPARATION:
        origin = request_record(call)
        remember_origin(recorder, method.key_of(result) if request is None else id(request), origin)
        if call.nbytes == ABSENT or request is None:
            call.nbytes = 0
        call.waits_for_peer = False
    else:
        if call.nbytes == ABSENT:
            call.nbytes = method.bytes_received(result, status)
        if status is not None:
            call.peer = peer_of(method, call, team, subject, status.source)
            call.tag = status.tag
    recorder.count(call)
    if method.kind != POLL or result or call.error is not None:
        recorder.trace(call)
    return 0


# Requests

cdef CallRecord request_record(CallRecord call):
    """Return the record of the request that a call has started."""
    cdef CallRecord origin = CallRecord.__new__(CallRecord)
    origin.name, origin.algorithm, origin.log = call.name, call.algorithm, call.log
    origin.start, origin.nbytes, origin.ordinal = call.start, call.nbytes, call.ordinal
    origin.peer, origin.tag, origin.waits_for_peer = call.peer, call.tag, call.waits_for_peer
    origin.thread = REQUESTS
    return origin


cdef int remember_origin(Recorder recorder, key, CallRecord origin) except -1:
    """Keep a request's record until a wait or a test finds the request finished."""
    if len(recorder.origins) >= MAX_ORIGINS:  # most are of requests that were dropped
        recorder.origins = dict(itertools.islice(recorder.origins.items(), MAX_ORIGINS // 2, None))
    recorder.origins[key] = origin
    return 0


@cython.final
@cython.freelist(8)
cdef class AwaitedRequest:
    """A request that was passed to a wait or a test, with its record."""

    cdef Request request
    cdef CallRecord origin
    cdef bint was_pending


cdef list begin_waiting(ProfiledCall method, CallRecord call, subject):
    """List the awaited requests that have records; for ``Start``, the handles to be started."""
    cdef list found = []
    cdef set names = set()
    cdef Request request
    cdef AwaitedRequest each
    handles = subject if isinstance(subject, (list, tuple, set, VALUES)) else (subject,)
    if method.kind == START:
        for handle in handles:
            if call.recorder is None and (team := method.team_of(handle)) is not None:
                call.recorder = RECORDERS.get(team.worker)
        return list(handles)
    for handle in handles:
        request = method.request_of(handle)
        if request is None or request.worker is None:
            continue
        if call.recorder is None:
            call.recorder = RECORDERS.get(request.worker)
        if call.recorder is None or (origin := call.recorder.origins.get(id(request))) is None:
            continue
        each = AwaitedRequest.__new__(AwaitedRequest)
        each.request, each.origin = request, origin
        each.was_pending = is_pending(request.operation)
        found.append(each)
        names.add(each.origin.name)
        if each.was_pending and each.origin.ordinal != ABSENT:
            if call.awaited is None or each.origin.start > call.awaited.start:
                call.awaited = each.origin
        elif each.was_pending and each.origin.waits_for_peer and call.peer == ABSENT:
            call.peer, call.waits_for_peer = each.origin.peer, True
    if names:
        listed = ", ".join(sorted(names)) if len(names) <= MAX_NAMES else "several kinds"
        call.name = f"{call.name} ({listed})"
    return found


cdef int record_wait(ProfiledCall method, CallRecord call, list awaited) except -1:
    """Record a wait or a test, and the requests that it found finished."""
    cdef Recorder recorder = call.recorder
    cdef AwaitedRequest each
    cdef CallRecord origin
    cdef list peers = []
    cdef bint found_nothing = method.kind == TEST and call.error is None
    for each in awaited:
        origin = each.origin
        if is_pending(each.request.operation) or (
                recorder.origins.pop(id(each.request), None) is None):
            continue
        found_nothing = False
        record_received(recorder, origin, each.request)
        origin.end = now_ns()  # it may have finished in the background since the call ended
        recorder.trace(origin)
        if each.was_pending and origin.waits_for_peer:
            peers.append(origin.peer)
    if peers and call.awaited is None:
        for peer in peers:
            recorder.count_waiting(peer, (call.end - call.start) // len(peers))
    call.waits_for_peer &= not peers and call.error is not None
    call.peer = peers[0] if len(set(peers)) == 1 else call.peer if call.waits_for_peer else ABSENT
    recorder.count(call)
    if not found_nothing:
        recorder.trace(call)
    return 0


cdef int record_received(Recorder recorder, CallRecord origin, Request request) except -1:
    """Add the source and the size of what a request has received to its record."""
    cdef Request step = (
        (<SendRecvRequest>request).receive if type(request) is SendRecvRequest else request)
    cdef const MessageTask* received = NULL
    if isinstance(step, RecvRequest) and step.operation.outcome == DONE:
        received = (<RecvRequest>step).task
        if origin.peer == ABSENT and received.transfer.peer.peer_index < recorder.size:
            origin.peer = received.transfer.peer.peer_index
    if origin.nbytes == ABSENT:
        origin.nbytes = (
            size_of(request.result) if received == NULL else received.view.descriptor.nbytes)
        recorder.count_bytes(origin)
    return 0


cdef int record_start(ProfiledCall method, CallRecord call, list handles) except -1:
    """Record a ``Start``, and begin a record for each persistent request that it started."""
    cdef Recorder recorder = call.recorder
    cdef Request request
    cdef CallRecord origin
    for handle in handles if call.error is None else ():
        request, prepared = method.request_of(handle), recorder.origins.get(method.key_of(handle))
        if request is None or prepared is None:
            continue
        origin = request_record(prepared)
        origin.start = call.start
        if isinstance(request, Collective):
            origin.ordinal = recorder.log_arrival(origin.log, call.start)
            origin.algorithm = origin.log.algorithms_run((<Collective>request).team)
        if origin.nbytes != ABSENT:
            recorder.count_bytes(origin)
        remember_origin(recorder, id(request), origin)
    recorder.count(call)
    return recorder.trace(call)


# Sizes

cdef int64_t size_of(payload) except -1:
    """The bytes of the arrays, strings and numbers in a payload, found without pickling it."""
    cdef int budget = MAX_ITEMS
    try:
        return size_within(payload, &budget, 0)
    except Exception:  # a payload's own attribute, which the call may well have no use for
        return 0


cdef int64_t size_within(payload, int* budget, int depth) except -1:
    cdef int64_t total = 0
    cdef Py_ssize_t seen = 0
    budget[0] -= 1
    if payload is None or depth > MAX_DEPTH:
        return 0
    if type(payload) in (int, float, bool):
        return 8
    if isinstance(payload, (str, bytes, bytearray)):
        return len(payload)
    if not isinstance(payload, (list, tuple, dict, set, frozenset)):
        if hasattr(type(payload), "nbytes"):
            return max(0, <int64_t>payload.nbytes)
        try:
            return memoryview(payload).nbytes
        except TypeError:
            return size_within(getattr(payload, "__dict__", None), budget, depth + 1)
    for item in payload.values() if isinstance(payload, dict) else payload:
        if budget[0] <= 0:  # the rest are taken to be like those seen
            return total // max(seen, 1) * len(payload)
        total += size_within(item, budget, depth + 1)
        seen += 1
    return total
