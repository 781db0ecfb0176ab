"""Nested lists, tuples and dicts, as a flat list of leaves and a structure."""

import copy
from collections.abc import Iterator
from typing import Any

CONTAINERS = (list, tuple, dict)
_MAX_DEPTH = 100


def _in_agreed_order(mapping: dict[Any, Any]) -> list[Any]:
    return sorted(mapping, key=repr)


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> str:
    """Append the leaves, in an order that all ranks share, and return the structure as text."""
    if not isinstance(tree, CONTAINERS):
        leaves.append(tree)
        return "."
    if depth == _MAX_DEPTH:
        raise ValueError(f"containers can nest {_MAX_DEPTH} deep; does this one contain itself?")
    if isinstance(tree, dict):
        items = [f"{key!r}:{flatten(tree[key], leaves, depth + 1)}" for key in _in_agreed_order(tree)]
        return f"{{{','.join(items)}}}"
    return f"[{''.join([flatten(item, leaves, depth + 1) for item in tree])}]"


def rebuild(tree: Any, leaves: Iterator[Any], in_place: bool) -> Any:
    """Return the tree with new leaves. In place, only a tuple whose items change is replaced."""
    if not isinstance(tree, CONTAINERS):
        return next(leaves)
    keys = _in_agreed_order(tree) if isinstance(tree, dict) else range(len(tree))
    items = [rebuild(tree[key], leaves, in_place) for key in keys]
    if isinstance(tree, tuple):
        if in_place and all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    result = tree if in_place else copy.copy(tree)
    for key, item in zip(keys, items, strict=True):
        result[key] = item
    return result
