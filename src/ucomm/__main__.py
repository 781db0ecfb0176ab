"""The ``ucomm`` command, which is also ``python -m ucomm``."""

import argparse
import signal
import sys

from ucomm import __version__
from ucomm.errors import Error


def main(arguments: list[str] | None = None) -> int:
    """Carry out the command line, and return the exit status."""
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
