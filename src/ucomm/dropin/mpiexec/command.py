"""The ``mpiexec`` command: turns its settings into a `JobSpec`, and runs that job."""

import itertools
import os
import sys

from ucomm import __version__, dropin
from ucomm._util import env_vars
from ucomm._util.format import parse_natural
from ucomm.bootstrap.launcher.comm_spawn import find_program
from ucomm.bootstrap.launcher.hostfile import local_names
from ucomm.bootstrap.launcher.job import Launcher
from ucomm.bootstrap.launcher.job_spec import AppContext, Host, JobSpec
from ucomm.bootstrap.launcher.output import Sink, print_error
from ucomm.bootstrap.launcher.supervisor import Exit
from ucomm.dropin.command_checks import refuse_losing_the_hook, refuse_real_mpi
from ucomm.dropin.mpiexec.options import Section, Settings, count, exported, keyword, parse, refusal
from ucomm.dropin.mpiexec.output_style import MpiOutputStyle
from ucomm.dropin.mpiexec.placement import Placement
from ucomm.dropin.mpiexec.policy import Policy
from ucomm.errors import ConfigError

# Tools choose their options by the names in this text.
_VERSION = f"mpiexec (ucomm) {__version__}, which takes the options of Open MPI and MPICH"
_USAGE = "usage: mpiexec [options] program [arguments] [: [options] program [arguments]]..."
_HELP = f"""{_USAGE}

This is ucomm's launcher. In the programs that it starts, mpi4py's MPI is ucomm's. It takes the
options of Open MPI and MPICH, with one dash or two, and refuses those that it cannot obey. Those
that only tune an MPI library, such as --mca btl, are ignored.

  -n N, -np N               number of ranks (default: the hosts' slots, or this host's cores)
  -host LIST, -hostfile F   where they run (default: the allocation of Slurm, PBS, SGE or LSF)
  -ppn N, -npernode N       so many on each host
  --map-by POLICY           slot, node, seq, a unit such as core or package, or ppr:N:UNIT;
                            then :PE=N, :NOLOCAL, :OVERSUBSCRIBE or :NOOVERSUBSCRIBE
  --rank-by slot|node       the order in which they are numbered
  --bind-to none|UNIT       what each is bound to; --cpu-set LIST limits them to some cores
  -configfile F, --app F    read a program and its options from each line of a file
  -x NAME[=VALUE]           a variable for the ranks; also -env and -genv NAME VALUE
  -genvlist NAMES           pass only these of the launcher's variables to other hosts
  -wdir FOLDER              their working directory
  -l, --tag-output          start each line of output with its rank; also -prepend-pattern
  --output LIST             tag, rank, timestamp, merge, file=NAME or dir=FOLDER
  -outfile-pattern P        write stdout to files, as in out.%r; also -errfile-pattern
  --stdin 0|none            who reads standard input
  --display LIST            map, allocation or bindings
  --timeout SECONDS         end the job after that time; also MPIEXEC_TIMEOUT
  -usize N                  the value of MPI.UNIVERSE_SIZE
  --with-ft ulfm            when a rank fails, let the others go on"""
_ON, _OFF = ("ulfm", "mpi", "yes", "on", "true", "1"), ("no", "off", "false", "0")
_MAX_TIMEOUT = (1 << 31) - 1  # what alarm(2) takes


def main(arguments: list[str]) -> int:
    """Run the job, and return its exit status."""
    try:
        sections, job = parse(arguments)
        if "help" in job or "version" in job:
            _show([_HELP if "help" in job else _VERSION])
            return 0
        status, message = _run(sections, job)
    except ConfigError as error:
        status, message = 2, str(error)
    if message:
        print_error(f"mpiexec: {message}")
    return status


