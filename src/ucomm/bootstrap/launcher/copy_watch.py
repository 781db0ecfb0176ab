"""Warns, in one line, of a job whose ranks run as separate copies of a program.

A real MPI tells nobody that it runs alone, so a thread looks at the ranks' processes in /proc:
often at first, since a program may be short, and no more once the ranks have met. Its finds go to
the store, beside what ucomm's own jobs of one have left there (``wireup/copies.py``).
"""

import _thread
import os
import sys
import time

from ucomm._util import env_vars, processes, real_mpi
from ucomm._util.interpreter import is_python, program_name, split_command
from ucomm.bootstrap.launcher.job_spec import AppContext, JobSpec
from ucomm.bootstrap.launcher.output import print_error
from ucomm.bootstrap.wireup.wrappers import ENGINE
from ucomm.errors import Error

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 10.0
_SHORTEST_PYTHON_PAUSE = 0.06  # where all ranks are Pythons, which are slower to start anything
_PAUSE_PER_AGE = 0.25
_PAUSE_PER_WORK = 100  # so that looking costs a hundredth of a core at most
_START_SECONDS = 0.5  # for so long, Pythons with ucomm's import hook may start undisturbed
_CHILD_SECONDS = 0.08  # in a longer pause, a Python that uses ucomm can come and go unseen
_CHUNK_BYTES = 1 << 20
_MPI_CONNECTIONS = ("PMI_FD", "PMI_PORT", "PMIX_RANK")
_REAL_MPI = "it uses a real MPI library, which knows nothing of ucomm's ranks"


