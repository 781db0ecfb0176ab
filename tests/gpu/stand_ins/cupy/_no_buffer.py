"""A base class that has the buffer protocol, and raises TypeError from it, as CuPy's array does.

Before Python 3.12 only C can fill that slot. PyObject_AsFileDescriptor serves: it takes the
object first, and for one without ``fileno`` raises TypeError and returns -1.
"""

import ctypes

_GET_BUFFER, _MAY_BE_A_BASE = 1, 1 << 10


class _Slot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("function", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basic_size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


_refuse = ctypes.cast(ctypes.pythonapi.PyObject_AsFileDescriptor, ctypes.c_void_p)
_spec = _Spec(b"cupy._ndarray_base", 0, 0, _MAY_BE_A_BASE, (_Slot * 2)((_GET_BUFFER, _refuse)))
_make_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec))
NoBuffer = _make_type(("PyType_FromSpec", ctypes.pythonapi))(_spec)
