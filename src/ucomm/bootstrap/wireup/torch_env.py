"""What the variables that ``ucomm.run`` sets in torchrun's place mean to a PyTorch program."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import urlparse

from ucomm._util import env_vars
from ucomm.bootstrap.wireup import frameworks

_MASTER = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_PLACE = {"RANK", "WORLD_SIZE"}

Handler = Callable[..., Iterator[Any]]


def prefer_job_store(handlers: dict[str, Handler], through_job: Handler) -> None:
    """Wrap PyTorch's rendezvous handlers, so that the launcher's address leads to the job."""

    def rendezvous(original: Handler, url: str, **options: Any) -> Iterator[Any]:
        frameworks.rendezvous_urls.append(url)
        if _leads_to_job(url):
            return through_job(url, **options)
        if os.environ.get("WORLD_SIZE") != "1":
            from ucomm.bootstrap.wireup import copies

            copies.note_meeting()
        return original(url, **options)

    for scheme in "env", "tcp", "file":
        handlers[scheme] = partial(rendezvous, handlers[scheme])
    frameworks.adjust_defaults()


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
