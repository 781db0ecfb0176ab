"""Stands in for mpi4py's C API, which ucomm lacks."""


class NoCFunctions(dict[str, object]):
    """An empty ``__pyx_capi__``, which tells C extensions of mpi4py why they cannot load."""

    def __missing__(self, name: str) -> object:
        raise ImportError(
            f"ucomm.MPI has no {name}: C code cannot use ucomm's communicators, so this program "
            "needs a real MPI library"
        )
