"""The ``ucomm.run`` command. Arguments are parsed here because argparse would delay every job."""

import os
import sys

from ucomm import dropin
from ucomm._util import env_vars
from ucomm.bootstrap.launcher.cpu_binding import BIND_POLICIES
from ucomm.bootstrap.launcher.job import Launcher
from ucomm.bootstrap.launcher.job_spec import (
    DEFAULT_GRACE_SECONDS,
    MAX_RANKS,
    AppContext,
    Host,
    JobSpec,
)
from ucomm.bootstrap.launcher.output import Sink
from ucomm.errors import Error

_USAGE = "usage: ucomm.run -n N [options] (script.py | -m module | -c code) [arguments]"
_HELP = f"""{_USAGE}

Run a Python program as the N ranks of one job.

options:
  -n N             number of ranks; may exceed the number of cores
  --label          start each line of output with its rank
  --bind POLICY    auto: give each rank its own cores if they suffice and no other job has them
                   core: always bind; none: never bind (default: auto)
  --grace SECONDS  time that ranks get to clean up after Ctrl-C or SIGTERM
                   (default: {DEFAULT_GRACE_SECONDS:g})
  --gpus LIST      give each rank a GPU, in turn, as its device 0: "all", or numbers such as 0,2
  --keep-going     when a rank fails, let the others go on
  --mpi4py         run a program written for mpi4py: its MPI is ucomm's, and so is mpiexec
  --env NAME=VALUE give the ranks a variable, on every host; a NAME alone keeps its value here
  --stats          end with a table of the calls' time, and of whom the ranks waited for
  --trace FILE     write a timeline of all ranks' calls, for Perfetto
  -h, --help       show this text

on several hosts, over ssh (-n defaults to the number of slots):
  --hosts LIST     hosts and their slots, as in a:4,b:4
  --hostfile FILE  the same from a file, as written for Open MPI or MPICH
  --ssh COMMAND    what logs in to a host (default: UCOMM_SSH, or ssh)
  --python PATH    the interpreter on the other hosts (default: the path of this one)

on several hosts, with a launcher on each (-n counts this host's ranks):
  --nnodes COUNT   number of launchers; all need the same UCOMM_TOKEN
  --node-rank K    this one's number, from 0

for either:
  --store ADDRESS  host:port of the job's store, on node 0 or on this host
  --interface LIST the network for the ranks' traffic: names or subnets, as in ib0,10.1.0.0/16
"""
_VALUED = (
    "-n --bind --grace --gpus --hosts --hostfile --ssh --python --nnodes --node-rank --store "
    "--interface --env --trace"
)
_SWITCHES = ("--label", "--keep-going", "--mpi4py", "--stats")
_MAX_GRACE_SECONDS = 86400


class _UsageError(Exception):
    """The command line is wrong."""


def main(arguments: list[str] | None = None) -> int:
    """Run the job that the command line describes, and return its exit status."""
    try:
        launcher = _parse(sys.argv[1:] if arguments is None else arguments)
    except _UsageError as error:
        status, message = 2, f"{error}\n{_USAGE}"
    except Error as error:
        status, message = 2, str(error)
    else:
        if launcher is None:
            print(_HELP, end="")
            return 0
        status, message = launcher.run()
    if message:
        Sink(2).write(f"ucomm.run: {message}\n".encode(errors="replace"))
    return status


def _parse(arguments: list[str]) -> Launcher | None:
    """Returns None if help was asked for. As with python, options end where the program starts."""
    rest = list(arguments)
    values: dict[str, str] = {}
    given: dict[str, str] = {}
    while rest and rest[0].startswith("-") and not rest[0].startswith(("-m", "-c")):
        argument = rest.pop(0)
        option, equals, value = argument.partition("=")
        if argument == "--":
            break
        if argument in ("-h", "--help"):
            return None
        if argument in _SWITCHES:
            values[argument] = ""
        elif argument.startswith("-n") and argument[2:].isdigit():
            values["-n"] = argument[2:]
        elif option not in _VALUED.split():
            raise _UsageError(f"unknown option {argument!r}")
        elif not (equals or rest):
            raise _UsageError(f"{option} needs a value")
        elif option == "--env":
            given |= _variable(value if equals else rest.pop(0))
        else:
            values[option] = value if equals else rest.pop(0)
    spec = _spec(values, given, rest)
    if values.keys() & {"--nnodes", "--node-rank"}:
        return _node_launcher(spec, values)
    return Launcher(spec)


