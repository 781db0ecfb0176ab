# A signature says what a rank passed to a collective. It travels with the data.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp

from ucomm.core.sys.system cimport mix


cdef enum:  # kinds of call, as in KIND_NAMES
    BARRIER
    ALLREDUCE
    REDUCE
    SCAN
    EXSCAN
    REDUCE_SCATTER
    BCAST
    ALLGATHER
    GATHER
    SCATTER
    ALLTOALL
    NEIGHBOR_ALLTOALL
    FAMILIES  # Those above have algorithms, which those below borrow.
    ALLGATHERV = FAMILIES
    GATHERV
    SCATTERV
    ALLTOALLV
    ALLTOALLW
    NEIGHBOR_ALLGATHER
    NEIGHBOR_ALLGATHERV
    NEIGHBOR_ALLTOALLV
    NEIGHBOR_ALLTOALLW
    HALO_EXCHANGE
    DUP
    SPLIT
    CREATE
    CART
    GRAPH
    WINDOW
    FENCE
    WINDOW_FREE
    SETUP

cdef enum:  # a signature's `op` has the operator in its low bits, and the algorithm above them
    OP_BITS = 4
    OP_MASK = 15
    FUNCTION_OP = 14  # as an operator: a Python function
    NO_OP = 15  # as an operator: the call reduces nothing
    MAX_ALGORITHMS = 15  # of one collective, numbered from 0
    ROUTE_AGREEMENT = 15  # as an algorithm: the ranks are agreeing on a GPU route

cdef enum:
    ANY_PAYLOAD = 254  # as a dtype: the blocks describe themselves
    CONTAINER = 255  # as a number of dimensions
    ANY_ROWS = -1  # as a count
    ALONG_EDGES = -2  # as a root: whatever its kind, each rank hears only from some of the others

cdef struct Signature:
    int64_t sequence  # counts the communicator's collectives from 1
    uint32_t history  # a hash of the earlier signatures, since not every call compares them all
    uint8_t kind
    uint8_t op  # see `op_of` and `algorithm_of`
    uint8_t dtype
    uint8_t ndim
    int32_t root
    uint32_t detail  # a hash of what else must agree: counts, a container's structure
    int64_t count
    uint64_t shape  # the axes after the first, 21 bits each; or bit 63 and their hash


cdef inline int op_of(const Signature* signature) noexcept nogil:
    return signature.op & OP_MASK


cdef inline int algorithm_of(const Signature* signature) noexcept nogil:
    return signature.op >> OP_BITS


cdef inline void set_algorithm(Signature* signature, int number) noexcept nogil:
    signature.op = op_of(signature) | number << OP_BITS


cdef inline bint agree(const Signature* first, const Signature* second) noexcept nogil:
    return memcmp(first, second, sizeof(Signature)) == 0


cdef inline bint is_route_agreement(const Signature* signature) noexcept nogil:
    return algorithm_of(signature) == ROUTE_AGREEMENT


cdef inline bint may_agree(const Signature* first, const Signature* second) noexcept nogil:
    """As `agree`, but a rank in a route agreement has yet to choose its algorithm."""
    cdef Signature chosen = first[0]
    if is_route_agreement(first) or is_route_agreement(second):
        set_algorithm(&chosen, algorithm_of(second))
    return agree(&chosen, second)


cdef inline bint hears_from_all(int kind) noexcept nogil:
    """Whether no rank can finish such a call before all have made it."""
    return kind in (
        BARRIER, ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW)


cdef inline uint32_t extend_history(const Signature* signature) noexcept nogil:
    cdef const uint64_t* words = <const uint64_t*>signature
    return <uint32_t>mix(mix(words[1], words[2] + (words[3] << 1)), words[4])


cdef inline void sign_shape(Signature* signature, int ndim, const int64_t* shape) noexcept nogil:
    cdef uint64_t packed = 0
    cdef uint64_t hashed = 0
    cdef bint packable = ndim <= 4
    cdef int axis
    for axis in range(1, ndim):
        packable &= shape[axis] < 1 << 21
        packed = packed << 21 | shape[axis]
        hashed = mix(hashed, shape[axis] + 1)
    signature.ndim = ndim
    signature.count = shape[0] if ndim else 1
    signature.shape = packed if packable else hashed | <uint64_t>1 << 63


cdef str kind_name(int kind)
cdef str signature_text(const Signature* signature)
cdef str difference_text(const Signature* first, const Signature* second)
