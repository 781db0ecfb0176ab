"""The ``ucomm.run`` command: turns its command line into a `JobSpec`, and runs that job."""

import argparse
import os
import re
import sys

from ucomm import dropin
from ucomm._util import env_vars
from ucomm._util.format import parse_natural
from ucomm._util.interpreter import split_switches
from ucomm.bootstrap.launcher.cpu_binding import BIND_POLICIES
from ucomm.bootstrap.launcher.job import Launcher
from ucomm.bootstrap.launcher.job_spec import (
    DEFAULT_GRACE_SECONDS,
    MAX_RANKS,
    AppContext,
    Binding,
    Host,
    JobSpec,
)
from ucomm.bootstrap.launcher.output import OutputStyle, print_error
from ucomm.dropin.command_checks import refuse_losing_the_hook, refuse_real_mpi
from ucomm.errors import Error

_USAGE = "ucomm.run -n N [options] (script.py | -m module | -c code | executable) [arguments]"
_MAX_GRACE_SECONDS = 86400
_PYTHON_SWITCHES = "bBdEIOPqRsSuvx"
_PYTHON_SETTINGS = "WX"


class _UsageError(argparse.ArgumentTypeError):
    """The command line is wrong. Raised for an option's value, it gets that option's name."""


def main(arguments: list[str] | None = None) -> int:
    """Run the job that the command line describes, and return its exit status."""
    parser = _make_parser()
    try:
        options = _parse(parser, sys.argv[1:] if arguments is None else arguments)
        if options.help:
            parser.print_help()
            return 0
        launcher = _make_launcher(options)
    except _UsageError as error:
        status, message = 2, f"{error}\nusage: {_USAGE}"
    except Error as error:
        status, message = 2, str(error)
    else:
        status, message = launcher.run()
    if message:
        print_error(f"ucomm.run: {message}")
    return status


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage=_USAGE,
        description=(
            "Run a program as the N ranks of one job. "
            "Python's own options, such as -O, -W and -X, are passed on to it."
        ),
        # Without a width, argparse would import shutil to ask the terminal.
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100),
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    add = parser.add_argument
    add("-n", "-np", type=_count, help="number of ranks; may exceed the number of cores")
    add("--np", dest="n", type=_count, help=argparse.SUPPRESS)
    for letter in _PYTHON_SWITCHES:
        flag = f"-{letter}"
        add(flag, dest="python_options", action="append_const", const=flag, help=argparse.SUPPRESS)
    for letter in _PYTHON_SETTINGS:
        attach = f"-{letter}{{}}".format
        add(
            f"-{letter}",
            dest="python_options",
            action="append",
            type=attach,
            help=argparse.SUPPRESS,
        )
    add("--label", action="store_true", help="start each line of output with its rank")
    text = (
        "auto: give each rank its own cores if they suffice and no other job has them; "
        "core: always bind; none: never bind (default: auto)"
    )
    add("--bind", metavar="POLICY", type=_bind_policy, default="auto", help=text)
    text = "time that ranks get to clean up after Ctrl-C or SIGTERM (default: %(default)g)"
    add("--grace", metavar="SECONDS", type=_grace, default=DEFAULT_GRACE_SECONDS, help=text)
    text = 'give each rank a GPU, in turn, as its device 0: "all", or numbers such as 0,2'
    add("--gpus", metavar="LIST", type=_gpu_list, help=text)
    add("--keep-going", action="store_true", help="when a rank fails, let the others go on")
    text = "run a program written for mpi4py: its MPI is ucomm's, and so is mpiexec"
    add("--mpi4py", action="store_true", help=text)
    text = "give the ranks a variable, on every host; a NAME alone keeps its value here"
    add("--env", metavar="NAME=VALUE", type=_variable, action="append", default=[], help=text)
    text = "end with a table of the calls' time, and of whom the ranks waited for"
    add("--stats", action="store_const", const="1", help=text)
    text = "write a timeline of all ranks' calls, for Perfetto"
    add("--trace", metavar="FILE", type=_trace_path, help=text)
    add("-h", "--help", action="store_true", help="show this text")

    title = "on several hosts, over ssh (-n defaults to the number of slots)"
    add = parser.add_argument_group(title).add_argument
    add("--hosts", metavar="LIST", help="hosts and their slots, as in a:4,b:4")
    add("--hostfile", metavar="FILE", help="the same from a file, as written for Open MPI or MPICH")
    add("--ssh", metavar="COMMAND", help="what logs in to a host (default: UCOMM_SSH, or ssh)")
    text = "the interpreter on the other hosts (default: the path of this one)"
    add("--python", metavar="PATH", help=text)

    title = "on several hosts, with a launcher on each (-n counts this host's ranks)"
    add = parser.add_argument_group(title).add_argument
    text = "number of launchers; all need the same UCOMM_TOKEN"
    add("--nnodes", metavar="COUNT", type=_count, help=text)
    add("--node-rank", metavar="K", help="this one's number, from 0")

    add = parser.add_argument_group("for either").add_argument
    text = "host:port of the job's store, on node 0 or on this host"
    add("--store", metavar="ADDRESS", type=_store_address, help=text)
    text = "the network for the ranks' traffic: names or subnets, as in ib0,10.1.0.0/16"
    add("--interface", metavar="LIST", help=text)
    return parser


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parse the options. As with python, they end at the script, or at ``-m``, ``-c`` or ``--``."""
    ends = (i for i, word in enumerate(arguments) if word == "--" or _names_code(word))
    end = next(ends, len(arguments))
    try:
        options, unknown = parser.parse_known_args(arguments[:end])
    except argparse.ArgumentError as error:
        problem = error.message.replace("expected one argument", "needs a value")
        flag = str(error.argument_name).partition("/")[0]
        raise _UsageError(f"{flag} {problem}") from None
    if unknown:
        raise _UsageError(f"unknown option {unknown[0]!r}")
    options.program += arguments[end:]
    if options.program[:1] == ["--"]:
        del options.program[0]
    return options


def _names_code(word: str) -> bool:
    """Whether a word is Python's ``-m`` or ``-c``, perhaps behind switches, as in ``-um``."""
    switches, option = split_switches(word)
    return option.startswith(("m", "c")) and not switches.strip(_PYTHON_SWITCHES)


