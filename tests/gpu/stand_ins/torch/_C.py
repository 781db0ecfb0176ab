"""PyTorch's switches for its dispatcher and its compiler. The stand-in has neither."""

from types import SimpleNamespace

_distributed_c10d = SimpleNamespace(_allow_inflight_collective_as_graph_input=lambda: False)
_dynamo = SimpleNamespace(
    eval_frame=SimpleNamespace(
        _FrameAction=SimpleNamespace(SKIP="skip"),
        _FrameExecStrategy=lambda own, of_callees: (own, of_callees),
        set_code_exec_strategy=lambda code, strategy: None,
    )
)


def _len_torch_dispatch_stack():
    return 0
