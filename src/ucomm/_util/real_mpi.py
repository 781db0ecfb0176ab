"""How a real MPI library is recognized, and which programs the user allows to run with one.

The hooks in ``dropin/site/`` run this file by its path, in Pythons that may lack ucomm.
"""

from collections.abc import Mapping

ALLOWED = "UCOMM_ALLOW_MPI_IN"
LIBRARY = rb"libmpi(?:ch|fort)?[._][^\s/]*"
"""A pattern for the library's file name."""


def allowed_names(environment: Mapping[str, str]) -> set[str]:
    """The packages and programs that may run as a job of one on each rank."""
    return {name.strip() for name in environment.get(ALLOWED, "").split(",")} - {""}
