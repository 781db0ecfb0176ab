"""ucomm's calls as JAX operations, which can be compiled, differentiated and vectorized.

Each takes an array or a pytree of arrays, and a ``comm`` that is ``ucomm.world()`` by default.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ucomm
from ucomm._util.arguments import as_integer
from ucomm._util.format import calling_line, skip_package_frames
from ucomm.integrations.jax.calls import Call
from ucomm.integrations.jax.primitive import bind

__all__ = ["allgather", "allreduce", "alltoall", "bcast", "sendrecv"]

skip_package_frames(jax.__file__)


def allreduce(x: Any, op: str = "sum", *, comm: ucomm.Comm | None = None) -> Any:
    """Return all ranks' ``x`` combined. Only ``"sum"`` and ``"mean"`` can be differentiated."""
    if not isinstance(op, str):
        raise TypeError(
            f"allreduce: op must be a name such as 'sum', not a {type(op).__name__}; "
            "to reduce by a function, apply it to the result of allgather"
        )
    return _apply("allreduce", x, _communicator(comm, "allreduce"), op=op)


def bcast(x: Any, root: int = 0, *, comm: ucomm.Comm | None = None) -> Any:
    """Return the root's ``x``. On the other ranks, ``x`` only gives the shapes and dtypes."""
    comm = _communicator(comm, "bcast")
    return _apply("bcast", x, comm, root=_rank(root, comm, "bcast", "root"))


def allgather(x: Any, *, comm: ucomm.Comm | None = None) -> Any:
    """Return all ranks' ``x``, stacked along a new first axis."""
    return _apply("allgather", x, _communicator(comm, "allgather"))


def alltoall(x: Any, *, comm: ucomm.Comm | None = None) -> Any:
    """Split ``x`` evenly along axis 0, send block r to rank r, and join the blocks that arrive."""
    return _apply("alltoall", x, _communicator(comm, "alltoall"))


def sendrecv(
    x: Any,
    *,
    dest: int | None,
    source: int | None,
    tag: int | str = 0,
    comm: ucomm.Comm | None = None,
) -> Any:
    """Send ``x`` to ``dest``, and return what ``source`` sends, which has the shapes of ``x``.

    A peer may be None, meaning nobody. Without a source the result is zeros.
    """
    comm = _communicator(comm, "sendrecv")
    dest = None if dest is None else _rank(dest, comm, "sendrecv", "dest")
    source = None if source is None else _rank(source, comm, "sendrecv", "source")
    tag = tag if isinstance(tag, str) else _static_integer(tag, "sendrecv", "tag")
    return _apply("sendrecv", x, comm, dest=dest, source=source, tag=tag)


def _apply(name: str, x: Any, comm: ucomm.Comm, **options: Any) -> Any:
    """Make one call of all the leaves of ``x``, and return the results in its structure."""
    if x is None:
        raise TypeError(f"{name}: x is None, but JAX needs the result's shape on every rank")
    flat, structure = jax.tree.flatten_with_path(x)
    paths = tuple(jax.tree_util.keystr(path) for path, _ in flat)
    if len(set(paths)) < len(paths):
        raise ValueError(f"{name}: several leaves are called x{max(paths, key=paths.count)}")
    leaves = {path: leaf for path, (_, leaf) in zip(paths, flat, strict=True)}
    arrays = {path: _array(leaf, name, path) for path, leaf in leaves.items()}
    moving = {path: array for path, array in arrays.items() if not _is_float0(array)}
    for path, array in moving.items():
        if options.get("op") == "mean" and not jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{name}: op 'mean' does not suit x{path} of {array.dtype}; convert it")
    call = Call(name, comm, tuple(moving), calling_line(), **options)
    results = {
        path: np.zeros(call.result_shape(path, array.shape), array.dtype)
        for path, array in arrays.items()
        if path not in moving
    }
    results.update(zip(moving, bind(call, list(moving.values())), strict=True))
    return structure.unflatten(
        jax.random.wrap_key_data(results[path], impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else results[path]
        for path, leaf in leaves.items()
    )


def _array(leaf: Any, name: str, path: str) -> Any:
    """Return a leaf as an array whose items ucomm can address."""
    if name == "alltoall" and getattr(leaf, "ndim", 0) == 0:
        raise ValueError(f"alltoall: x{path} has no axis to split")
    if _is_float0(leaf):
        return leaf
    if _is_key(leaf):
        if name == "allreduce":
            raise TypeError(f"allreduce: x{path} is a random key, which cannot be reduced")
        return jax.random.key_data(leaf)
    try:
        array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        bits = jax.dtypes.itemsize_bits(array.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: x{path} is no array that JAX can hold: {error}") from None
    if bits < 8:
        raise TypeError(f"{name}: x{path} is of {array.dtype}, whose items XLA packs; widen it")
    return array


def _is_float0(leaf: Any) -> bool:
    """Whether this is the gradient of integers, which has a shape but no data to send."""
    return isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype == jax.dtypes.float0


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _communicator(comm: object, name: str) -> ucomm.Comm:
    if comm is None:
        return ucomm.world()
    if not isinstance(comm, ucomm.Comm):
        raise TypeError(f"{name}: comm must be a ucomm.Comm, not a {type(comm).__name__}")
    return comm


def _rank(value: object, comm: ucomm.Comm, name: str, argument: str) -> int:
    rank = _static_integer(value, name, argument)
    if not 0 <= rank < comm.size:
        raise ValueError(f"{name}: {argument} is {rank}, but the ranks are 0 to {comm.size - 1}")
    return rank


def _static_integer(value: object, name: str, argument: str) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name}: {argument} is traced, but must be known when JAX compiles")
    return as_integer(value, name, argument)
