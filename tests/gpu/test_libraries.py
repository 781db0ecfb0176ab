"""The calls into the array libraries: real ones on hardware, else stand-ins and the real Numba."""

import contextlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.device_process import DeviceProcess
from support.devices import LIBRARIES, DLPack, Interface, driver, get, put, use_device, values

from ucomm.core.arrays import device_arrays
from ucomm.core.arrays import host_arrays as arrays
from ucomm.errors import ConfigError

pytestmark = pytest.mark.gpu

NAMES = ["cupy", "torch", "jax", "numba"]
VALID = {"version": 3, "shape": (2, 3), "typestr": "<f4", "data": (4096, False)}


@pytest.fixture(scope="module")
def run():
    with contextlib.closing(DeviceProcess()) as process:
        yield process.run


def no_stream():
    raise AssertionError("only DLPack needs the consumer's stream")


def export_interface(writable=False, **changes):
    interface = {key: value for key, value in (VALID | changes).items() if value is not ...}
    exporter = types.SimpleNamespace(__cuda_array_interface__=interface)
    return device_arrays.export(exporter, device_arrays.library_of(exporter), no_stream, writable)


def test_an_interface_is_read():
    assert export_interface()[:7] == (4096, (2, 3), None, np.float32, False, False, ())
    assert export_interface(strides=[4, np.int64(-8)], descr=[("", "<f4")]).strides == (4, -8)
    assert export_interface(stream=77, mask=None).streams == (77,)
    assert export_interface(version=2).streams == (1,)
    assert export_interface(version=0, shape=(0, 3), data=(None, False)).pointer == 0
    assert export_interface(data=(4096, True)).read_only
    with pytest.raises(ValueError, match="read-only"):
        export_interface(writable=True, data=(4096, True))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        *[({key: ...}, BufferError, f"no '{key}'") for key in VALID],
        ({"version": 4}, BufferError, "version 4"),
        ({"version": "3"}, TypeError, "version"),
        ({"shape": 6}, TypeError, "tuple for its shape"),
        ({"shape": (2.0, 3)}, TypeError, "2.0 in its shape"),
        ({"shape": (2, -3)}, BufferError, "negative dimension"),
        ({"shape": (2**63,)}, BufferError, "out of range"),
        ({"strides": (4,)}, BufferError, "1 strides for 2 dimensions"),
        ({"mask": object()}, BufferError, "mask"),
        ({"stream": 0}, BufferError, "stream 0"),
        ({"stream": "default"}, TypeError, "stream"),
        ({"data": 4096}, TypeError, "pointer, read_only"),
        ({"data": (0, False)}, BufferError, "null pointer"),
        ({"data": (0, False), "shape": ()}, BufferError, "null pointer"),
        ({"data": (-1, False)}, BufferError, "negative pointer"),
        ({"typestr": "nonsense"}, TypeError, "invalid typestr"),
        ({"typestr": None}, TypeError, "invalid typestr"),
        ({"typestr": "|O"}, TypeError, "object dtype"),
        ({"typestr": ">f4"}, TypeError, "byte order"),
        ({"typestr": "<V2"}, TypeError, "no type of number"),
        ({"typestr": "|V8", "descr": [("x", "<f4"), ("y", "<f4")]}, TypeError, "structured"),
    ],
)
def test_a_bad_interface_is_refused(changes, error, cause):
    with pytest.raises(error, match=cause):
        export_interface(**changes)


def test_dlpack_is_asked_for_a_version_first():
    for method, capsule in [
        (lambda stream, max_version: (stream, max_version), (77, (1, 0))),
        (lambda stream: stream, 77),
    ]:
        exporter = types.SimpleNamespace(__dlpack__=method)
        exported = device_arrays.export(exporter, "cupy", lambda: 77, False)
        assert (exported.capsule, exported.streams, exported.owner) == (capsule, (77,), exporter)
    with pytest.raises(TypeError, match="has neither"):
        device_arrays.export(object(), "cupy", lambda: 77, False)


@pytest.mark.parametrize("library", NAMES)
def test_a_missing_library_is_named(monkeypatch, library):
    for module in (library, "numba.cuda"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=f"of {library}: pip install"):
        device_arrays.allocate(library, (1,), np.dtype("f4"), False, 0, None, no_stream)


def pointer_of(exported):
    import ctypes

    if exported.capsule is None:
        return exported.pointer
    signature = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(exported.capsule, b"dltensor")[0]


