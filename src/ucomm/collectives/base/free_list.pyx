"""Free lists, which reuse the memory of finished tasks.

Allocating and destroying a request costs as much as a small collective. Cython's own free lists
do not serve subclasses, so this module replaces the deallocator of a class. An instance that has
lost its last reference is wiped and kept for the next call, which sees nothing of its last use.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy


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

cdef enum:
    MAX_FREE_LISTS = 16

cdef PyObject* free_lists[MAX_FREE_LISTS]
cdef int free_list_count = 0


@cython.final
cdef class FreeList:
    """The unused instances of one class. Take one with ``take_from``."""


cdef FreeList new_free_list(type kind, Releaser release_memory):
    """Make the free list of a final class that has no weak references and no ``__cinit__``.

    ``release_memory`` must free what the class's ``__dealloc__`` does.
    """
    global free_list_count
    cdef FreeList free_list = FreeList.__new__(FreeList)
    cdef int index
    free_list.kind, free_list.release_memory = kind, release_memory
    free_list.blank = kind.__new__(kind)
    PyObject_GC_UnTrack(<PyObject*>free_list.blank)
    cdef PyObject** words = <PyObject**><PyObject*>free_list.blank
    cdef list fields = [
        index for index in range((<PyTypeObject*>kind).tp_basicsize // sizeof(void*))
        if words[index] == <PyObject*>None]
    if len(fields) > MAX_OBJECT_FIELDS or free_list_count == MAX_FREE_LISTS:
        raise OverflowError(f"raise the limits in free_list to make room for {kind.__name__}")
    for index in fields:
        free_list.fields[free_list.field_count] = index
        free_list.field_count += 1
    Py_INCREF(free_list)
    free_lists[free_list_count] = <PyObject*>free_list
    free_list_count += 1
    free_list.deallocate = (<PyTypeObject*>kind).tp_dealloc
    (<PyTypeObject*>kind).tp_dealloc = <destructor>recycle
    return free_list


cdef object allocate_new(FreeList free_list):
    return free_list.kind.__new__(free_list.kind)


cdef void recycle(PyObject* obj) noexcept:
    """The deallocator of every class that has a free list."""
    cdef PyObject** entry = free_lists
    while <PyObject*>(<FreeList>entry[0]).kind != <PyObject*>obj.ob_type:
        entry += 1
    wipe(<FreeList>entry[0], obj)


cdef inline void wipe(FreeList free_list, PyObject* obj) noexcept:
    cdef PyObject** words = <PyObject**>obj
    cdef PyObject* none = <PyObject*>None
    cdef int index
    PyObject_GC_UnTrack(obj)
    Py_SET_REFCNT(obj, 1)
    free_list.release_memory(<object>obj)
    for index in free_list.fields[:free_list.field_count]:
        if words[index] != none:
            add_reference(none)  # for the field, which the blank's bytes will set to None
            drop_reference(words[index])
    memcpy(obj + 1, <PyObject*>free_list.blank + 1, obj.ob_type.tp_basicsize - sizeof(PyObject))
    if REUSES_TASKS and free_list.count < FREE_LIST_CAPACITY:
        free_list.items[free_list.count] = obj
        free_list.count += 1
    else:
        Py_SET_REFCNT(obj, 0)
        (<void (*)(PyObject*) noexcept>free_list.deallocate)(obj)
