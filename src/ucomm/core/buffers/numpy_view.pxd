cimport numpy as cnp
from cpython.ref cimport Py_INCREF


cdef extern from "numpy/arrayobject.h":
    cnp.ndarray PyArray_NewFromDescr(
        type subtype, cnp.dtype dtype, int ndim, const cnp.npy_intp* shape,
        const cnp.npy_intp* strides, void* data, int flags, void* base)


cdef inline cnp.ndarray view_at(
        void* data, cnp.dtype dtype, int ndim, const cnp.npy_intp* shape,
        const cnp.npy_intp* strides, bint writable):
    """Return an array over memory that it does not own. Without strides it is in C order."""
    Py_INCREF(dtype)  # the next call steals it
    return PyArray_NewFromDescr(
        cnp.ndarray, dtype, ndim, shape, strides, data, cnp.NPY_ARRAY_WRITEABLE if writable else 0,
        NULL)
