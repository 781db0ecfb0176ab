"""Which shared libraries a process has loaded."""

import os


def mapped_libraries(prefix: str, pid: int | str = "self") -> list[str]:
    """The paths of those whose name starts with ``prefix``; none for another user's process."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as file:
            paths = [os.fsdecode(line.split(maxsplit=5)[-1].rstrip(b"\n")) for line in file]
    except OSError:
        return []
    return [path for path in dict.fromkeys(paths) if os.path.basename(path).startswith(prefix)]
