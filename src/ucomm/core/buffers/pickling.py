"""Pickles Python objects for messages, with their arrays out of band so that they are not copied.

It extends cloudpickle, and corrects the cases in which a default pickle would change an object's
meaning: array subclasses, named tuples, and the classes that the main script defines.
"""

import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from ucomm._util import caches
from ucomm.core.arrays import host_arrays, subclasses
from ucomm.core.buffers import containers
from ucomm.errors import ShapeMismatchError

_LARGEST_COPY = 65536  # bytes of a script's class, with the globals that its methods name
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__setstate__")

# cloudpickle's private tables of the classes that it has pickled by value. If they are missing,
# every message carries the whole class.
_COPY_NUMBERS = getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_CLASS", {})
_COPIES = getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {})

_uncopied: weakref.WeakSet[type] = weakref.WeakSet()  # too costly to try again


class _StandIn(bytearray):
    """An empty out-of-band buffer that stands for an array in a pickle.

    If NumPy pickled the array itself, a strided or datetime array would be copied into the pickle,
    and a read-only one would arrive read-only.
    """

    __slots__ = ("array",)
    array: Any


def out_of_band(array: object) -> pickle.PickleBuffer:
    """Return the out-of-band buffer to pickle for a NumPy array or a device array's Buffer."""
    stand_in = _StandIn()
    stand_in.array = array
    return pickle.PickleBuffer(stand_in)


def _reduce_array(array: NDArray[Any]) -> Any:
    if array.dtype.hasobject or not array.itemsize:
        return NotImplemented
    order = "F" if array.flags.fnc else "C"
    memory = out_of_band(array.T if order == "F" else array)
    return np.ndarray, (array.shape, array.dtype, memory, 0, None, order)


def _drops_attributes(array: NDArray[Any]) -> bool:
    """Whether NumPy would pickle a subclass without what its arithmetic may depend on."""
    kind = type(array)
    return bool(subclasses.own_hooks(kind) and object.__getstate__(array)) and _pickles_as(
        kind, np.ndarray
    )


def _drops_class(number: np.number[Any]) -> bool:
    """Whether NumPy would pickle a subclass of its scalars as a bare number."""
    kind, base = type(number), number.dtype.type
    return kind is not base and _pickles_as(kind, base)


def _pickles_as(kind: type, base: type) -> bool:
    return all(getattr(kind, name) is getattr(base, name) for name in _PICKLING_METHODS)


