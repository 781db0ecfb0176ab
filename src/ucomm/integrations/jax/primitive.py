"""The JAX primitive behind every call, with its rules for shapes, derivatives and ``vmap``."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from ucomm.integrations.jax.calls import Call
from ucomm.integrations.jax.execution import lower
from ucomm.integrations.jax.ordering import EFFECT

_primitive = Primitive("ucomm")
_primitive.multiple_results = True


def bind(call: Call, arrays: Sequence[Any]) -> list[Any]:
    """Apply a call to arrays. On a rank at which nothing arrives, the results are zeros."""
    results: list[Any] = _primitive.bind(*arrays, call=call)
    if call.has_result:
        return results
    # Plain zeros would have no derivative, and this rank would skip later calls' transposes.
    return [jnp.where(False, each, jnp.zeros_like(each)) for each in results]


def _abstract_eval(*avals: Any, call: Call) -> tuple[list[Any], set[Any]]:
    results = [
        jax.core.ShapedArray(call.result_shape(path, aval.shape), aval.dtype)
        for path, aval in zip(call.paths, avals, strict=True)
    ]
    return results, {EFFECT}


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """The calls are linear, so the tangents go through the same call."""
    if call.op not in ("sum", "mean"):
        raise TypeError(
            f"allreduce with op={call.op!r} cannot be differentiated, as 'sum' and 'mean' can. "
            "Pass jax.lax.stop_gradient(x), or reduce the result of allgather"
        )
    results = _primitive.bind(*primals, call=call)
    # Zeros travel too, since a tangent that is known to be zero here may not be on another rank.
    moving = {
        path: ad.instantiate_zeros(tangent)
        for path, primal, tangent in zip(call.paths, primals, tangents, strict=True)
        if jnp.issubdtype(primal.dtype, jnp.inexact)
    }
    arrived = bind(call._replace(paths=tuple(moving)), list(moving.values()))
    by_path = dict(zip(moving, arrived, strict=True))
    return results, [
        by_path[path] if path in by_path else ad.Zero(jax.typeof(result).to_tangent_aval())
        for path, result in zip(call.paths, results, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: Call) -> list[Any]:
    if call.op not in ("sum", "mean"):
        raise TypeError(f"allreduce with op={call.op!r} is not linear, so it has no transpose")
    arrays = [ad.instantiate_zeros(each) for each in cotangents]
    # allgather adds an axis, but reduce_scatter leaves one of length 1.
    if call.name == "reduce_scatter":
        arrays = [each.squeeze(0) for each in arrays]
    results = bind(call.transposed(), arrays)
    if call.name == "allgather":
        results = [each.squeeze(0) for each in results]
    return [
        result if ad.is_undefined_primal(x) else None
        for x, result in zip(inputs, results, strict=True)
    ]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """A batch is one call. Its axis goes first on every rank, or after the axis of the ranks."""
    before = int(call.name in ("alltoall", "reduce_scatter"))
    after = int(call.name in ("alltoall", "reduce_scatter", "allgather"))
    moved = [
        array if axis is None else jnp.moveaxis(array, axis, before)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    return _primitive.bind(*moved, call=call), [None if axis is None else after for axis in axes]


_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, lower, cacheable=False)  # it looks at its operands
