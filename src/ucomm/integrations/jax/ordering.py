"""Keeps the calls in program order. All that relies on JAX's private modules is here.

An ordered effect orders the calls within compiled code. JAX has no public way to define one, nor
to have a compiled function finish before it returns, as it must before ``comm``'s next call.
"""

from typing import Any

import jax
from jax._src import core, dispatch, effects
from jax._src.interpreters import pxla
from jax._src.lax.control_flow import loops
from jax.extend.core import Effect


class Communication(Effect):
    """The effect of a call. JAX's errors name it, as where a function spans several devices."""

    def __repr__(self) -> str:
        return "ucomm.integrations.jax"


EFFECT = Communication()
TOKEN = core.abstract_token

_errors: dict[str, BaseException] = {}  # by the text of their carriers
_execute = pxla.ExecuteReplicated.__call__
_hoist: Any = getattr(loops, "_scan_known_hoisting", None)  # JAX 0.12 hoists nothing


def carrier_of(error: BaseException) -> Exception:
    """Return what a callback raises to have ``error`` raised, since XLA passes on only text."""
    text = f"{type(error).__name__} {id(error):#x} in ucomm."
    _errors[text] = error
    return RuntimeError(text)


def execute_in_order(executable: Any, *arguments: Any) -> Any:
    """Run a compiled function. If it communicates, wait for it, and raise its call's error."""
    if EFFECT not in executable.ordered_effects:
        return _execute(executable, *arguments)
    try:
        # With an argument pending, XLA would run it on a thread that Ctrl-C does not reach.
        jax.block_until_ready(arguments)
        results = _execute(executable, *arguments)
        jax.effects_barrier()
        return results
    except Exception as failure:
        dispatch.runtime_tokens.clear()  # or every later function would fail likewise
        carried = [text for text in list(_errors) if text in str(failure)]
        if not carried:
            raise
    raise _errors.pop(carried[0])


def _hoist_unless_communicating(body: Any, constants: Any, residuals: int, *more: Any) -> Any:
    """Under ``grad``, JAX moves out of a ``scan`` what does not vary, even if it has effects."""
    if EFFECT in body.effects:
        return body, constants, [False] * residuals, []
    return _hoist(body, constants, residuals, *more)


for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(Communication)
pxla.ExecuteReplicated.__call__ = execute_in_order
if _hoist is not None:
    loops._scan_known_hoisting = _hoist_unless_communicating
