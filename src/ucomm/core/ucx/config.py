"""Reads the UCX settings that the user or the site has made, in variables or in ``ucx.conf``.

ucomm passes its own defaults as environment variables, which would override the files. UCX has no
call that says where a value came from, so the files are parsed here too, by UCX's rules.
"""

import ctypes
import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress

# A section applies only where such lines match what these functions of UCX return.
_CONDITIONS = {
    "CPU vendor": "ucs_cpu_vendor_name",
    "CPU model": "ucs_cpu_model_name",
    "Product name": "ucs_sys_dmi_product_name",
}
_SYSTEM_FOLDER_END = b"/etc/ucx\0"

_from_files: dict[str, str] = {}


def given(name: str) -> str | None:
    """Return the user's value of a setting, named without ``UCX_``; None if there is none."""
    return os.environ.get(f"UCX_{name}", _from_files.get(f"UCX_{name}"))


def read_files(libucs_path: str, library: ctypes.CDLL | None) -> None:
    """Read the ``ucx.conf`` files. Call it when UCX loads, since UCX reads them only then.

    Sections with hardware conditions are skipped unless there is a ``library`` to evaluate them.
    """
    folders = [
        _system_folder(libucs_path),
        os.path.join(os.path.dirname(libucs_path), "../etc/ucx"),
        os.environ.get("HOME"),
        os.environ.get("UCX_CONFIG_DIR"),
        ".",
    ]
    _from_files.clear()
    for folder in filter(None, folders):
        with suppress(OSError), open(f"{folder}/ucx.conf", "rb") as file:
            _from_files.update(_settings_in(file.read().decode("utf-8-sig", "replace"), library))


def _system_folder(libucs_path: str) -> str | None:
    """Return the configuration folder compiled into libucs, which only its strings reveal."""
    with suppress(OSError, ValueError), open(libucs_path, "rb") as file:
        text = file.read()
        end = text.index(_SYSTEM_FOLDER_END)
        return os.fsdecode(text[text.rindex(b"\0", 0, end) + 1 : end] + _SYSTEM_FOLDER_END[:-1])
    return None


def _settings_in(text: str, library: ctypes.CDLL | None) -> Iterator[tuple[str, str]]:
    """Yield the names and values in an INI file, from the sections whose conditions hold."""
    section, name, applies = "", "", True
    for line in text.splitlines():
        content = re.split(r"\s;", line.strip())[0].strip()
        if not content or content[0] in "#;":
            continue
        if name and line[0].isspace():  # a further line of a value, which replaces the earlier
            value = line.strip()
        elif heading := re.match(r"\[(.*?)\]", content):
            applies |= heading[1] != section
            section, name = heading[1], ""
            continue
        elif setting := re.match(r"(.*?)\s*[=:]\s*(.*)", content):
            name, value = setting.groups()
        else:
            continue
        if name in _CONDITIONS:
            applies = applies and _matches(library, _CONDITIONS[name], value)
        elif applies:
            yield name, value


def _matches(library: ctypes.CDLL | None, function: str, pattern: str) -> bool:
    """Whether the string that a function of UCX returns matches a glob pattern."""
    if library is None or not hasattr(library, function):
        return False
    ask = ctypes.CFUNCTYPE(ctypes.c_char_p)((function, library))
    return fnmatch.fnmatchcase((ask() or b"").decode(errors="replace").lower(), pattern.lower())
