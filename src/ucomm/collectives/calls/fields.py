"""Takes dataclasses and registered pytrees apart, so that they are reduced as dicts are."""

import copy
import functools
import re
import sys
from typing import Any

# The libraries that keep a registry of pytrees. One that is not loaded has registered none.
_REGISTRIES = ("jax.tree_util", "torch.utils._pytree")
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|0x[0-9a-f]+|\w+|\S""")


class Fields(dict[str, Any]):
    """An object's children by name. ``static`` is a text of all else that a pytree consists of."""

    def __init__(
        self, whole: Any, children: dict[str, Any], registry: Any = None, structure: Any = None
    ) -> None:
        super().__init__(children)
        self._whole, self._registry, self._structure = whole, registry, structure
        self.static = "" if registry is None else _same_in_any_process(str(structure))

    def assemble(self, in_place: bool) -> Any:
        """Return an object with the present children: if possible and ``in_place``, the same."""
        whole = self._whole
        if in_place and self._is_held_by(whole):
            return _without_cached_properties(whole)
        if self._registry is not None:
            return self._structure.unflatten(list(self.values()))
        if not in_place or whole.__dataclass_params__.frozen:
            whole = copy.copy(whole)
        for name, child in self.items():
            object.__setattr__(whole, name, child)
        return _without_cached_properties(whole)

    def _is_held_by(self, whole: Any) -> bool:
        if self._registry is None:
            held = [getattr(whole, name, None) for name in self]
        else:  # it may have given out copies, which only asking again can show
            held = self._registry.tree_leaves(whole, is_leaf=lambda node: node is not whole)
        return list(map(id, held)) == list(map(id, self.values()))


def _same_in_any_process(text: str) -> str:
    """Return a repr without addresses, and with each set's items sorted, whatever holds the set."""
    if "{" not in text and "0x" not in text:
        return " ".join(text.split())
    levels = [[""]]  # of each open bracket: itself, and then its items
    has_keys = [False]
    for found in _TOKEN.finditer(text):
        token = " " * text[found.start() - 1].isspace() + found[0]
        if found[0] in "([{":
            levels.append([token, ""])
            has_keys.append(False)
        elif found[0] in ")]}" and len(levels) > 1:
            bracket, *items = levels.pop()
            items = [item.strip() for item in items]
            is_set = not has_keys.pop() and found[0] == "}"
            levels[-1][-1] += bracket + ", ".join(sorted(items) if is_set else items) + found[0]
        elif found[0] == ",":
            levels[-1].append("")
        elif not found[0].startswith("0x"):
            levels[-1][-1] += token
            has_keys[-1] |= found[0] == ":"
    return ",".join(item for level in levels for item in level)


def _without_cached_properties(whole: Any) -> Any:
    """Forget what an object has worked out from its fields before they were reduced."""
    for name in list(getattr(whole, "__dict__", ())):
        if isinstance(getattr(type(whole), name, None), functools.cached_property):
            del vars(whole)[name]
    return whole


def _of_pytree(whole: Any, registry: Any) -> Fields | None:
    def is_child(node: Any) -> bool:
        return node is not whole

    try:
        pairs, structure = registry.tree_flatten_with_path(whole, is_leaf=is_child)
        names = [registry.keystr(path).strip(".[]'") for path, _ in pairs]
        children = [child for _, child in pairs]
    except ValueError:  # PyTorch's, for a class that is registered without keys
        names, (children, structure) = [], registry.tree_flatten(whole, is_leaf=is_child)
    if children and children[0] is whole:
        return None
    if len(set(names)) != len(children):
        names = [str(index) for index in range(len(children))]
    return Fields(whole, dict(zip(names, children, strict=True)), registry, structure)


def fields_of(whole: Any) -> Fields | None:
    """Return the fields of a registered pytree or a dataclass; None for any other object."""
    for registry in filter(None, map(sys.modules.get, _REGISTRIES)):
        if (fields := _of_pytree(whole, registry)) is not None:
            return fields
    if not hasattr(type(whole), "__dataclass_fields__"):
        return None
    names = [field.name for field in sys.modules["dataclasses"].fields(whole)]
    return Fields(whole, {name: getattr(whole, name) for name in names if hasattr(whole, name)})
