"""Pickles objects with their arrays out of band."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from ucomm.core import arrays


class _StandIn(bytearray):
    """Takes an array's place as an out-of-band buffer.

    Left to NumPy, a strided or datetime array would be copied into the pickle, and a read-only
    one would arrive read-only.
    """

    __slots__ = ("array",)
    array: Any


def out_of_band(array: object) -> pickle.PickleBuffer:
    """What to pickle in place of a NumPy array's items, or those of a parsed device array."""
    stand_in = _StandIn()
    stand_in.array = array
    return pickle.PickleBuffer(stand_in)


def _reduce_array(array: NDArray[Any]) -> Any:
    if array.dtype.hasobject or not array.itemsize:
        return NotImplemented
    order = "F" if array.flags.fnc else "C"
    memory = out_of_band(array.T if order == "F" else array)
    return np.ndarray, (array.shape, array.dtype, memory, 0, None, order)


def _find_in_script(name: str) -> object:
    try:
        return functools.reduce(getattr, name.split("."), sys.modules["__main__"])
    except AttributeError:
        return None


def _reduce_script_class(cls: type) -> Any:
    """Ranks mostly run one script, and a mere copy of its class would fail ``isinstance``."""
    try:
        copy = cloudpickle.dumps(cls)
    except (TypeError, pickle.PicklingError):
        copy = None  # its methods use a global such as the communicator
    return _load_script_class, (cls.__qualname__, copy)


def _load_script_class(name: str, copy: bytes | None) -> object:
    own = _find_in_script(name)
    if isinstance(own, type):
        return own
    if copy is None:
        raise pickle.UnpicklingError(
            f"this rank's script has no class {name}, and the sender's could not be copied; "
            "define it on every rank"
        )
    return pickle.loads(copy)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    reduce_tensor: Callable[[Any], Any]
    tensor_types: tuple[type, ...]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray or type(obj) is np.memmap:
            return _reduce_array(obj)
        if type(obj) in self.tensor_types:
            return self.reduce_tensor(obj)
        if obj is np.recarray:  # cloudpickle copies it unless numpy.rec has been imported
            return getattr, (np, "recarray")
        if (
            isinstance(obj, type)
            and obj.__module__ == "__main__"
            and _find_in_script(obj.__qualname__) is obj
        ):
            return _reduce_script_class(obj)
        return super().reducer_override(obj)


def _memory_of(buffer: pickle.PickleBuffer) -> Any:
    view = buffer.raw()
    return view.obj.array if isinstance(view.obj, _StandIn) else np.asarray(view)


def dumps(
    obj: object, reduce_tensor: Callable[[Any], Any], parsed_type: type
) -> tuple[bytes, list[Any]]:
    """Return the pickle, and the arrays whose items in C order are the buffers it refers to."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    pickler = _Pickler(file, 5, buffers.append)
    pickler.reduce_tensor = reduce_tensor
    pickler.tensor_types = (parsed_type, *arrays.tensor_types())
    pickler.dump(obj)
    return file.getvalue(), [_memory_of(buffer) for buffer in buffers]