def allocations_can_be_written(library):
    from cuda.bindings.driver import CUpointer_attribute as Attribute

    use_device(0)
    for device in range(min(driver("cuDeviceGetCount"), 2)):
        use_device(device)
        ours = int(driver("cuStreamCreate", 1))
        for shape, dtype in [((4, 3), "f4"), ((), "i4"), ((0, 3), "?"), ((5,), ml_dtypes.bfloat16)]:
            wanted = np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)
            bfloat16 = dtype is ml_dtypes.bfloat16
            dtype = np.dtype(np.uint16 if bfloat16 else dtype)
            array, exported = device_arrays.allocate(
                library, shape, dtype, bfloat16, device, None, lambda ours=ours: ours
            )
            assert device_arrays.library_of(array) == library
            assert arrays.is_on_device(array) and device_arrays.can_be_sliced(array)
            if exported.capsule is None:
                assert exported[1:6] == (shape, None, dtype, bfloat16, False)
            if wanted.size:
                pointer = pointer_of(exported)
                ordinal = Attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
                assert driver("cuPointerGetAttribute", ordinal, pointer) == device
                for stream in exported.streams:
                    driver("cuStreamSynchronize", stream)
                driver("cuMemcpyHtoDAsync", pointer, wanted.ctypes.data, wanted.nbytes, ours)
                driver("cuStreamSynchronize", ours)
            for rows in (0, 2, shape[0]) if wanted.size and shape else ():
                assert np.array_equal(get(array[:rows]), wanted[:rows])
            host = get(array)
            assert host.dtype == wanted.dtype and np.array_equal(host, wanted)
    use_device(0)
    with pytest.raises(MemoryError):
        device_arrays.allocate(
            library, (1 << 20, 1 << 20), np.dtype("f4"), False, 0, None, lambda: 1
        )


@pytest.mark.lengthy
@pytest.mark.parametrize("library", LIBRARIES)
def test_an_allocation_is_the_librarys_own_and_can_be_written(run, library):
    run(allocations_can_be_written, library)


def streams_follow_the_caller():
    import cupy
    import torch

    def allocate(library, streams):
        return device_arrays.allocate(library, (3,), np.dtype("f4"), False, 0, streams, no_stream)

    use_device(0)
    cupy_stream, torch_stream = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    handles = {"cupy": cupy_stream.ptr, "torch": torch_stream.cuda_stream}
    made = {library: allocate(library, None)[0] for library in handles}
    with cupy_stream, torch.cuda.stream(torch_stream):
        snapshot = device_arrays.current_streams(0)
        for library, handle in handles.items():
            assert device_arrays.export(made[library], library, no_stream, True).streams == (
                handle,
            )
            assert allocate(library, None)[1].streams == (handle,)
    with ThreadPoolExecutor(1) as other_thread:
        for library, handle in handles.items():
            assert other_thread.submit(allocate, library, snapshot).result()[1].streams == (handle,)
            assert other_thread.submit(allocate, library, None).result()[1].streams == (1,)
    used = cupy.cuda.Stream().use()
    allocate("cupy", snapshot)
    assert cupy.cuda.get_current_stream().ptr == used.ptr
    cupy.cuda.Stream.null.use()


def test_streams_follow_the_caller_to_another_thread(run):
    run(streams_follow_the_caller)


def naming(answer):
    return type("Foreign", (), {"__cuda_stream__": answer})()


def test_a_stream_is_read_by_either_form_of_the_protocol():
    for handle, expected in (0, 1), (1, 1), (2, 2), (np.uint64(77), 77):
        assert device_arrays.stream_handle(naming((0, handle))) == expected
        assert device_arrays.stream_handle(naming(lambda _, handle=handle: (0, handle))) == expected


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        *[(bad, "must be a CuPy, PyTorch or Numba stream") for bad in (77, "default", None)],
        (type(naming((0, 77))), "got type"),
        *[(naming(bad), "must give .version, handle.") for bad in (77, (77,), (0, 7.0), None)],
        (naming((1, 77)), "has version 1"),
        (naming((0, -1)), "no stream's handle"),
    ],
)
def test_what_is_no_stream_is_refused(stream, cause):
    with pytest.raises(TypeError, match=cause):
        device_arrays.stream_handle(stream)


