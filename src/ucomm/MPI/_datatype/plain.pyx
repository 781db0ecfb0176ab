"""The commonest buffer argument: all of a contiguous NumPy array. It needs no ``Span``.

A part of MPI's is one-dimensional. Its dtype is that of its elements, or uint8 if they differ.
"""

cimport numpy as cnp
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport natural as natural_number
from ucomm.core.datatype.view cimport AS_NUMPY, TAKES_BYTES, Part, describe_bytes
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.buffer cimport buffer
from ucomm.MPI._datatype.typemap cimport TypeMap

import numpy as np

from ucomm.MPI._datatype import datatypes

cnp.import_array()

cdef enum:
    BUILTIN_TYPES = 24

cdef object Datatype = datatypes.Datatype
cdef PyObject* BY_NUMPY_TYPE[BUILTIN_TYPES]  # predefined typemaps, which are never freed


cdef int fill_tables() except -1:
    for letter in list("?bBhHiIlLqQefdgFDG"):
        datatype = datatypes._typedict[letter]
        BY_NUMPY_TYPE[<int>np.dtype(letter).num] = <PyObject*>(<Handle>datatype)._state
    return 0


fill_tables()


cdef inline void describe_elements(
        Part* part, char* data, int64_t nbytes, int64_t count, int dtype) noexcept:
    describe_bytes(part, data, nbytes)
    part.takes = TAKES_BYTES
    part.descriptor.form = AS_NUMPY
    part.descriptor.dtype = dtype
    part.descriptor.ndim = 1
    part.descriptor.shape[0] = count


cdef inline PyObject* natural_type_of(PyObject* obj) noexcept:
    """NULL for anything but a contiguous NumPy array of numbers in native byte order."""
    if <PyObject*>obj.ob_type != <PyObject*>cnp.ndarray:
        return NULL
    cdef int number = cnp.PyArray_TYPE(<cnp.ndarray>obj)
    if not (0 <= number < BUILTIN_TYPES and cnp.PyArray_ISONESEGMENT(<cnp.ndarray>obj)
            and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>obj)):
        return NULL
    return BY_NUMPY_TYPE[number]


cdef tuple fields_of(spec, bint lists_are_pairs):
    """``(buffer, count, displacement, datatype)``, with None for what is left out."""
    count = displacement = datatype = None
    if len(spec) == 4:
        return tuple(spec)
    if len(spec) == 3:
        obj, count, datatype = spec
    elif len(spec) != 2:
        raise ValueError(f"a buffer with its count and datatype is 2 to 4 items, not {len(spec)}")
    elif type(spec[1]) is Datatype or isinstance(spec[1], (Datatype, str)):
        obj, datatype = spec
    else:
        obj, count = spec
    if isinstance(count, tuple) or (lists_are_pairs and isinstance(count, list)):
        count, displacement = count
    return obj, count, displacement, datatype


cdef inline PyObject* whole_memory(obj) noexcept:
    """The array, if ``obj`` is one or all of its bytes; else NULL."""
    cdef bint is_bytes = type(obj) is buffer
    cdef PyObject* array = <PyObject*>(<buffer>obj).obj if is_bytes else <PyObject*>obj
    cdef PyObject* natural = natural_type_of(array)
    if natural == NULL or (is_bytes and (
            (<buffer>obj).view.readonly
            or (<buffer>obj).view.len != item_count(<cnp.ndarray>array) * (<TypeMap>natural).size)):
        return NULL
    return array


cdef inline PyObject* whole_array(obj, datatype) noexcept:
    """The same, if the datatype is the array's own."""
    cdef PyObject* array = whole_memory(obj)
    if array == NULL or type(datatype) is not Datatype:
        return NULL
    cdef PyObject* natural = BY_NUMPY_TYPE[cnp.PyArray_TYPE(<cnp.ndarray>array)]
    cdef PyObject* given = <PyObject*>(<Handle>datatype)._state
    if given != natural and not (
            given != <PyObject*>None and (<TypeMap>given).dense and (<TypeMap>given).committed
            and (<TypeMap>given).dtype == (<TypeMap>natural).dtype
            and (<TypeMap>given).size == (<TypeMap>natural).size):
        return NULL
    return array


