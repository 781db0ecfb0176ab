"""The supervisor: the parent of a host's ranks, which starts them and ends them together.

For a job on one host it also serves the store. It has a session of its own, so a terminal's signals
reach the ranks only through the launcher, and only once. Its main thread writes no output, so a
slow reader cannot block it.
"""

import _socket  # the socket module would delay the ranks' start
import _thread
import errno
import os
import signal
import time
from collections.abc import Callable

from ucomm._util import env_vars, processes
from ucomm.bootstrap.launcher.cpu_binding import CpuBinding
from ucomm.bootstrap.launcher.job_spec import JobSpec
from ucomm.bootstrap.launcher.rank_environment import Node, add_launcher_variables, free_port
from ucomm.bootstrap.launcher.shm_cleanup import remove_leaked_segments

FAILED_ELSEWHERE = signal.SIGRTMIN + 1  # tells a supervisor that the job has failed on another host
TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
WATCHED_SIGNALS = (
    *TERMINATION_SIGNALS,
    signal.SIGCHLD,
    signal.SIGTSTP,
    signal.SIGCONT,
    *processes.CHECKPOINT_SIGNALS,
    FAILED_ELSEWHERE,
)

# After a failure the others get a moment to end by themselves: the rank at fault may still be
# on its way out, behind the peers that it has already told.
_SELF_EXIT_SECONDS = 0.5
_TERMINATE_SECONDS = 0.5
_EARLY_EXIT_SECONDS = 0.25  # most jobs are over by then, and need not pay for telling the store
_STORE_SECONDS = 2.0
_REPEAT_SECONDS = 0.3  # timeout(1) and others signal a process and then its group

Exit = tuple[int, int, float]  # rank, exit status or minus the signal, monotonic time


class NodeRanks:
    """The ranks that one host runs of a larger job, that job's store and token, and its place."""

    def __init__(self, ranks: list[int], store: str, token: str, node: Node) -> None:
        self.ranks = ranks
        self.store = store
        self.token = token
        self.node = node


