"""The ``torch.distributed`` backend named ``ucomm``.

Every ``import torch`` imports this module and calls `register`, so the rest waits until a
program asks for the backend.
"""

import os
from collections.abc import Iterator
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Make the backend and ``init_method="ucomm://"`` known. PyTorch calls this as it loads.

    Only a program that runs with ``TORCH_DEVICE_BACKEND_AUTOLOAD=0`` needs to.
    """
    import torch

    distributed = getattr(torch, "distributed", None)
    if distributed is None or not distributed.is_available():
        return
    if "ucomm" in distributed.Backend.backend_list:
        return
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    distributed.Backend.register_backend(
        "ucomm", _create_group, extended_api=True, devices=["cpu", "cuda"]
    )
    if type(getattr(distributed.Backend, "_plugins", None)) is dict:
        distributed.Backend._plugins = _Plugins(distributed.Backend._plugins)
    distributed.register_rendezvous_handler("ucomm", _meet_in_job)
    from_variables = handlers["env"]

    def meet(url: str, **options: Any) -> Iterator[Any]:
        # Without MASTER_ADDR, PyTorch's own way could only raise.
        in_job = os.environ.get("UCOMM_STORE") and not os.environ.get("MASTER_ADDR")
        meeting: Iterator[Any] = (_meet_in_job if in_job else from_variables)(url, **options)
        return meeting

    if "UCOMM_STORE" in os.environ:
        handlers["env"] = meet


class _Plugins(dict[str, Any]):
    """Once it lists any plugin, PyTorch gives a group such as "cpu:gloo" no default backend."""

    def keys(self) -> Any:
        return {name: None for name in self if name != "UCOMM"}.keys()


def _create_group(description: Any, options: object) -> object:
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.integrations.torch.joining import create_group

    return create_group(description)


def _meet_in_job(url: str, **options: Any) -> Iterator[Any]:
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.integrations.torch.job_store import meet

    yield meet(url)
