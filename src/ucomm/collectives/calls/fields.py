"""Takes dataclasses and registered pytrees apart, so that they are reduced as dicts are."""

import copy
import re
import sys
from collections.abc import Sequence
from typing import Any

# The libraries that keep a registry of pytrees. One that is not loaded has registered none.
_REGISTRIES = ("jax.tree_util", "torch.utils._pytree")


class Fields(dict[str, Any]):
    """An object's children by name."""

    def __init__(self, whole: Any, children: dict[str, Any], structure: Any = None) -> None:
        super().__init__(children)
        self._whole, self._children, self._structure = whole, children, structure
        if structure is not None:
            # Ranks compare keys, so this one has them compare the pytree's auxiliary data.
            self[re.sub(r"0x[0-9a-f]+", "", str(structure))] = ()

    def assemble(self, in_place: bool) -> Any:
        """Return an object with the present children: if possible and ``in_place``, the same."""
        whole = self._whole
        if in_place and all(self[name] is child for name, child in self._children.items()):
            return whole
        if self._structure is not None:
            return self._structure.unflatten([self[name] for name in self._children])
        if not in_place or whole.__dataclass_params__.frozen:
            whole = copy.copy(whole)
        for name in self._children:
            object.__setattr__(whole, name, self[name])
        return whole


def _of_pytree(whole: Any, registry: Any) -> Fields | None:
    def is_child(node: Any) -> bool:
        return node is not whole

    children, structure = registry.tree_flatten(whole, is_leaf=is_child)
    if children and children[0] is whole:
        return None
    names: Sequence[str] = [str(index) for index in range(len(children))]
    try:
        paths = registry.tree_flatten_with_path(whole, is_leaf=is_child)[0]
        keys = [registry.keystr(path).strip(".[]'") for path, _ in paths]
        names = keys if len(set(keys)) == len(keys) else names
    except ValueError:  # PyTorch's, for a class that is registered without keys
        pass
    return Fields(whole, dict(zip(names, children, strict=True)), structure)


def fields_of(whole: Any) -> Fields | None:
    """Return the fields of a registered pytree or a dataclass; None for any other object."""
    for registry in filter(None, map(sys.modules.get, _REGISTRIES)):
        if (fields := _of_pytree(whole, registry)) is not None:
            return fields
    if not hasattr(type(whole), "__dataclass_fields__"):
        return None
    names = [field.name for field in sys.modules["dataclasses"].fields(whole)]
    return Fields(whole, {name: getattr(whole, name) for name in names if hasattr(whole, name)})
