"""Takes dataclasses and registered pytrees apart, so that they are reduced as dicts are."""

import copy
import functools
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
        # A pytree may have given out copies, so it is asked again for what it holds.
        if in_place and self._is_held_by(whole):
            return _without_cached_properties(whole)
        if self._structure is not None:
            return self._structure.unflatten([self[name] for name in self._children])
        if not in_place or whole.__dataclass_params__.frozen:
            whole = copy.copy(whole)
        for name in self._children:
            object.__setattr__(whole, name, self[name])
        return _without_cached_properties(whole)

    def _is_held_by(self, whole: Any) -> bool:
        held: dict[str, Any] = fields_of(whole) or {}
        return all(name in held and held[name] is self[name] for name in self._children)


def _without_cached_properties(whole: Any) -> Any:
    """Forget what an object has worked out from its fields before they were reduced."""
    for name in list(getattr(whole, "__dict__", ())):
        if isinstance(getattr(type(whole), name, None), functools.cached_property):
            del vars(whole)[name]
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
