from libc.stdint cimport uint64_t


cdef struct Flat:
    int itemsize
    uint64_t hashed  # its structure and shapes


cdef tuple fuse_flat(Flat* flat, x, out)
