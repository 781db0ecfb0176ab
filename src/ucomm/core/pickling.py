"""Pickles objects with their arrays out of band."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    reduce_tensor: Callable[[Any], Any]

    def reducer_override(self, obj: object) -> Any:
        # PyTorch would copy a tensor's whole storage into the pickle.
        if type(obj) is sys.modules["torch"].Tensor:
            return self.reduce_tensor(obj)
        return super().reducer_override(obj)


def dumps(
    obj: object, reduce_tensor: Callable[[Any], Any]
) -> tuple[bytes, list[pickle.PickleBuffer]]:
    """Return the pickle and the buffers that it refers to."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    if "torch" in sys.modules:
        pickler = _Pickler(file, 5, buffers.append)
        pickler.reduce_tensor = reduce_tensor
    else:
        pickler = cloudpickle.Pickler(file, 5, buffers.append)
    pickler.dump(obj)
    return file.getvalue(), buffers
