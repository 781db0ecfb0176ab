"""Has compiled code make a call: XLA calls back into Python, with its own buffers."""

import ctypes
import functools
import mmap
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ucomm._util.format import warn
from ucomm.core.arrays.streams import Handle
from ucomm.errors import Error
from ucomm.integrations.jax.calls import Call
from ucomm.integrations.jax.ordering import EFFECT, TOKEN, carrier_of, execute_in_order
from ucomm.runtime.wait_report import note_delegation

# The handlers behind jax.experimental.buffer_callback, which itself cannot pass on a token
_HANDLERS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}
_HUGE_PAGES_FROM = 4 << 20  # bytes, as in NumPy

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def lower(context: Any, *operands: Any, call: Call) -> Any:
    """Emit a callback that takes the previous call's token, and gives the next call's."""
    module = context.module_context
    platform = ", ".join(module.platforms)
    if platform not in _HANDLERS:
        raise NotImplementedError(f"{call.name}: ucomm runs on cpu or cuda, not on {platform}")
    run = _made_at(call.origin, call.run)
    module.add_host_callback(functools.partial(_call_back, call, run, platform == "cuda"))
    in_place = {  # XLA itself copies an operand that is needed later
        index: index
        for index, operand in enumerate(operands)
        if call.name in ("allreduce", "bcast") and not _must_be_kept(operand)
    }
    rule = jax.ffi.ffi_lowering(
        _HANDLERS[platform], has_side_effect=True, operand_output_aliases=in_place
    )
    *results, token = rule(
        context.replace(avals_in=[*context.avals_in, TOKEN], avals_out=[*context.avals_out, TOKEN]),
        *operands,
        context.tokens_in.get(EFFECT),
        index=np.uint64(len(module.host_callbacks) - 1),
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return results


def _must_be_kept(operand: Any) -> bool:
    """Whether this is an argument that the caller has not donated, which XLA would copy first."""
    if not isinstance(operand.owner, mlir.ir.Block):
        return False
    attributes = operand.owner.owner.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return False
    number = mlir.ir.BlockArgument(operand).arg_number
    marks = attributes["arg_attrs"][number] if "arg_attrs" in attributes else ()
    return "tf.aliasing_output" not in marks and "jax.buffer_donor" not in marks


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
            run([*map(np.asarray, inputs)], [*map(_output, outputs)], None)
    except BaseException as error:
        _release_buffers(call, error)
        raise carrier_of(error) from None


note_delegation(execute_in_order, _call_back)


def _release_buffers(call: Call, error: Any) -> None:
    """Make sure that nothing touches a failed call's buffers, which XLA is about to free."""
    if (request := getattr(error, "request", None)) is not None:
        if not (request.cancel() or request.test()):
            traceback.print_exception(error)
            warn(
                f"ending the job, since this {call.name} cannot be stopped, "
                "and JAX would free the memory that it uses"
            )
            call.comm.abort()
        with suppress(Error):
            request.wait()
        error.request = None
    error.__traceback__ = error.__traceback__.tb_next  # the callback's frame is still running
    traceback.clear_frames(error.__traceback__)


def _output(buffer: Any) -> np.ndarray[Any, Any]:
    """View a result's memory. XLA maps a large one afresh, and small pages are slow to fault in."""
    array = np.asarray(buffer)
    if array.nbytes >= _HUGE_PAGES_FROM:
        skipped = -array.ctypes.data % mmap.PAGESIZE
        _madvise(array.ctypes.data + skipped, array.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return array
