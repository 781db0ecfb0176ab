"""What the variables that ``ucomm.run`` sets in torchrun's place mean to a PyTorch program."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import urlparse

from ucomm._util import env_vars
from ucomm._util.format import warn

_MASTER = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_PLACE = {"RANK", "WORLD_SIZE"}

Handler = Callable[..., Iterator[Any]]


def prefer_job_store(handlers: dict[str, Handler], through_job: Handler) -> None:
    """Wrap PyTorch's rendezvous handlers, so that the launcher's address leads to the job."""
    urls: list[str] = []

    def rendezvous(original: Handler, url: str, **options: Any) -> Iterator[Any]:
        urls.append(url)
        return (through_job if _leads_to_job(url) else original)(url, **options)

    for scheme in "env", "tcp", "file":
        handlers[scheme] = partial(rendezvous, handlers[scheme])
    atexit.register(_warn_of_copies, urls)


def _leads_to_job(url: str) -> bool:
    """Whether the job's store is to serve a rendezvous.

    It does unless the program has an address or ranks of its own. PyTorch's store would listen on
    every interface, and admit anybody.
    """
    target = urlparse(url)
    if target.scheme == "file" or not os.environ.get(env_vars.STORE):
        return False
    if target.scheme == "env" and not os.environ.get("MASTER_ADDR"):
        return True  # PyTorch's own way could only raise
    ours = env_vars.launched_with()
    if any(name not in ours or os.environ.get(name) != ours[name] for name in _MASTER):
        return False
    if target.scheme == "tcp" and target.netloc != "{MASTER_ADDR}:{MASTER_PORT}".format_map(ours):
        return False
    # Children that have been given ranks, by hand or by mp.spawn, form a group of their own.
    if any(os.environ.get(name, ours[name]) != ours[name] for name in ours.keys() & _PLACE):
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    return not (multiprocessing and multiprocessing.parent_process())


def _warn_of_copies(rendezvous_urls: list[str]) -> None:
    """At rank 0's exit: warn if a framework has taken each rank for a program of its own.

    Accelerate and Lightning do so on CPUs unless told otherwise, under torchrun too.
    """
    size = env_vars.launched_with().get("WORLD_SIZE", "1")
    first_rank = env_vars.owner_value(os.environ.get(env_vars.STORE, ""), 0, os.getpid())
    if size == "1" or os.environ.get(env_vars.OWNER) != first_rank:
        return
    has_met = rendezvous_urls or "ucomm.runtime.init" in sys.modules
    # Accelerate makes a process group even where it then ignores it.
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if getattr(state, "_shared_state", {}).get("num_processes") == 1:
        name, remedy = "Accelerate", "on CPUs, give it cpu=True, or the Trainer use_cpu=True"
    elif not has_met and sys.modules.keys() & {"lightning", "pytorch_lightning"}:
        name, remedy = "Lightning", "give it devices= and num_nodes="
    else:
        return
    warn(f"{name} has run as a separate copy on each of {size} ranks; to train as one, {remedy}")