def streams_have_handles():
    import cupy
    import torch
    from numba import cuda

    use_device(0)
    ours, theirs, numbas = cupy.cuda.Stream(), torch.cuda.Stream(), cuda.stream()
    streams = [ours, theirs, numbas, cupy.cuda.Stream.ptds, cuda.per_thread_default_stream()]
    expected = [ours.ptr, theirs.cuda_stream, int(numbas), 2, 2]
    assert list(map(device_arrays.stream_handle, streams)) == expected
    for default in cupy.cuda.Stream.null, torch.cuda.default_stream(), cuda.default_stream():
        assert device_arrays.stream_handle(default) == 1


@pytest.mark.numba
def test_each_librarys_streams_have_handles(run):
    run(streams_have_handles)


def a_given_stream_replaces_the_current_one(library):
    import warnings

    import cupy

    def allocate(streams):
        return device_arrays.allocate(library, (777,), np.dtype("f4"), False, 0, streams, no_stream)

    use_device(0)
    put(values(3), library)
    ours = int(driver("cuStreamCreate", 1))
    for handle in ours, 1, 2:
        with warnings.catch_warnings(action="error"):
            array, exported = allocate(device_arrays.streams_for(handle))
        assert exported.streams == (handle,)
        assert device_arrays.export(array, library, no_stream, False, ours).streams == (ours,)
    assert cupy.cuda.get_current_stream().ptr == 0
    per_thread = device_arrays.streams_for(2)
    with ThreadPoolExecutor(1, initializer=use_device, initargs=[0]) as other_thread:
        assert other_thread.submit(allocate, per_thread).result()[1].streams == (1,)
    if library in ("cupy", "torch"):  # whose pools keep freed memory for its stream
        freed = allocate(device_arrays.streams_for(ours))[1].pointer
        assert allocate(None)[1].pointer != freed
        assert allocate(device_arrays.streams_for(ours))[1].pointer == freed
    for foreign in Interface, DLPack:
        exporter = foreign(put(values(3), "cupy"))
        assert device_arrays.export(exporter, "cupy", no_stream, True, ours).streams == (ours,)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_given_stream_replaces_the_current_one(run, library):
    run(a_given_stream_replaces_the_current_one, library)


def cupy_arrays_are_described_as_by_their_interface():
    use_device(0)
    for dtype in *"?bHlefD", ml_dtypes.bfloat16, ml_dtypes.bfloat16:
        whole = put(values((4, 6), dtype=dtype), "cupy")
        for view in whole, whole.T, whole[::-1, 1::2], whole[1, 2, ...], whole[2:2], whole[:1]:
            exporter = Interface(view)
            exporter.dtype = view.dtype
            direct, general = (
                device_arrays.export(x, "cupy", no_stream, True) for x in (view, exporter)
            )
            assert direct[:8] == general[:8] and direct.owner is view


def test_cupy_arrays_are_described_as_by_their_interface(run):
    run(cupy_arrays_are_described_as_by_their_interface)


def usual_arrays_take_the_short_way():
    from unittest import mock

    import cupy
    import torch

    def refuse(*_):
        raise AssertionError("this is slow")

    use_device(0)
    stream = torch.cuda.Stream()
    torch._C = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda _: stream.cuda_stream)
    made = {library: put(values(3), library) for library in ("cupy", "torch")}
    assert list(map(device_arrays.library_of, made.values())) == list(made)
    with (
        mock.patch.object(cupy.ndarray, "__cuda_array_interface__", property(refuse)),
        mock.patch.object(cupy.cuda.Stream, "use", refuse),
        mock.patch.object(torch.Tensor, "detach", refuse),
        mock.patch.object(torch.cuda, "stream", refuse),
        mock.patch.object(arrays, "form_of", refuse),
    ):
        for (library, x), handle in zip(made.items(), [1, stream.cuda_stream], strict=True):
            assert arrays.is_on_device(x)
            assert device_arrays.export(x, library, no_stream, True).streams == (handle,)
            snapshot = device_arrays.current_streams(0)
            new = device_arrays.allocate(
                library, (3,), np.dtype("f4"), False, 0, snapshot, no_stream
            )
            assert new[1].streams == (handle,)


@pytest.mark.simulator
def test_usual_arrays_take_the_short_way():
    with contextlib.closing(DeviceProcess()) as process:
        process.run(usual_arrays_take_the_short_way)


