"""Modules and kernels. Each check runs in a process that has not yet used CUDA."""

import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import nvrtc
from support import simulator
from support.kernel_arguments import reduce_arguments

from .tools import (
    OK,
    SIZE,
    allocate,
    cu,
    download,
    exit_code,
    new_stream,
    pinned,
    status,
    upload,
    use_device,
)

KERNELS = "copy_grid", "copy_runs", "reduce_sum_float32"
# Only the names matter to the simulator, and empty kernels compile at once.
SOURCE = "".join(f'extern "C" __global__ void {name}() {{}}' for name in KERNELS)
BLOCKS = 4

images = {}


def compile_images():
    return {name: compile_for(name) for name in ("sm_90", "sm_80", "compute_80")}


def compile_for(architecture):
    _, program = nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"names.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()])[0] == 0
    kind = "CUBIN" if architecture.startswith("sm") else "PTX"
    data = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
    assert getattr(nvrtc, f"nvrtcGet{kind}")(program, data)[0] == 0
    return data


def kernel(name):
    return cu.ModuleGetFunction(cu.ModuleLoadData(images["sm_90"]), name.encode())


def launch(function, arguments, stream=0, rows=1, threads=256):
    buffer = ctypes.create_string_buffer(arguments, 4096)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
    shape = BLOCKS, rows, 1, threads, 1, 1
    outcome = status.LaunchKernel(function, *shape, 0, stream, ctypes.addressof(pointers), 0)
    ctypes.memset(buffer, 0, 4096)
    return outcome


def reduction(target, count, *sources):
    return reduce_arguments(1, len(sources), 1, [BLOCKS], [count], [*sources, target])


def run(name, arguments):
    assert launch(kernel(name), arguments) == OK
    return status.StreamSynchronize(0)


def check_only_kernels_in_the_image_are_found():
    use_device()
    for architecture in "sm_90", "compute_80":
        module = cu.ModuleLoadData(images[architecture])
        assert status.ModuleGetFunction(module, b"copy_grid") == OK
        for name in b"reduce_max_float32", b"copy":
            assert status.ModuleGetFunction(module, name) == "NOT_FOUND"
    assert status.ModuleLoadData(images["sm_80"]) == "NO_BINARY_FOR_GPU"
    assert status.ModuleLoadData(b"not an image") == "INVALID_IMAGE"


def check_a_launch_is_deferred_and_runs_the_products_source():
    use_device()
    values, stream = np.arange(5001, dtype=np.float32), new_stream()
    source, target = upload(values.tobytes()), pinned(0, values.nbytes)
    assert (
        launch(kernel("reduce_sum_float32"), reduction(target, 5001, source, source), stream) == OK
    )
    assert ctypes.string_at(target, values.nbytes) == bytes(values.nbytes)
    cu.StreamSynchronize(stream)
    assert ctypes.string_at(target, values.nbytes) == (2 * values).tobytes()
    assert simulator.statistics().launches == 1


def check_grids_have_rows():
    use_device()
    source, target = upload(b"abcdef"), allocate(6)
    runs = struct.pack("PPqPPq", target, source + 4, 2, target + 2, source, 4)
    assert launch(kernel("copy_runs"), runs, rows=2) == OK
    assert download(target, 6) == b"efabcd"


def check_a_launch_needs_one_context_and_a_legal_shape():
    use_device(0)
    foreign_function, foreign_stream = kernel("copy_runs"), new_stream()
    use_device(1)
    function = kernel("copy_runs")
    assert (
        launch(foreign_function, b"") == launch(function, b"", foreign_stream) == "INVALID_HANDLE"
    )
    assert launch(function, b"", rows=0) == launch(function, b"", threads=1025) == "INVALID_VALUE"


def check_bad_accesses_of_kernels():
    def copy(target, source, nbytes):
        return run("copy_runs", struct.pack("PPq", target, source, nbytes))

    def gather(width, offset):
        grid = allocate(), allocate() + offset, 0, 64, 64, width, 1, 0
        return run("copy_grid", struct.pack("PPqqqiii", *grid))

    def from_freed():
        target, source = allocate(), allocate()
        cu.MemFree(source)
        return copy(target, source, 8)

    def from_other_device(has_access):
        owner, source = cu.CtxGetCurrent(), allocate()
        use_device(1)
        if has_access:
            cu.CtxEnablePeerAccess(owner, 0)
        return copy(allocate(), source, 8)

    def ends_with(action, expected):
        use_device()
        return action() == expected == status.MemAlloc(8)

    pageable = np.zeros(SIZE)
    cases = [
        (lambda: copy(allocate(99), allocate(99), 99), OK),
        (lambda: copy(allocate(99), allocate(), 100), "ILLEGAL_ADDRESS"),
        (lambda: copy(allocate(), pinned(0, 99), 100), "ILLEGAL_ADDRESS"),
        (lambda: copy(allocate(), allocate() - 1, 8), "ILLEGAL_ADDRESS"),
        (lambda: copy(allocate(), pageable.ctypes.data, 8), "ILLEGAL_ADDRESS"),
        (
            lambda: run("reduce_sum_float32", reduction(allocate(), 8, allocate(31))),
            "ILLEGAL_ADDRESS",
        ),
        (from_freed, "ILLEGAL_ADDRESS"),
        (lambda: from_other_device(False), "ILLEGAL_ADDRESS"),
        (lambda: from_other_device(True), OK),
        (lambda: gather(8, 8), OK),
        (lambda: gather(16, 8), "MISALIGNED_ADDRESS"),
        (lambda: gather(2, 1), "MISALIGNED_ADDRESS"),
    ]
    for index, case in enumerate(cases):
        assert exit_code(lambda case=case: ends_with(*case)) == 0, index


def check_other_threads_are_kept_out_during_a_launch():
    use_device()
    address, stream, (_, pipe) = allocate(1 << 22), new_stream(), os.pipe()
    assert launch(kernel("reduce_sum_float32"), reduction(address, 1 << 20, address), stream) == OK
    write = ctypes.CDLL(None).write
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(status.StreamSynchronize, stream)
        while not running.done():
            assert write(pipe, ctypes.c_void_p(address), 1) == -1
    assert running.result() == OK
