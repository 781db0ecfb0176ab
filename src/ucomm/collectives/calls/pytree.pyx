"""Flattens nested lists, tuples and dicts into a list of leaves, and rebuilds them."""

cimport cython
from libc.stdint cimport uint64_t

from ucomm.core.sys.system cimport mix

import copy
import itertools
import zlib

from ucomm.collectives.calls.dict_keys import KeyNames
from ucomm.core.buffers.containers import field_names, is_one_value, tuple_like

cdef enum:
    MAX_DEPTH = 100


@cython.final
@cython.freelist(8)
cdef class Node:
    """One container within a tree."""


cdef TreeDef flatten(str call, str op, tree, bint in_place, TreeDef model):
    """Record a tree. An ``out`` has the input as its ``model``, so that their leaves pair up."""
    cdef TreeDef tree_def = TreeDef.__new__(TreeDef)
    tree_def.call, tree_def.op, tree_def.in_place, tree_def.leaves = call, op, in_place, []
    if model is None:
        tree_def.root = tree_def.record(tree, 0, None, False)
    else:
        tree_def.key_names = model.key_names
        tree_def.root = tree_def.record(tree, 0, model.root, True)
    return tree_def


cdef bint is_container(tree, str op) except -1:
    """Whether its items are reduced one by one, and not it as a whole by its own operators."""
    if type(tree) is list or type(tree) is dict or type(tree) is tuple:
        return True
    return isinstance(tree, (list, tuple, dict)) and not is_one_value(type(tree), op)


cdef inline object fields_of(tree):
    """The field names of a named tuple; None for any other container."""
    return None if type(tree) is list or type(tree) is tuple else field_names(type(tree))


cdef uint64_t hash_node(uint64_t hashed, Py_ssize_t length, list names) except? 0:
    if names is None:
        return mix(hashed, 2 * length + 1)
    text = "\n".join(names).encode("utf-8", "surrogatepass")
    return mix(mix(hashed, 2 * length + 2), zlib.crc32(text))


@cython.final
cdef class TreeDef:
    """The structure and leaves of a tree when a call began. Its owner may reuse it meanwhile.

    ``leaves`` are in the order of their keys' names. Unless a key is one of ``key_names.objects``,
    all ranks share that order and the ``checksum`` of the structure.
    """

    cdef Node record(self, tree, int depth, Node model, bint has_model):
        """Add the leaves of a subtree, and return its node; None if it is a leaf."""
        if not is_container(tree, self.op):
            if model is not None:
                raise different_structure(self.call)
            self.leaves.append(tree)
            self.checksum = mix(self.checksum, MAX_DEPTH + depth)
            return None
        if depth == MAX_DEPTH:
            raise ValueError(
                f"{self.call}: containers can nest {depth} deep; does one contain itself?")
        cdef Node node = Node.__new__(Node)
        cdef Py_ssize_t index, length = len(tree)
        cdef dict by_name
        if has_model and (model is None or len(model.items) != length):
            raise different_structure(self.call)
        if isinstance(tree, dict):
            by_name = {self.name_of(key): key for key in tree}
            if len(by_name) != length:
                raise ValueError(f"{self.call}: a dict has several keys that are NaN")
            node.names = sorted(by_name)
            node.keys = [by_name[name] for name in node.names]
        elif has_model and not isinstance(model.container, dict) and not (
                fields_of(tree) and fields_of(model.container)):
            node.keys, node.names = model.keys, model.names  # they match by position
        elif (fields := fields_of(tree)) and len(fields) == length:
            node.names = sorted(fields)
            node.keys = [fields.index(name) for name in node.names]
        if has_model and node.names != model.names:
            raise different_structure(self.call)
        self.checksum = hash_node(self.checksum, length, node.names)
        node.items = [tree[key] for key in node.keys] if node.keys is not None else (
            [tree[index] for index in range(length)])
        node.children = [
            self.record(
                node.items[index], depth + 1, model.children[index] if has_model else None,
                has_model)
            for index in range(length)]
        node.container = tree if self.in_place or isinstance(tree, tuple) else copy.copy(tree)
        return node

    cdef str name_of(self, key):
        if type(key) is str:
            return repr(key)
        if self.key_names is None:
            self.key_names = KeyNames(self.call)
        return self.key_names.name(key)

    cdef list paths(self):
        """Return where each leaf lies, such as ``['layer'][0]``."""
        if self.cached_paths is None:
            self.cached_paths = add_paths([], self.root, "")
        return self.cached_paths

    cdef tuple agreed_order(self):
        """Return the leaves' indices and the checksum, once the ranks have agreed on the names."""
        outline = []
        order = order_leaves(self, self.root, itertools.count(), outline)
        return order, hash_node(0, len(order), outline)

    cdef object rebuild(self, list leaves):
        """Return the tree with new leaves. In place, only a tuple whose items change is new."""
        cdef Py_ssize_t taken = 0
        return refill(self.root, leaves, &taken)


cdef object different_structure(str call):
    return ValueError(f"{call}: out must have the same keys and lengths as x")


cdef inline object names_or_positions(Node node):
    return range(len(node.items)) if node.names is None else node.names


cdef list add_paths(list paths, Node node, str path):
    if node is None:
        paths.append(path)
    else:
        for name, child in zip(names_or_positions(node), node.children):
            add_paths(paths, child, f"{path}[{name}]")
    return paths


cdef list order_leaves(TreeDef tree_def, Node node, indices, list outline):
    """Return the indices of a subtree's leaves by their present names, and describe its shape."""
    if node is None:
        outline.append("")
        return [next(indices)]
    cdef dict subtrees = {}
    cdef list order = []
    names = names_or_positions(node)
    if isinstance(node.container, dict):
        names = [tree_def.name_of(key) for key in node.keys]
    for name, child in zip(names, node.children):
        lines = []
        subtrees[name] = order_leaves(tree_def, child, indices, lines), lines
    outline.append(str(sorted(subtrees)))
    for name in sorted(subtrees):
        order += subtrees[name][0]
        outline += subtrees[name][1]
    return order


cdef object refill(Node node, list leaves, Py_ssize_t* taken):
    if node is None:
        taken[0] += 1
        return leaves[taken[0] - 1]
    cdef bint is_tuple = isinstance(node.container, tuple)
    cdef Py_ssize_t index
    container = node.container
    for index in range(len(node.items)):
        item = refill(<Node>node.children[index], leaves, taken)
        if item is not node.items[index]:
            if is_tuple and container is node.container:
                container = list(container)
            container[index if node.keys is None else node.keys[index]] = item
    if container is node.container:
        return container
    return tuple(container) if type(node.container) is tuple else (
        tuple_like(node.container, container))
