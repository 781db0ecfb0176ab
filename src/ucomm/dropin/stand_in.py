"""A substitute for the package ``mpi4py`` where that is missing. Its one module is ``MPI``."""

import sys

__version__ = "4.1.2"  # whose API ucomm.MPI has
__all__ = ["MPI"]  # noqa: F822


class Rc:
    """``mpi4py.rc``: options that apply if set before ``MPI`` is imported. A call sets several."""

    initialize = True
    threads = True
    thread_level = "multiple"
    finalize = None
    fast_reduce = True
    recv_mprobe = True
    irecv_bufsz = 32768
    errors = "exception"

    def __init__(self, **options: object) -> None:
        self(**options)

    def __call__(self, **options: object) -> None:
        if unknown := [name for name in options if name not in vars(Rc)]:
            raise TypeError(f"mpi4py.rc has no option {unknown[0]!r}")
        vars(self).update(options)

    def __setattr__(self, name: str, value: object) -> None:
        self(**{name: value})

    def __repr__(self) -> str:
        return "<mpi4py.rc>"


rc = Rc()
sys.modules["mpi4py.rc"] = rc  # type: ignore[assignment]


def get_config() -> dict[str, str]:
    """Describe the MPI compilers and libraries in use, of which there are none."""
    return {}


def get_include() -> str:
    """Raise NotImplementedError, since C code cannot use ucomm's communicators."""
    raise NotImplementedError("ucomm has no MPI headers: C code cannot use its communicators")


def profile(name: str, *, path: object = None) -> None:
    """Raise NotImplementedError, since a profiler of MPI's C functions would see no calls."""
    raise NotImplementedError(f"the profiler {name!r} needs an MPI library, and ucomm uses none")
