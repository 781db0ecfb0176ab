"""Describes signatures, and how two of them differ, for error messages."""

from ucomm.core.buffers.buffer cimport dtype_text

from ucomm.core.datatype import reduction

cdef tuple OP_NAMES = reduction.OP_NAMES
KIND_NAMES = (
    "barrier", "allreduce", "reduce", "scan", "exscan", "reduce_scatter", "bcast", "allgather",
    "gather", "scatter", "alltoall", "neighbor_alltoall", "allgatherv", "gatherv", "scatterv",
    "alltoallv", "alltoallw", "neighbor_allgather", "neighbor_allgatherv", "neighbor_alltoallv",
    "neighbor_alltoallw", "halo_exchange", "dup", "split", "create", "cart", "graph",
    "window", "fence", "the window's free", "its first collective",
)
cdef tuple kind_names = KIND_NAMES


cdef str kind_name(int kind):
    return <str>kind_names[kind] if kind < len(kind_names) else "an unknown call"


cdef str shape_text(const Signature* signature):
    cdef int axis
    if signature.ndim == 0:
        return "()"
    first = "n" if signature.count == ANY_ROWS else str(signature.count)
    if signature.shape >> 63 or signature.ndim > 4:
        return f"({first}, ...) in {signature.ndim} dimensions"
    rest = [str(signature.shape >> 21 * axis & 0x1fffff) for axis in range(signature.ndim - 1)]
    return f"({', '.join([first, *reversed(rest)])}{'' if rest else ','})"


cdef str signature_text(const Signature* signature):
    arguments = []
    if signature.ndim == CONTAINER:
        arguments.append("a container" if signature.dtype == ANY_PAYLOAD else (
            f"a container with {signature.count} {dtype_text(signature.dtype)} items"))
    elif signature.dtype != ANY_PAYLOAD:
        arguments.append(f"{dtype_text(signature.dtype)} array of shape {shape_text(signature)}")
    elif op_of(signature) != NO_OP:
        arguments.append("a number or object")
    if op_of(signature) == FUNCTION_OP:
        arguments = ["op=a function"]
    elif op_of(signature) < len(OP_NAMES):
        arguments.append(f"op={OP_NAMES[op_of(signature)]!r}")
    if signature.root >= 0:
        arguments.append(f"root={signature.root}")
    return f"{kind_name(signature.kind)}({', '.join(arguments)})"


cdef str difference_text(const Signature* first, const Signature* second):
    """Say what differs between two signatures, where their texts do not show it."""
    if first.sequence != second.sequence:
        return "One of them is already in a later call."
    if signature_text(first) != signature_text(second):
        return ""
    if first.shape != second.shape:
        return "The shapes differ."
    if first.detail != second.detail:
        if first.ndim == CONTAINER:
            return "The containers differ in their keys, lengths, shapes or dtypes."
        if first.kind == HALO_EXCHANGE:
            return "Their widths or corners differ."
        return "Their counts or dtypes differ."
    if first.op != second.op:
        return "They chose different algorithms; check reproducible= and UCOMM_ALGORITHMS."
    return ("They disagreed in an earlier collective, which neither had to wait for, or which "
            "refused the arguments of only one of them.")
