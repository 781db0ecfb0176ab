"""A network of hosts with what clusters have: logins, a scheduler, and no name service."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from support.networks import Network, address, host_name
from support.processes import LIMIT

ROOT = Path(__file__).parent.parent.parent
PARTS = ROOT / ".envs"
OWN_UCX = PARTS / "cluster-ucx"
LAUNCHER = (sys.executable, "-m", "ucomm.run")
_PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
_KEPT = ("LD_PRELOAD", "ASAN_OPTIONS", "UBSAN_OPTIONS", "LANG")

PRELUDE = """\
import os, signal, subprocess, sys, time
host = os.uname().nodename
def say(*words):  # in one write, since other launchers mix their ranks' lines
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def join():
    import ucomm
    return ucomm.world()
def listening():
    # The addresses of the TCP listeners on this host, except that of an sshd.
    rows = subprocess.check_output(["ss", "-Hltn", "sport != :22"], text=True).splitlines()
    return sorted({row.split()[3].rpartition(":")[0].strip("[]") for row in rows})
"""

# Each rank says where it is, and by which transports it has reached the next one.
RING = """
    comm = join()
    data = bytes([comm.rank]) * 1_000_000
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    assert comm.sendrecv(data, dest=after, source=before) == bytes([before]) * 1_000_000
    used = [name[6:] for name, count in comm.counters().items()
            if name.startswith("bytes.") and count >= len(data)]
    say(comm.rank, host, comm.local_rank, comm.allreduce(comm.rank + 1), *used)
