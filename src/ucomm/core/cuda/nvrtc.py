"""Compiles the kernels of kernels.cu with NVRTC, each on its first use, and caches them."""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from ucomm.errors import ConfigError, TransportError

# Results must have the bits that the host's kernels give.
_EXACT_ARITHMETIC = ("--fmad=false", "--ftz=false", "--prec-div=true")
_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def image(kernel: str, capability: tuple[int, int]) -> bytes:
    """Return a kernel compiled for that compute capability, as input for ``cuModuleLoadData``."""
    source = f'#include "kernels.cu"\n{_definition_of(kernel)}\n'
    architecture = architecture_for(capability)
    identity = repr((source, _headers(), _options(architecture), _version())).encode()
    name = f"{kernel}-{architecture}-{hashlib.sha256(identity).hexdigest()[:32]}"
    compiled = _read_cached(name)
    if compiled is None:
        compiled = compile_source(source, architecture)
        _write_cached(name, compiled)
    return compiled


def architecture_for(capability: tuple[int, int]) -> str:
    """Return the architecture to compile for.

    That is the device's own if NVRTC knows it, and otherwise an older virtual one, whose PTX the
    driver can translate.
    """
    wanted = 10 * capability[0] + capability[1]
    known: list[int] = _call("nvrtcGetSupportedArchs")[0]
    if wanted in known:
        return f"sm_{wanted}"
    if wanted < min(known):
        major, minor = _version()
        raise ConfigError(
            f"NVRTC {major}.{minor} cannot compile for a GPU of compute capability "
            f"{capability[0]}.{capability[1]}; the oldest it knows is {min(known) / 10}"
        )
    return f"compute_{max(number for number in known if number < wanted)}"


def compile_source(source: str, architecture: str) -> bytes:
    """Compile CUDA source to a cubin for ``sm_*``, or to null-terminated PTX for ``compute_*``."""
    names, texts = zip(*_headers(), strict=True)
    (program,) = _call(
        "nvrtcCreateProgram", source.encode(), b"ucomm.cu", len(names), list(texts), list(names)
    )
    try:
        options = [option.encode() for option in _options(architecture)]
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except TransportError as error:
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise TransportError(f"{error}\n{log}") from None
        return _output(program, "CUBIN" if architecture.startswith("sm_") else "PTX")
    finally:
        _call("nvrtcDestroyProgram", program)


def _definition_of(kernel: str) -> str:
    """Return the macro call in kernels.cu that defines this kernel."""
    if kernel in ("copy_grid", "copy_runs", "copy_views"):
        return f"COPY_KERNEL({kernel})"
    if match := re.fullmatch(r"reduce_([a-z]+)_([a-z0-9]+)", kernel):
        return f"REDUCE_KERNEL({match[1]}, {match[2]})"
    raise ValueError(f"there is no kernel named {kernel!r}")


@functools.cache
def _headers() -> tuple[tuple[bytes, bytes], ...]:
    names = "kernels.h", "kernels.cu"
    return tuple((name.encode(), Path(__file__).with_name(name).read_bytes()) for name in names)


def _options(architecture: str) -> list[str]:
    options = [f"--gpu-architecture={architecture}", *_EXACT_ARITHMETIC]
    if _version() >= (12, 9):
        # From this version on NVRTC starts the driver to keep a cache, which would double ours.
        options.append("--no-cache")
    return options


@functools.cache
def load() -> Any:
    """Return NVRTC's bindings, or raise ConfigError to say what to install."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise ConfigError(
            "device arrays need NVRTC: pip install 'ucomm-ucx[cuda12]' or 'ucomm-ucx[cuda13]', "
            f"whichever suits the driver ({error})"
        ) from error
    return nvrtc


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(load(), name)(*arguments)
    if status != 0:
        raise TransportError(f"{name} failed: {status.name}")
    return list(results)


def _version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def _output(program: object, kind: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program)[0])
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _cache_folder() -> Path:
    """Return the folder of compiled kernels. Raises RuntimeError for a user without a home."""
    if chosen := os.environ.get("UCOMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ucomm"


def _read_cached(name: str) -> bytes | None:
    """Return a cached kernel; None if it is missing or damaged.

    Each file starts with a digest of the rest, because the driver may crash on a damaged image.
    """
    try:
        content = (_cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, compiled = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return compiled if hashlib.sha256(compiled).digest() == digest else None


def _write_cached(name: str, compiled: bytes) -> None:
    """Store a kernel atomically, as other ranks may be reading it. Errors are ignored."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = _cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(compiled).digest() + compiled)
            os.replace(draft, folder / name)
        except BaseException:
            os.unlink(draft)
            raise
