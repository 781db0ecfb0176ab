"""Nested lists, tuples and dicts, as a flat list of leaves and a structure."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

CONTAINERS = (list, tuple, dict)
_MAX_DEPTH = 100


def _key_text(key: object) -> str:
    """The same text for equal keys, such as 1, 1.0 and ``numpy.int64(1)``, in any process."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, (np.number, np.bool_)):
        key = key.item()
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return repr(int(key))
    if isinstance(key, tuple):
        return f"({', '.join(map(_key_text, key))})"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(_key_text, key)))}}}"
    return repr(key)


class _Node(NamedTuple):
    shell: Any  # the container that takes the results
    keys: Sequence[Any]
    items: list[Any]
    children: list["_Node | None"]  # None for a leaf


class Snapshot:
    """What a container held when a call began; its owner may reuse it while the call runs.

    ``leaves`` are in an order that all ranks share, and ``paths`` say where each one lies.
    """

    def __init__(self, call: str, tree: Any, in_place: bool) -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self._call = call
        self._in_place = in_place
        self._outline: list[str] = []
        self._root = self._record(tree, "", 0)
        self.structure = "\n".join(self._outline)
        self.checksum = zlib.crc32(self.structure.encode("utf-8", "surrogatepass"))

    def rebuild(self, leaves: list[Any]) -> Any:
        """Return the tree with new leaves. In place, only a tuple whose items change is new."""
        return self._refill(self._root, iter(leaves))

    def _record(self, tree: Any, path: str, depth: int) -> _Node | None:
        if not isinstance(tree, CONTAINERS):
            self.leaves.append(tree)
            self.paths.append(path)
            return None
        if depth == _MAX_DEPTH:
            raise ValueError(
                f"{self._call}: containers can nest {_MAX_DEPTH} deep; does one contain itself?"
            )
        keys: Sequence[Any] = range(len(tree))
        names = keys
        if isinstance(tree, dict):
            by_text = {_key_text(key): key for key in tree}
            if len(by_text) != len(tree):
                raise ValueError(f"{self._call}: keys of a dict need distinct reprs to be matched")
            names = sorted(by_text)
            keys = [by_text[name] for name in names]
        self._outline.append(f"{path}{names}")
        items = [tree[key] for key in keys]
        children = [
            self._record(item, f"{path}[{name}]", depth + 1)
            for name, item in zip(names, items, strict=True)
        ]
        keeps = self._in_place or isinstance(tree, tuple)
        return _Node(tree if keeps else copy.copy(tree), keys, items, children)

    def _refill(self, node: _Node | None, leaves: Iterator[Any]) -> Any:
        if node is None:
            return next(leaves)
        shell = node.shell
        items = [self._refill(child, leaves) for child in node.children]
        changed = [
            (key, new)
            for key, new, old in zip(node.keys, items, node.items, strict=True)
            if new is not old
        ]
        if changed and isinstance(shell, tuple):
            return type(shell)(*items) if hasattr(shell, "_fields") else tuple(items)
        for key, item in changed:
            shell[key] = item
        return shell
