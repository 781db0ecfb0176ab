"""Nested lists, tuples and dicts, as a flat list of leaves and a structure."""

import copy
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucomm.collectives.calls.dict_keys import KeyNames
from ucomm.core.buffers.containers import CONTAINERS, field_names, is_one_value, tuple_like

_MAX_DEPTH = 100


class _Node(NamedTuple):
    shell: Any  # the container that takes the results
    keys: Sequence[Any]
    names: Sequence[Any]
    items: list[Any]
    children: list["_Node | int"]  # for a leaf, its index


def _checksum(outline: list[str]) -> int:
    return zlib.crc32("\n".join(outline).encode("utf-8", "surrogatepass"))


def _match_by_position(sequence: Any, other: Any) -> bool:
    return not isinstance(other, dict) and not (
        field_names(type(sequence)) and field_names(type(other))
    )


class Snapshot:
    """What a container held when a call began; its owner may reuse it while the call runs.

    ``leaves`` are in the order of their keys' names, and ``paths`` say where each one lies. Unless
    a key is one of ``names.objects``, all ranks share that order and the ``checksum``.
    An ``out`` is recorded ``like`` the input, so that their leaves pair up.
    """

    def __init__(
        self,
        call: str,
        op: str,
        tree: Any,
        in_place: bool,
        names: KeyNames,
        like: "Snapshot | None" = None,
    ) -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.outline: list[str] = []
        self._call = call
        self._op = op
        self._in_place = in_place
        self._names = names
        self._root: _Node | int = self._record(tree, "", 0, like._root if like else None)
        self.checksum = _checksum(self.outline)

    def agreed_order(self) -> tuple[list[int], int]:
        """The indices of the leaves and the checksum, once the ranks have agreed on the names."""
        order: list[int] = []
        outline: list[str] = []

        def visit(node: _Node | int, path: str) -> None:
            if isinstance(node, int):
                order.append(node)
                return
            children: dict[Any, _Node | int] = dict(zip(node.names, node.children, strict=True))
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

    def _record(self, tree: Any, path: str, depth: int, like: _Node | int | None) -> _Node | int:
        if not isinstance(tree, CONTAINERS) or (
            (kind := type(tree)) not in CONTAINERS and is_one_value(kind, self._op)
        ):
            self.leaves.append(tree)
            self.paths.append(path)
            return len(self.leaves) - 1
        if depth == _MAX_DEPTH:
            raise ValueError(
                f"{self._call}: containers can nest {_MAX_DEPTH} deep; does one contain itself?"
            )
        keys: Sequence[Any] = range(len(tree))
        names = keys
        model = like if type(like) is _Node and len(like.keys) == len(keys) else None
        if isinstance(tree, dict):
            by_name = {self._names.name(key): key for key in tree}
            if len(by_name) != len(tree):
                raise ValueError(f"{self._call}: a dict has several keys that are NaN")
            names = sorted(by_name)
            keys = [by_name[name] for name in names]
        elif model and _match_by_position(tree, model.shell):
            keys, names = model.keys, model.names
        elif kind not in CONTAINERS and (fields := field_names(kind)) and len(fields) == len(tree):
            names = sorted(fields)
            keys = [fields.index(name) for name in names]
        self.outline.append(f"{path}{names}")
        items = [tree[key] for key in keys]
        children = []
        for index, name in enumerate(names):
            like = model.children[index] if model else None
            children.append(self._record(items[index], f"{path}[{name}]", depth + 1, like))
        keeps = self._in_place or isinstance(tree, tuple)
        return _Node(tree if keeps else copy.copy(tree), keys, names, items, children)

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
            if type(node.keys) is not range:  # they are in the order of their names
                items = [items[node.keys.index(index)] for index in range(len(items))]
            return tuple(items) if type(shell) is tuple else tuple_like(shell, items)
        for key, item in changed:
            shell[key] = item
        return shell
