cimport cython

from ucomm.collectives.tasks.request cimport Exchange
from ucomm.collectives.tasks.team cimport Team


@cython.final
cdef class Neighbors:
    cdef readonly tuple destinations
    cdef readonly tuple sources
    cdef int outdegree
    cdef int indegree
    cdef int* peers  # the destinations, then the source of each incoming part
    cdef int* positions  # of each incoming part
    cdef int* order  # the incoming part of each source
    cdef bint fits_directory


cdef int open_pattern(
    Exchange request, Team team, int kind, int family, int root, Neighbors neighbors) except -1
