"""The ``ucomm`` command, which is also ``python -m ucomm``."""

import argparse
import signal
import sys

from ucomm import __version__
from ucomm.errors import Error


def main(arguments: list[str] | None = None) -> int:
    """Carry out the command line, and return the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] in (["mpiexec"], ["mpirun"]):  # its options are not for argparse
        from ucomm.dropin.mpiexec import command

        return command.main(arguments[1:])
    parser = argparse.ArgumentParser(prog="ucomm", epilog="Jobs are started by ucomm.run.")
    parser.add_argument("--version", action="version", version=f"ucomm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    summary = "show versions, transports, CUDA support, and limits that will hurt"
    info = commands.add_parser("info", help=summary, description=f"{summary.capitalize()}.")
    info.add_argument(
        "--links",
        action="store_true",
        help="measure the links between ranks, as in: ucomm.run -n 4 -m ucomm info --links",
    )
    commands.add_parser("mpiexec", help="start a job, with the options of Open MPI or MPICH")
    options = parser.parse_args(arguments)
    try:
        if options.links:
            from ucomm.info.links import report
        else:
            from ucomm.info.host import report
        text, status = report()
        print(text, end="", flush=True)
    except Error as error:
        print(f"ucomm info: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        sys.stdout = None  # or Python would complain as it flushes
        return 128 + signal.SIGPIPE
    return status


if __name__ == "__main__":
    sys.exit(main())
