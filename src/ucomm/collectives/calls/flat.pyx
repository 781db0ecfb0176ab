"""A list or dict of plain arrays of one dtype, such as a model's gradients, as one buffer.

The general route in ``reducing`` costs microseconds a leaf. This one costs a tenth of that, gives
the same signature, and leaves anything unusual, errors included, to the general one.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.buffers.buffer cimport Buffer, describe_plain
from ucomm.core.datatype.layout cimport block_layout
from ucomm.core.datatype.view cimport Part, same_descriptor
from ucomm.core.sys.system cimport mix

import functools

import numpy as np

from ucomm.collectives.calls import pytree
from ucomm.collectives.calls.dict_keys import KeyNames

cnp.import_array()


@functools.lru_cache(64)
def outline(keys):
    """The order of the leaves, and the hash of the structure, for a length or a dict's keys."""
    tree = list(range(keys)) if type(keys) is int else {key: key for key in keys}
    snapshot = pytree.Snapshot("", "sum", tree, True, KeyNames(""))
    return snapshot.leaves, snapshot.checksum


cdef tuple fuse_flat(Flat* flat, x, out):
    """The input and the output, whose result is the container; None if it is not that simple."""
    cdef bint is_dict = type(x) is dict
    cdef bint in_place = out is x
    if not (is_dict or type(x) is list) or not x or (
            is_dict and not all([type(key) is str for key in x])):
        return None
    if out is not None and not in_place and (
            type(out) is not type(x) or len(out) != len(x) or (is_dict and out.keys() != x.keys())):
        return None
    order, checksum = outline(tuple(x) if is_dict else len(x))
    cdef list leaves = [x[key] for key in order] if is_dict else list(x)
    cdef uint64_t hashed = checksum
    cdef Part part
    cdef int axis
    for leaf in leaves:
        if not describe_plain(&part, leaf, in_place) or (
                cnp.PyArray_TYPE(<cnp.ndarray>leaf) != cnp.PyArray_TYPE(<cnp.ndarray>leaves[0])):
            return None
        hashed = mix(hashed, part.descriptor.dtype | part.descriptor.ndim << 8)
        for axis in range(part.descriptor.ndim):
            hashed = mix(hashed, part.descriptor.shape[axis] + 1)
    flat.hashed = hashed
    flat.itemsize = cnp.PyArray_ITEMSIZE(<cnp.ndarray>leaves[0])
    cdef cnp.ndarray array
    cdef list results
    if in_place:
        results = []
    elif out is None:
        results = [
            cnp.PyArray_EMPTY(array.ndim, array.shape, cnp.PyArray_TYPE(array), 0)
            for array in leaves]
    else:
        results = [out[key] for key in order] if is_dict else list(out)
        if not are_alike(leaves, results):
            return None
    if out is not None and not lie_apart(leaves + results):
        return None
    cdef Buffer input = fused(leaves, part.descriptor.dtype, x)
    if out is None:
        out = dict.fromkeys(x) | dict(zip(order, results)) if is_dict else results[:]
    return input, input if in_place else fused(results, part.descriptor.dtype, out)


cdef bint are_alike(list leaves, list results) noexcept:
    cdef Part leaf, result
    cdef Py_ssize_t index
    for index in range(len(leaves)):
        if not (describe_plain(&leaf, leaves[index], False)
                and describe_plain(&result, results[index], True)
                and same_descriptor(&leaf.descriptor, &result.descriptor)):
            return False
    return True


cdef cnp.ndarray extents(list arrays):
    """A row of addresses and a row of lengths."""
    cdef Py_ssize_t count = len(arrays)
    cdef cnp.ndarray table = np.empty((2, count), np.int64)
    cdef int64_t* addresses = <int64_t*>table.data
    cdef Py_ssize_t index
    for index in range(count):
        addresses[index] = <int64_t>(<cnp.ndarray>arrays[index]).data
        addresses[count + index] = cnp.PyArray_NBYTES(<cnp.ndarray>arrays[index])
    return table


cdef Buffer fused(list arrays, int dtype, container):
    cdef Py_ssize_t count = len(arrays)
    cdef cnp.ndarray table = extents(arrays)
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.layout = block_layout(count, <int64_t*>table.data, <int64_t*>table.data + count, None)
    buffer.part.layout = buffer.layout.node
    buffer.part.descriptor.nbytes = buffer.layout.nbytes
    buffer.part.descriptor.dtype = dtype
    buffer.source = container
    buffer.array = np.fromiter(arrays, object, count)  # which keeps them, whatever the owner does
    return buffer


cdef bint lie_apart(list arrays) except -1:
    """Stretches lie apart if, with their starts and their ends each sorted, the two alternate."""
    cdef Py_ssize_t index, count = len(arrays)
    cdef cnp.ndarray table = extents(arrays)
    cdef int64_t* starts = <int64_t*>table.data
    cdef int64_t* ends = starts + count
    for index in range(count):
        ends[index] += starts[index]
    table.sort()
    for index in range(1, count):
        if ends[index - 1] > starts[index]:
            return False
    return True
