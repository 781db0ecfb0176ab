"""Recognizes subclasses of list, tuple and dict that are more than their items in order.

A named tuple's items are matched by name. A class with operators of its own, such as a vector or a
quantity with a unit, is reduced as one value.
"""

from typing import Any

from ucomm._util import caches

CONTAINERS = (list, tuple, dict)

_ARITHMETIC = frozenset(
    f"__{prefix}{name}__" for name in ("add", "sub", "mul", "truediv") for prefix in ("", "r", "i")
)
_METHODS_OF_OP = {
    "sum": ("__add__",),
    "mean": ("__add__",),
    "prod": ("__mul__",),
    "min": ("__lt__", "__gt__"),
    "max": ("__lt__", "__gt__"),
    "land": ("__bool__",),
    "lor": ("__bool__",),
    "lxor": ("__bool__",),
    "band": ("__and__",),
    "bor": ("__or__",),
    "bxor": ("__xor__",),
}
_METHODS = _ARITHMETIC.union(*_METHODS_OF_OP.values())
# Classes whose operators do not count, since they only join or compare collections.
# A Counter's would drop counts below 1.
_PLAIN = frozenset(
    [f"builtins.{name}" for name in ("list", "tuple", "dict", "object")]
    + [f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter")]
    + ["torch.Size"]
)


def _find_operators(kind: type) -> frozenset[str]:
    """Return the operator methods that a class defines."""
    owners = {
        name: f"{ancestor.__module__}.{ancestor.__name__}"
        for ancestor in reversed(kind.__mro__)
        for name in _METHODS.intersection(vars(ancestor))
    }
    return frozenset(name for name, owner in owners.items() if owner not in _PLAIN)


_operators = caches.by_class(_find_operators)


def own_operators(kind: type) -> frozenset[str]:
    """Return the operator methods that a container subclass defines; none for other types."""
    return _operators(kind) if issubclass(kind, CONTAINERS) else frozenset()


def has_arithmetic(kind: type) -> bool:
    """Whether a container subclass defines any of ``+``, ``-``, ``*`` and ``/``."""
    return not _ARITHMETIC.isdisjoint(own_operators(kind))


def is_one_value(kind: type, op: str) -> bool:
    """Whether ``op`` reduces an object as a whole, rather than item by item.

    It does if the class has arithmetic, or else the very operator that ``op`` needs.
    """
    own = _operators(kind)
    return not (own.isdisjoint(_ARITHMETIC) and own.isdisjoint(_METHODS_OF_OP[op]))


def require_operator(call: str, op: str, kind: type) -> None:
    """Raise if a container with arithmetic lacks the operator that ``op`` needs.

    The inherited one would concatenate, or compare item by item.
    """
    if has_arithmetic(kind) and own_operators(kind).isdisjoint(_METHODS_OF_OP[op]):
        raise TypeError(
            f"{call}: op {op!r} does not suit a {kind.__name__}, which has arithmetic of its own "
            f"but no {' or '.join(_METHODS_OF_OP[op])}; define that, or pass its items in a plain "
            "container"
        )


def _find_fields(kind: type) -> tuple[str, ...] | None:
    """Return the field names of a named tuple's class; None for any other class."""
    fields = getattr(kind, "_fields", None) if issubclass(kind, tuple) else None
    return tuple(fields) if isinstance(fields, (tuple, list)) else None


field_names = caches.by_class(_find_fields)


def tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """Return a tuple of the same class as ``model``, with other items."""
    kind = type(model)
    if own_operators(kind):  # its constructor may take other arguments, or convert them
        made = tuple.__new__(kind, items)
        getattr(made, "__dict__", {}).update(getattr(model, "__dict__", {}))
        return made
    return kind(*items) if hasattr(model, "_fields") else tuple(items)


def with_attributes(obj: Any, state: Any) -> Any:
    """Set an object's attributes from a result of ``object.__getstate__``, and return it."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
    return obj


def take_attributes(out: Any, value: Any) -> None:
    """Copy the attributes of ``value`` to ``out``. They may hold a unit that the items need."""
    if getattr(out, "__dict__", None) is not out:  # else they are the items
        with_attributes(out, object.__getstate__(value))
