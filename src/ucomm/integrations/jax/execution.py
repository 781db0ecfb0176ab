"""Has compiled code make a call: XLA calls back into Python, with its own buffers."""

import functools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ucomm.core.arrays.streams import Handle
from ucomm.integrations.jax.calls import Call
from ucomm.integrations.jax.ordering import EFFECT, TOKEN, carrier_of

# The handlers behind jax.experimental.buffer_callback, which itself cannot pass on a token
_HANDLERS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


def lower(context: Any, *operands: Any, call: Call) -> list[Any]:
    """Emit a callback that takes the previous call's token, and gives the next call's."""
    module = context.module_context
    platform = ", ".join(module.platforms)
    if platform not in _HANDLERS:
        raise NotImplementedError(f"{call.name}: ucomm runs on cpu or cuda, not on {platform}")
    run = _made_at(call.origin, call.run)
    module.add_host_callback(functools.partial(_call_back, call, run, platform == "cuda"))
    rule = jax.ffi.ffi_lowering(_HANDLERS[platform], has_side_effect=True)
    *results, token = rule(
        context.replace(avals_in=[*context.avals_in, TOKEN], avals_out=[*context.avals_out, TOKEN]),
        *operands,
        context.tokens_in.get(EFFECT),
        index=np.uint64(len(module.host_callbacks) - 1),
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return results


def _made_at(origin: str, function: Callable[..., None]) -> Callable[..., None]:
    """Call a function from a frame at the user's ``file:line``, which ucomm's errors then name."""
    file, _, line = origin.rpartition(":")
    code = (lambda function, *arguments: function(*arguments)).__code__
    code = code.replace(co_filename=file, co_firstlineno=int(line), co_name="<compiled by JAX>")
    return functools.partial(types.FunctionType(code, {}), function)


def _call_back(
    call: Call, run: Callable[..., None], is_on_gpu: bool, context: Any, *buffers: Any
) -> None:
    """Run a call. The buffers are its inputs, a token, its outputs and a token."""
    try:
        count = len(call.paths)
        inputs, outputs = buffers[:count], buffers[count + 1 : -1]
        if is_on_gpu:
            run(inputs, outputs, Handle(context.stream))
        else:
            run([*map(np.asarray, inputs)], [*map(np.asarray, outputs)], None)
    except BaseException as error:
        request = getattr(error, "request", None)
        if request is not None and not (request.cancel() or request.test()):
            traceback.print_exception(error)
            print(
                f"ucomm: ending the job, since this {call.name} cannot be stopped, "
                "and JAX would free the memory that it uses",
                file=sys.stderr,
            )
            call.comm.abort()
        traceback.clear_frames(error.__traceback__)  # whose arrays are about to dangle
        raise carrier_of(error) from None