def _has_default_pickle(kind: type) -> bool:
    """Whether a tuple subclass has fields or operators, but no pickling methods of its own.

    It is then sent as its items. The default would pass them to the receiver's constructor, which
    may have its fields in another order, or take other arguments.
    """
    return bool(containers.field_names(kind) or containers.own_operators(kind)) and all(
        getattr(kind, name, None) is getattr(tuple, name, None)
        or getattr(getattr(kind, name), "__module__", None) == "collections"
        for name in (*_PICKLING_METHODS, "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    )


_travels_as_items = caches.by_class(_has_default_pickle)


def _reduce_tuple(obj: tuple[Any, ...]) -> Any:
    arguments = type(obj), containers.field_names(type(obj)), *tuple.__iter__(obj)
    return _load_tuple, arguments, object.__getstate__(obj)


def _load_tuple(kind: type[Any], fields: tuple[str, ...] | None, *items: Any) -> Any:
    """Rebuild a tuple subclass, with the items in the order of this rank's fields."""
    own = containers.field_names(kind)
    if own != fields:
        if own is None or fields is None or sorted(own) != sorted(fields):
            raise ShapeMismatchError(
                f"a {kind.__name__} arrived with fields {list(fields or ())}, but this rank's "
                f"class has {list(own or ())}"
            )
        items = tuple(items[fields.index(name)] for name in own)
    return tuple.__new__(kind, items)


def _load_subclass(kind: type[Any], array: NDArray[Any], state: Any) -> Any:
    return containers.with_attributes(array.view(kind), state)


def _load_scalar(kind: type[Any], number: Any, state: Any) -> Any:
    return containers.with_attributes(number.dtype.type.__new__(kind, number), state)


def _find_in_script(name: str) -> object:
    """Return the object with this qualified name in ``__main__``, or None."""
    try:
        return functools.reduce(getattr, name.split("."), sys.modules["__main__"])
    except AttributeError:
        return None


class _SmallFile(io.BytesIO):
    """A file in memory that raises OverflowError rather than grow beyond ``_LARGEST_COPY``."""

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_COPY:
            raise OverflowError
        return super().write(data)


def _small_copy(cls: type) -> bytes | None:
    """Pickle a class by value; None if its methods use a global that is large or unpicklable."""
    if cls in _uncopied:
        return None
    file = _SmallFile()
    try:
        cloudpickle.dump(cls, file, 5)
    except Exception:
        _uncopied.add(cls)
        return None
    return file.getvalue()


def _reduce_script_class(cls: type) -> Any:
    """Pickle a class of the main script by name, with a copy in case the receiver lacks it.

    Ranks mostly run the same script, and objects of a copied class would fail ``isinstance``.
    """
    return _load_script_class, (cls.__qualname__, _small_copy(cls))


def _reduce_copied_class(cls: type) -> Any:
    """Pickle a script's class that this rank has only as a copy, as ``spawn``'s ranks do.

    The receiver uses the original if it has it. Returns None for any other class.
    """
    number = _COPY_NUMBERS.get(cls)
    if number is None or "<locals>" in cls.__qualname__:
        return None
    return _load_copied_class, (number, cls.__qualname__, _small_copy(cls))


def _load_copied_class(number: str, name: str, copy: bytes | None) -> object:
    own = _COPIES.get(number)
    if own is not None:
        return own
    return _load_script_class(name, None) if copy is None else pickle.loads(copy)


def _reduce_script_method(function: types.FunctionType) -> Any:
    """Pickle a method of a script's class by name, as the class is. None for other functions."""
    path, _, name = function.__qualname__.rpartition(".")
    owner = _find_in_script(path)
    if isinstance(owner, type) and _method_of(owner, name) is function:
        return _method_of, (owner, name)
    return None


def _method_of(cls: type, name: str) -> object:
    member = vars(cls).get(name)
    return getattr(member, "__func__", member)


def _load_script_class(name: str, copy: bytes | None) -> object:
    own = _find_in_script(name)
    if isinstance(own, type):
        return own
    if copy is None:
        raise pickle.UnpicklingError(
            f"this rank's script has no class {name}, and the sender's methods name a global that "
            "is large or cannot be pickled; define the class on every rank"
        )
    return pickle.loads(copy)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler with this module's reductions."""

    reduce_tensor: Callable[[Any], Any]
    tensor_types: tuple[type, ...]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray or type(obj) is np.memmap:
            return _reduce_array(obj)
        if type(obj) in self.tensor_types:
            return self.reduce_tensor(obj)
        if isinstance(obj, np.ndarray) and _drops_attributes(obj):
            return _load_subclass, (type(obj), np.asarray(obj), object.__getstate__(obj))
        if isinstance(obj, np.number) and _drops_class(obj):
            return _load_scalar, (type(obj), np.asarray(obj)[()], object.__getstate__(obj))
        if issubclass(type(obj), tuple) and _travels_as_items(type(obj)):
            return _reduce_tuple(obj)
        if type(obj) is types.FunctionType and obj.__module__ == "__main__":
            return _reduce_script_method(obj) or super().reducer_override(obj)
        if obj is np.recarray:  # cloudpickle copies it unless numpy.rec has been imported
            return getattr, (np, "recarray")
        if isinstance(obj, type) and obj.__module__ == "__main__":
            if _find_in_script(obj.__qualname__) is obj:
                return _reduce_script_class(obj)
            return _reduce_copied_class(obj) or super().reducer_override(obj)
        return super().reducer_override(obj)


def _memory_of(buffer: pickle.PickleBuffer) -> Any:
    """Return the array behind an out-of-band buffer."""
    view = buffer.raw()
    return view.obj.array if isinstance(view.obj, _StandIn) else np.asarray(view)


def dumps(
    obj: object, reduce_tensor: Callable[[Any], Any], parsed_type: type
) -> tuple[bytes, list[Any]]:
    """Return an object's pickle, and the arrays whose items in C order are its out-of-band buffers.

    ``reduce_tensor`` pickles the tensors of array libraries, and objects of ``parsed_type``.
    """
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    pickler = _Pickler(file, 5, buffers.append)
    pickler.reduce_tensor = reduce_tensor
    pickler.tensor_types = (parsed_type, *host_arrays.tensor_types())
    pickler.dump(obj)
    return file.getvalue(), [_memory_of(buffer) for buffer in buffers]
