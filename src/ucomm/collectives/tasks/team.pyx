"""The team: a communicator as the engine sees it, with its ranks, queue and algorithms."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from ucomm.collectives.base.queue cimport close_queue, open_queue
from ucomm.collectives.base.signature cimport MAX_ALGORITHMS, kind_name
from ucomm.collectives.sched.executor cimport CompiledSchedule
from ucomm.collectives.shm.protocol cimport MAX_RANKS
from ucomm.collectives.shm.reduce cimport advance_direct, advance_sliced, advance_tree
from ucomm.collectives.shm.segment cimport release_segments
from ucomm.core.sys.interrupts cimport is_interrupt
from ucomm.core.transport.context_ids cimport (
    AGREEMENT_CONTEXT, INTERNAL_BIT, context_of_team, team_id_of)
from ucomm.core.transport.engine cimport PEER_LEFT, PENDING, Peer, lock, unlock
from ucomm.core.worker.request cimport NEVER, failure
from ucomm.core.worker.worker cimport Worker, require_endpoint

import functools
import os

from ucomm._util.caches import remember
from ucomm.collectives.algorithms import selection
from ucomm.collectives.algorithms.schedule import neighbor_schedule
from ucomm.core.sys.interrupts import WeakMembers
from ucomm.errors import DeadlockError, TimeoutError


cdef enum:
    CHUNK_BYTES = 4194304  # of a reduction's data, per run of its schedule
    CACHED_SLICE_BYTES = 262144  # stays in the cache from one step within a host to the next
    GATHERED_BYTES = 16777216  # what a rank may hold of everybody's chunks in each of two runs
    CACHED_SCHEDULES = 256  # per algorithm

live_teams = WeakMembers()


def snapshot(members):
    """List a weak set that other threads may be adding to."""
    while True:
        try:
            return list(members)
        except RuntimeError:
            pass


@cython.final
cdef class Algorithm:
    """One algorithm of one collective, with the schedules built for it so far."""


@cython.final
@cython.no_gc_clear
cdef class Team:
    """The worker's peers at ``peer_indexes``, on ``hosts``, with a context id of their own.

    ``job`` is kept alive for as long as the team or any of its work is. Point-to-point ranks
    refer to ``remote_peer_indexes``, by default the same ranks.
    """

    def __init__(self, job, Worker worker, uint64_t context, peer_indexes, int rank, hosts, forced,
                 remote_peer_indexes=None):
        self.job = job
        self.worker = worker
        self.peer_indexes = tuple(peer_indexes)
        self.hosts = tuple(hosts)
        self.widens_halves = selection.widens_halves(self.hosts)
        self.forced = dict(forced)
        self.algorithms = {}
        self.deferred = []
        cdef int size = len(self.peer_indexes)
        cdef tuple everyone = self.peer_indexes + tuple(remote_peer_indexes or ())
        cdef Peer** peers = <Peer**>malloc(len(everyone) * sizeof(Peer*))
        if peers == NULL:
            raise MemoryError()
        for index, peer_index in enumerate(everyone):
            peers[index] = worker.engine.peers[<int>peer_index]
        self.remote_peers = peers + size if remote_peer_indexes else peers
        self.remote_size = len(remote_peer_indexes) if remote_peer_indexes else size
        self.segment_state = UNTRIED if (
            1 < size <= MAX_RANKS and len(set(self.hosts)) == 1) else SET_UP
        self.queue.engine = worker.engine
        self.queue.context = context_of_team(context)
        self.queue.rank = rank
        self.queue.size = size
        self.queue.peers = peers
        lock(worker.engine)
        open_queue(&self.queue)
        unlock(worker.engine)
        live_teams.add(self)

    def __dealloc__(self):
        if self.queue.engine != NULL and not self.queue.engine.inherited:
            lock(self.queue.engine)
            close_queue(&self.queue)
            release_segments(&self.queue)
            unlock(self.queue.engine)
        free(self.queue.peers)

    @property
    def rank(self):
        return self.queue.rank

    @property
    def size(self):
        return self.queue.size

    @property
    def may_share_memory(self):
        return self.segment_state != SET_UP or self.queue.segments != NULL

    def force(self, str collective, algorithm):
        """Use this algorithm from now on; with None, the table's."""
        selection.check(collective, algorithm)
        if algorithm is None:
            self.forced.pop(collective, None)
        else:
            self.forced[collective] = algorithm
        memset(self.size_ranges, 0, sizeof(self.size_ranges))

    def calls(self):
        """How often each algorithm has run."""
        cdef Algorithm algorithm
        return {
            f"{algorithm.collective}.{algorithm.name}": algorithm.calls
            for algorithm in self.algorithms.values() if algorithm.calls}

    cdef object stream_work(self):
        """Return the ``CompletionQueue`` that keeps this team's unfinished GPU work."""
        if self.outstanding is None:
            from ucomm.core.cuda.completion import CompletionQueue

            # importing lets other threads run
            self.outstanding = self.outstanding or CompletionQueue()
        return self.outstanding

    cdef int synchronize(self, double deadline) except -1:
        cdef int64_t departure
        cdef int rank
        if self.devices is not None:
            self.devices.await_enqueueing(deadline)
        if self.outstanding is not None:
            self.outstanding.synchronize(self.queue.rank, deadline)
        for rank in range(self.queue.size if self.queue.engine.departures else 0):
            departure = self.queue.peers[rank].departure
            if departure != PENDING and departure != PEER_LEFT:
                raise failure("synchronize", departure, rank)
        return 0

    cdef int finish_stream_work(self) except -1:
        """At exit, since other ranks' streams may wait for this one's."""
        if self.outstanding is not None and not self.outstanding.has_raised:
            self.outstanding.synchronize(self.queue.rank, NEVER)
        if self.devices is not None:
            self.devices.leave()
        return 0

    cdef int count_route(self, int family, str name) except -1:
        """Count a call that took a GPU route, which is no choice of the table's."""
        cdef Algorithm route = self.algorithms.get((family, name))
        if route is None:
            route = self.algorithms[family, name] = Algorithm.__new__(Algorithm)
            route.collective, route.name = kind_name(family), name
        route.calls += 1
        return 0

    cdef Team of_ranks(self, ranks, context):
        return Team(self.job, self.worker, context, [self.peer_indexes[rank] for rank in ranks],
                    ranks.index(self.queue.rank), [self.hosts[rank] for rank in ranks], self.forced)

    cdef Algorithm named(self, int family, str name):
        cdef Algorithm algorithm = self.algorithms.get((family, name))
        if algorithm is None:
            algorithm = Algorithm.__new__(Algorithm)
            algorithm.collective = kind_name(family)
            algorithm.name = name
            algorithm.number = selection.names(algorithm.collective).index(name)
            if algorithm.number >= MAX_ALGORITHMS:
                raise OverflowError(
                    f"{algorithm.collective} has more algorithms than a signature can number")
            algorithm.schedules = {}
            algorithm.keeps_order = selection.keeps_order(name)
            algorithm.by_schedule = not selection.needs_shared_memory(name)
            algorithm.reduce_in_memory = advance_sliced if name == "shm_sliced" else (
                advance_tree if name == "shm_tree" else advance_direct)
            # Last, since an interrupt or another thread may come between.
            algorithm = self.algorithms.setdefault((family, name), algorithm)
        return algorithm

    cdef int read_table(self, int family, bint ordered) except -1:
        """Fill in one collective's size ranges from the selection table."""
        cdef list ranges = []
        cdef int index
        if self.queue.segments != NULL:
            placement = selection.Placement.SHARED
        else:
            placement = selection.placement_of(self.hosts)
        for up_to, name in selection.by_size(
                kind_name(family), placement, self.hosts, ordered, self.forced):
            ranges.append((up_to, self.named(family, name)))
            if up_to == selection.UNLIMITED:
                break
        if len(ranges) > MAX_SIZE_RANGES:
            raise OverflowError(f"the table has too many size ranges for {kind_name(family)}")
        for index, (up_to, algorithm) in enumerate(ranges):  # which runs no Python code
            self.size_ranges[family][ordered][index] = SizeRange(up_to, <PyObject*>algorithm)
        return 0

    cdef CompiledSchedule schedule(self, Algorithm algorithm, key):
        """Return the algorithm's schedule. ``key`` is the root, or else ``packed_peers``."""
        cdef CompiledSchedule compiled = algorithm.schedules.get(key)
        if compiled is not None:
            return compiled
        if isinstance(key, bytes):
            outdegree, *peers = memoryview(key).cast("i")
            steps = neighbor_schedule(self.queue.rank, peers[:outdegree], peers[outdegree:])
        else:
            from ucomm.collectives.algorithms.catalogue import build  # which is slow to load

            steps = build(algorithm.collective, algorithm.name, self.queue.rank, self.hosts, key)
        chunk_bytes = min(CHUNK_BYTES, max(4096, GATHERED_BYTES // steps.inputs_held))
        if steps.slices >= self.queue.size and (
                selection.placement_of(self.hosts) is selection.Placement.NESTED):
            chunk_bytes = min(chunk_bytes, max(4, steps.slices) * CACHED_SLICE_BYTES)
        compiled = CompiledSchedule(steps, chunk_bytes)
        for rank in compiled.peers:
            require_endpoint(self.worker, self.queue.peers[<int>rank])
        return remember(algorithm.schedules, key, compiled, CACHED_SCHEDULES)


# Refusals: the collective calls that raise before they are queued.
#
# Only the rank that made such a call knows of it. If it went on, its next call would pair up with
# the one that the others are still in. So the count goes into the history of the next signature,
# which then agrees only among ranks that have refused equally many calls.

cdef extern from "Python.h":
    """
    static void call_as_method(PyObject *instance, void *vectorcall_field) {
        PyTypeObject *type = Py_TYPE(instance);
        type->tp_vectorcall_offset = (char *)vectorcall_field - (char *)instance;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    }
    """
    void call_as_method(instance, void* vectorcall_field)
    void* PyVectorcall_Function(function)
    Py_ssize_t PyVectorcall_NARGS(size_t flags)
    object PyVectorcall_Call(function, tuple args, dict kwargs)
    object PyMethod_New(function, instance)
    object steal "(PyObject*)"(PyObject* reference)

ctypedef PyObject* (*Vectorcall)(function, PyObject** args, size_t flags, PyObject* names) noexcept

cdef int64_t calls_made = 0  # on all teams, whether queued or refused


cdef void record_call(Team team) noexcept:
    global calls_made
    calls_made += 1
    team.last_call = calls_made


cdef void count_refusal(Team team) noexcept:
    record_call(team)
    if not team.queue.engine.inherited:
        lock(team.queue.engine)
        team.queue.refusals += 1
        unlock(team.queue.engine)


@cython.final
cdef class CollectiveMethod:
    """A method whose refusals are counted. ``team_of`` gives an argument's team, or None.

    It stands outside the method to see the errors of parsing its parameters too, and takes the
    interpreter's own calling convention so that no argument is copied.
    """

    cdef void* vectorcall
    cdef object function
    cdef Vectorcall call_function
    cdef object team_of
    cdef dict __dict__

    def __cinit__(self, team_of, function):
        self.vectorcall, self.team_of, self.function = <void*>call, team_of, function
        self.call_function = <Vectorcall>PyVectorcall_Function(function)
        if self.call_function == NULL:
            raise TypeError(f"{function!r} is not a function")
        call_as_method(self, &self.vectorcall)
        functools.update_wrapper(self, function)

    @property
    def __code__(self):
        return self.function.__code__

    def __get__(self, instance, _owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __call__(self, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def __reduce__(self):
        return self.__qualname__


cdef object call(CollectiveMethod method, PyObject** args, size_t flags, PyObject* names):
    cdef int64_t calls_before = calls_made
    cdef PyObject* result = method.call_function(method.function, args, flags, names)
    if result != NULL:
        return steal(result)
    try:
        steal(result)  # which raises the method's error
    except BaseException as error:
        count = PyVectorcall_NARGS(flags) + (0 if names == NULL else len(<tuple>names))
        for index in range(count):
            team = method.team_of(<object>args[index])
            if team is not None:
                review(team, error, calls_before)
                break
        raise


cdef int review(Team team, error, int64_t calls_before) except -1:
    if team.last_call > calls_before:
        return 0
    if not (is_interrupt(error) or isinstance(error, (TimeoutError, DeadlockError))):
        count_refusal(team)
    elif not hasattr(error, "request"):
        error.request = None  # the call is to be made again, so it does not count
    return 0


def counting_refusals(team_of):
    """Return the decorator for one API's collective methods."""
    return lambda method: CollectiveMethod(team_of, method)


# The ids of new teams, in the layout that core/transport/context_ids.pxd describes.

cdef uint64_t FIRST_RANK_BIT = INTERNAL_BIT << 1
cdef uint64_t RANDOM_BIT = <uint64_t>1 << 62


@cython.final
cdef class ContextIds:
    """One rank's source of team ids, which it can offer without asking the other ranks.

    The team of all ranks has id 0.
    """

    cdef uint64_t latest

    def __init__(self, uint64_t rank):
        self.latest = team_id_of(rank * FIRST_RANK_BIT)

    def new(self):
        """Return an id that no rank has used or will use."""
        self.latest += 1
        return self.latest

    def randomize(self):
        """Count on from 59 random bits, since the ranks of other jobs have the same numbers."""
        cdef uint64_t start = int.from_bytes(os.urandom(8)) % RANDOM_BIT
        if not context_of_team(self.latest) & RANDOM_BIT:
            self.latest = team_id_of(RANDOM_BIT | start & ~(INTERNAL_BIT | AGREEMENT_CONTEXT))
