"""Import hooks that redirect mpi4py to ucomm, in every process under ``ucomm.run --mpi4py``.

Python runs this file at start-up. That may be another Python, which lacks ucomm, so nothing is
imported until it is needed.
"""

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_REAL_MPI = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "_util", "real_mpi.py")
_TRUSTED = ("ucomm", "_ctypes", "_struct")
_OPEN_MPI: tuple[str, ...] = ("OMPI_",)
_MPICH = ("PMI_", "MPI_LOCAL")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "lib-dynload")


class _Redirect:
    """An import hook that goes first, and loads ``ucomm.MPI`` when ``mpi4py.MPI`` is imported."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        return ModuleSpec(name, self) if name == "mpi4py.MPI" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        try:
            __import__("ucomm.MPI")
        except ModuleNotFoundError as error:
            if error.name != "ucomm":
                raise
            raise ImportError(
                f"{sys.executable} runs under ucomm.run --mpi4py, but ucomm is not installed for it"
            ) from None
        sys.modules["mpi4py.MPI"] = sys.modules["ucomm.MPI"]


class _StandIn:
    """An import hook that goes last, and loads ``stand_in.py`` if mpi4py is not installed."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != "mpi4py":
            return None
        from importlib.util import spec_from_file_location

        path = os.path.join(os.path.dirname(_HERE), "stand_in.py")
        return spec_from_file_location(name, path, submodule_search_locations=[_HERE])


def _uses_mpi(path: str) -> bool:
    """Whether an extension module is linked against an MPI library.

    This loads the shared library, as Python is about to, but does not initialize the module.
    """
    import ctypes

    try:
        return hasattr(ctypes.CDLL(path, sys.getdlopenflags()), "MPI_Init")
    except OSError as error:
        return str(error).startswith("libmpi")


def _require_allowed(module: str, package: str, path: str) -> None:
    """Raise ImportError unless the user allows a package to use a real MPI."""
    from runpy import run_path

    real_mpi = run_path(_REAL_MPI)
    if package not in real_mpi["allowed_names"](os.environ):
        raise ImportError(
            f"{module} cannot work under ucomm.run --mpi4py: it is compiled against an MPI "
            "library, which knows nothing of ucomm's ranks and communicators. Install a build "
            f"of {package} without MPI, or run the program with that MPI's mpiexec. If the program "
            f"uses {package} only within each process, set {real_mpi['ALLOWED']}={package}.",
            name=module,
            path=path,
        )


def _refuse_real_mpi() -> None:
    """Make the import of an extension module fail if it is linked against an MPI library."""
    create_module = ExtensionFileLoader.create_module

    def checked(loader: ExtensionFileLoader, spec: ModuleSpec) -> "ModuleType":
        package = spec.name.partition(".")[0]
        path = os.path.abspath(loader.path)
        if package not in _TRUSTED and not path.startswith(_STANDARD_LIBRARY) and _uses_mpi(path):
            _require_allowed(spec.name, package, path)
        return create_module(loader, spec)

    ExtensionFileLoader.create_module = checked  # type: ignore[assignment]


def _keep_mpi_variables_from_children() -> None:
    """Leave the launcher's MPI variables in `os.environ`, but let no child inherit them.

    They describe the rank. To a real MPI or its mpiexec, they would describe a broken launcher.
    """
    words = (word.partition("=") for word in os.environ.get("LAUNCHED_BY_UCOMM", "").split())
    # Under a real mpiexec that was handed ours, only the other MPI's names are stale.
    if "PMI_FD" in os.environ or "PMIX_RANK" in os.environ:
        stale = _OPEN_MPI if "PMI_FD" in os.environ else _MPICH
        for name, _, value in words:
            if name.startswith(stale) and os.environ.get(name) == value:
                del os.environ[name]
        return
    given = {name: value for name, _, value in words if name.startswith(_OPEN_MPI + _MPICH)}
    # The rank has lost them if it has called exec, or if its wrapper is a Python.
    is_restored = not all(name in os.environ for name in given) and _is_rank()
    for name, value in given.items():
        if is_restored:
            os.environ.setdefault(name, value)
        os.unsetenv(name)


def _is_rank() -> bool:
    """Ask ucomm, if this Python has it, and leave no trace: pytest objects to an early import."""
    loaded = set(sys.modules)
    try:
        from ucomm.bootstrap.wireup.wrappers import is_owner
    except ImportError:
        return os.environ.get("UCOMM_OWNER", "").endswith(f"/{os.getpid()}")
    if "ucomm" not in loaded and (mark := sys.modules["ucomm"]._import_mark) is not None:
        os.close(mark)
    for name in sys.modules.keys() - loaded:
        if name.partition(".")[0] == "ucomm":
            del sys.modules[name]
    return is_owner()


def _run_hidden_sitecustomize() -> None:
    """Run the ``sitecustomize`` that this one shadows, since Python runs only the first."""
    path = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = PathFinder.find_spec(__name__, path)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Redirect())
sys.meta_path.append(_StandIn())
_refuse_real_mpi()
_keep_mpi_variables_from_children()
_run_hidden_sitecustomize()
