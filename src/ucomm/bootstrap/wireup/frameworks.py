"""Makes Accelerate and Lightning train as one job on CPUs, as they do on GPUs by default.

On CPUs they take each rank for a program of its own unless told otherwise, under torchrun too.
Their variables will not do instead: children would inherit those, ``devices="auto"`` and
``PartialState()`` ignore them, and Fabric's override what the program asks for.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ucomm._util import env_vars, real_mpi
from ucomm._util.format import warn
from ucomm._util.interpreter import program_name
from ucomm.bootstrap.wireup.wrappers import is_owner, may_run_as_copies

rendezvous_urls: list[str] = []
"""Where PyTorch has been asked to meet the other ranks."""


def adjust_defaults() -> None:
    """In a job of several ranks, adjust each framework as it is imported, and check at the exit."""
    if env_vars.launched_with().get("WORLD_SIZE", "1") != "1" and not may_run_as_copies():
        sys.meta_path.insert(0, _AfterImport())
        atexit.register(_warn_of_copies)


def _uses_ucomm() -> bool:
    return "ucomm.runtime.init" in sys.modules


def _trains_with_the_job() -> bool:
    """Whether this is a rank that leaves its communication to PyTorch.

    One that has called ucomm or MPI itself may well train a model of its own, as in a sweep.
    """
    has_group = rendezvous_urls or sys.modules["torch.distributed"].is_initialized()
    return bool(has_group or not _uses_ucomm()) and "LOCAL_WORLD_SIZE" in os.environ and is_owner()


def _adjust_accelerate(module: Any) -> None:
    """Make ``cpu=True`` the default where there is no other device."""
    initialize = module.PartialState.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, cpu: bool = False, **options: Any) -> None:
        if not (cpu or self.initialized) and _trains_with_the_job():
            # With DeepSpeed it forms one job anyway, and cpu=True would switch that off.
            uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
            cpu = not uses_deepspeed and self.default_device.type == "cpu"
        initialize(self, cpu, **options)

    module.PartialState.__init__ = __init__


def _adjust_lightning(module: Any) -> None:
    """Make ``devices="auto"`` mean this host's ranks on CPUs."""
    count = module.CPUAccelerator.auto_device_count
    module.CPUAccelerator.auto_device_count = staticmethod(
        lambda: int(os.environ["LOCAL_WORLD_SIZE"]) if _trains_with_the_job() else count()
    )


_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_ADJUSTMENTS: dict[str, Callable[[Any], None]] = {
    "accelerate.state": _adjust_accelerate,
    **{f"{package}.accelerators.cpu": _adjust_lightning for package in _LIGHTNING},
}


class _AfterImport:
    """An import hook that applies `_ADJUSTMENTS` to modules that have just been run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADJUSTMENTS else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    with suppress(AttributeError):  # another release must still be importable
                        _ADJUSTMENTS[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _warn_of_copies() -> None:
    """At the exit: report it if a framework has still taken each rank for a program of its own."""
    # Accelerate makes a process group even where it then ignores it.
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if getattr(state, "_shared_state", {}).get("distributed_type") == "NO":
        name, remedy = "Accelerate", "on CPUs, give it cpu=True, or the Trainer use_cpu=True"
    elif not (rendezvous_urls or _uses_ucomm()) and sys.modules.keys() & _LIGHTNING:
        name, remedy = "Lightning", "give it devices= and num_nodes="
    else:
        return
    if not is_owner():
        from ucomm.bootstrap.wireup.copies import note_job_of_one

        note_job_of_one()
    elif os.environ.get(env_vars.RANK) == "0":
        warn(
            f"{name} has run as a separate copy on each of {os.environ.get(env_vars.SIZE)} ranks; "
            f"to train as one, {remedy}. If copies are wanted, set "
            f"{real_mpi.ALLOWED}={program_name(sys.orig_argv)}"
        )
