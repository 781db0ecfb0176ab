"""Stand-ins for the public calls, which time them. Unless asked for, none is in place.

They are compiled, so they add no frame to the source lines that errors and warnings name.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.type cimport PyType_Modified
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.comm.communicator cimport Comm
from ucomm.comm.window cimport Window
from ucomm.core.sys.list cimport is_empty
from ucomm.core.transport.engine cimport DONE, is_pending
from ucomm.core.worker.message_task cimport MessageTask
from ucomm.core.worker.request cimport Request
from ucomm.profiling.recorder cimport ABSENT, REQUESTS, Call, Recorder, now_ns
from ucomm.runtime.p2p.requests cimport RecvRequest, SendRecvRequest, Status

import functools
import itertools
import operator


cdef extern from "Python.h":
    """
    #define DICTIONARY_OF(type) (((PyTypeObject*)(type))->tp_dict)
    """
    PyObject* dictionary_of "DICTIONARY_OF"(type cls)
    object PyMethod_New(function, instance)

cdef enum:
    MOST_ITEMS = 10000  # that are looked at, to find the size of a payload
    MOST_DEPTH = 16
    MOST_ORIGINS = 100000
    MOST_NAMES = 3

cdef list KINDS = "other collective message receive poll wait test preparation start".split()

recorders = {}  # by worker
under_way = {}  # each thread's outermost call
ranges = []  # functions that open and close a range of NVTX, if that was asked for

cdef dict RECORDERS = recorders
cdef dict UNDER_WAY = under_way
cdef list RANGES = ranges


def replace(type cls, str name, value):
    """Set an attribute of a class, even of a compiled one."""
    (<dict>dictionary_of(cls))[name] = value
    PyType_Modified(cls)


cdef class Parameter:
    """The first of some ``names`` that a function has."""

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


cdef class Meter:
    """Calls ``function``, and records that under ``name``. Its parameters' names say the rest."""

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
        if thread in UNDER_WAY:
            return self.function(*args, **kwargs)
        cdef Call call = Call.__new__(Call)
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
        if RANGES:
            RANGES[0](self.name)
        UNDER_WAY[thread] = call
        try:
            call.start = now_ns()
            if self.kind == COLLECTIVE and call.recorder is not None:
                call.ordinal = call.recorder.arrive(call.ledger, call.start)
            result = self.function(*args, **kwargs)
            return result
        except BaseException as error:
            call.error = type(error).__name__
            if call.ordinal != ABSENT and team.queue.sequence == sequence and (
                    is_empty(&team.queue.tasks) or isinstance(error, (TypeError, ValueError))):
                call.recorder.withdraw_arrival(call.ledger)
                call.ordinal = ABSENT
            raise
        finally:
            call.end = now_ns()
            del UNDER_WAY[thread]
            if RANGES:
                RANGES[1]()
            if call.recorder is None:
                pass
            elif awaited is None:
                conclude(self, call, team, subject, result, status)
            elif self.kind == START:
                conclude_starting(self, call, awaited)
            else:
                conclude_waiting(self, call, awaited)

    cdef Team team_of(self, subject):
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
        """What names a persistent request."""
        return None

    cdef int64_t bytes_passed(self, tuple args, dict kwargs) except -2:
        """ABSENT if only what arrives can tell."""
        payload = self.payload.of(args, kwargs)
        if payload is None and self.kind != RECEIVE:
            payload = self.output.of(args, kwargs)
        return ABSENT if payload is None else size_of(payload)

    cdef object new_status(self, Call call):
        """Return a status to learn the source from, or None if the call names that."""
        return Status() if call.peer == ABSENT else None

    cdef int64_t bytes_received(self, result, status) except -1:
        return size_of(result)


cdef tuple with_argument(Parameter parameter, value, tuple args, dict kwargs):
    if 0 <= parameter.position < len(args):
        return args[:parameter.position] + (value,) + args[parameter.position + 1:]
    kwargs[parameter.name] = value
    return args


cdef int64_t in_job(Recorder recorder, Team team, int64_t rank) noexcept:
    if not 0 <= rank < team.remote_size or team.remote_peers[rank].slot >= recorder.size:
        return ABSENT
    return team.remote_peers[rank].slot


cdef int64_t peer_of(Meter meter, Call call, Team team, subject, rank) except? -2:
    if rank is None:
        return ABSENT
    try:
        return in_job(call.recorder, team, meter.rank_in_team(subject, operator.index(rank)))
    except (TypeError, OverflowError):  # a wildcard, or what the call will refuse
        return ABSENT


cdef int describe(Meter meter, Call call, Team team, subject, tuple args, dict kwargs) except -1:
    call.ledger = call.recorder.ledger_of(team)
    call.peer = peer_of(meter, call, team, subject, meter.peer.of(args, kwargs))
    call.tag = meter.tag.of(args, kwargs)
    call.waits_for_peer = meter.kind in (MESSAGE, RECEIVE)
    if meter.payload.name or meter.output.name or meter.name.endswith("recv"):
        call.nbytes = meter.bytes_passed(args, kwargs)
    if meter.kind == COLLECTIVE:
        call.ledger.algorithms_run(team)
    return 0


