"""Keeps, in a job's store, the evidence that its ranks run as separate copies of a program.

Whoever sees a job of one below a rank leaves a note for that rank. Such jobs are fine where the
ranks have also met, so only the launcher draws the conclusion (``launcher/copy_watch.py``).
"""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from ucomm._util import env_vars, processes, real_mpi
from ucomm._util.format import name_ranks, parse_natural
from ucomm._util.interpreter import program_name
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.wireup.wrappers import may_run_as_copies, owner_pid
from ucomm.errors import Error

_NOTE, _MET, _WARNED = "ucomm/copies/note/", "ucomm/copies/met", "ucomm/copies/warned"
_SECONDS = 5.0  # for the store to answer


def connect(address: str, token: str) -> Store:
    """Connect to a job's store. Like all that use it here, this may raise `Error`."""
    return Store(address, token, timeout=_SECONDS)


def note(store: Store, rank: int, program: str, reason: str) -> None:
    """Record why a program at or below a rank is a job of one. A rank's first note stays."""
    text = (
        f"{program} runs as a job of one on each: {reason}. "
        f"If that is wanted, set {real_mpi.ALLOWED}={program}"
    )
    store.compare_and_set(f"{_NOTE}{rank}", None, os.fsencode(text), timeout=_SECONDS)


def is_settled(store: Store) -> bool:
    """Whether the ranks have met, by any route, or the user has been warned."""
    has_joined = b"job_map" in (store._peek(env_vars.FIRST_OUTCOME_KEY, _SECONDS) or b"")
    return has_joined or any(store._peek(key, _SECONDS) for key in (_MET, _WARNED))


def take_warning(store: Store, size: int) -> str:
    """The warning for a job of which several ranks have notes, if it is due; else empty."""
    if is_settled(store):
        return ""
    texts = store._peek_range(_NOTE, range(size), _SECONDS)
    notes = {rank: text for rank, text in enumerate(texts) if text}
    if len(notes) < 2 or not is_first_to_warn(store):
        return ""
    return f"{name_ranks(notes)} have not joined the job, and {os.fsdecode(notes[min(notes)])}"


def is_first_to_warn(store: Store) -> bool:
    """Claim the job's one warning, and return whether nobody had."""
    return store.add(_WARNED, 1, timeout=_SECONDS) == 1


def _is_in_launched_job() -> bool:
    """Whether this process is at or below a rank of ucomm's launcher, and there are several."""
    return (
        all(map(os.environ.get, env_vars.RANK_VARIABLES))
        and os.environ[env_vars.STORE] == os.environ.get(env_vars.LAUNCHER_STORE)
        and parse_natural(os.environ[env_vars.SIZE]) > 1
        and owner_pid() in (os.getpid(), *processes.ancestors())
    )


def own_store(variables: Mapping[str, str] = os.environ) -> Store:
    """Connect to the store that a rank's variables name."""
    return connect(variables[env_vars.STORE], variables[env_vars.TOKEN])


def note_job_of_one() -> None:
    """Say that this process runs alone, if it is the child of a rank."""
    if _is_in_launched_job() and not may_run_as_copies():
        program = program_name(sys.orig_argv)
        reason = (
            "the rank is the Python that has started it. If that is only a wrapper, have it call "
            "os.execvp"
        )
        with suppress(Error), own_store() as store:
            note(store, parse_natural(os.environ[env_vars.RANK]), program, reason)


def note_meeting() -> None:
    """Say that the ranks meet at a store of their own."""
    if _is_in_launched_job():
        with suppress(Error), own_store() as store:
            store.set(_MET, b"1", timeout=_SECONDS)
