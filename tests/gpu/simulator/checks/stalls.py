"""Calls that block while a stream is busy. Each check runs in a process that has not used CUDA."""

import ctypes
from concurrent.futures import ThreadPoolExecutor, wait

from support import simulator

from .launches import images
from .tools import SIZE, Peer, allocate, as_handle, cu, export, new_stream, pinned, use_device


def blocks(call, release, is_expected):
    """Whether the call, made on another thread, is still going on when ``release`` is called."""
    with ThreadPoolExecutor(1, initializer=use_device) as thread:
        calling = thread.submit(call)
        wait([calling], timeout=0.03 if is_expected else 20)
        was_blocked = not calling.done()
        release()
        calling.result()
    return was_blocked


def check_which_calls_block_behind_a_kernel_or_a_wait_for_a_value():
    owner = Peer()
    use_device()
    handle, own = as_handle(owner(export, owner(allocate))), ctypes.create_string_buffer(SIZE)
    stream, flag, address = new_stream(), pinned(), allocate()
    spare, mappings, modules = [allocate(), allocate()], [], []
    ranges = iter(range(ctypes.addressof(own), ctypes.addressof(own) + SIZE, 64))
    cases = [  # the call, and whether a kernel and a wait stop it
        (lambda: cu.IpcGetMemHandle(address), False, False),
        (lambda: cu.MemAllocAsync(8, new_stream()), False, False),
        (lambda: mappings.append(cu.IpcOpenMemHandle(handle, 1)), False, True),
        (lambda: cu.IpcCloseMemHandle(mappings.pop()), False, True),
        (allocate, False, True),
        (pinned, False, True),
        (lambda: cu.MemHostRegister(next(ranges), 8, 0), False, True),
        (lambda: cu.MemFree(spare.pop()), True, True),
        (lambda: modules.append(cu.ModuleLoadData(images["sm_90"])), True, True),
        (lambda: cu.ModuleGetFunction(modules.pop(), b"copy_grid"), True, True),
    ]
    for turn, (call, behind_kernel, behind_wait) in enumerate(cases, 1):
        assert blocks(call, simulator.Hold(stream).release, behind_kernel) == behind_kernel, turn
        cu.StreamWaitValue32(stream, flag, turn, 0)
        raised = blocks(call, lambda turn=turn: ctypes.memset(flag, turn, 1), behind_wait)
        assert raised == behind_wait, turn