class CopyWatch:
    """Watches the processes of ``ranks``, which has each running local rank by its pid.

    Only a watch that ``speaks`` warns; over ssh that is the coordinator's, which has no ranks.
    """

    def __init__(
        self, spec: JobSpec, store: str, token: str, ranks: dict[int, int], *, speaks: bool
    ) -> None:
        self._spec, self._address, self._token = spec, store, token
        self._running, self._speaks = ranks, speaks
        self._ranks = list(ranks.values())
        self._found: dict[int, tuple[str, str]] = {}  # by rank: a program, and why it is alone
        self._noted: set[int] = set()
        self._has_mpi: dict[str, bool] = {}  # by executable
        self._may_have_notes = not ranks  # as where a Python has started another
        self._is_over = spec.size == 1
        self._lock = _thread.allocate_lock()

    def start(self) -> None:
        if not self._is_over:
            _thread.start_new_thread(self._watch, ())

    def finish(self) -> None:
        """Draw the conclusion, now that the ranks have ended. Short, plain jobs pay nothing."""
        with self._lock:
            if self._is_over:
                return
            for rank in self._ranks:  # it may have been too quick to be seen
                program = self._program(rank)
                if self._contains_mpi(program.command[0]):
                    name = os.path.basename(program.command[0])
                    variables = {**os.environ, **self._spec.variables, **program.variables}
                    if name not in real_mpi.allowed_names(variables):
                        self._found.setdefault(rank, (name, _REAL_MPI))
            if self._may_have_notes or self._found:
                self._consult_store(may_warn=True)
            self._is_over = True

    def _program(self, rank: int) -> AppContext:
        return self._spec.programs[self._spec.program_index(rank)]

    def _watch(self) -> None:
        began = time.monotonic()
        next_consultation = _START_SECONDS
        age = work = 0.0
        is_python_job = all(each.command[0] == sys.executable for each in self._spec.programs)
        shortest = _SHORTEST_PYTHON_PAUSE if is_python_job else _SHORTEST_PAUSE
        while not self._is_over:
            by_age = min(age * _PAUSE_PER_AGE, _LONGEST_PAUSE)
            pause = max(by_age, shortest, work * _PAUSE_PER_WORK)
            self._may_have_notes |= pause > _CHILD_SECONDS
            time.sleep(pause)
            age = time.monotonic() - began
            with self._lock:
                if not self._is_over and age > next_consultation:
                    next_consultation = 1.5 * age
                    self._consult_store(may_warn=age > _patience())
                if not self._is_over:
                    before = time.thread_time()
                    self._look(is_starting=age < _START_SECONDS)
                    work = time.thread_time() - before

    def _look(self, *, is_starting: bool) -> None:
        """Look for jobs of one below each rank."""
        for root, rank in self._running.copy().items():
            if rank in self._found:
                continue
            below = processes.descendants(root)
            if is_starting and not below and self._program(rank).command[0] == sys.executable:
                continue
            pythons = {pid for pid in (root, *below) if is_python(processes.executable(pid))}
            self._may_have_notes |= len(pythons) > 1
            if is_starting and all(pid in pythons and _has_hook(pid) for pid in below or [root]):
                continue
            if finding := next(filter(None, map(self._examine, [*below, root])), None):
                self._found[rank] = finding

    def _examine(self, pid: int) -> tuple[str, str] | None:
        """The name of a process that is bound to run alone, and the reason."""
        mapped, executable = processes.memory_map(pid), processes.executable(pid)
        has_mpi = self._contains_mpi(executable) or _has_mpi_library(mapped)
        if not (has_mpi or ENGINE in mapped) or not (variables := processes.environment(pid)):
            return None
        name = program_name(processes.arguments(pid))
        allowed = real_mpi.allowed_names(variables)
        if name in allowed or any(os.fsencode(f"/{each}/") in mapped for each in allowed):
            return None
        if has_mpi and is_python(executable) and "mpi4py" in allowed:
            return None  # which loads the library before its own module
        given = {each: variables[each] for each in _MPI_CONNECTIONS if each in variables}
        if not given.items() <= os.environ.items():
            return None  # a real mpiexec below the rank has started it
        if not has_mpi:
            is_lost = env_vars.STORE not in variables
            return (name, "a wrapper has removed its UCOMM_ variables") if is_lost else None
        if not is_python(executable):
            return name, _REAL_MPI
        if env_vars.MPIEXEC_PYTHON not in variables:
            return name, f"{_REAL_MPI}. For mpi4py, add --mpi4py"
        return name, (
            f"{_REAL_MPI}. --mpi4py is lost if a wrapper replaces PYTHONPATH, or gives Python -E, "
            "-I or -S; write PYTHONPATH=$PYTHONPATH:src"
        )

    def _contains_mpi(self, executable: str) -> bool:
        if executable not in self._has_mpi:
            self._has_mpi[executable] = not is_python(executable) and _is_static_mpi(executable)
        return self._has_mpi[executable]

    def _consult_store(self, *, may_warn: bool) -> None:
        from contextlib import suppress

        from ucomm.bootstrap.wireup import copies

        with suppress(Error), copies.connect(self._address, self._token) as store:
            for rank in self._found.keys() - self._noted:
                copies.note(store, rank, *self._found[rank])
                self._noted.add(rank)
            is_due = may_warn and self._speaks
            if is_due and (warning := copies.take_warning(store, self._spec.size)):
                print_error(f"ucomm.run: {warning}")
            self._is_over = copies.is_settled(store)


def _patience() -> float:
    """How long ranks may take to join before a running job is warned."""
    from ucomm._util.timeouts import slow_wait_seconds

    try:
        return slow_wait_seconds()
    except Error:  # which the ranks report
        return 0.0


def _has_hook(pid: int) -> bool:
    """Whether a Python has a ``sitecustomize`` of ucomm's, which sees to mpi4py by itself."""
    switches = split_command(processes.arguments(pid)[1:])[0]
    search_path = processes.environment(pid).get("PYTHONPATH", "")
    return "/ucomm/dropin/site" in search_path and not set(switches) & set("EIS")


def _has_mpi_library(memory_map: bytes) -> bool:
    import re  # which would delay a job's start

    return bool(re.search(b"/" + real_mpi.LIBRARY, memory_map))


def _is_static_mpi(path: str) -> bool:
    """Whether an executable has Open MPI or MPICH inside it. Their texts outlast stripping."""
    return _has_text(path, b"MPI_Init") and (
        _has_text(path, b"MPIR_CVAR_") or _has_text(path, b"OMPI_MCA_")
    )


def _has_text(executable: str, text: bytes) -> bool:
    """Whether a compiled program contains a text."""
    try:
        with open(executable, "rb") as file:
            if (data := file.read(4)) != b"\x7fELF":
                return False
            while text not in data and (chunk := file.read(_CHUNK_BYTES)):
                data = data[-len(text) :] + chunk
    except OSError:
        return False
    return text in data
