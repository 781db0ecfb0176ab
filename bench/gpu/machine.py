"""What this machine and interpreter offer. As a program, it prints that as a line of JSON."""

import ctypes
import importlib
import json
import platform


def is_simulated() -> bool:
    """Whether the CUDA driver is the tests' simulated one."""
    return hasattr(ctypes.CDLL("libcuda.so.1"), "simulator_statistics")


def _gpu_names() -> list[str]:
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.core.cuda import driver

    driver.load()  # its error says what is missing
    handles = [driver.call("cuDeviceGet", n) for n in range(driver.call("cuDeviceGetCount"))]
    names = [driver.call("cuDeviceGetName", 256, handle) for handle in handles]
    return [name.partition(b"\0")[0].decode() for name in names]


def _nccl_version() -> int:
    """Of the copy that ucomm would use; 0 without one."""
    from ucomm.core.cuda.nccl import nccl

    return nccl.version() if nccl.load() else 0


def _why_unusable(library: str) -> str:
    try:
        module = importlib.import_module("numba.cuda" if library == "numba" else library)
        match library:
            case "cupy":
                usable = module.cuda.runtime.getDeviceCount()
            case "torch":
                usable = module.cuda.is_available()
            case "jax":
                usable = module.local_devices(backend="cuda")
            case _:
                usable = module.is_available()
    except Exception as error:  # each library has errors of its own for a missing part
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return "" if usable else "it finds no GPU"


def main() -> None:
    facts = {"python": platform.python_version(), "gpus": _gpu_names(), "simulated": is_simulated()}
    reasons = {library: _why_unusable(library) for library in ("cupy", "torch", "jax", "numba")}
    facts["nccl"] = _nccl_version()
    print(json.dumps(facts | {"unusable": {name: why for name, why in reasons.items() if why}}))


if __name__ == "__main__":
    main()
