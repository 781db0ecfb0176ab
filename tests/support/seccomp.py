"""Has the kernel refuse cross-memory attach, as some container runtimes do."""

import ctypes
import errno
import os
import platform
import struct

READV = {"x86_64": 310, "aarch64": 270}[platform.machine()]  # process_vm_writev is the next


def deny_cross_memory(first=0, second=1):
    """Refuse two calls to all threads, given as 0 for ``process_vm_readv`` and 1 for its twin."""
    load_number, jump_if_equal, answer, refuse, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 1, 0, READV + first),
        (jump_if_equal, 0, 1, READV + second),
        (answer, 0, 0, refuse | errno.EPERM),
        (answer, 0, 0, allow),
    ]
    rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(rules))
    libc = ctypes.CDLL(None, use_errno=True)
    seccomp = ctypes.c_long({"x86_64": 317, "aarch64": 277}[platform.machine()])
    no_new_privileges, one, zero = map(ctypes.c_long, (38, 1, 0))
    assert libc.prctl(no_new_privileges, one, zero, zero, zero) == 0
    assert libc.syscall(seccomp, one, one, program) == 0  # a filter, for all threads
    assert libc.syscall(ctypes.c_long(READV + first), os.getpid(), *[zero] * 5) == -1
    assert ctypes.get_errno() == errno.EPERM
