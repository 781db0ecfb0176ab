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

    from ucomm.integrations.torch.patches import patch_checks_for_gloo

    patch_checks_for_gloo()
    distributed.Backend.register_backend(
        "ucomm", _create_group, extended_api=True, devices=["cpu", "cuda"]
    )
    if type(getattr(distributed.Backend, "_plugins", None)) is dict:
        distributed.Backend._plugins = _Plugins(distributed.Backend._plugins)
    distributed.register_rendezvous_handler("ucomm", _job_rendezvous)
    if "UCOMM_STORE" in os.environ:
        from ucomm.bootstrap.wireup import torch_env

        torch_env.prefer_job_store(handlers, _job_rendezvous)


class _Plugins(dict[str, Any]):
    """PyTorch's table of backend plugins, with ucomm hidden from ``keys()``.

    Once that lists any plugin, PyTorch gives a group such as "cpu:gloo" no default backend.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "UCOMM"}.keys()


def _create_group(description: Any, options: object) -> object:
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.integrations.torch.create_group import create_group

    return create_group(description, options)


def _job_rendezvous(url: str, **options: Any) -> Iterator[Any]:
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.integrations.torch.job_store import join_job

    yield join_job(url)
