"""Nested lists, tuples and dicts, as a flat list of leaves and a structure."""

import copy
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucomm.comm.keys import KeyNames

CONTAINERS = (list, tuple, dict)
_MAX_DEPTH = 100


class _Node(NamedTuple):
    shell: Any  # the container that takes the results
    keys: Sequence[Any]
    items: list[Any]
    children: list["_Node | int"]  # for a leaf, its index


def _checksum(outline: list[str]) -> int:
    return zlib.crc32("\n".join(outline).encode("utf-8", "surrogatepass"))


class Snapshot:
    """What a container held when a call began; its owner may reuse it while the call runs.

    ``leaves`` are in the order of their keys' names, and ``paths`` say where each one lies. Unless
    a key is one of ``names.objects``, all ranks share that order and the ``checksum``.
    """

    def __init__(self, call: str, tree: Any, in_place: bool, names: KeyNames) -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.outline: list[str] = []
        self._call = call
        self._in_place = in_place
        self._names = names
        self._root = self._record(tree, "", 0)
        self.checksum = _checksum(self.outline)

    def agreed_order(self) -> tuple[list[int], int]:
        """The indices of the leaves and the checksum, once the ranks have agreed on the names."""
        order: list[int] = []
        outline: list[str] = []

        def visit(node: _Node | int, path: str) -> None:
            if isinstance(node, int):
                order.append(node)
                return
            children: dict[Any, _Node | int] = dict(enumerate(node.children))
            if isinstance(node.shell, dict):
                children = dict(zip(map(self._names.name, node.keys), node.children, strict=True))
            outline.append(f"{path}{sorted(children)}")
            for name in sorted(children):
                visit(children[name], f"{path}[{name}]")

        visit(self._root, "")
        return order, _checksum(outline)

    def rebuild(self, leaves: list[Any]) -> Any:
        """Return the tree with new leaves. In place, only a tuple whose items change is new."""
        return self._refill(self._root, leaves)

    def _record(self, tree: Any, path: str, depth: int) -> _Node | int:
        if not isinstance(tree, CONTAINERS):
            self.leaves.append(tree)
            self.paths.append(path)
            return len(self.leaves) - 1
        if depth == _MAX_DEPTH:
            raise ValueError(
                f"{self._call}: containers can nest {_MAX_DEPTH} deep; does one contain itself?"
            )
        keys: Sequence[Any] = range(len(tree))
        names = keys
        if isinstance(tree, dict):
            by_name = {self._names.name(key): key for key in tree}
            if len(by_name) != len(tree):
                raise ValueError(f"{self._call}: a dict has several keys that are NaN")
            names = sorted(by_name)
            keys = [by_name[name] for name in names]
        self.outline.append(f"{path}{names}")
        items = [tree[key] for key in keys]
        children = [
            self._record(item, f"{path}[{name}]", depth + 1)
            for name, item in zip(names, items, strict=True)
        ]
        keeps = self._in_place or isinstance(tree, tuple)
        return _Node(tree if keeps else copy.copy(tree), keys, items, children)

    def _refill(self, node: _Node | int, leaves: list[Any]) -> Any:
        if isinstance(node, int):
            return leaves[node]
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
