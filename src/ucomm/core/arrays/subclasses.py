"""Subclasses of arrays whose items mean more than their numbers, such as quantities with units.

Their memory alone would give wrong results, so they travel and are reduced as objects.
"""

import sys
from typing import Any

import numpy as np

from ucomm._util import caches
from ucomm.core.arrays.host_arrays import loaded_type

_ARRAY_TYPES = (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray"))
_OPERATORS = ("add", "mul", "truediv", "and", "or", "xor")
_HOOKS = frozenset(
    [f"__{prefix}{name}__" for name in _OPERATORS for prefix in ("", "r", "i")]
    + [f"__array_{name}__" for name in ("ufunc", "function", "wrap", "prepare")]
    + ["__torch_function__", "__torch_dispatch__", "__setitem__"]
)
# These define hooks too, but their items are what they seem.
_PLAIN_SUBCLASSES = frozenset(
    ["numpy.memmap", "numpy.matrix", "numpy.char.chararray", "torch.nn.parameter.Parameter"]
)


def _array_type(kind: type) -> type | None:
    for module, name in _ARRAY_TYPES:
        if issubclass(kind, base := loaded_type(module, name)):
            return base[0]
    return None


def _find_hooks(kind: type) -> frozenset[str]:
    """Return the methods by which an array subclass changes arithmetic or assignment."""
    base = _array_type(kind)
    if base is None:
        return frozenset()
    disabled = getattr(sys.modules.get("torch._C"), "_disabled_torch_function_impl", NotImplemented)
    return frozenset(
        name
        for ancestor in kind.__mro__
        if ancestor not in base.__mro__
        and f"{ancestor.__module__}.{ancestor.__name__}" not in _PLAIN_SUBCLASSES
        for name in _HOOKS.intersection(vars(ancestor))
        if vars(ancestor)[name] is not disabled
    )


own_hooks = caches.by_class(_find_hooks)


def is_own_number(obj: object) -> bool:
    """Whether it is of a subclass of a NumPy scalar that changes arithmetic."""
    if not isinstance(obj, np.number) or type(obj) is obj.dtype.type:
        return False
    kind, base = type(obj), obj.dtype.type
    return any(getattr(kind, name, None) is not getattr(base, name, None) for name in _HOOKS)


def is_masked(obj: object) -> bool:
    return isinstance(obj, loaded_type("numpy.ma", "MaskedArray"))


def is_filled_in_place(leaf: object) -> bool:
    """Whether a container's leaf is such a subclass, which must be written rather than replaced."""
    return bool(own_hooks(type(leaf))) and not is_masked(leaf)


def assigns_itself(obj: object) -> bool:
    """Whether ``obj[...] = value`` is the subclass's own, and so can convert the value."""
    return (
        "__setitem__" in own_hooks(type(obj)) and isinstance(obj, np.ndarray) and not is_masked(obj)
    )


def plain_view(obj: Any) -> Any:
    """Return such a subclass as its base class, for calls on memory; anything else as it is."""
    hooks = own_hooks(type(obj))
    if not hooks or "__torch_dispatch__" in hooks or is_masked(obj):
        return obj
    if isinstance(obj, np.ndarray):
        return np.asarray(obj)
    base: Any = _array_type(type(obj))
    return obj.as_subclass(base) if hasattr(obj, "as_subclass") else obj.view(type=base)