def cupys_allocators_behave_as_the_tests_assume():
    import cupy
    from cuda.bindings import driver as bindings

    def can_be_exported(array):
        return bindings.cuIpcGetMemHandle(array.data.ptr)[0] == 0

    use_device(0)
    pool, mebibyte = cupy.get_default_memory_pool(), 1 << 20
    start = cupy.empty(64 * mebibyte, "u1").data.ptr
    parts = [cupy.empty(mebibyte, "u1") for _ in range(2)]
    assert [part.data.ptr for part in parts] == [start, start + mebibyte]
    pool.free_all_blocks()
    assert (pool.total_bytes(), pool.used_bytes()) == (64 * mebibyte, 2 * mebibyte)
    parts.clear()
    free = cupy.cuda.Device().mem_info[0]
    pool.free_all_blocks()
    assert pool.total_bytes() == 0 and cupy.cuda.Device().mem_info[0] >= free + 64 * mebibyte

    assert can_be_exported(put(values(100), "cupy"))
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        x = put(values(100), "cupy")
    assert not can_be_exported(x) and np.array_equal(get(x), values(100))


def test_cupys_allocators_behave_as_the_tests_assume():
    with contextlib.closing(DeviceProcess()) as process:
        process.run(cupys_allocators_behave_as_the_tests_assume)


def views_are_described():
    import cupy
    import torch
    from numba import cuda

    use_device(0)
    host = np.arange(24, dtype=np.float32).reshape(4, 6)
    tensor = torch.from_numpy(host).to("cuda")
    for whole in (cupy.asarray(host), tensor.requires_grad_(), cuda.to_device(host)):
        library = device_arrays.library_of(whole)
        start = device_arrays.export(whole, library, no_stream, True).pointer
        exported = device_arrays.export(whole[1:, ::2], library, no_stream, True)
        assert exported[:7] == (start + 24, (3, 3), (24, 8), np.float32, False, False, (1,))
    assert arrays.is_on_device(torch.nn.Parameter(tensor))
    assert not any(map(arrays.is_on_device, [torch.from_numpy(host), host, None, tensor.shape]))
    with pytest.raises(BufferError, match="on cpu"):
        device_arrays.export(torch.from_numpy(host), "torch", no_stream, False)

    lazy = torch.from_numpy(np.array([1 + 2j])).to("cuda").conj()
    resolved, seen = device_arrays.export(lazy, "torch", no_stream, False), np.zeros(1, complex)
    del lazy
    lazy = torch.from_numpy(np.array([3 + 4j])).to("cuda").conj()  # in any memory that is free
    driver("cuMemcpyDtoH", seen.ctypes.data, resolved.pointer, seen.nbytes)
    assert seen == 1 - 2j
    with pytest.raises(ValueError, match="lazily conjugated"):
        device_arrays.export(lazy, "torch", no_stream, True)

    array, stream = cuda.to_device(host), cuda.stream()
    bound = device_arrays.export(array.bind(stream), "numba", no_stream, True)
    assert set(bound.streams) == {1, int(stream)}
    default = array.bind(cuda.default_stream())
    assert device_arrays.export(default, "numba", no_stream, True).streams == (1,)
    broadcast = type(array)((5, 6), (0, 4), host.dtype, gpu_data=array.gpu_data)
    assert device_arrays.export(broadcast, "numba", no_stream, False).strides == (0, 4)


@pytest.mark.numba
def test_views_and_special_arrays_are_described(run):
    run(views_are_described)


def jax_is_immutable_and_never_truncates():
    import jax

    use_device(0)
    ours, host, seen = int(driver("cuStreamCreate", 1)), np.arange(6, dtype="f4"), np.zeros(6, "f4")
    array = jax.device_put(host)
    exported = device_arrays.export(array, "jax", lambda: ours, False)
    assert exported.read_only and exported.streams == (ours,)
    driver("cuMemcpyDtoHAsync", seen.ctypes.data, pointer_of(exported), seen.nbytes, ours)
    driver("cuStreamSynchronize", ours)
    assert np.array_equal(seen, host)
    with pytest.raises(ValueError, match="read-only JAX array"):
        device_arrays.export(array, "jax", no_stream, True)
    with pytest.raises(TypeError, match="float64 down to float32"):
        device_arrays.allocate("jax", (1,), np.dtype("f8"), False, 0, None, no_stream)


@pytest.mark.jax
def test_jax_is_immutable_and_never_truncates(run):
    run(jax_is_immutable_and_never_truncates)


def a_snapshot_starts_nothing():
    assert device_arrays.current_streams(0) == {}
    assert not set(NAMES) & set(sys.modules)
    import torch

    assert device_arrays.current_streams(0) == {}
    assert not torch.cuda.is_initialized()


def test_a_snapshot_imports_and_starts_nothing():
    with contextlib.closing(DeviceProcess()) as process:
        process.run(a_snapshot_starts_nothing)