def _given(options: argparse.Namespace, *flags: str) -> list[str]:
    """Those of the flags that are on the command line."""
    return [flag for flag in flags if getattr(options, flag[2:].replace("-", "_")) is not None]


def _make_launcher(options: argparse.Namespace) -> Launcher:
    """Check that the options fit together, and return the launcher for the job."""
    hosts = _hosts(options)
    if options.n is None and not hosts:
        raise _UsageError("give the number of ranks with -n, before the program")
    variables = dict(options.env)
    for name, value in (
        (env_vars.INTERFACE, options.interface),
        (env_vars.STATS, options.stats),
        (env_vars.TRACE, options.trace),
    ):
        if value is not None:
            variables[name] = value
    os.environ.update(variables)  # the launcher reads some of them too
    command = _command(options.program, options.python_options or [])
    if options.mpi4py:
        refuse_losing_the_hook(command, "--env")
    if command[:2] != [sys.executable, "-u"]:
        variables.setdefault("PYTHONUNBUFFERED", "1")  # for any Python that it is, or starts
    spec = JobSpec(
        [AppContext(command, options.n or sum(host.slots for host in hosts))],
        hosts=hosts,
        variables=variables | (dropin.variables() if options.mpi4py else {}),
        output=OutputStyle(label=options.label),
        bind=Binding(options.bind),
        grace=options.grace,
        gpu_request=options.gpus or "",
        keep_going=options.keep_going,
        ssh=options.ssh or "",
        python=options.python or "",
        store=options.store or "",
    )
    if spec.size * (options.nnodes or 1) > 1:
        refuse_real_mpi(command[0], os.environ)
    if _given(options, "--nnodes", "--node-rank"):
        return _node_launcher(spec, options)
    return Launcher(spec)


def _hosts(options: argparse.Namespace) -> list[Host]:
    """The hosts of ``--hosts``, of ``--hostfile``, or without ``-n`` of a batch job.

    Rejects options of another launch mode.
    """
    modes = _given(options, "--hosts", "--hostfile", "--nnodes")
    if len(modes) > 1:
        raise _UsageError(f"give only one of {' and '.join(modes)}")
    if not modes and options.n is None and options.node_rank is None:
        from ucomm.bootstrap.launcher.allocation import allocated_hosts

        return _check_slots(allocated_hosts())
    if not modes and options.store and options.node_rank is None:
        raise _UsageError("--store needs --nnodes, --hosts or --hostfile")
    if modes in ([], ["--nnodes"]):
        if ssh_flags := _given(options, "--python", "--ssh"):
            raise _UsageError(f"{ssh_flags[0]} needs --hosts or --hostfile")
        return []
    from ucomm.bootstrap.launcher.hostfile import parse_hosts, read_hostfile

    hosts = parse_hosts(options.hosts) if modes == ["--hosts"] else read_hostfile(options.hostfile)
    return hosts if options.n else _check_slots(hosts)


def _check_slots(hosts: list[Host]) -> list[Host]:
    """Return the hosts, if a job can have a rank in each of their slots."""
    slots = sum(host.slots for host in hosts)
    if hosts and not 1 <= slots <= MAX_RANKS:
        raise _UsageError(f"the hosts have {slots} slots, but a job has 1 to {MAX_RANKS} ranks")
    return hosts


