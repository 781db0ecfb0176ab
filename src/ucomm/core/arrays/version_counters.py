"""PyTorch's version counters, by which autograd notices that a saved tensor has been written."""

import sys
from typing import Any

from ucomm.core.arrays.host_arrays import is_torch_type


def tensor_of(array: Any) -> Any:
    """Return the tensor that an array is, or that a BufferRegion views; None if there is none."""
    if is_torch_type(type(array)):
        return array
    return array._tensor if hasattr(type(array), "_lend_to_ucomm") else None


def increment_version(array: Any) -> None:
    """Count a write to a tensor, as an in-place operation does. Other arrays have no counter."""
    increment = getattr(sys.modules.get("torch.autograd.graph"), "increment_version", None)
    if increment and (tensor := tensor_of(array)) is not None and not tensor.is_inference():
        increment(tensor)
