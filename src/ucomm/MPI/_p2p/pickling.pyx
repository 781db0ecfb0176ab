"""MPI.pickle, and the payloads of the lower-case calls."""

cimport cython

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.buffers.serialize cimport (
    Arrival, arrival_of, copy_payload, gather_pieces, take_payload)
from ucomm.core.datatype.reduction cimport INT8, UINT8
from ucomm.core.datatype.view cimport AS_OBJECT, BufferView, describe_bytes

import os
import pickle as standard

import numpy as np

from ucomm.errors import ConfigError
from ucomm.MPI._datatype.buffer import buffer

cdef enum:
    READ_IN_PLACE_FROM = 32768  # bytes of one array; a smaller one is quicker to copy


cdef object setting(str name, default):
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise ConfigError(f"{name} is {os.environ[name]!r}, which is no integer") from None


cdef object DUMPS = standard.dumps
cdef object LOADS = standard.loads
cdef object PROTOCOL = setting("MPI4PY_PICKLE_PROTOCOL", standard.HIGHEST_PROTOCOL)
cdef object THRESHOLD = setting("MPI4PY_PICKLE_THRESHOLD", 1 << 18)


cdef class Pickle:
    """How objects are turned into bytes. Call ``MPI.pickle.__init__`` to choose another way."""

    cdef object dumper, loader, protocol, threshold

    def __cinit__(self):
        self.dumper, self.loader, self.protocol, self.threshold = DUMPS, LOADS, PROTOCOL, THRESHOLD

    def __init__(self, dumps=None, loads=None, protocol=None, threshold=None):
        self.dumper = DUMPS if dumps is None else dumps
        self.loader = LOADS if loads is None else loads
        self.PROTOCOL = protocol
        self.THRESHOLD = threshold

    @property
    def PROTOCOL(self):
        """The second argument of ``dumps``; None if it takes none."""
        return self.protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol):
        self.protocol = PROTOCOL if protocol is None and self.dumper is DUMPS else protocol

    @property
    def THRESHOLD(self):
        """The size from which ``dumps_oob`` leaves a buffer out of the pickle."""
        return self.threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold):
        self.threshold = THRESHOLD if threshold is None else threshold

    def dumps(self, obj):
        """Return the object as bytes."""
        return self.dumper(obj) if self.protocol is None else self.dumper(obj, self.protocol)

    def loads(self, data):
        """Return the object that ``dumps`` turned into these bytes."""
        return self.loader(data)

    def dumps_oob(self, obj):
        """Return a pickle, and the large buffers that were left out of it."""
        cdef Collector large = new_collector(self.threshold)
        protocol = 5 if self.protocol is None or 0 <= self.protocol < 5 else self.protocol
        data = self.dumper(obj, protocol, buffer_callback=large)
        return data, [buffer(view) for view in large.views or ()]

    def loads_oob(self, data, buffers):
        """Return the object that ``dumps_oob`` took apart."""
        return self.loader(data, buffers=buffers)


@cython.final
@cython.internal
@cython.freelist(4)
cdef class Collector:
    """A ``buffer_callback`` for pickle, which collects the large buffers."""

    cdef Py_ssize_t threshold
    cdef list views

    def __call__(self, pickle_buffer):
        """Whether the buffer goes into the pickle."""
        view = pickle_buffer.raw()
        if view.nbytes < self.threshold:
            return True
        if self.views is None:
            self.views = []
        self.views.append(view)
        return False


cdef inline Collector new_collector(Py_ssize_t threshold):
    cdef Collector collector = Collector.__new__(Collector)
    collector.threshold = threshold
    return collector


cdef Pickle shared = Pickle()
pickle = shared


cdef Buffer pickled(obj, bint snapshot):
    """Pickle an object into a buffer for sending.

    Large arrays are read where they lie, unless ``snapshot`` says that the caller may change them.
    """
    cdef Buffer payload = Buffer.__new__(Buffer)
    cdef Collector large = new_collector(READ_IN_PLACE_FROM)
    if shared.dumper is not DUMPS or shared.loader is not LOADS or shared.protocol not in (5, -1):
        data = shared.dumps(obj)
    elif obj is None or type(obj) is int or type(obj) is float or type(obj) is str:
        data = DUMPS(obj, 5)
    else:
        data = DUMPS(obj, 5, buffer_callback=large)
    cdef bytes text = data if type(data) is bytes else bytes(memoryview(data))
    payload.source = text
    describe_bytes(&payload.view, text, len(text))
    payload.view.descriptor.form = AS_OBJECT
    if large.views is not None:
        pieces = [np.array(view, copy=snapshot) for view in large.views]
        gather_pieces(payload, [np.frombuffer(text, np.uint8), *pieces])
    return payload


cdef object unpickled(BufferView* view, destination, bint keeps=False):
    """Return the object in a view that has arrived in new memory.

    Plain bytes are taken for a pickle. The view still has its data after an interrupt, or if it
    ``keeps`` it.
    """
    cdef bint is_object = view.descriptor.form == AS_OBJECT
    if view.descriptor.ndim != (0 if is_object else 1) or view.mem_info != NULL or not (
            is_object or view.descriptor.dtype in (INT8, UINT8)):
        return copy_payload(view, destination) if keeps else take_payload(view, destination)
    cdef Arrival arrival = arrival_of(view)
    arrival.take_bytes()
    try:
        loaded = shared.loader(arrival.keeper) if arrival.keeper else None
    except BaseException as error:
        arrival.abort(error)
        raise
    if keeps:
        arrival.put_back()
    return loaded
