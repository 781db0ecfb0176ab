# The layout of context ids, which keep unrelated messages apart. Every use of their bits is here.
#
#     63  62  61             41  40  39  38           1   0
#    +---+---+-----------------+---+---+---------------+---+
#    | 0 | 0 | rank in the job | I | A | counter       | C |  a team
#    | 0 | 1 | random          | I | A | random, +1    | C |  a team, after meeting another job
#    +---+---+-----------------+---+---+---------------+---+
#    | 1 | 0 | counter                                 | 0 |  a message that Mprobe has matched
#    +---+---+---------------------+-----------------------+
#    | 1 | S | peer index          | pipeline number       |  one end of a pipeline; S: it sends
#    +---+---+---------------------+-----------------------+
#    | all ones                                            |  the chunks of all pipelines
#    +-----------------------------------------------------+
#
# A team has two contexts: C is set for its collectives, and clear for its other messages. I and A
# are explained below. The third row marks queued messages and the fourth only control messages, so
# they cannot be confused. In `aio`, `aio/tags.py` makes what stands for the id of a team.

from libc.stdint cimport int64_t, uint64_t


cdef extern from *:
    # C. A receive in such a context has no wildcards, and its key is a signature.
    const uint64_t COLLECTIVE_BIT "UINT64_C(1)"
    # I: set for the internal team that carries a communicator's messages which no program may see.
    const uint64_t INTERNAL_BIT "(UINT64_C(1) << 40)"
    # A, alone: the context of all agreements by messages, which differ in their messages' keys.
    # With I: the offers of a team's partitioned sends.
    const uint64_t AGREEMENT_CONTEXT "(UINT64_C(1) << 39)"
    # The tag of a chunk is the number of its pipeline.
    const uint64_t CHUNKS "UINT64_MAX"


cdef inline uint64_t context_of_team(uint64_t team_id) noexcept nogil:
    """Return a team's point-to-point context. Python code knows a team by its id, without C."""
    return team_id << 1


cdef inline uint64_t team_id_of(uint64_t context) noexcept nogil:
    return context >> 1


cdef inline uint64_t probe_context(uint64_t number) noexcept nogil:
    """Return the context to which a matched probe moves its message, for no other to receive."""
    return <uint64_t>1 << 63 | number << 1


cdef inline uint64_t pipeline_context(int peer_index, int64_t number, bint sending) noexcept nogil:
    """Return the context in which one end of a pipeline gets the other's control messages."""
    return <uint64_t>(2 + sending) << 62 | <uint64_t>peer_index << 40 | number
