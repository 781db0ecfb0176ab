"""Keeps the ranks of a collective file call in step, and gives all of them any rank's error.

Such a call is a series of collectives that begins and ends with a *vote*: an allgather of a few
numbers. A rank whose own work raises brings that to the next vote, which then raises everywhere.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport abandon
from ucomm.collectives.base.signature cimport ALLGATHER
from ucomm.collectives.calls.peers cimport open_exchange
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective, Exchange, incoming, outgoing
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.datatype.view cimport describe_bytes
from ucomm.core.transport.engine cimport lock, unlock_after_change
from ucomm.core.worker.request cimport deadline_of

import pickle
import zlib

from ucomm import errors
from ucomm._util.format import name_ranks
from ucomm.runtime.team_calls import allgather


@cython.final
cdef class Ranks:
    """The ranks of a team, for one collective file call at a time.

    A call runs in ``with ranks:``. If anything but an agreed error ends that, such as Ctrl-C or
    the ``timeout``, the team's collectives are revoked: the others would wait for the steps left.
    """

    def __cinit__(self, Team team not None, timeout=None):
        self.deadline = deadline_of(timeout)
        self.team, self.rank, self.size = team, team.queue.rank, team.queue.size
        self.storage = bytearray((self.size + 1) * sizeof(Vote))
        self.votes = <Vote*><char*>self.storage

    def __enter__(self):
        self.has_agreed_on_error = False
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            self.leave(error)

    cdef int leave(self, error) except -1:
        if hasattr(error, "request"):
            error.request = None  # it is only one step's
        if not (self.has_agreed_on_error or self.size == 1 or self.team.queue.engine.inherited
                or isinstance(error, (errors.RankFailedError, errors.MismatchError))):
            lock(self.team.queue.engine)
            abandon(&self.team.queue)
            unlock_after_change(self.team.queue.engine)
        return 0

    def alone(self, str call, path=None):
        """Return a context for this rank's own work, whose error goes to the next vote."""
        return OwnWork(self, call, path)

    def agree(self, str call, int64_t number=0, error=None):
        """Hold a vote, and return each rank's number."""
        cdef int64_t[VALUES] values = [number, 0, 0, 0, 0]
        cdef int rank
        self.vote(call, zlib.crc32(call.encode()) | 1 << 32, error, values)
        return [self.votes[rank].values[0] for rank in range(self.size)]

    def share(self, str call, value):
        """Hold a vote, and return each rank's object."""
        self.agree(call)
        return [value] if self.size == 1 else allgather(self.team, value)

    cdef int vote(self, str call, int64_t step, error, const int64_t* values) except -1:
        """Fill ``votes``. Raise if a rank has an error, or is at another step."""
        cdef Vote* own = self.votes + self.size
        cdef Exchange exchange
        cdef int rank
        own.step = step if error is None else 0
        memcpy(own.values, values, sizeof(own.values))
        if self.size == 1:
            self.votes[0] = own[0]
        else:
            exchange = self.new_exchange(ALLGATHER, self.storage)
            describe_bytes(outgoing(exchange, 0), <char*>own, sizeof(Vote))
            for rank in range(self.size):
                describe_bytes(incoming(exchange, rank), <char*>&self.votes[rank], sizeof(Vote))
            exchange.block_bytes = sizeof(Vote)
            self.run(exchange)
        for rank in range(self.size):
            if self.votes[rank].step != step or error is not None:
                raise agreed_error(self, call, error)
        return 0

    cdef Exchange new_exchange(self, int kind, owner):
        """Return an exchange whose blocks have no memory yet. ``owner`` keeps what they get."""
        cdef Exchange exchange = Exchange.__new__(Exchange)
        exchange.fills_host_array = True
        open_exchange(exchange, self.team, kind, -1, None)
        exchange.source = owner
        return exchange

    cdef int run(self, Collective step) except -1:
        start(step).run(self.deadline)
        return 0


@cython.final
@cython.internal
cdef class OwnWork:
    cdef Ranks ranks
    cdef str call
    cdef object path

    def __cinit__(self, Ranks ranks, str call, path):
        self.ranks, self.call, self.path = ranks, call, path

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if isinstance(error, OSError) and error.errno and self.path is not None:
            error = OSError(error.errno, f"{self.call}: {error.strerror}", self.path)
            error.__suppress_context__ = True
        if isinstance(error, Exception):
            self.ranks.agree(self.call, 0, error)


cdef object agreed_error(Ranks ranks, str call, own):
    """Return this rank's own error, or else the first rank's that has one, or else a mismatch."""
    reports = [] if ranks.size == 1 else allgather(ranks.team, (call, pickled(own)))
    ranks.has_agreed_on_error = True
    if own is not None:
        return own
    failed = [rank for rank, (_, report) in enumerate(reports) if report]
    if not failed:
        other = next(rank for rank in range(ranks.size)
                     if ranks.votes[<int>rank].step != ranks.votes[ranks.rank].step)
        return errors.MismatchError(
            f"rank {ranks.rank} called {call} on the file, but rank {other} {reports[other][0]}")
    error = pickle.loads(reports[failed[0]][1])
    where = f"on {name_ranks(failed)}"
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"{error.strerror} ({where})", error.filename)
    error.args = (f"{error} ({where})",)
    return error


cdef bytes pickled(error):
    """Pickle an error. One of the program's own classes might not load, and so becomes an Error."""
    if error is None:
        return b""
    if type(error).__module__.partition(".")[0] in ("builtins", "ucomm"):
        try:
            return pickle.dumps(error)
        except Exception:
            pass
    return pickle.dumps(errors.Error(repr(error)))
