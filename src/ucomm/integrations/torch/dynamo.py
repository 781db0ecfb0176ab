"""Keeps ``torch.compile`` out of the backend, as it is out of one written in C++."""

from types import FunctionType
from typing import TypeVar

import torch

_T = TypeVar("_T")
_frames = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def never_compiled(target: _T) -> _T:
    """Make Dynamo run a function, or each method of a class, as it is, with all that it calls.

    ``torch.compiler.disable`` would take seconds to import, and microseconds in each call.
    """
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function, FunctionType):
            _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
            vars(function)["_torchdynamo_disable"] = True  # which keeps it from being inlined
    return target
