"""The list of all ``UCOMM_`` environment variables, and the warning about misspelled ones."""

import os

from ucomm._util import env_vars

_PREFIX = "UCOMM_"


def _named(words: str) -> frozenset[str]:
    return frozenset(_PREFIX + word for word in words.split())


SETTINGS = _named(
    "AIO_HOST AIO_TOKEN ALGORITHMS ALLOW_MPI_IN APPNUM CACHE_DIR CACHES FAILURE_TIMEOUT HOST "
    "INTERFACE JOBS_DIR JOIN_TIMEOUT MPI_TYPE_CHECK NAMES_DIR NVTX PYTHON RANK REACHABLE_AT SIZE "
    "SLOW_WAIT SSH STATS STORE TOKEN TRACE TRACE_LIMIT UCX_DIR"
)
"""Those in the table of docs/configuration.md."""

INTERNAL = _named(
    "COLLECTED LAUNCHER_STORE MPIEXEC_PYTHON OWNER PARENT ROTATED_GPUS STORE_KEY WARNED"
)
"""Those that ucomm's processes set for each other."""

TEST_ONLY = _named("SIMULATOR_NVLINKS TEST_HARDWARE")


def is_profiling_requested() -> bool:
    """Whether the environment asks for statistics, a trace or NVTX ranges."""
    switches = (os.environ.get(name, "").strip() for name in (env_vars.STATS, env_vars.NVTX))
    return bool(os.environ.get(env_vars.TRACE)) or any(each not in ("", "0") for each in switches)


def warn_of_unknown() -> None:
    """Warn about each unknown ``UCOMM_`` variable, and suggest the nearest known one.

    The names are recorded in the environment, so that child processes do not repeat the warning.
    """
    warned = set(os.environ.get(env_vars.WARNED, "").split())
    names = {name for name in os.environ if name.upper().startswith(_PREFIX)}
    unknown = {
        name for name in names - SETTINGS - INTERNAL - TEST_ONLY if ascii(name) not in warned
    }
    if not unknown:
        return
    from difflib import get_close_matches

    from ucomm._util.format import warn

    words = sorted(name.removeprefix(_PREFIX) for name in SETTINGS)
    for name in sorted(unknown):
        nearest = get_close_matches(name[len(_PREFIX) :].upper(), words, 1, cutoff=0)[0]
        shown = name if name.isidentifier() else ascii(name)
        warn(f"{shown} is not a setting, and is ignored; the nearest is {_PREFIX}{nearest}")
    os.environ[env_vars.WARNED] = " ".join(sorted(warned | set(map(ascii, unknown))))
