from cpython.long cimport PyLong_AsLongAndOverflow
from libc.stdint cimport int64_t


cdef int64_t integer(value, str call, str name) except? -1
cdef int rank_argument(value, int size, str call, str name) except -1


cdef extern from *:
    """
    /* The value of a Python int that fits one digit and is not negative; else a negative one. */
    static inline int64_t ucomm_small_natural(PyObject *number) {
    #if PY_VERSION_HEX >= 0x030C0000
        PyLongObject *value = (PyLongObject *)number;
        return PyUnstable_Long_IsCompact(value) ? PyUnstable_Long_CompactValue(value) : -1;
    #else
        Py_ssize_t digits = Py_SIZE(number);
        return digits == 1 ? (int64_t)((PyLongObject *)number)->ob_digit[0] : digits ? -1 : 0;
    #endif
    }
    """
    int64_t small_natural "ucomm_small_natural"(number)


cdef inline int64_t natural(value) noexcept:
    """Return a plain int that is not negative, and -1 for anything else."""
    cdef int overflow
    if type(value) is not int:
        return -1
    cdef int64_t small = small_natural(value)
    return small if small >= 0 else max(PyLong_AsLongAndOverflow(value, &overflow), -1)