def _run(sections: list[Section], job: Settings) -> tuple[int, str]:
    os.environ.pop(env_vars.PARENT, None)
    words = filter(None, ",".join(job.all("display")).split(","))
    shown = {keyword("--display", word, ("map", "allocation", "bindings")) for word in words}
    policy = Policy(job)
    placement = Placement(sections, job, policy)
    host_of = placement.host_of
    hosts = [Host(name, len(list(ranks))) for name, ranks in itertools.groupby(host_of)]
    shared = _shared_variables(job)
    spec = JobSpec(
        [
            _program(*each, shared, len(host_of))
            for each in zip(sections, placement.sizes, strict=True)
        ],
        hosts=hosts if set(host_of) != {os.uname().nodename} else None,
        variables=shared,
        exports_all=job.last("passed", "*") == "*",
        overrides_login=job.last("passed") == "*",
        output=MpiOutputStyle(job, host_of),
        bind=policy.binding(report="bindings" in shown),
        timeout=_timeout(job.last("timeout", "0")),
        keep_going=keyword("--with-ft", job.last("tolerance", "no"), _ON + _OFF) in _ON,
        ssh=_ssh(job, host_of),
    )
    if keyword("--stdin", job.last("stdin", "0"), ("0", "none")) == "none":
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if "allocation" in shown:
        _show([f"{name}: slots={slots}" for name, slots in placement.slots.items()])
    if "map" in shown:
        _show([f"rank {rank}: host {name}" for rank, name in enumerate(host_of)])
    launcher = Launcher(spec)
    outcome = launcher.run()
    if "exit codes" in job:
        _show([_exit_codes(launcher.exits, host_of)])
    return outcome


def _shared_variables(job: Settings) -> dict[str, str]:
    """The variables that the options give to all ranks."""
    names = [name for each in job.all("passed") if each != "*" for name in each.split(",")]
    listed = [item for each in job.all("exports") for item in each.split(";") if item]
    shared = exported([*filter(os.environ.__contains__, names), *listed, *job.all("export")])
    if "universe" in job:
        shared[env_vars.UNIVERSE_SIZE] = str(count("-usize", job.last("universe")))
    if "interface" in job:  # the launcher's store keeps to it too
        shared[env_vars.INTERFACE] = os.environ[env_vars.INTERFACE] = job.last("interface")
    return {"PYTHONUNBUFFERED": "1", **shared}


def _program(section: Section, size: int, shared: dict[str, str], job_size: int) -> AppContext:
    """A section's program, with its command found."""
    if not section.command:
        raise ConfigError(f"there is no program to run\n{_USAGE}")
    directory = section.last("directory") or None
    given = [item for item in section.all("export") if "=" in item]
    variables = exported(given + section.all("variable"))
    environment = {**os.environ, **shared, **variables}
    variables |= dropin.variables(environment)  # it may have been given a PYTHONPATH or PATH
    name, *arguments = section.command
    folders = os.pathsep.join(filter(None, [section.last("path"), environment.get("PATH")]))
    command = [find_program(name, directory, folders), *arguments]
    refuse_losing_the_hook(command, "-x")
    if job_size > 1:
        refuse_real_mpi(command[0], environment)
    return AppContext(command, size, variables, directory)


def _timeout(text: str) -> int:
    if text != "-1" and not 0 <= parse_natural(text) <= _MAX_TIMEOUT:
        raise ConfigError(f"--timeout and MPIEXEC_TIMEOUT need whole seconds, not {text!r}")
    return max(int(text), 0)


def _ssh(job: Settings, host_of: list[str]) -> str:
    """The command that logs in to other hosts."""
    launcher = job.last("launcher", "ssh")
    if launcher not in ("ssh", "rsh") and set(host_of) - local_names(list(set(host_of))):
        raise refusal(f"-launcher {launcher}", "it reaches other hosts by ssh, or by UCOMM_SSH")
    first_choice = job.last("ssh", launcher).partition(" : ")[0]  # Open MPI's "ssh : rsh"
    return f"{first_choice} {job.last('ssh arguments')}"


def _exit_codes(exits: list[Exit], host_of: list[str]) -> str:
    """MPICH's line of wait statuses. A rank that the launcher has ended shows as SIGTERM."""
    statuses = {rank: status << 8 if status >= 0 else -status for rank, status, _ in exits}
    codes: dict[str, list[str]] = {}
    for rank, name in enumerate(host_of):
        codes.setdefault(name, []).append(str(statuses.get(rank, 15)))
    listed = " ".join(f"[{name}] {','.join(each)}" for name, each in codes.items())
    return f"[mpiexec@{os.uname().nodename}] Exit codes: {listed}"


def _show(lines: list[str]) -> None:
    Sink(1).write(os.fsencode("\n".join(lines) + "\n"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
