cimport cython
from cpython.object cimport PyObject, destructor


cdef extern from "Python.h":
    void PyObject_GC_Track(PyObject* obj)
    object steal "(PyObject*)"(PyObject* reference)

cdef enum:
    FREE_LIST_CAPACITY = 16
    MAX_OBJECT_FIELDS = 32

ctypedef void (*Releaser)(obj) noexcept


@cython.final
cdef class FreeList:
    cdef type kind
    cdef Releaser release_memory
    cdef destructor deallocate  # the class's own
    cdef object blank  # an instance that is never used
    cdef int field_count
    cdef int[MAX_OBJECT_FIELDS] fields  # the words of an instance that refer to objects
    cdef int count
    cdef PyObject* items[FREE_LIST_CAPACITY]


cdef FreeList new_free_list(type kind, Releaser release_memory)
cdef object allocate_new(FreeList free_list)


cdef inline object take_from(FreeList free_list):
    """Return an instance whose fields are all zero or None."""
    if free_list.count == 0:
        return allocate_new(free_list)
    free_list.count -= 1
    PyObject_GC_Track(free_list.items[free_list.count])
    return steal(free_list.items[free_list.count])