def _spec(values: dict[str, str], given: dict[str, str], program: list[str]) -> JobSpec:
    bind = values.get("--bind", "auto")
    if bind not in BIND_POLICIES:
        raise _UsageError(f"--bind is one of {', '.join(BIND_POLICIES)}, not {bind!r}")
    hosts = _hosts(values)
    if "-n" not in values and not hosts:
        raise _UsageError("give the number of ranks with -n, before the program")
    size = _count("-n", values.get("-n", str(sum(host.slots for host in hosts))), 1, MAX_RANKS)
    grace = _grace(values.get("--grace", str(DEFAULT_GRACE_SECONDS)))
    if "--interface" in values:
        given[env_vars.INTERFACE] = values["--interface"]
    if "--stats" in values:
        given[env_vars.STATS] = "1"
    if "--trace" in values:
        given[env_vars.TRACE] = _trace(values["--trace"])
    os.environ.update(given)  # some are settings of the launcher's too
    return JobSpec(
        [AppContext(_command(program), size)],
        hosts=hosts,
        variables=given | (dropin.variables() if "--mpi4py" in values else {}),
        label="--label" in values,
        bind=bind,
        grace=grace,
        gpu_request=_gpus(values["--gpus"]) if "--gpus" in values else "",
        keep_going="--keep-going" in values,
        ssh=values.get("--ssh", ""),
        python=values.get("--python", ""),
        store=_store(values["--store"]) if "--store" in values else "",
    )


def _hosts(values: dict[str, str]) -> list[Host]:
    ways = [way for way in ("--hosts", "--hostfile", "--nnodes") if way in values]
    if len(ways) > 1:
        raise _UsageError(f"give only one of {' and '.join(ways)}")
    if not ways and "--store" in values and "--node-rank" not in values:
        raise _UsageError("--store needs --nnodes, --hosts or --hostfile")
    if ways in ([], ["--nnodes"]):
        if stray := sorted(values.keys() & {"--ssh", "--python"}):
            raise _UsageError(f"{stray[0]} needs --hosts or --hostfile")
        return []
    from ucomm.bootstrap.launcher.hostfile import parse_hosts, read_hostfile

    hosts = (parse_hosts if "--hosts" in values else read_hostfile)(values[ways[0]])
    slots = sum(host.slots for host in hosts)
    if "-n" not in values and not 1 <= slots <= MAX_RANKS:
        raise _UsageError(f"the hosts have {slots} slots, but a job has 1 to {MAX_RANKS} ranks")
    return hosts


def _node_launcher(spec: JobSpec, values: dict[str, str]) -> Launcher:
    from ucomm.bootstrap.launcher.node_launcher import NodeLauncher
    from ucomm.bootstrap.store.address import parse_address

    if missing := [each for each in ("--nnodes", "--node-rank", "--store") if each not in values]:
        raise _UsageError(f"with a launcher on each host, give {' and '.join(missing)} too")
    count = _count("--nnodes", values["--nnodes"], 1, MAX_RANKS)
    node = _count("--node-rank", values["--node-rank"], 0, count - 1)
    if parse_address(spec.store)[1] == 0:
        raise _UsageError("--store needs a fixed port, at which the other nodes can find it")
    if count == 1:
        return Launcher(spec)
    if not (token := os.environ.get(env_vars.TOKEN)):
        raise _UsageError(
            f"set {env_vars.TOKEN} to the same secret on every node, such as the output of "
            "'openssl rand -hex 16'; it keeps strangers out of the job"
        )
    return NodeLauncher(spec, node, count, token)


def _store(text: str) -> str:
    from ucomm.bootstrap.store.address import parse_address

    parse_address(text)
    return text


def _trace(path: str) -> str:
    if not path or path.startswith("-") or path.endswith(".py"):  # its value was left out
        raise _UsageError(f"--trace needs a file to write, such as out.json, not {path!r}")
    return path


def _variable(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise _UsageError(f"--env needs NAME=VALUE, or a variable that is set, not {text!r}")
    return {name: value if equals else os.environ[name]}


def _count(option: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise _UsageError(f"{option} needs a whole number from {least} to {most}, not {text!r}")
    return int(text)


def _grace(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= _MAX_GRACE_SECONDS):
        raise _UsageError(f"--grace needs from 0 to {_MAX_GRACE_SECONDS} seconds, not {text!r}")
    return float(text)


def _gpus(text: str) -> str:
    items = text.split(",")
    if text != "all" and not all(item.isdecimal() and len(item) < 10 for item in items):
        raise _UsageError(f'--gpus needs "all" or device numbers such as 0,2, not {text!r}')
    return text


def _command(program: list[str]) -> list[str]:
    if not program:
        raise _UsageError("give a script, -m module or -c code to run")
    if program in (["-m"], ["-c"]):
        raise _UsageError(f"{program[0]} needs a value")
    if not program[0].startswith(("-m", "-c")) and not os.path.exists(program[0]):
        raise _UsageError(f"there is no script {program[0]!r}{_hint_for_command(program[0])}")
    return [sys.executable, "-u", *program]  # on a pipe, Python would hold output back


def _hint_for_command(name: str) -> str:
    """Other launchers take a command, such as ``python`` or ``ucomm``."""
    from importlib.util import find_spec

    if os.path.basename(name).startswith("python"):
        return "; leave it out, since ranks use the launcher's own Python"
    if name.isidentifier() and name != "__main__" and find_spec(name):
        return f"; to run the module, write -m {name}"
    return ""


if __name__ == "__main__":
    sys.exit(main())
