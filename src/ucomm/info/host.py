"""``ucomm info``: what a rank would find on this host."""

import os
import platform
import sys
import textwrap
from importlib import metadata

from ucomm._util.format import aligned
from ucomm._util.version import VERSION
from ucomm.bootstrap.launcher import cpu_binding
from ucomm.errors import Error
from ucomm.info import limits, ucx

_PACKAGES = "numpy", "cloudpickle", "torch", "jax", "distributed", "cuda-bindings"
_SECRETS = "TOKEN", "KEY"
_WIDTH = 100


def report() -> tuple[str, int]:
    """Return the text, and an exit status that is 1 if no job could start."""
    library, problems = None, []
    try:
        library = ucx.describe()
    except Error as error:
        problems.append(limits.Limit("No job can start.", f"{error}."))
    cuda_problem = _cuda_problem() if library else "it needs UCX"
    problems += limits.find(library, cuda_problem)
    transports = sorted(library.transports.items()) if library else []
    sections = {
        "Versions": _rows(_versions()),
        "UCX": _rows(_library(library)),
        "Transports": _rows([(name, ", ".join(devices)) for name, devices in transports]),
        "CUDA": _rows(_cuda(library, cuda_problem)),
        "Settings": _rows(_settings()),
        "Limits that will hurt": "".join(map(_limit, problems)) or _rows([]),
    }
    return "\n".join(f"{title}\n{text}" for title, text in sections.items()), int(library is None)


def _rows(rows: list[tuple[str, str]]) -> str:
    return "".join(f"  {line}\n" for line in aligned(rows, left=2) or ["none"])


def _limit(limit: limits.Limit) -> str:
    return "".join(
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=indent,
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        + "\n"
        for indent, text in (("  - ", limit.problem), ("    Remedy: ", limit.remedy))
    )


def _versions() -> list[tuple[str, str]]:
    rows = [
        ("ucomm", f"{VERSION}, in {os.path.dirname(os.path.dirname(__file__))}"),
        ("Python", f"{platform.python_version()}, {sys.executable}"),
    ]
    for name in _PACKAGES:
        rows += [(name, found.version) for found in metadata.distributions(name=name)][:1]
    usable = cpu_binding.allowed_cores()
    cpus = f"{sum(map(len, usable))} usable CPUs on {len(usable)} cores"
    return [*rows, ("Host", f"Linux {platform.release()}, {platform.machine()}, {cpus}")]


def _library(library: ucx.Ucx | None) -> list[tuple[str, str]]:
    if library is None:
        return []
    origin = "the process, which had loaded it already"
    prefix = os.environ.get("UCOMM_UCX_DIR")
    if prefix and library.path.startswith(os.path.realpath(prefix)):
        origin = "UCOMM_UCX_DIR"
    elif "/libucx/" in library.path:
        origin = "the libucx wheel"
    return [("Version", library.version), ("Library", library.path), ("From", origin)]


def _cuda_problem() -> str | None:
    try:
        from ucomm.core.cuda import driver

        driver.load()
    except Error as error:
        return str(error)
    return None


def _cuda(library: ucx.Ucx | None, problem: str | None) -> list[tuple[str, str]]:
    rows = [("Device arrays", "yes" if problem is None else f"no: {problem}")]
    if library is not None:
        rows.append(("In UCX", "built in" if library.has_module("cuda") else "not built in"))
    if problem is None:
        from ucomm.core.cuda.driver import call

        version = call("cuDriverGetVersion")
        rows.append(("Driver", f"for CUDA {version // 1000}.{version % 1000 // 10}"))
        for number in range(call("cuDeviceGetCount")):
            name = call("cuDeviceGetName", 256, call("cuDeviceGet", number))
            rows.append((f"GPU {number}", name.partition(b"\0")[0].decode().strip()))
    return rows


def _settings() -> list[tuple[str, str]]:
    """List the variables that are set, hiding secrets, since people paste this into reports."""
    return [
        (name, "(hidden)" if name.endswith(_SECRETS) else ascii(value)[1:-1])
        for name, value in sorted(os.environ.items())
        if name.startswith(("UCOMM_", "UCX_")) or name == "CUDA_VISIBLE_DEVICES"
    ]