class Supervisor:
    """Runs all ranks of a job, or its ``node_ranks``.

    `WATCHED_SIGNALS` must be blocked in the calling process. A proxy passes ``on_exit``, which is
    called at once with each exit's rank and status. Its coordinator then requests the dumps for
    SIGUSR1, so that each rank is asked only once, and warns of separate copies.
    """

    def __init__(
        self,
        spec: JobSpec,
        launcher: int,
        node_ranks: NodeRanks | None = None,
        on_exit: Callable[[int, int], object] | None = None,
    ) -> None:
        self._spec = spec
        self._launcher = launcher
        self._serves_store = node_ranks is None
        self._ranks = list(range(spec.size)) if node_ranks is None else node_ranks.ranks
        self._node = node_ranks.node if node_ranks else None
        self._on_exit = on_exit or (lambda rank, status: None)
        self._has_coordinator = on_exit is not None
        self._binding = CpuBinding(len(self._ranks), spec.bind)
        self._running: dict[int, int] = {}  # rank by pid
        self._exits: list[Exit] = []
        self._ending = False  # once we have signalled the ranks, their exits are not recorded
        self._signalled_at: float | None = None
        self._next_signals: list[tuple[float, int]] = []
        self._store, self._token = (node_ranks.store, node_ranks.token) if node_ranks else ("", "")
        self._early_exit_reported = False
        self._began = time.time()

    def run(self, outputs: list[tuple[int, int]]) -> list[Exit]:
        """Run a rank for each (stdout, stderr) pair; list the ranks that ended by themselves."""
        os.setsid()
        processes.adopt_orphans()
        processes.signal_when_parent_dies(signal.SIGCHLD, self._launcher)  # only to wake us
        try:
            self._start(outputs)
            # Imported here, while the ranks' interpreters start.
            from ucomm.bootstrap.launcher.copy_watch import CopyWatch

            copy_watch = CopyWatch(
                self._spec,
                self._store,
                self._token,
                self._running,
                speaks=not self._has_coordinator,
            )
            copy_watch.start()
            while self._running and os.getppid() == self._launcher:
                self._wait()
        finally:
            self._signal_ranks(signal.SIGKILL)
            processes.end_descendants()
            remove_leaked_segments(set(self._running), self._began)
        if not (self._running or self._next_signals or self._ending):
            copy_watch.finish()
            if not self._serves_store:
                self._report_early_exit()
        return self._exits

    def _listen(self) -> _socket.socket:
        listener = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
        listener.bind(("127.0.0.1", 0))
        listener.listen(65535)
        self._token = os.urandom(16).hex()
        self._store = f"127.0.0.1:{listener.getsockname()[1]}"
        return listener

    def _start(self, outputs: list[tuple[int, int]]) -> None:
        """Fork the ranks. The store's thread starts last, since threads must not precede a fork."""
        listener = self._listen() if self._serves_store else None
        node = self._node or Node(0, 1, "127.0.0.1", free_port())
        environment = {
            **os.environ,
            **self._spec.variables,
            env_vars.STORE: self._store,
            env_vars.LAUNCHER_STORE: self._store,
            env_vars.SIZE: str(self._spec.size),
            env_vars.TOKEN: self._token,
        }
        # OpenBLAS, MKL, BLIS and PyTorch all fall back on this one, so a user's own settings win.
        if self._spec.size > 1 and not environment.get("OMP_NUM_THREADS"):
            environment["OMP_NUM_THREADS"] = str(self._binding.threads)
        supervisor = os.getpid()
        for local_rank, output in enumerate(outputs):
            pid = os.fork()
            if pid == 0:
                self._exec_rank(local_rank, output, environment, node, supervisor)
            self._running[pid] = self._ranks[local_rank]
            for descriptor in set(output):
                os.close(descriptor)
        if listener is not None:
            _thread.start_new_thread(serve_store, ([listener.detach()], self._token))
            if self._spec.collector:
                self._spec.collector.start(self._store, self._token, self._spec.size)

    def _exec_rank(
        self,
        local_rank: int,
        output: tuple[int, int],
        environment: dict[str, str],
        node: Node,
        supervisor: int,
    ) -> None:
        """In a forked child: set up a rank's files, CPUs and environment, and exec it."""
        rank = self._ranks[local_rank]
        try:
            os.dup2(output[0], 1)
            os.dup2(output[1], 2)
            if rank > 0:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.setpgid(0, 0)
            processes.signal_when_parent_dies(signal.SIGKILL, supervisor)
            self._binding.bind(local_rank)
            index = self._spec.program_index(rank)
            program = self._spec.programs[index]
            environment |= program.variables
            if program.directory is not None:
                os.chdir(program.directory)
                environment["PWD"] = os.getcwd()
            environment[env_vars.APPNUM] = str(index)
            environment[env_vars.RANK] = str(rank)
            environment[env_vars.OWNER] = env_vars.owner_value(self._store, rank, os.getpid())
            chosen = self._spec.variables | program.variables
            add_launcher_variables(environment, chosen, node, self._ranks, self._spec.size)
            if self._spec.gpus:
                visible = environment[env_vars.VISIBLE_GPUS] = self._spec.visible_gpus(local_rank)
                if visible != self._spec.visible_gpus(0):
                    environment[env_vars.ROTATED_GPUS] = visible
                # Imported here, since it is slow to import and most jobs have no GPUs.
                from ucomm.bootstrap.launcher.gpu_binding import sharing_variables

                size = len(self._ranks)
                environment |= sharing_variables(self._spec.gpus, local_rank, size, environment)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            _execute(program.command, environment)
        except OSError as error:
            os.write(2, os.fsencode(f"cannot start rank {rank}: {error}\n"))
        finally:
            os._exit(127)

    def _wait(self) -> None:
        """Wait for one signal or timer, and handle it."""
        if self._next_signals:
            seconds = max(self._next_signals[0][0] - time.monotonic(), 0)
            received = processes.wait_for_signal(WATCHED_SIGNALS, seconds)
        elif self._exits and not self._early_exit_reported:
            received = processes.wait_for_signal(WATCHED_SIGNALS, _EARLY_EXIT_SECONDS)
            if received is None:
                self._early_exit_reported = True
                _thread.start_new_thread(self._report_early_exit, ())
        else:
            received = processes.wait_for_signal(WATCHED_SIGNALS, None)
        self._reap()
        if received is not None and received != signal.SIGCHLD:
            self._forward_signal(received)
        if self._next_signals and self._next_signals[0][0] <= time.monotonic():
            self._end_ranks(self._next_signals.pop(0)[1])

    def _report_early_exit(self) -> None:
        """Tell the store that a rank has exited, so that ranks that wait for it to join fail.

        This changes nothing if all ranks did join.
        """
        from contextlib import suppress

        from ucomm.bootstrap.store.client import Store
        from ucomm.errors import Error

        outcome = b'{"absent": %d}' % self._exits[0][0]
        with suppress(Error), Store(self._store, self._token, timeout=_STORE_SECONDS) as store:
            store.compare_and_set(env_vars.FIRST_OUTCOME_KEY, None, outcome, timeout=_STORE_SECONDS)

    def _reap(self) -> None:
        """Record the ranks that have exited, and clean up or end the job after a failure."""
        lost: dict[int, str] = {}
        failed = set()
        for pid, status in processes.reap():
            rank = self._running.pop(pid, None)
            if rank is not None and status != 0:
                failed.add(pid)
            if rank is None or self._ending:
                continue
            self._exits.append((rank, status, time.monotonic()))
            self._on_exit(rank, status)
            if status != 0 and self._spec.keep_going:
                lost[pid] = f"{env_vars.OWNER}={env_vars.owner_value(self._store, rank, pid)}"
            elif status != 0:
                self._end_after_failure()
        remove_leaked_segments(failed, self._began)
        if lost and self._running:
            processes.end_orphans(groups=set(lost), variables=set(map(os.fsencode, lost.values())))

    def _end_after_failure(self) -> None:
        if not self._next_signals:
            terminate_at = time.monotonic() + _SELF_EXIT_SECONDS
            self._next_signals = [
                (terminate_at, signal.SIGTERM),
                (terminate_at + _TERMINATE_SECONDS, signal.SIGKILL),
            ]

    def _forward_signal(self, number: int) -> None:
        """Pass a signal on to the ranks. A second Ctrl-C kills them without the grace period."""
        now = time.monotonic()
        if number in processes.CHECKPOINT_SIGNALS:
            processes.send_to_handlers(set(self._running), number)
            if number == signal.SIGUSR1 and not self._has_coordinator:
                running = set(self._running.values())
                _thread.start_new_thread(dump_ranks, (self._store, self._token, running))
        elif number == FAILED_ELSEWHERE:
            self._end_after_failure()
        elif number not in TERMINATION_SIGNALS:
            self._signal_ranks(signal.SIGSTOP if number == signal.SIGTSTP else number)
        elif self._signalled_at is None:
            self._signalled_at = now
            self._next_signals = [(now + self._spec.grace, signal.SIGKILL)]
            self._end_ranks(number)
        elif number == signal.SIGINT and now - self._signalled_at > _REPEAT_SECONDS:
            self._end_ranks(signal.SIGKILL)

    def _end_ranks(self, number: int) -> None:
        self._ending = True
        self._signal_ranks(number)
        self._signal_ranks(signal.SIGCONT)

    def _signal_ranks(self, number: int) -> None:
        for pid in self._running:
            # Like a terminal, signal the rank's whole group; but end_descendants does the killing.
            to_group = number != signal.SIGKILL and os.getpgid(pid) == pid
            processes.send(-pid if to_group else pid, number)


