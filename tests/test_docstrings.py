"""Every public name has a docstring. A compiled class's fields may be described by the class's."""

import importlib
import inspect
import sys
import types

import pytest

MODULES = ["", ".MPI", ".aio", ".aio.exceptions", ".bootstrap", ".core", ".cuda"]
INTEGRATIONS = ["dask", "jax", "torch"]
# Other systems find these by entry points, and hand them to their users.
HANDED_OUT = {
    "ucomm.integrations.pytest.plugin": ["comm"],
    "ucomm.integrations.dask_comm": [
        "UcommBackend",
        "UcommComm",
        "UcommConnector",
        "UcommListener",
    ],
    "ucomm.integrations.torch.group": ["ProcessGroupUcomm"],
    "ucomm.integrations.torch.work": ["Work"],
}


def is_own(kind, package):
    return kind.__module__.partition(".")[0] == package


def undocumented_members(kind, package):
    bases = [base for base in kind.__mro__ if is_own(base, package)]
    described = " ".join(base.__doc__ or "" for base in bases)
    for name in {name for base in bases for name in vars(base) if not name.startswith("_")}:
        # An override may leave its description to the method that it replaces.
        versions = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
        versions = [getattr(each, "__func__", each) for each in versions]
        is_field = isinstance(versions[0], types.GetSetDescriptorType | types.MemberDescriptorType)
        can_have_one = callable(versions[0]) or hasattr(versions[0], "__get__")
        if is_field and f"``{name}``" in described:
            continue
        if can_have_one and not any(each.__doc__ for each in versions):
            yield name


def undocumented(module, names):
    """Of the module, those names and their classes' members. A constant has its type's."""
    package = module.__name__.partition(".")[0]
    missing = set() if module.__doc__ else {module.__name__}
    for name in names:
        value = getattr(module, name)
        if not value.__doc__:
            missing.add(name)
        kind = value if inspect.isclass(value) else type(value)
        missing |= {f"{kind.__name__}.{each}" for each in undocumented_members(kind, package)}
    return sorted(missing)


def report(*module_names):
    for module in map(importlib.import_module, module_names):
        names = HANDED_OUT.get(module.__name__) or module.__all__
        assert names
        for name in undocumented(module, names):
            print(f"{module.__name__}: {name}")


# In a process of its own, because importing ucomm.MPI joins a job.
def test_the_packages_names(start):
    modules = [f"ucomm{name}" for name in MODULES]
    assert start(__file__, *modules).succeed() == ""


@pytest.mark.libraries
def test_the_integrations_names(start):
    modules = [f"ucomm.integrations.{name}" for name in INTEGRATIONS]
    assert start(__file__, *modules, *HANDED_OUT).succeed() == ""


def test_omissions_are_found():
    source = """
class Base:
    "Has ``described``."
    __slots__ = "described", "field"
    def replaced(self): "Text."
    def inherited(self): ...
class Kind(Base):
    def replaced(self): ...
    def _private(self): ...
    @property
    def size(self): ...
    @classmethod
    def make(cls): ...
def function(): ...
"""
    module = types.ModuleType("sample")
    exec(source, vars(module))
    assert " ".join(undocumented(module, ["Kind", "function"])) == (
        "Kind Kind.field Kind.inherited Kind.make Kind.size function sample"
    )


if __name__ == "__main__":
    report(*sys.argv[1:])
