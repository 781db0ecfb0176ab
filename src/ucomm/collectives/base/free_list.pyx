"""Free lists, which reuse the memory of finished tasks.

Allocating and destroying a request costs as much as a small collective. Cython's own free lists
do not serve subclasses, so this module replaces the deallocator of a class. An instance that has
lost its last reference is wiped and kept for the next call, which sees nothing of its last use.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy

from ucomm.core.sys cimport always_inline  # no-cython-lint


cdef extern from "Python.h":
    """
    #ifdef __SANITIZE_ADDRESS__  /* which can report a use only of memory that was really freed */
    #define UCOMM_REUSES_TASKS 0
    #else
    #define UCOMM_REUSES_TASKS 1
    #endif
    """
    const bint REUSES_TASKS "UCOMM_REUSES_TASKS"
    void add_reference "Py_INCREF"(PyObject* obj)
    void drop_reference "Py_DECREF"(PyObject* obj)
    void PyObject_GC_UnTrack(PyObject* obj)
    void Py_SET_REFCNT(PyObject* obj, Py_ssize_t count)
    ctypedef struct TypeWithFreeList "PyTypeObject":
        PyObject* free_list "tp_cache"  # a slot that CPython leaves unused


@cython.final
cdef class FreeList:
    """The unused instances of one class. Take one with ``take_from``."""


cdef FreeList new_free_list(type kind, Releaser release_memory):
    """Make the free list of a final class that has no weak references and no ``__cinit__``.

    ``release_memory`` must free what the class's ``__dealloc__`` does.
    """
    cdef FreeList free_list = FreeList.__new__(FreeList)
    cdef int index
    free_list.kind, free_list.release_memory = kind, release_memory
    free_list.blank = kind.__new__(kind)
    PyObject_GC_UnTrack(<PyObject*>free_list.blank)
    cdef PyObject** words = <PyObject**><PyObject*>free_list.blank
    cdef list fields = [
        index for index in range((<PyTypeObject*>kind).tp_basicsize // sizeof(void*))
        if words[index] == <PyObject*>None]
    fields += fields[:1] * (-len(fields) & 3)  # since `wipe` takes four at a time
    if len(fields) > MAX_OBJECT_FIELDS:
        raise OverflowError(f"raise MAX_OBJECT_FIELDS to make room for {kind.__name__}")
    for index in fields:
        free_list.fields[free_list.field_count] = index
        free_list.field_count += 1
    Py_INCREF(free_list)
    (<TypeWithFreeList*>kind).free_list = <PyObject*>free_list
    free_list.deallocate = (<PyTypeObject*>kind).tp_dealloc
    (<PyTypeObject*>kind).tp_dealloc = <destructor>recycle
    return free_list


cdef object allocate_new(FreeList free_list):
    return free_list.kind.__new__(free_list.kind)


cdef void recycle(PyObject* obj) noexcept:
    """The deallocator of every class that has a free list."""
    cdef PyObject* free_list = (<TypeWithFreeList*>obj.ob_type).free_list
    wipe(<FreeList>free_list, obj)


cdef inline void clear_field(PyObject** field) noexcept:
    cdef PyObject* value = field[0]
    if value != <PyObject*>None:
        field[0] = <PyObject*>None
        add_reference(<PyObject*>None)
        drop_reference(value)


cdef inline void wipe(FreeList free_list, PyObject* obj) noexcept:
    cdef PyObject** words = <PyObject**>obj
    cdef const int* field = free_list.fields
    cdef const int* end = field + free_list.field_count
    PyObject_GC_UnTrack(obj)
    Py_SET_REFCNT(obj, 1)
    free_list.release_memory(<object>obj)
    while field != end:
        clear_field(words + field[0])
        clear_field(words + field[1])
        clear_field(words + field[2])
        clear_field(words + field[3])
        field += 4
    memcpy(obj + 1, <PyObject*>free_list.blank + 1, obj.ob_type.tp_basicsize - sizeof(PyObject))
    if REUSES_TASKS and free_list.count < FREE_LIST_CAPACITY:
        free_list.items[free_list.count] = obj
        free_list.count += 1
    else:
        Py_SET_REFCNT(obj, 0)
        (<void (*)(PyObject*) noexcept>free_list.deallocate)(obj)
