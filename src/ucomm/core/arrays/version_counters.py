"""PyTorch's version counters, by which autograd notices that a saved tensor has been written."""

import sys
from typing import Any


def note_write(array: Any) -> None:
    """Count a write to a tensor, as an in-place operation does. Other arrays have no counter."""
    increment = getattr(sys.modules.get("torch.autograd.graph"), "increment_version", None)
    if increment is None or not isinstance(array, sys.modules["torch"].Tensor):
        return
    if not array.is_inference():
        increment(array)
