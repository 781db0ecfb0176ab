"""Flattens nested containers into a list of leaves, and rebuilds them."""

cimport cython
from cpython.dict cimport PyDict_Keys
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.system cimport mix

import copy
import itertools
import zlib

from ucomm._util.caches import remember
from ucomm.collectives.calls.dict_keys import KeyNames
from ucomm.collectives.calls.fields import Fields, fields_of
from ucomm.collectives.calls.object_reduce import is_reduced_whole
from ucomm.core.arrays import host_arrays
from ucomm.core.buffers.containers import field_names, tuple_like

cdef object array_types = host_arrays.LIBRARY_OF_TYPE

cdef enum:
    MAX_DEPTH = 100
    CACHED_ORDERS = 64
    MAX_CACHED_KEYS = 2048  # of one dict
    NO_NAMES = -1  # as the checksum of the names, where items go by position


@cython.final
@cython.freelist(8)
cdef class Node:
    """One container within a tree."""

    cdef object container  # that takes the results
    cdef list keys  # in the order of their names; None if the items go by position
    cdef list names
    cdef list items
    cdef list children  # a Node for each item that is a container, and None for a leaf


cdef TreeDef flatten(str call, str op, tree, bint in_place, TreeDef model):
    """Record a tree. An ``out`` has the input as its ``model``, so that their leaves pair up."""
    cdef TreeDef tree_def = TreeDef.__new__(TreeDef)
    tree_def.call, tree_def.op, tree_def.in_place, tree_def.leaves = call, op, in_place, []
    if model is None:
        tree_def.root = record(tree_def, tree, 0, None, False)
    else:
        tree_def.model, tree_def.key_names = model, model.key_names
        tree_def.root = record(tree_def, tree, 0, <Node>model.root, True)
    return tree_def


cdef inline Node record(TreeDef tree_def, tree, int depth, Node model, bint has_model):
    """Add the leaves of a subtree, and return its node; None if it is a leaf."""
    container = as_container(tree, tree_def.op)
    if container is tree and tree is not None:
        return record_container(tree_def, container, depth, model, has_model)
    if container is not None:
        return record_fields(tree_def, container, depth, model, has_model)
    if model is not None:
        raise different_structure(tree_def, model, None)
    if tree_def.fields_depth and isinstance(tree, str):
        tree_def.labels = tree_def.labels or set()
        tree_def.labels.add(len(tree_def.leaves))
    tree_def.leaves.append(tree)
    tree_def.checksum = mix(tree_def.checksum, MAX_DEPTH + depth)
    return None


cdef Node record_fields(TreeDef tree_def, fields, int depth, Node model, bint has_model):
    tree_def.has_fields = True
    if fields.static:
        tree_def.checksum = mix(tree_def.checksum, checksum_of([fields.static]))
    tree_def.fields_depth += 1
    cdef Node node = record_container(tree_def, fields, depth, model, has_model)
    tree_def.fields_depth -= 1
    return node


cdef inline str static_text(container):
    return container.static if type(container) is Fields else ""


cdef object other_container(tree, str op):
    """As ``as_container``, for any class."""
    if type(tree) in array_types or is_reduced_whole(type(tree), op):
        return None
    return tree if isinstance(tree, (list, tuple, dict)) else fields_of(tree)


cdef inline object tuple_fields(tree):
    """The field names of a named tuple; None for any other container."""
    return None if type(tree) is list or type(tree) is tuple else field_names(type(tree))


cdef int64_t checksum_of(list names) except -2:
    if names is None:
        return NO_NAMES
    return zlib.crc32("\n".join(names).encode("utf-8", "surrogatepass"))


cdef inline uint64_t hash_node(uint64_t hashed, Py_ssize_t length, int64_t names_checksum) noexcept:
    if names_checksum == NO_NAMES:
        return mix(hashed, 2 * length + 1)
    return mix(mix(hashed, 2 * length + 2), names_checksum)


cdef tuple sort_by_name(dict by_name):
    """Return a dict's keys in the order of their names, those names, and their checksum."""
    cdef list names = sorted(by_name)
    return [by_name[name] for name in names], names, checksum_of(names)


# Sorting the keys takes longer than reducing small arrays, so the result is cached by their values.
# All who get it share its lists, and must not change them.
cdef dict key_orders = {}


cdef tuple sort_strings(tuple keys):
    return key_orders.get(keys) or remember(
        key_orders, keys, sort_by_name({repr(key): key for key in keys}), CACHED_ORDERS)


cdef tuple sort_keys(TreeDef tree_def, tree):
    """As ``sort_by_name``, for the keys of any dict."""
    cdef list keys = PyDict_Keys(tree) if type(tree) is dict else list(tree)
    cdef bint are_strings = True
    for key in keys:
        are_strings &= type(key) is str
    if are_strings and len(keys) <= MAX_CACHED_KEYS:
        return sort_strings(tuple(keys))
    return sort_by_name({name_of(tree_def, key): key for key in keys})