def _execute(command: list[str], environment: dict[str, str]) -> None:
    """Replace this process. As for a shell, a text without a ``#!`` line is a shell script."""
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC or command[0].endswith(".py"):
            raise
        if b"\0" in processes.read_if_possible(command[0])[:256]:  # for another kind of machine
            raise
        os.execve("/bin/sh", ["sh", *command], environment)


def dump_ranks(address: str, token: str, running: set[int]) -> None:
    """Make the ranks print what they are doing, and name those that have not joined the job.

    It may block on its output, so run it in a thread of its own.
    """
    from ucomm._util.format import name_ranks
    from ucomm.bootstrap.store.client import Store
    from ucomm.bootstrap.store.monitor_client import request_dumps

    with Store(address, token) as store:
        outside = running - request_dumps(store)
    if outside:
        os.write(2, f"ucomm.run: running, but not in the job: {name_ranks(outside)}\n".encode())


def serve_store(descriptors: list[int], token: str) -> None:
    """Serve the store on listening sockets, for as long as this process lives."""
    # Imported here, while the ranks' interpreters start.
    import socket

    from ucomm._util.auth import token_key
    from ucomm.bootstrap.store.server import StoreServer

    StoreServer([socket.socket(fileno=fd) for fd in descriptors], token_key(token)).serve()
