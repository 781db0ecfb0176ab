"""The launcher's last line, for exception groups and for tracebacks that PyTorch writes."""

import traceback

import pytest

from ucomm.bootstrap.launcher.root_cause import find_root_cause


def raised(rank, *message):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 1', *message]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines).encode()


def test_the_exception_is_found_among_pytorchs_other_output():
    frames = [f"frame #{number}: c10::Error" for number in range(20)]
    warning = b"[rank1]:[W101 ProcessGroup.cpp:1] destroy_process_group() was not called\n"
    tails = {
        0: raised(0, "RuntimeError: [/gloo/transport/tcp/pair.cc:5] Connection closed by peer"),
        1: b"epoch 1: 50%" + raised(1, "ValueError: boom", *frames) + warning,
    }
    verdict = "rank 1 exited with status 1: ValueError: boom (rank 0 also failed)"
    assert find_root_cause([(0, 1, 0.0), (1, 1, 1.0)], tails, {}) == (1, verdict)


def thrown(error, cause=None):
    try:
        raise error from cause
    except Exception:
        return error


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_an_exception_group_is_shown_with_its_first_member(prefix):
    member = thrown(ValueError("boom"), thrown(KeyError("cause")))
    inner = thrown(ExceptionGroup("inner", [member, OSError()]))
    summary = "ExceptionGroup: tasks (1 sub-exception), first ValueError: boom"
    for error, text in [
        (thrown(ExceptionGroup("tasks", [member])), summary),
        (thrown(ExceptionGroup("tasks", [ValueError("boom")]), thrown(OSError())), summary),
        (thrown(ExceptionGroup("tasks", [inner])), summary),
        (thrown(OSError("later"), inner), "OSError: later"),
    ]:
        lines = "".join(traceback.format_exception(error)).splitlines(keepends=True)
        tail = "".join(prefix + line for line in lines).encode()
        assert find_root_cause([(0, 1, 0.0)], {0: tail}, {})[1].endswith(f"status 1: {text}")


@pytest.mark.libraries
def test_the_last_line_has_the_exception_of_a_pytorch_program(launch):
    code = """
        import torch.distributed as dist
        dist.init_process_group("ucomm")
        if rank == 1:
            raise ValueError("boom")
        dist.barrier()
    """
    errors = launch(2, code).finish().err
    assert "[rank1]: Traceback" in errors
    assert "rank 1" in errors.splitlines()[-1] and "ValueError: boom" in errors.splitlines()[-1]
