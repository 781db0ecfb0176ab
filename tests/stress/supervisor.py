"""Runs one job, kills and stops its ranks when they ask for it, and judges what they report."""

import heapq
import json
import multiprocessing
import os
import pickle
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import ucomm
from stress import leftovers, rank
from stress.plans import FAILURE_SECONDS, Event
from ucomm.bootstrap.launcher.shm_cleanup import remove_leaked_segments
from ucomm.bootstrap.store.monitor_client import request_dumps

# By how much the least of a job's last quarter may exceed the most of its second one.
SLACK = {"descriptors": 1, "objects": 5000, "heap": 2 << 20}

# After a failure, ranks have begun different collectives, which they give up as they exit.
_AFTER_KILLS = re.compile(
    r"ucomm.run: rank \d+ was killed|.* gives up a collective|.*gave up at exit"
)


class Failure(Exception):
    pass


class Tally:
    def __init__(self):
        self.counts = Counter()
        self.growth = {}
        self.delays = defaultdict(list)  # from a kill to an error

    def add(self, other):
        self.counts += other.counts
        for name, growth in other.growth.items():
            self.note_growth(name, growth)
        for name, delays in other.delays.items():
            self.delays[name] += delays

    def note_growth(self, name, growth):
        self.growth[name] = max(growth, self.growth.get(name, growth))


def _forked_rank(plan, channel, variables, output):
    leftovers.die_with_parent()
    os.environ.update(variables)
    for descriptor in 1, 2:
        os.dup2(output.fileno(), descriptor)
    rank.main(plan, channel)


