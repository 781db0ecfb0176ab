"""The ``ucomm.run`` command. Arguments are parsed here because argparse would delay every job."""

import os
import sys

from ucomm import dropin
from ucomm.bootstrap.cores import BIND_POLICIES
from ucomm.bootstrap.launcher import Launcher
from ucomm.bootstrap.output import Sink
from ucomm.bootstrap.plan import DEFAULT_GRACE_SECONDS, MAX_RANKS, Plan, Program

_USAGE = "usage: ucomm.run -n N [options] (script.py | -m module | -c code) [arguments]"
_HELP = f"""{_USAGE}

Run a Python program as the N ranks of one job on this host.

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
  -h, --help       show this text
"""
_MAX_GRACE_SECONDS = 86400


class _UsageError(Exception):
    """The command line is wrong."""


class _GpuError(Exception):
    """This host lacks the GPUs that the command line asks for."""


def main(arguments: list[str] | None = None) -> int:
    """Run the job that the command line describes, and return its exit status."""
    try:
        plan = _parse(sys.argv[1:] if arguments is None else arguments)
    except _UsageError as error:
        status, message = 2, f"{error}\n{_USAGE}"
    except _GpuError as error:
        status, message = 2, str(error)
    except KeyboardInterrupt:  # a driver can take seconds to list its GPUs
        status, message = 130, "job ended by SIGINT"
    else:
        if plan is None:
            print(_HELP, end="")
            return 0
        status, message = Launcher(plan).run()
    if message:
        Sink(2).write(f"ucomm.run: {message}\n".encode(errors="replace"))
    return status


def _parse(arguments: list[str]) -> Plan | None:
    """Returns None if help was asked for. As with python, options end where the program starts."""
    rest = list(arguments)
    values = {"-n": "", "--bind": "auto", "--grace": str(DEFAULT_GRACE_SECONDS)}
    switches = {"--label": False, "--keep-going": False, "--mpi4py": False}
    while rest and rest[0].startswith("-") and not rest[0].startswith(("-m", "-c")):
        argument = rest.pop(0)
        option, equals, value = argument.partition("=")
        if argument == "--":
            break
        if argument in ("-h", "--help"):
            return None
        if argument in switches:
            switches[argument] = True
        elif argument.startswith("-n") and argument[2:].isdigit():
            values["-n"] = argument[2:]
        elif option not in (*values, "--gpus"):
            raise _UsageError(f"unknown option {argument!r}")
        elif equals or rest:
            values[option] = value if equals else rest.pop(0)
        else:
            raise _UsageError(f"{option} needs a value")
    if values["--bind"] not in BIND_POLICIES:
        raise _UsageError(f"--bind is one of {', '.join(BIND_POLICIES)}, not {values['--bind']!r}")
    size, grace = _size(values["-n"]), _grace(values["--grace"])
    return Plan(
        [Program(_command(rest), size)],
        variables=dropin.variables() if switches["--mpi4py"] else {},
        label=switches["--label"],
        bind=values["--bind"],
        grace=grace,
        gpus=_gpus(values["--gpus"]) if "--gpus" in values else None,
        keep_going=switches["--keep-going"],
    )


def _size(text: str) -> int:
    if not text:
        raise _UsageError("give the number of ranks with -n, before the program")
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_RANKS):
        raise _UsageError(f"-n needs a whole number from 1 to {MAX_RANKS}, not {text!r}")
    return int(text)


def _grace(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= _MAX_GRACE_SECONDS):
        raise _UsageError(f"--grace needs from 0 to {_MAX_GRACE_SECONDS} seconds, not {text!r}")
    return float(text)


def _gpus(text: str) -> list[str]:
    from ucomm.bootstrap import gpus
    from ucomm.core.errors import Error

    items = text.split(",")
    if text != "all" and not all(item.isdecimal() and len(item) < 10 for item in items):
        raise _UsageError(f'--gpus needs "all" or device numbers such as 0,2, not {text!r}')
    try:
        return gpus.choose(None if text == "all" else list(map(int, items)))
    except Error as error:
        raise _GpuError(f"--gpus {text}: {error}") from None


def _command(program: list[str]) -> list[str]:
    if not program:
        raise _UsageError("give a script, -m module or -c code to run")
    if program in (["-m"], ["-c"]):
        raise _UsageError(f"{program[0]} needs a value")
    if not program[0].startswith(("-m", "-c")) and not os.path.exists(program[0]):
        is_python = os.path.basename(program[0]).startswith("python")
        hint = "; leave it out, since ranks use the launcher's own Python" if is_python else ""
        raise _UsageError(f"there is no script {program[0]!r}{hint}")
    return [sys.executable, "-u", *program]  # on a pipe, Python would hold output back


if __name__ == "__main__":
    sys.exit(main())