def _node_launcher(spec: JobSpec, options: argparse.Namespace) -> Launcher:
    """The launcher for one host of a job that is started with ``--nnodes``."""
    from ucomm.bootstrap.launcher.node_launcher import NodeLauncher
    from ucomm.bootstrap.store.address import parse_address

    if missing := [f for f in ("--nnodes", "--node-rank", "--store") if not _given(options, f)]:
        raise _UsageError(f"with a launcher on each host, give {' and '.join(missing)} too")
    try:
        node = _count(options.node_rank, 0, options.nnodes - 1)
    except _UsageError as error:
        raise _UsageError(f"--node-rank {error}") from None
    if parse_address(spec.store)[1] == 0:
        raise _UsageError("--store needs a fixed port, at which the other nodes can find it")
    if options.nnodes == 1:
        return Launcher(spec)
    if not (token := os.environ.get(env_vars.TOKEN)):
        raise _UsageError(
            f"set {env_vars.TOKEN} to the same secret on every node, such as the output of "
            "'openssl rand -hex 16'; it keeps strangers out of the job"
        )
    return NodeLauncher(spec, node, options.nnodes, token)


def _count(text: str, minimum: int = 1, maximum: int = MAX_RANKS) -> int:
    if not minimum <= parse_natural(text) <= maximum:
        raise _UsageError(f"needs a whole number from {minimum} to {maximum}, not {text!r}")
    return int(text)


def _bind_policy(text: str) -> str:
    if text not in BIND_POLICIES:
        raise _UsageError(f"is one of {', '.join(BIND_POLICIES)}, not {text!r}")
    return text


def _grace(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= _MAX_GRACE_SECONDS):
        raise _UsageError(f"needs from 0 to {_MAX_GRACE_SECONDS} seconds, not {text!r}")
    return float(text)


def _gpu_list(text: str) -> str:
    if text != "all" and min(map(parse_natural, text.split(","))) < 0:
        raise _UsageError(f'needs "all" or device numbers such as 0,2, not {text!r}')
    return text


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise _UsageError(f"needs NAME=VALUE, or a variable that is set, not {text!r}")
    return name, value if equals else os.environ[name]


def _trace_path(path: str) -> str:
    if not path or path.startswith("-") or path.endswith(".py"):  # its value was left out
        raise _UsageError(f"needs a file to write, such as out.json, not {path!r}")
    return path


def _store_address(text: str) -> str:
    from ucomm.bootstrap.store.address import parse_address

    parse_address(text)
    return text


def _command(program: list[str], python_options: list[str]) -> list[str]:
    """The command that each rank runs: an executable, or this Python with the user's program."""
    if not program:
        raise _UsageError("give a script, -m module, -c code or an executable to run")
    name, *arguments = program
    if _names_code(name):
        switches, rest = split_switches(name)
        if len(rest) == 1 and not arguments:
            raise _UsageError(f"-{rest} needs a value")
        python_options = [*python_options, *(f"-{each}" for each in switches)]
        program = [f"-{rest}", *arguments]
    elif executable := _find_executable(name):
        if python_options:
            raise _UsageError(f"{python_options[0]} is Python's option, but {name!r} is no script")
        return [executable, *arguments]
    # On a pipe, Python would hold output back.
    return [sys.executable, "-u", *python_options, *program]


def _find_executable(name: str) -> str | None:
    """The path of the executable that a name means; None if it is for Python to run."""
    if os.path.isfile(name):
        return None if _is_for_python(name) else os.path.abspath(name)
    if _has_main(name) if os.path.isdir(name) else os.path.exists(name):
        return None
    from importlib.util import find_spec
    from shutil import which

    if found := which(name):
        return os.path.abspath(found)
    is_module = name.isidentifier() and name != "__main__" and find_spec(name)
    hint = f"; to run the module, write -m {name}" if is_module else ""
    raise _UsageError(f"there is no script {name!r}, and no such executable on the PATH{hint}")


def _is_for_python(path: str) -> bool:
    """Whether a file is for Python to run, rather than an executable or a shell script."""
    is_shell_script = path.endswith((".sh", ".bash"))
    if is_shell_script and not os.access(path, os.X_OK):
        raise _UsageError(f"{path!r} is not executable; use chmod +x, or run 'bash {path}'")
    if path.endswith((".py", ".pyc", ".pyz")) or not os.access(path, os.R_OK | os.X_OK):
        return True
    with open(path, "rb") as file:
        first = file.readline(256)
        if first.startswith(b"#!"):
            return b"python" in first
        if first.startswith(b"\x7fELF") or is_shell_script:
            return False
        text = first + file.read()
    if re.search(rb"(?m)^(?:import|from|def|class) ", text):
        return True  # even with a syntax error, since a shell would run what lines it can
    try:
        compile(text, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return b"\0" in text  # as in a zip file
    return True


def _has_main(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/__main__{suffix}") for suffix in (".py", ".pyc"))


if __name__ == "__main__":
    sys.exit(main())