class Supervisor:
    def __init__(self, plan, fork, patience):
        self.plan, self.fork, self.patience = plan, fork, patience
        self.tally = Tally()
        self.pids, self.killed, self.finished = {}, {}, set()
        self.signals = []  # a heap of (when, rank, signal)
        self.rounds, self.resources = {}, defaultdict(list)
        self.first_errors = {}
        self.store = None
        self.began = time.time()

    def run(self):
        """Return the job's tally, or raise Failure."""
        with tempfile.TemporaryDirectory(prefix="ucomm-stress-") as folder, ExitStack() as stack:
            channel, output = Path(folder, "channel"), Path(folder, "output")
            os.mkfifo(channel)
            reports = stack.enter_context(open(channel, "r+b", buffering=0))
            start = self._fork_ranks if self.fork else self._launch
            try:
                self._follow(reports, start(channel, stack.enter_context(output.open("ab")), stack))
                if orphans := leftovers.end_orphans(patience=min(self.patience, 10)):
                    raise Failure(f"orphan processes: {orphans}")
                if self.fork:  # this process stands in for the launcher
                    remove_leaked_segments({self.pids[rank] for rank in self.killed}, self.began)
                if segments := leftovers.remove_segments(self.pids.values()):
                    raise Failure(f"orphan segments (process, bytes): {segments}")
                self._check_output(output.read_text(errors="replace"))
                self._check_growth()
            except Failure as failure:
                self._ask_for_dumps()
                shown = output.read_text(errors="replace")[-20_000:]
                raise Failure(f"{failure}\nKilled: {list(self.killed)}. Output:\n{shown}") from None
            finally:
                leftovers.end_orphans(patience=0)
                leftovers.remove_segments(self.pids.values())
        self.tally.counts["jobs"] += 1
        for (_, kind), delay in self.first_errors.items():
            self.tally.delays[kind].append(delay)
        return self.tally

    # Starting. Both ways give a function for the exit statuses, with None while there is none.

    def _variables(self):
        transport = {"UCX_TLS": "tcp,self"} if self.plan.transport == "tcp" else {}
        return transport | {"UCOMM_FAILURE_TIMEOUT": str(FAILURE_SECONDS)}

    def _launch(self, channel, output, stack):
        command = [sys.executable, "-m", "ucomm.run", "-n", str(self.plan.size), "--keep-going"]
        launcher = subprocess.Popen(
            [*command, "-m", rank.__name__, pickle.dumps(self.plan).hex(), channel],
            env=os.environ | self._variables() | {"PYTHONPATH": str(Path(__file__).parents[1])},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=leftovers.die_with_parent,
        )
        return lambda: {"the launcher": launcher.poll()}

    def _fork_ranks(self, channel, output, stack):
        holder = stack.enter_context(socket.socket())  # reserves a port for rank 0's store
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        variables = self._variables() | {
            "UCOMM_STORE": f"127.0.0.1:{holder.getsockname()[1]}",
            "UCOMM_SIZE": str(self.plan.size),
            "UCOMM_TOKEN": secrets.token_hex(),
        }
        processes = []
        for index in range(self.plan.size):
            arguments = self.plan, channel, variables | {"UCOMM_RANK": str(index)}, output
            processes.append(
                multiprocessing.get_context("fork").Process(None, _forked_rank, None, arguments)
            )
            processes[-1].start()
        return lambda: {index: process.exitcode for index, process in enumerate(processes)}

    # Following

    def _follow(self, reports, statuses):
        unread, last_news = b"", time.monotonic()
        while True:
            ended = statuses()
            for who, status in ended.items():
                if status and who not in self.killed:
                    raise Failure(f"{'rank ' * self.fork}{who} ended with status {status}")
            while self.signals and self.signals[0][0] <= time.monotonic():
                self._send(*heapq.heappop(self.signals)[1:])
                last_news = time.monotonic()
            nap = min(0.02, self.signals[0][0] - time.monotonic()) if self.signals else 0.02
            if select.select([reports], [], [], max(nap, 0))[0]:
                *lines, unread = (unread + reports.read(1 << 16)).split(b"\n")
                for facts in map(json.loads, lines):
                    getattr(self, f"_on_{facts.pop('kind')}")(**facts)
                last_news = max(last_news, time.monotonic())
            elif None not in ended.values():
                break
            elif time.monotonic() - last_news > self.patience:
                raise Failure(f"a hang: no rank has reported for {self.patience:g} s")
        if lost := set(range(self.plan.size)) - self.finished - self.killed.keys():
            raise Failure(f"ranks {sorted(lost)} ended before their programs did")

    def _send(self, rank, number):
        if rank in self.killed or (rank in self.finished and number != signal.SIGCONT):
            return
        if number == signal.SIGKILL:
            self.killed[rank] = time.monotonic()
            self.tally.counts["kills"] += 1
        with suppress(ProcessLookupError):
            os.kill(self.pids[rank], number)

    def _on_joined(self, rank, time, pid, store, token):
        self.pids[rank] = pid
        self.store = store, token

    def _on_event(self, rank, time, event):
        event = Event(*event)
        when = time + event.delay
        if event.kind == "kill":
            heapq.heappush(self.signals, (when, rank, signal.SIGKILL))
            return
        self.tally.counts["pauses"] += 1
        self.tally.counts["pauses over 2 s"] += event.seconds > 2
        if event.kind == "stop":
            heapq.heappush(self.signals, (when, rank, signal.SIGSTOP))
            heapq.heappush(self.signals, (when + event.seconds, rank, signal.SIGCONT))

    def _on_problem(self, rank, time, text):
        raise Failure(f"rank {rank} raised:\n{text}")

    def _on_warning(self, rank, time, text):
        """Only a thread that is late can explain a suspected deadlock."""
        is_explained = re.search(r"^ucomm: possible deadlock.*' may yet act\.$", text, re.DOTALL)
        if is_explained and self.plan.threads > 1:
            self.tally.counts["explained warnings"] += 1
        elif not (self.killed and _AFTER_KILLS.match(text)):
            raise Failure(f"a false alarm on rank {rank}: {text}")

    def _on_error(self, rank, time, lane, text, members, named):
        deaths = [self.killed[member] for member in members if member in self.killed]
        if not deaths or min(deaths) > time or not self.killed.keys() >= set(named):
            raise Failure(f"a false alarm on rank {rank}, about ranks {named}: {text}")
        kind = "waiting for a survivor" if "called shrink()" in text else "waiting for the dead"
        self.first_errors.setdefault(((rank, lane, min(deaths)), kind), time - min(deaths))

    def _on_round(self, rank, time, lane, round, members, steps, calls):
        agreed, most_steps = self.rounds.get((lane, round), (members, 0))
        if members != agreed:
            raise Failure(f"a disagreement on who is left: {agreed}, but for rank {rank} {members}")
        if expelled := set(range(self.plan.size)) - set(members) - self.killed.keys():
            raise Failure(f"a disagreement with the facts: ranks {sorted(expelled)} are alive")
        self.rounds[lane, round] = members, max(steps, most_steps)
        self.tally.counts.update(steps=max(0, steps - most_steps), calls=calls)

    def _on_resources(self, rank, time, figures):
        for name, figure in figures.items():
            self.resources[rank, name].append(figure)

    def _on_deadlock(self, rank, time):
        self.tally.counts["DeadlockErrors provoked"] += 1

    def _on_finished(self, rank, time, interrupts):
        self.tally.counts["interrupts"] += interrupts
        self.finished.add(rank)

    # Afterwards

    def _check_output(self, output):
        for line in output.splitlines():
            if not (self.killed and _AFTER_KILLS.match(line)):
                raise Failure(f"unexpected output: {line}")

    def _check_growth(self):
        # Each thread may or may not have three more communicators, with a segment for each rank.
        slack = SLACK | {"segments": 3 * self.plan.threads * self.plan.size}
        for (who, name), figures in self.resources.items():
            if quarter := len(figures) // 4:
                growth = min(figures[-quarter:]) - max(figures[quarter : 2 * quarter])
                self.tally.note_growth(name, growth)
                if growth > slack[name]:
                    raise Failure(f"growth in {name} on rank {who}: {figures}")

    def _ask_for_dumps(self):
        if self.store is not None:
            with suppress(ucomm.Error), ucomm.bootstrap.Store(*self.store, timeout=0.5) as store:
                request_dumps(store)
                time.sleep(0.5)