cdef Node record_container(TreeDef tree_def, tree, int depth, Node model, bint has_model):
    if depth == MAX_DEPTH:
        raise ValueError(
            f"{tree_def.call}: containers can nest {depth} deep; does one contain itself?")
    cdef Node node = Node.__new__(Node)
    cdef Py_ssize_t index, length = len(tree)
    cdef int64_t names_checksum = NO_NAMES
    node.container, node.items, node.children = tree, [None] * length, [None] * length
    if has_model and model is None:
        raise different_structure(tree_def, None, node)
    if isinstance(tree, dict):
        node.keys, node.names, names_checksum = sort_keys(tree_def, tree)
        if len(node.keys) != length:
            raise ValueError(f"{tree_def.call}: a dict has several keys that are NaN")
    elif has_model and not isinstance(model.container, dict) and not (
            tuple_fields(tree) and tuple_fields(model.container)):
        node.keys, node.names = model.keys, model.names  # they match by position
    elif (fields := tuple_fields(tree)) and len(fields) == length:
        node.names = sorted(fields)
        node.keys = [fields.index(name) for name in node.names]
    if has_model and (
            len(model.items) != length or static_text(tree) != static_text(model.container)
            or (node.names is not model.names and node.names != model.names)):
        raise different_structure(tree_def, model, node)
    if names_checksum == NO_NAMES:
        names_checksum = checksum_of(node.names)
    tree_def.checksum = hash_node(tree_def.checksum, length, names_checksum)
    for index in range(length):
        item = node.items[index] = tree[index] if node.keys is None else tree[node.keys[index]]
        child = record(
            tree_def, item, depth + 1, <Node>model.children[index] if has_model else None,
            has_model)
        if child is not None:
            node.children[index] = child
    if not (tree_def.in_place or isinstance(tree, (tuple, Fields))):
        node.container = copy.copy(tree)
    return node


cdef str name_of(TreeDef tree_def, key):
    if type(key) is str:
        return repr(key)
    if tree_def.key_names is None:
        tree_def.key_names = KeyNames(tree_def.call)
    return tree_def.key_names.name(key)


@cython.final
cdef class TreeDef:
    """The structure and leaves of a tree when a call began. Its owner may reuse it meanwhile.

    ``leaves`` are in the order of their keys' names. Unless a key is one of ``key_names.objects``,
    all ranks share that order and the ``checksum`` of the structure.
    """

    cdef list paths(self):
        """Return where each leaf lies, such as ``['layer'][0]``."""
        if self.cached_paths is None:
            self.cached_paths = [path for path, node in walk([], self.root, "") if node is None]
        return self.cached_paths

    cdef dict describe_nodes(self):
        """Describe by their paths the containers that have more to them than their leaves show."""
        return {
            path: describe_node(node) for path, node in walk([], self.root, "")
            if node is not None and (not (<Node>node).items or static_text((<Node>node).container))}

    cdef tuple agreed_order(self):
        """Return the leaves' indices and the checksum, once the ranks have agreed on the names."""
        outline = []
        order = order_leaves(self, self.root, itertools.count(), outline)
        return order, hash_node(0, len(order), checksum_of(outline))

    cdef object rebuild(self, list leaves):
        """Return the tree with new leaves. In place, only what cannot change is made anew."""
        cdef Py_ssize_t taken = 0
        return refill(<Node>self.root, leaves, &taken, self.in_place)


cdef str describe_node(Node node):
    if node is None:
        return "no container"
    if static := static_text(node.container):
        return f"the pytree {static}"
    kind = "dataclass" if type(node.container) is Fields else type(node.container).__name__
    return f"a {kind} of length {len(node.items)}"


cdef object different_structure(TreeDef out, Node model, Node node):
    """The error for a node of ``out`` that is unlike the input's. None stands for a leaf."""
    path = out.model.paths()[len(out.leaves)] if model is None else (
        [path for path, each in walk([], out.model.root, "") if each is model][0])
    text = f"x{path} is {describe_node(model)}, and out{path} is {describe_node(node)}"
    if model is not None and node is not None and None not in (model.names, node.names):
        if odd := set(model.names).symmetric_difference(node.names):
            has, lacks = ("x", "out") if min(odd) in model.names else ("out", "x")
            text = f"{has}{path}[{min(odd)}] is missing in {lacks}"
    return ValueError(f"{out.call}: out must have the same keys and lengths as x, but {text}")


cdef inline object names_or_positions(Node node):
    return range(len(node.items)) if node.names is None else node.names


cdef list walk(list found, Node node, str path):
    """Add the path and the node of all that is in a subtree. A leaf's node is None."""
    found.append((path, node))
    if node is not None:
        for name, child in zip(names_or_positions(node), node.children):
            walk(found, child, f"{path}[{name}]")
    return found


cdef list order_leaves(TreeDef tree_def, Node node, indices, list outline):
    """Return the indices of a subtree's leaves by their present names, and describe its shape."""
    if node is None:
        outline.append("")
        return [next(indices)]
    cdef dict subtrees = {}
    cdef list order = []
    names = names_or_positions(node)
    if isinstance(node.container, dict):
        names = [name_of(tree_def, key) for key in node.keys]
    for name, child in zip(names, node.children):
        lines = []
        subtrees[name] = order_leaves(tree_def, child, indices, lines), lines
    outline.append(f"{sorted(subtrees)}{static_text(node.container)}")
    for name in sorted(subtrees):
        order += subtrees[name][0]
        outline += subtrees[name][1]
    return order


cdef object refill(Node node, list leaves, Py_ssize_t* taken, bint in_place):
    if node is None:
        taken[0] += 1
        return leaves[taken[0] - 1]
    cdef bint is_tuple = isinstance(node.container, tuple)
    cdef Py_ssize_t index
    container = node.container
    for index in range(len(node.items)):
        item = refill(<Node>node.children[index], leaves, taken, in_place)
        if item is not node.items[index]:
            if is_tuple and container is node.container:
                container = list(container)
            container[index if node.keys is None else node.keys[index]] = item
    if container is node.container:
        return container.assemble(in_place) if type(container) is Fields else container
    return tuple(container) if type(node.container) is tuple else (
        tuple_like(node.container, container))
