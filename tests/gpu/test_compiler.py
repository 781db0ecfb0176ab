"""NVRTC really compiles the kernels. No driver is needed."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ucomm.core.cuda import nvrtc as compiler
from ucomm.core.datatype.reduction import DTYPE_NAMES, OP_NAMES, reduce_buffers
from ucomm.errors import ConfigError, TransportError

pytestmark = pytest.mark.gpu

ELF = b"\x7fELF"
KERNEL = "reduce_sum_float32"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UCOMM_CACHE_DIR", str(tmp_path / "cache"))
    compiler.image.cache_clear()
    yield tmp_path / "cache"
    compiler.image.cache_clear()


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_source = [], compiler.compile_source

    def counting(source, architecture):
        seen.append(architecture)
        return compile_source(source, architecture)

    monkeypatch.setattr(compiler, "compile_source", counting)
    return seen


def image_as_in_a_new_process(kernel=KERNEL, capability=(9, 0)):
    compiler.image.cache_clear()
    return compiler.image(kernel, capability)


def kernels_in(cubin):
    return {name.decode() for name in re.findall(rb"\0\.text\.(\w+)", cubin)}


def host_suits(op, dtype):
    try:
        reduce_buffers(op, dtype, bytearray(32), [bytes(32)])
    except TypeError:
        return False
    return True


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90():
    expected = {"copy_grid", "copy_runs", "copy_views"} | {
        f"reduce_{op}_{dtype}"
        for op in OP_NAMES
        for dtype in DTYPE_NAMES
        if "longdouble" not in dtype and host_suits(op, dtype)
    }
    source = '#define UCOMM_ALL_KERNELS\n#include "kernels.cu"\n'
    with ThreadPoolExecutor() as pool:
        for cubin in pool.map(compiler.compile_source, [source] * 2, ["sm_80", "sm_90"]):
            assert cubin.startswith(ELF)
            assert kernels_in(cubin) == expected


@pytest.mark.parametrize(
    "kernel", ["copy_grid", "copy_runs", "reduce_lor_bool", "reduce_mean_float16"]
)
def test_an_image_holds_one_kernel(kernel):
    assert kernels_in(compiler.image(kernel, (8, 0))) == {kernel}


@pytest.mark.parametrize(
    "kernel", ["copy_grid", "copy_runs", "copy_views", KERNEL, "reduce_prod_complex64"]
)
def test_an_unknown_device_gets_ptx_that_moves_vectors_and_keeps_arithmetic_exact(kernel):
    ptx = compiler.image(kernel, (99, 0))
    assert ptx.endswith(b"\0")
    assert re.findall(rb"\.entry (\w+)", ptx) == [kernel.encode()]
    assert re.search(rb"ld\.global\.v(4\..32|2\..64)", ptx)
    assert re.search(rb"st\.global\.v(4\..32|2\..64)", ptx)
    assert re.findall(rb"\.local|fma\.|\.ftz", ptx) == []


def test_the_choice_of_architecture():
    assert compiler.architecture_for((8, 6)) == "sm_86"
    assert compiler.architecture_for((9, 5)) == "compute_90"
    with pytest.raises(ConfigError, match=r"compute capability 3\.0; the oldest"):
        compiler.architecture_for((3, 0))


def test_images_are_cached_in_memory_and_on_disk(cache, compilations):
    first = compiler.image(KERNEL, (9, 0))
    assert compiler.image(KERNEL, (9, 0)) is first
    assert image_as_in_a_new_process() == first
    assert image_as_in_a_new_process(capability=(8, 0)) != first
    assert compilations == ["sm_90", "sm_80"]
    assert len(list(cache.iterdir())) == 2


def test_another_source_option_or_version_compiles_again(monkeypatch, compilations):
    image_as_in_a_new_process()
    headers = tuple((name, text + b"\n") for name, text in compiler._headers())
    major, minor = compiler._version()
    for name, value in [
        ("_headers", lambda: headers),
        ("_EXACT_ARITHMETIC", ("--fmad=false",)),
        ("_version", lambda: (major, minor + 0.5)),
    ]:
        monkeypatch.setattr(compiler, name, value)
        image_as_in_a_new_process()
    assert len(compilations) == 4


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_damaged_file_is_replaced(cache, compilations, kept):
    first = compiler.image(KERNEL, (9, 0))
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert image_as_in_a_new_process() == image_as_in_a_new_process() == first
    assert len(compilations) == 2


def test_an_unwritable_cache_is_passed_over(cache):
    cache.write_text("a file in the folder's place")
    assert compiler.image(KERNEL, (9, 0)).startswith(ELF)


def test_a_failed_write_leaves_no_draft(cache):
    compiler.image(KERNEL, (9, 0))
    (file,) = cache.iterdir()
    file.unlink()
    file.mkdir()
    assert image_as_in_a_new_process().startswith(ELF)
    assert list(cache.iterdir()) == [file]


def test_the_default_folders(tmp_path, monkeypatch):
    monkeypatch.delenv("UCOMM_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg, folder in [(str(tmp_path / "xdg"), "xdg/ucomm"), ("", ".cache/ucomm")]:
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        image_as_in_a_new_process()
        assert len(list((tmp_path / folder).iterdir())) == 1


def test_errors_name_the_call_and_carry_the_log():
    with pytest.raises(TransportError, match=r"(?s)nvrtcCompileProgram.*COMPILATION.*no_such_name"):
        compiler.compile_source("int x = no_such_name;", "sm_80")
    with pytest.raises(TransportError, match="reduce_mean_int8"):
        compiler.image("reduce_mean_int8", (8, 0))
    with pytest.raises(ValueError, match="no kernel named 'sum'"):
        compiler.image("sum", (8, 0))


def test_without_nvrtc_the_error_says_what_to_install():
    code = """if True:
        import sys
        from ucomm.core.cuda import nvrtc as compiler
        assert "cuda.bindings" not in sys.modules
        sys.modules["cuda.bindings.nvrtc"] = None
        compiler.image("copy_runs", (8, 0))
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert re.search(r"ConfigError: .*\[cuda12\].*\[cuda13\]", run.stderr)