"""
LISTENING = "    join().barrier(); say(host, *listening()); join().barrier()\n"
RING_ON_TWO_HOSTS = ["0 host1 0 10 shm", "1 host1 1 10 tcp", "2 host2 0 10 shm", "3 host2 1 10 tcp"]


def lines(text):
    return sorted(text.splitlines())


def part(name):
    """The path of a program that the tests marked "cluster" need."""
    found = shutil.which(name, path=_PATH)
    assert found and os.getuid() == 0, f"this test needs root and {name}; see scripts/cluster-parts"
    return found


def wait_until(condition, what):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.02)


class Cluster(Network):
    """Hosts that share ``folder``, which is also their home. No host name resolves."""

    def __init__(self, host_count, folder, *, as_root=False):
        super().__init__(host_count, as_root=as_root)
        self.folder = folder
        self.variables = {"PATH": _PATH, "HOME": str(folder)}
        self.variables |= {name: os.environ[name] for name in _KEPT if name in os.environ}
        self._script_count = 0

    def __exit__(self, *exception):
        for host in range(len(self._hosts)):
            self.kill(self.processes_on(host))
        super().__exit__()

    def kill(self, pids):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def script(self, code):
        self._script_count += 1
        path = self.folder / f"script{self._script_count}.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        return path

    def start(self, host, *command, env=(), **options):
        inside = [*self._inside(self._hosts[host]), f"--wd={self.folder}"]
        env = self.variables | dict(env)
        return self._start([*inside, *map(str, command)], env=env, **options)

    def shell(self, host, script):
        self.start(host, "sh", "-ec", script).succeed()

    def processes_on(self, host, containing=""):
        """The ids and command lines of what runs in a host's namespaces, which are ours alone."""
        namespace = os.readlink(f"/proc/{self._hosts[host].pid}/ns/net")
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(folder / "ns/net") == namespace:
                    found[int(folder.name)] = os.fsdecode((folder / "cmdline").read_bytes())
        del found[self._hosts[host].pid]
        return {pid: line for pid, line in found.items() if containing in line}

    def pythons(self):
        hosts = range(len(self._hosts))
        return [pid for host in hosts for pid in self.processes_on(host, sys.executable)]

    def received(self, host, interface):
        """How many bytes have come in there."""
        table = Path(f"/proc/{self._hosts[host].pid}/net/dev").read_text()
        return int(table.partition(f"{interface}:")[2].split()[0])

    def resolve(self, host, names):
        """From now on, a host knows these names' addresses."""
        entries = {"localhost": "127.0.0.1"} | names
        (self.folder / f"hosts{host}").write_text("".join(f"{entries[n]} {n}\n" for n in entries))

    def add_second_network(self):
        """Give each host an ``eth1`` on 198.51.100.0/24, and on 2001:db8::/64."""
        wiring = ["link add second up type bridge"]
        for host, holder in enumerate(self._hosts):
            wiring.append(
                f"link add extra{host} up master second type veth peer name eth1 netns {holder.pid}"
            )
        self._configure(self._switch, *wiring)
        for host, holder in enumerate(self._hosts):
            self._configure(
                holder,
                "link set eth1 up",
                f"address add 198.51.100.{host + 1}/24 dev eth1",
                f"address add 2001:db8::{host + 1}/64 dev eth1 nodad",
            )

    def stand_in_for_ssh(self):
        """A command that enters a host as ssh would, for where there is no sshd."""
        cases = "".join(
            f"{host_name(host)}) pid={holder.pid};; " for host, holder in enumerate(self._hosts)
        )
        kept = shlex.join(f"{name}={value}" for name, value in self.variables.items())
        path = self.folder / "enter"
        path.write_text(
            f"#!/bin/sh\ncase $1 in {cases}esac\n"
            f'exec nsenter --target=$pid --net --mount --ipc --uts env -i {kept} sh -c "$2"\n'
        )
        path.chmod(0o755)
        return path

    def serve_ssh(self, *hosts):
        """Start OpenSSH's server on these hosts, and return a command line that logs in."""
        for key in ("host_key", "user_key"):
            keygen = [part("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key]
            subprocess.run(keygen, check=True, timeout=LIMIT)
        self._write("known_hosts", f"* {(self.folder / 'host_key.pub').read_text()}")
        self._write(".bashrc", "printf 'Welcome'; echo 'quota nearly used' >&2")
        server = self._write(
            "sshd_config",
            f"""
            HostKey {self.folder}/host_key
            AuthorizedKeysFile {self.folder}/user_key.pub
            SetEnv HOME={self.folder}
            StrictModes no
            PermitUserRC no
            PidFile none
            LogLevel FATAL
            KexAlgorithms curve25519-sha256
            """,
        )
        names = "".join(f"Host {host_name(h)}\nHostName {address(h)}\n" for h in range(9))
        client = self._write(
            "ssh_config",
            f"IdentityFile {self.folder}/user_key\nIdentitiesOnly yes\nLogLevel ERROR\n"
            f"UserKnownHostsFile {self.folder}/known_hosts\nUpdateHostKeys no\n{names}",
        )
        for host in hosts:
            self._serve(host, part("sshd"), "-D", "-e", "-f", server)
        for host in hosts:
            wait_until(lambda host=host: self.listens(host, 22), "sshd")
        return f"{part('ssh')} -F {client}"

    def serve_slurm(self, *hosts):
        """Start Slurm, with its controller on host 0 and these hosts as its nodes."""
        key = self._write("munge.key", os.urandom(32).hex())
        key.chmod(0o600)
        munge = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._serve(0, part("munged"), "-F", "-f", f"--socket={self.folder}/munge", *munge)
        nodes = "\n".join(f"NodeName={host_name(h)} NodeAddr={address(h)} CPUs=4" for h in hosts)
        settings = f"""
            ClusterName=test
            SlurmctldHost={host_name(0)}({address(0)})
            AuthInfo=socket={self.folder}/munge
            SlurmUser=root
            StateSaveLocation=/run/slurm
            SlurmdSpoolDir=/run/slurm
            SlurmctldLogFile={self.folder}/slurmctld.log
            SlurmdLogFile={self.folder}/slurmd-%n.log
            TmpFS=/run
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SlurmdParameters=config_overrides
            PartitionName=all Nodes=ALL Default=YES State=UP OverSubscribe=FORCE
        """
        path = self._write("slurm.conf", f"{nodes}\n{textwrap.dedent(settings)}")
        self._write("cgroup.conf", "CgroupPlugin=cgroup/v1")  # v2 would look for systemd
        self.variables["SLURM_CONF"] = str(path)
        wait_until((self.folder / "munge").exists, "munged")
        self._serve(0, part("slurmctld"), "-D", "-c", "-i")
        wait_until(lambda: self.listens(0, 6817), "slurmctld")
        for host in hosts:
            self._serve(host, part("slurmd"), "-D", "-N", host_name(host))

        def are_idle():
            return self.start(0, "sinfo", "-h", "-o", "%t").finish().out == "idle\n"

        wait_until(are_idle, "Slurm's nodes")

    def listens(self, host, port):
        tables = (Path(f"/proc/{self._hosts[host].pid}/net/{name}") for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def _serve(self, host, *command):
        with open(self.folder / f"{Path(command[0]).name}{host}.out", "wb") as log:
            self.start(host, *command, stdout=log, stderr=log)

    def _write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text) + "\n")
        return self.folder / name

    def _build(self):
        super()._build()
        self._write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files")
        for host in range(len(self._hosts)):
            self.resolve(host, {})
            # As Docker does, give every host a bridge with the same address, which leads nowhere.
            self.shell(
                host,
                f"""
                mount --bind {self.folder}/hosts{host} /etc/hosts
                mount --bind {self.folder}/nsswitch.conf /etc/nsswitch.conf
                mount -t tmpfs shm /dev/shm
                mount -t tmpfs -o mode=755 run /run
                mkdir /run/sshd /run/slurm
                ip -batch - <<END
                    link add docker0 up type bridge
                    link add container up master docker0 type veth peer name inside
                    link set inside up
                    address add 203.0.113.1/24 dev docker0\nEND
                """,
            )


@contextmanager
def interactive_shell(cluster, env=()):
    """Give a function that types a line into bash on host 0, and waits for a text."""
    terminal, device = os.openpty()
    files = {"stdin": device, "stdout": device, "stderr": device}
    command = "setsid", "--ctty", "bash", "--norc", "--noediting", "+o", "history", "-i"
    shell = cluster.start(0, *command, env=env, **files)

    def type_in(keys, awaited):
        os.write(terminal, keys.encode())
        return shell.read_until(awaited.encode(), descriptor=terminal).decode()

    try:
        yield type_in
    finally:
        os.close(device)
        os.close(terminal)
