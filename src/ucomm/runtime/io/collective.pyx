"""Collective reads and writes, which turn the ranks' short runs into long ones in two phases.

The accessed part of the file is cut into a *domain* for each of some ranks, the *aggregators*. In
a *round*, each of those handles the next aligned *window* of its domain that anyone needs. The
ranks tell it their runs in that, and the data is exchanged before it writes or after it reads.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EIO
from libc.stdint cimport INT64_MAX, int64_t

from ucomm.collectives.base.signature cimport ALLREDUCE, ALLTOALLW
from ucomm.collectives.calls.reduce cimport init_reduce
from ucomm.collectives.tasks.request cimport Exchange, incoming, outgoing
from ucomm.core.datatype.view cimport TAKES_BYTES, describe_bytes
from ucomm.runtime.io.agreement cimport Ranks
from ucomm.runtime.io.data cimport Data, Scratch
from ucomm.runtime.io.raw cimport SIEVE_BYTES, RawFile
from ucomm.runtime.io.view cimport (
    RunList, Runs, Vector, View, bytes_of, count_of, end_of, move_runs, unite)

import numpy as np

from ucomm.runtime.io.raw import file_error

cnp.import_array()

cdef enum:
    LOCAL_WINDOW_BYTES = 262144  # which stay in the cache between the phases
    REMOTE_WINDOW_BYTES = 4194304  # a multiple of the usual stripes
    AGGREGATORS_PER_HOST = 8
    OVERLAP_BYTES = 16777216  # an aggregator would hold a copy for each rank that wants the same
    # Runs that are so long on average cost less to write or read than to exchange.
    WRITTEN_RUN_BYTES = 16384
    READ_RUN_BYTES = 2048
    REMOTE_RUN_BYTES = 1048576
    # On a local disk, so do a few runs, a read that spans few bytes, and one of listed runs that
    # spans no more than so many times its size.
    FEW_RUNS = 4
    SIEVED_BYTES = 524288
    SIEVED_FACTOR = 4

cdef enum:  # the steps of the votes
    WRITING = 1
    READING = 2

cdef struct Summary:  # of one rank's access or of all, as the values of a vote
    int64_t low  # positions
    int64_t high
    int64_t nbytes
    int64_t runs  # an estimate
    int64_t file_size  # for a read


@cython.final
cdef class SharedFile:
    """A file that all ``ranks`` have open. All must set its attributes alike."""

    def __cinit__(self, Ranks ranks not None, RawFile raw not None, bint is_local):
        self.ranks, self.raw, self.is_local = ranks, raw, is_local
        self.aggregators = min(ranks.size, AGGREGATORS_PER_HOST * len(set(ranks.team.hosts)))
        self.window_bytes = LOCAL_WINDOW_BYTES if is_local else REMOTE_WINDOW_BYTES

    cpdef int64_t write(self, str call, View view, int64_t offset, Data data) except -1:
        """As ``RawFile.write``, on all ranks. It returns when all have written."""
        return transfer(self, call, view, offset, data, True)

    cpdef int64_t read(self, str call, View view, int64_t offset, Data data) except -1:
        """As ``RawFile.read``, on all ranks."""
        return transfer(self, call, view, offset, data, False)


cdef int64_t transfer(
        SharedFile file, str call, View view, int64_t offset, Data data, bint writes) except -1:
    """Carry out an access. A rank that gains nothing from the others goes ahead of the vote."""
    cdef int64_t nbytes = data.view.descriptor.nbytes, done = 0
    cdef int step = WRITING if writes else READING
    cdef Summary own = summarize(view, offset, nbytes), whole
    failure = None
    file.ranks.has_agreed_on_error = False  # this is `with ranks:`, without its method calls
    try:
        try:
            if offset + nbytes > view.ascending_bytes or is_better_alone(file, view, &own, writes):
                own.nbytes = nbytes = 0
                done = file.raw.transfer(call, view, offset, data, writes)
            elif not writes:
                own.file_size = file.raw.size()
        except Exception as error:
            failure = error
        file.ranks.vote(call, step, failure, <int64_t*>&own)
        if needs_rounds(file, &whole):
            if not writes and whole.high > whole.file_size:
                nbytes = view.offset_of(whole.file_size, offset, offset + nbytes) - offset
                whole.high = max(whole.low, whole.file_size)
            failure = Rounds(file, call, view, offset, data, nbytes).run(&whole, writes)
            done += nbytes
        elif nbytes:
            try:
                done = file.raw.transfer(call, view, offset, data, writes)
            except Exception as error:
                failure = error
        if whole.nbytes:
            file.ranks.vote(call, step, failure, <int64_t*>&own)
    except BaseException as error:
        file.ranks.leave(error)
        raise
    finally:
        failure = None
    return done


cdef Summary summarize(View view, int64_t offset, int64_t nbytes) noexcept:
    cdef Summary own = Summary(0, 0, nbytes, 1, 0)
    cdef int64_t first_run
    if nbytes:
        own.low = view.run_at(offset, &first_run)
        own.high = own.low + nbytes
        if first_run < nbytes:
            own.high = view.position_of(offset + nbytes - 1) + 1
            own.runs = max(2, <int64_t>(nbytes / view.run_bytes))
    return own


cdef bint is_better_alone(SharedFile file, View view, const Summary* own, bint writes) noexcept:
    """Whether an access costs no more by itself than its share of the rounds would."""
    cdef int64_t span = own.high - own.low, run_bytes = own.nbytes // own.runs
    if own.nbytes == 0 or file.aggregators == 0 or file.ranks.size == 1:
        return True
    if file.always_gathers:
        return False
    if not file.is_local:
        return run_bytes >= REMOTE_RUN_BYTES
    if writes:
        return own.runs <= FEW_RUNS or run_bytes >= WRITTEN_RUN_BYTES
    return (own.runs <= FEW_RUNS or run_bytes >= READ_RUN_BYTES or span <= SIEVED_BYTES
            or (not view.is_regular and span // SIEVED_FACTOR <= own.nbytes))


cdef bint needs_rounds(SharedFile file, Summary* whole) noexcept:
    """Sum up the accesses that are still to be made, and say whether to make them in rounds."""
    cdef bint interleave = False
    cdef Summary* theirs
    cdef int rank
    whole[0] = Summary(INT64_MAX, 0, 0, 0, 0)
    for rank in range(file.ranks.size):
        theirs = <Summary*>file.ranks.votes[rank].values
        if theirs.nbytes:
            interleave |= theirs.low < whole.high and theirs.high > whole.low
            whole[0] = Summary(
                min(whole.low, theirs.low), max(whole.high, theirs.high),
                whole.nbytes + theirs.nbytes, 0, max(whole.file_size, theirs.file_size))
    if whole.nbytes == 0 or (whole.nbytes - OVERLAP_BYTES) // 2 > whole.high - whole.low:
        return False
    return interleave or file.always_gathers or not file.is_local


cdef struct Cursor:  # this rank's way through one domain
    int rank  # the aggregator
    int64_t offset
    int64_t end
    int64_t nbytes  # in this round's window
    char* packed  # where those are, or will arrive


@cython.final
@cython.internal
cdef class Rounds:
    """One rank's state in the rounds of an access."""

    cdef SharedFile file
    cdef Ranks ranks
    cdef str call
    cdef View view
    cdef Data data
    cdef int64_t offset, nbytes
    cdef object failure
    cdef int domains
    cdef int own_domain  # -1 unless this rank is an aggregator
    cdef Cursor* cursors  # by domain
    cdef list lists  # of this rank's runs in each domain's window
    cdef cnp.ndarray upcoming  # each domain's next position, and then -1 if a rank has failed
    cdef Runs* wanted  # by rank: its runs in this rank's window,
    cdef char** blocks  # and their packed bytes
    cdef int64_t low, high, wanted_bytes, wanted_runs  # of all of those
    cdef Scratch tables, staging, traffic, window
    cdef RunList united

    def __cinit__(self, SharedFile file, str call, View view, int64_t offset, Data data,
                  int64_t nbytes):
        self.file, self.ranks, self.call, self.view, self.data = file, file.ranks, call, view, data
        self.offset, self.nbytes = offset, nbytes
        self.tables, self.staging = Scratch.__new__(Scratch), Scratch.__new__(Scratch)
        self.traffic, self.window = Scratch.__new__(Scratch), Scratch.__new__(Scratch)
        self.united = RunList.__new__(RunList)

    cdef object run(self, const Summary* whole, bint writes):
        """Go on until all is done or any rank has failed. Returns this one's error, or None."""
        cdef Exchange _lists
        self.divide(whole.low, whole.high)
        while self.choose_windows():
            if writes:
                self.attempt(fetch_data)
            _lists = self.exchange_lists()
            if not writes:
                self.attempt(read_window)
            self.exchange_data(writes)
            self.attempt(write_window if writes else store_data)
            PyErr_CheckSignals()
        return self.failure

    cdef int attempt(self, int (*work)(Rounds) except -1) except -1:
        """Do some of this rank's own work. After an error it only keeps in step."""
        try:
            if self.failure is None:
                work(self)
        except Exception as error:
            self.failure = error
        return 0

    cdef int divide(self, int64_t low, int64_t high) except -1:
        """Give each aggregator equally many windows."""
        cdef int64_t window = self.file.window_bytes, offset = self.offset, end
        cdef int64_t first = low // window, windows = (high + window - 1) // window - first
        cdef int size = self.ranks.size, domain
        self.domains = max(1, min(self.file.aggregators, windows))
        self.cursors = <Cursor*>self.tables.reserve(
            self.domains * sizeof(Cursor) + size * (sizeof(Runs) + sizeof(char*)))
        self.wanted = <Runs*>(self.cursors + self.domains)
        self.blocks = <char**>(self.wanted + size)
        self.own_domain = -1
        for domain in range(self.domains):
            first += windows // self.domains + (domain < windows % self.domains)
            end = self.view.offset_of(first * window, offset, self.offset + self.nbytes)
            self.cursors[domain] = Cursor(
                <int64_t>domain * size // self.domains, offset, end, 0, NULL)
            offset = end
            if self.cursors[domain].rank == self.ranks.rank:
                self.own_domain = domain
        self.lists = [RunList.__new__(RunList) for _ in range(self.domains)]
        self.upcoming = np.empty(self.domains + 1, np.int64)
        return 0

    cdef bint choose_windows(self) except -1:
        """Agree on this round's windows, and list this rank's runs. False if there is no round."""
        cdef int64_t* upcoming = <int64_t*>self.upcoming.data
        cdef int64_t window = self.file.window_bytes, staged = 0
        cdef bint goes_on = False
        cdef Cursor* cursor
        cdef int domain
        for domain in range(self.domains):
            cursor = self.cursors + domain
            cursor.offset += cursor.nbytes
            upcoming[domain] = (
                self.view.position_of(cursor.offset) if cursor.offset < cursor.end else INT64_MAX)
        upcoming[self.domains] = -(self.failure is not None)
        self.ranks.run(init_reduce(
            self.ranks.team, ALLREDUCE, self.upcoming, "min", -1, self.upcoming, False))
        for domain in range(self.domains):
            cursor = self.cursors + domain
            goes_on |= upcoming[domain] != INT64_MAX
            cursor.nbytes = 0 if cursor.offset == cursor.end else self.view.offset_of(
                (upcoming[domain] // window + 1) * window, cursor.offset,
                min(cursor.end, cursor.offset + window)) - cursor.offset
            self.view.list_runs(self.lists[domain], cursor.offset, cursor.nbytes)
            cursor.packed = self.data.find(cursor.offset - self.offset, cursor.nbytes)
            staged += cursor.nbytes if cursor.packed == NULL else 0
        cdef char* spare = self.staging.reserve(staged)
        for domain in range(self.domains):
            cursor = self.cursors + domain
            if cursor.packed == NULL:
                cursor.packed = spare
                spare += cursor.nbytes
        return goes_on and upcoming[self.domains] == 0

    cdef Exchange exchange_lists(self):
        """Tell each aggregator this rank's runs. Returns what keeps those that have arrived."""
        cdef Exchange exchange = self.new_exchange()
        cdef int own = self.ranks.rank, domain, rank
        cdef RunList listed
        cdef Runs runs
        for domain in range(self.domains):
            listed = self.lists[domain]
            if self.failure is not None:
                listed.length = self.cursors[domain].nbytes = 0
            if domain != self.own_domain:
                describe_bytes(outgoing(exchange, self.cursors[domain].rank),
                               <char*>listed.vectors, listed.length * sizeof(Vector))
        self.ranks.run(exchange)
        self.low, self.high, self.wanted_bytes, self.wanted_runs = INT64_MAX, 0, 0, 0
        for rank in range(self.ranks.size):
            runs = Runs(<Vector*>incoming(exchange, rank).data,
                        incoming(exchange, rank).descriptor.nbytes // sizeof(Vector))
            self.wanted_bytes += bytes_of(runs)
            if rank == own and self.own_domain >= 0:
                listed = self.lists[self.own_domain]
                runs = Runs(listed.vectors, listed.length)
            self.wanted[rank] = runs
            if runs.length:
                self.low = min(self.low, runs.vectors.start)
                self.high = max(self.high, end_of(runs))
                self.wanted_runs += count_of(runs)
        cdef char* block = self.traffic.reserve(self.wanted_bytes)
        for rank in range(self.ranks.size):
            if rank == own and self.own_domain >= 0:
                self.blocks[rank] = self.cursors[self.own_domain].packed
            else:
                self.blocks[rank] = block
                block += bytes_of(self.wanted[rank])
        return exchange

    cdef int exchange_data(self, bint writes) except -1:
        """Move the window's bytes between the aggregators and the other ranks."""
        cdef Exchange exchange = self.new_exchange()
        cdef bint sends = writes or self.failure is None
        cdef Cursor* cursor
        cdef int domain, rank
        for domain in range(self.domains):
            cursor = self.cursors + domain
            if domain != self.own_domain:
                describe_bytes(
                    outgoing(exchange, cursor.rank) if writes else incoming(exchange, cursor.rank),
                    cursor.packed, cursor.nbytes)
                incoming(exchange, cursor.rank).takes = TAKES_BYTES
        for rank in range(self.ranks.size if sends else 0):
            if rank != self.ranks.rank:
                describe_bytes(incoming(exchange, rank) if writes else outgoing(exchange, rank),
                               self.blocks[rank], bytes_of(self.wanted[rank]))
        self.ranks.run(exchange)
        for domain in range(0 if writes else self.domains):
            if domain != self.own_domain:  # an aggregator that has failed sends nothing
                cursor = self.cursors + domain
                cursor.nbytes = incoming(exchange, cursor.rank).descriptor.nbytes
        return 0

    cdef Exchange new_exchange(self):
        """Return an all-to-all that sends nothing so far."""
        cdef Exchange exchange = self.ranks.new_exchange(ALLTOALLW, self)
        cdef int rank
        for rank in range(self.ranks.size):
            describe_bytes(outgoing(exchange, rank), NULL, 0)
        return exchange


cdef int fetch_data(Rounds rounds) except -1:
    cdef Cursor* cursor
    cdef int domain
    for domain in range(rounds.domains):
        cursor = rounds.cursors + domain
        rounds.data.fetch(cursor.offset - rounds.offset, cursor.nbytes, cursor.packed)
    return 0


cdef int store_data(Rounds rounds) except -1:
    cdef Cursor* cursor
    cdef int domain
    for domain in range(rounds.domains):
        cursor = rounds.cursors + domain
        rounds.data.store(cursor.offset - rounds.offset, cursor.packed, cursor.nbytes)
    return 0


cdef void move_blocks(Rounds rounds, char* window, bint packs) noexcept:
    """Pack each rank's block out of the window, or unpack it into that."""
    cdef int rank, size = rounds.ranks.size
    with nogil:
        for rank in range(size):
            move_runs(rounds.wanted[rank], window, rounds.low, rounds.blocks[rank], packs)


cdef int write_window(Rounds rounds) except -1:
    """Put the ranks' blocks together, and write the runs that they cover."""
    if rounds.wanted_runs == 0:
        return 0
    cdef char* packed = rounds.window.reserve(rounds.high - rounds.low)
    move_blocks(rounds, packed, False)
    cdef Runs runs = unite(rounds.united, rounds.wanted, rounds.ranks.size, rounds.low, rounds.high)
    if count_of(runs) > 1:
        packed = rounds.traffic.reserve(bytes_of(runs))
        move_runs(runs, rounds.window.memory, rounds.low, packed, True)
    return rounds.file.raw.write_runs(rounds.call, runs, packed)


cdef int read_window(Rounds rounds) except -1:
    """Fill the ranks' blocks: from one read of the window, unless their runs are far apart."""
    cdef RawFile raw = rounds.file.raw
    cdef int64_t span = rounds.high - rounds.low
    cdef bint is_whole = True
    cdef char* window
    cdef int rank
    if rounds.wanted_runs == 0:
        return 0
    if rounds.file.is_local and span > rounds.wanted_runs * SIEVE_BYTES:
        for rank in range(rounds.ranks.size):
            is_whole &= bytes_of(rounds.wanted[rank]) == raw.move_each(
                rounds.call, rounds.wanted[rank], rounds.blocks[rank], False)
    else:
        window = rounds.window.reserve(span)
        is_whole = raw.move_run(rounds.call, rounds.low, window, span, False) == span
        if is_whole:
            move_blocks(rounds, window, True)
    if not is_whole:
        raise file_error(rounds.call, EIO, raw.path, "the file became shorter while it was read")
    return 0