cdef PyObject* plain_array(spec, int blocks) noexcept:
    """The array, borrowed, if the argument says no more than that would alone; else NULL."""
    if type(spec) is not list and type(spec) is not tuple:
        return NULL if natural_type_of(<PyObject*>spec) == NULL else <PyObject*>spec
    cdef Py_ssize_t length = PySequence_Fast_GET_SIZE(spec)
    cdef PyObject** items = PySequence_Fast_ITEMS(spec)
    if not 2 <= length <= 3:
        return NULL
    cdef PyObject* array = whole_array(<object>items[0], <object>items[length - 1])
    if array == NULL or length == 2:
        return array
    cdef int64_t count = natural_number(<object>items[1])
    cdef int64_t total = item_count(<cnp.ndarray>array)
    return array if 0 <= count <= total and count * blocks == total else NULL


cdef inline bint has_table(spec) noexcept:
    return (type(spec) is list or type(spec) is tuple) and 3 <= PySequence_Fast_GET_SIZE(spec) <= 4


cdef inline object listed(numbers):
    if type(numbers) is cnp.ndarray and cnp.PyArray_NDIM(<cnp.ndarray>numbers) == 1:
        return numbers.tolist()
    return numbers


cdef inline bint add_numbers(list table, numbers) except -1:
    numbers = list(numbers) if type(numbers) is tuple else listed(numbers)
    table.append(numbers)
    return numbers is None or type(numbers) is list


cdef PyObject* plain_vector(spec, list table) except? NULL:
    """The same for a v-collective. Its lists of counts and displacements are added to the table."""
    if not has_table(spec):
        return NULL
    obj, counts, displacements, datatype = fields_of(spec, False)
    if not (add_numbers(table, counts) and add_numbers(table, displacements)):
        return NULL
    return whole_array(obj, datatype)


cdef inline bint is_sequence(obj, Py_ssize_t length) noexcept:
    return (type(obj) is list or type(obj) is tuple) and PySequence_Fast_GET_SIZE(obj) == length


cdef PyObject* plain_typed_vector(spec, int blocks, Block* table) except? NULL:
    """The same for a w-collective, whose datatypes may be any."""
    cdef PyObject* typemap
    cdef int index
    if not has_table(spec):
        return NULL
    obj, counts, displacements, types = fields_of(spec, True)
    counts, displacements = listed(counts), listed(displacements)
    if not (is_sequence(counts, blocks) and is_sequence(displacements, blocks)
            and is_sequence(types, blocks)):
        return NULL
    for index in range(blocks):
        datatype = <object>PySequence_Fast_ITEMS(types)[index]
        typemap = <PyObject*>(<Handle>datatype)._state if type(datatype) is Datatype else NULL
        table[index].count = natural_number(<object>PySequence_Fast_ITEMS(counts)[index])
        table[index].offset = natural_number(<object>PySequence_Fast_ITEMS(displacements)[index])
        if (typemap == NULL or typemap == <PyObject*>None or not (<TypeMap>typemap).committed
                or table[index].count < 0 or table[index].offset < 0):
            return NULL
        table[index].layout = <PyObject*>(<TypeMap>typemap).layout if table[index].count else NULL
        table[index].dtype = (<TypeMap>typemap).dtype
    return whole_memory(obj)


cdef PyObject* describe_flat(Part* part, spec, bint writable) noexcept:
    """Describe what ``plain_array`` accepts, and return the array. NULL for anything else."""
    cdef PyObject* array = plain_array(spec, 1)
    if array == NULL or (writable and not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array)):
        return NULL
    cdef PyObject* typemap = BY_NUMPY_TYPE[cnp.PyArray_TYPE(<cnp.ndarray>array)]
    cdef int64_t count = item_count(<cnp.ndarray>array)
    describe_elements(
        part, (<cnp.ndarray>array).data, count * (<TypeMap>typemap).size, count,
        (<TypeMap>typemap).dtype)
    return array
