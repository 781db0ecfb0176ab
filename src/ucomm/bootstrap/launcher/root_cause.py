"""Finds the rank that made a job fail, among those that then failed because of it."""

import re
import signal

from ucomm._util.format import name_ranks
from ucomm.bootstrap.launcher.output import TRACEBACK_HEADER
from ucomm.bootstrap.launcher.supervisor import Exit

_SECONDARY_FAILURE = re.compile(
    rb"RankFailedError|has aborted the job|gloo/transport/.*Connection (?:closed|reset) by peer"
)
_TORCH_PREFIX = re.compile(rb"\[rank\d+\]: \Z")  # PyTorch starts each line of a traceback with it
# A traceback's first line. Those of a group's members stand behind a margin, and do not count.
_HEADER = re.compile(
    rb"(?:  \+ Exception Group |(?<!\| )(?<!Group ))" + re.escape(TRACEBACK_HEADER)
)
_MESSAGE_LINES = 8
_MESSAGE_CHARACTERS = 200


def describe_status(status: int) -> str:
    """Describe an exit status, or minus a signal's number, as in "exited with status 1"."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        return f"was killed by signal {-status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name} (signal {-status}){hint}"


def find_root_cause(
    exits: list[Exit], error_tails: dict[int, bytes], host_of: dict[int, str]
) -> tuple[int, str]:
    """Return the exit status of a job in which a rank has failed, and a message naming that rank.

    The order of exits alone would mislead: a failing rank notifies its peers before it exits, and
    the RankFailedError that they raise can end them sooner. So ranks that report such an error are
    considered last, and ranks that a signal has killed are considered first.
    """

    def likelihood_order(failure: Exit) -> tuple[bool, bool, float]:
        rank, status, time = failure
        return bool(_SECONDARY_FAILURE.search(error_tails[rank])), status > 0, time

    (rank, status, _), *others = sorted(
        (each for each in exits if each[1] != 0), key=likelihood_order
    )
    reason = f"{_name(rank, host_of)} {describe_status(status)}"
    if status == 1 and (exception := _final_exception(error_tails[rank])):
        reason += f": {exception}"
    is_secondary = _SECONDARY_FAILURE.search(error_tails[rank])
    if is_secondary and (killed := _raised_but_was_killed(exits, error_tails, host_of)):
        failed = name_ranks([rank, *(other[0] for other in others)])
        return 1, f"{killed} ({failed} also failed)"
    if others:
        reason += f" ({name_ranks([other[0] for other in others])} also failed)"
    return status if status > 0 else 128 - status, reason


def _name(rank: int, host_of: dict[int, str]) -> str:
    return f"rank {rank} on host {host_of[rank]}" if host_of else f"rank {rank}"


def _raised_but_was_killed(
    exits: list[Exit], error_tails: dict[int, bytes], host_of: dict[int, str]
) -> str:
    """Describe a rank that raised, but was so slow to exit that the supervisor had to end it."""
    exited = {rank for rank, _, _ in exits}
    for rank, tail in error_tails.items():
        if (
            rank not in exited
            and not _SECONDARY_FAILURE.search(tail)
            and (exception := _final_exception(tail))
        ):
            return f"{_name(rank, host_of)} raised {exception}"
    return ""


def _final_exception(tail: bytes) -> str:
    """The exception's own line, if the output ends with a traceback."""
    header = max(_HEADER.finditer(tail), key=lambda found: found.start(), default=None)
    if header is None:
        return ""
    lines = tail[header.end() :].splitlines()
    if prefix := _TORCH_PREFIX.search(tail[: header.start()]):
        lines = [line.removeprefix(prefix[0]) for line in lines if line.startswith(prefix[0])]
    summary = [_summarize_group(lines)] if header[0] != TRACEBACK_HEADER else []
    lines = summary + [line for line in lines if line and not line.startswith(b" ")]
    # Much output after a traceback means that the program went on. PyTorch marks only fatal ones.
    if not lines or (len(lines) > _MESSAGE_LINES and not prefix):
        return ""
    text = lines[0].decode(errors="replace")
    return text if len(text) <= _MESSAGE_CHARACTERS else f"{text[:_MESSAGE_CHARACTERS]}..."


def _summarize_group(lines: list[bytes]) -> bytes:
    """An exception group's own line, and that of its first member that is no group."""
    found: list[bytes] = []
    for part in re.split(rb"(?m)^ +\+-.*", b"\n".join(lines)):
        # The last traceback is the member's own, and the others are those of its causes.
        own = re.search(rb"(?m)^ +\| (\S.*)", part.rpartition(TRACEBACK_HEADER)[2])
        if own and not (found and re.search(rb"\(\d+ sub-exceptions?\)", part)):
            found.append(own[1])
    return b", first ".join(found[:2])