cdef int conclude(Meter meter, Call call, Team team, subject, result, status) except -1:
    cdef Recorder recorder = call.recorder
    cdef Request request = meter.request_of(result)
    cdef Call origin
    if meter.kind == COLLECTIVE:
        call.algorithm = call.ledger.algorithms_run(team)
    if call.error is not None:
        call.nbytes = 0
    elif request is not None or meter.kind == PREPARATION:
        origin = successor(call)
        keep(recorder, id(request) if request is not None else meter.key_of(result), origin)
        if call.nbytes == ABSENT or request is None:
            call.nbytes = 0
        call.waits_for_peer = False
    else:
        if call.nbytes == ABSENT:
            call.nbytes = meter.bytes_received(result, status)
        if status is not None:
            call.peer = peer_of(meter, call, team, subject, status.source)
            call.tag = status.tag
    recorder.count(call)
    if meter.kind != POLL or result or call.error is not None:
        recorder.trace(call)
    return 0


# Requests

cdef Call successor(Call call):
    """What stands for the request that a call has started."""
    cdef Call origin = Call.__new__(Call)
    origin.name, origin.algorithm, origin.ledger = call.name, call.algorithm, call.ledger
    origin.start, origin.nbytes, origin.ordinal = call.start, call.nbytes, call.ordinal
    origin.peer, origin.tag, origin.waits_for_peer = call.peer, call.tag, call.waits_for_peer
    origin.thread = REQUESTS
    return origin


cdef int keep(Recorder recorder, key, Call origin) except -1:
    if len(recorder.origins) >= MOST_ORIGINS:  # most are of requests that were dropped
        recorder.origins = dict(itertools.islice(recorder.origins.items(), MOST_ORIGINS // 2, None))
    recorder.origins[key] = origin
    return 0


@cython.final
@cython.freelist(8)
cdef class Awaited:
    cdef Request request
    cdef Call origin
    cdef bint was_pending


cdef list begin_waiting(Meter meter, Call call, subject):
    """List the requests whose beginnings are known; or those that are to be started."""
    cdef list found = []
    cdef set names = set()
    cdef Request request
    cdef Awaited each
    handles = subject if isinstance(subject, (list, tuple, set, VALUES)) else (subject,)
    if meter.kind == START:
        for handle in handles:
            if call.recorder is None and (team := meter.team_of(handle)) is not None:
                call.recorder = RECORDERS.get(team.worker)
        return list(handles)
    for handle in handles:
        request = meter.request_of(handle)
        if request is None or request.worker is None:
            continue
        if call.recorder is None:
            call.recorder = RECORDERS.get(request.worker)
        if call.recorder is None or (origin := call.recorder.origins.get(id(request))) is None:
            continue
        each = Awaited.__new__(Awaited)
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
        listed = ", ".join(sorted(names)) if len(names) <= MOST_NAMES else "several kinds"
        call.name = f"{call.name} ({listed})"
    return found


cdef int conclude_waiting(Meter meter, Call call, list awaited) except -1:
    cdef Recorder recorder = call.recorder
    cdef Awaited each
    cdef Call origin
    cdef list peers = []
    cdef bint is_in_vain = meter.kind == TEST and call.error is None
    for each in awaited:
        origin = each.origin
        if is_pending(each.request.operation) or (
                recorder.origins.pop(id(each.request), None) is None):
            continue
        is_in_vain = False
        learn_outcome(recorder, origin, each.request)
        origin.end = now_ns()  # it may have finished in the background since the call ended
        recorder.trace(origin)
        if each.was_pending and origin.waits_for_peer:
            peers.append(origin.peer)
    if peers and call.awaited is None:
        for peer in peers:
            recorder.note_waiting(peer, (call.end - call.start) // len(peers))
    call.waits_for_peer &= not peers and call.error is not None
    call.peer = peers[0] if len(set(peers)) == 1 else call.peer if call.waits_for_peer else ABSENT
    recorder.count(call)
    if not is_in_vain:
        recorder.trace(call)
    return 0


cdef int learn_outcome(Recorder recorder, Call origin, Request request) except -1:
    """The source and the size of what has arrived."""
    cdef Request step = (
        (<SendRecvRequest>request).receive if type(request) is SendRecvRequest else request)
    cdef const MessageTask* received = NULL
    if isinstance(step, RecvRequest) and step.operation.outcome == DONE:
        received = (<RecvRequest>step).task
        if origin.peer == ABSENT and received.transfer.peer.slot < recorder.size:
            origin.peer = received.transfer.peer.slot
    if origin.nbytes == ABSENT:
        origin.nbytes = (
            size_of(request.result) if received == NULL else received.part.descriptor.nbytes)
        recorder.count_bytes(origin)
    return 0


cdef int conclude_starting(Meter meter, Call call, list handles) except -1:
    cdef Recorder recorder = call.recorder
    cdef Request request
    cdef Call origin
    for handle in handles if call.error is None else ():
        request, prepared = meter.request_of(handle), recorder.origins.get(meter.key_of(handle))
        if request is None or prepared is None:
            continue
        origin = successor(prepared)
        origin.start = call.start
        if isinstance(request, Collective):
            origin.ordinal = recorder.arrive(origin.ledger, call.start)
            origin.algorithm = origin.ledger.algorithms_run((<Collective>request).team)
        if origin.nbytes != ABSENT:
            recorder.count_bytes(origin)
        keep(recorder, id(request), origin)
    recorder.count(call)
    return recorder.trace(call)


# Sizes

cdef type VALUES = type({}.values())


cdef int64_t size_of(payload) except -1:
    """The bytes of the arrays, strings and numbers in a payload, found without pickling it."""
    cdef int budget = MOST_ITEMS
    try:
        return size_within(payload, &budget, 0)
    except Exception:  # a payload's own attribute, which the call may well have no use for
        return 0


cdef int64_t size_within(payload, int* budget, int depth) except -1:
    cdef int64_t total = 0
    cdef Py_ssize_t seen = 0
    budget[0] -= 1
    if payload is None or depth > MOST_DEPTH:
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
