"""``wait_all`` and ``wait_any``, and the wait for device messages at exit."""

cimport cython

from ucomm.core.p2p.device_pipeline cimport refuse_unwanted_pipelines
from ucomm.core.transport.engine cimport Engine, is_pending, lock, unlock_after_change
from ucomm.core.worker.request cimport (
    NEVER, Request, before_returning, deadline_of, is_unanswered, repost_if_cancelled, wait_for)
from ucomm.core.worker.worker cimport Worker, require_open

# How often to poll requests of other workers. Their progress threads finish them, but wake no
# thread that sleeps on this worker.
cdef double OTHER_WORKERS_SECONDS = 1e-3


cdef list checked(requests, str call):
    """Return the requests as a list, after checking their types and reposting any that need it."""
    if isinstance(requests, Request):
        raise TypeError(f"{call} takes a list of requests; for one, call its wait()")
    cdef list listed = list(requests)
    cdef Py_ssize_t index
    for index, request in enumerate(listed):
        if not isinstance(request, Request):
            raise TypeError(f"{call}: item {index} is {request!r}, not a ucomm.Request")
    for request in listed:
        repost_if_cancelled(<Request>request)
    return listed


def wait_all(requests, timeout=None):
    """Wait for all the requests, and return their results in order.

    If some fail, the rest are still waited for, and then the first one's error is raised.
    """
    cdef double deadline = deadline_of(timeout)
    cdef list listed = checked(requests, "wait_all")
    cdef Request request
    for request in listed:
        if is_pending(request.operation):
            try:
                request.await_outcome(deadline)
            except BaseException as error:
                error.request = request
                raise
            finally:
                before_returning(request.worker)
    return [request.wait() for request in listed]


def wait_any(requests, timeout=None):
    """Wait until one of the requests has finished, and return ``(index, result)``.

    A finished request stays finished, so take it out of the list before the next call. A
    receive from a rank that has ended normally raises only if none of the others can finish.
    """
    cdef double deadline = deadline_of(timeout)
    cdef list listed = checked(requests, "wait_any")
    if not listed:
        raise ValueError("wait_any needs at least one request")
    index = await_any(listed, deadline)
    return index, listed[index].wait()


def await_any(list requests, double deadline):
    """Return the index of a request that has finished, without taking its result.

    If none ever can, because their peers have finished, that is 0.
    """
    cdef AnyOf condition = AnyOf.__new__(AnyOf)
    condition.requests = requests
    condition.worker = (<Request>requests[0]).worker
    try:
        if not condition.is_met():
            require_open(condition.worker)
            wait_for(condition, deadline, 1 if condition.has_one_worker else OTHER_WORKERS_SECONDS)
        return condition.index
    finally:
        before_returning(condition.worker)


@cython.final
@cython.internal
cdef class AnyOf(Request):
    """The condition that one of several requests has finished."""

    cdef list requests
    cdef Py_ssize_t index  # of the finished request, once the condition is met
    cdef bint has_one_worker
    cdef tuple edges_state  # of the engine, when the next two were made
    cdef list message_edges  # without repeats
    cdef list other_requests  # whose edges can change without an event

    cdef bint is_met(self) except -1:
        cdef Request request
        cdef Py_ssize_t index
        cdef bint any_pending = False
        self.has_one_worker = True
        for index, request in enumerate(self.requests):
            if is_pending(request.operation):
                any_pending = True
            elif not is_unanswered(request):
                self.index = index
                return True
            self.has_one_worker &= request.worker is self.worker
        self.index = 0  # if none can finish any more, waiting for the first raises
        return not any_pending

    cdef int on_blocked(self) except -1:
        cdef Request request
        completable = [request for request in self.requests if not request._awaits_finished_ranks()]
        for request in completable or self.requests:
            request.on_blocked()
        return 0

    cdef list wait_for_edges(self):
        """The watchdog asks several times a second, so the edges of messages are kept."""
        cdef Engine* engine = self.worker.engine
        cdef Request request
        if not self.has_one_worker:
            return None
        state = engine.events, engine.departures, engine.receives_posted, engine.receives.count
        if state != self.edges_state:
            distinct, others = {}, []
            for request in self.requests:
                if is_unanswered(request):
                    continue
                edges = request.wait_for_edges()
                if edges is None:
                    return None
                if len(edges) == 1 and "any" in edges[0]:
                    distinct.setdefault((id(edges[0]["team"]), *edges[0]["any"]), edges[0])
                else:
                    others.append(request)
            self.message_edges, self.other_requests = list(distinct.values()), others
            self.edges_state = state
        each = [request.wait_for_edges() for request in self.other_requests]
        if None in each or not (each or self.message_edges):
            return None
        return self.message_edges + [edge for edges in each for edge in edges]

    cdef str describe(self):
        cdef Request request
        waiting = "; ".join([request.describe() for request in self.requests[:8]])
        return f"wait_any, with these pending: {waiting}"


@cython.final
@cython.internal
cdef class PipelinesIdle(Request):
    """The condition that no pipelined device message is left."""

    cdef bint is_met(self) except -1:
        cdef Engine* engine = self.worker.engine
        if engine.leaving:
            return True
        lock(engine)
        refuse_unwanted_pipelines(engine)
        unlock_after_change(engine)
        return not engine.pipeline_count

    cdef str describe(self):
        return "its exit, with device arrays still to be delivered"


def finish_pipelines(Worker worker):
    """Deliver pending device messages before exit, as CUDA may be gone in the C exit handler."""
    cdef PipelinesIdle condition = PipelinesIdle.__new__(PipelinesIdle)
    condition.worker = worker
    wait_for(condition, NEVER)
