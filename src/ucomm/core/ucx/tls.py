"""Parses and edits ``UCX_TLS``: a list of the transports to use, or after ``^`` of those not to."""

from collections.abc import Sequence

SHARED_MEMORY = ("sysv", "posix")

_ALL_SHARED_MEMORY = ("sm", "shm", "mm")
_BETWEEN_PROCESSES = (*SHARED_MEMORY, *_ALL_SHARED_MEMORY, "cma", "knem", "xpmem")
_WITHIN_A_HOST = (*_BETWEEN_PROCESSES, "self", "gdr_copy")
_ALIASES = {
    "sysv": _ALL_SHARED_MEMORY,
    "posix": _ALL_SHARED_MEMORY,
    "cma": ("sm", "shm"),
    "cuda_ipc": ("cuda",),
    "rc": ("ib", "rc_v", "rc_x", "rc_verbs", "rc_mlx5", "dc", "dc_x", "dc_mlx5"),
    "ud": ("ib", "ud_v", "ud_x", "ud_verbs", "ud_mlx5"),
}


def _parse(transports: str | None) -> tuple[bool, list[str]]:
    """Return whether the list excludes, and the names in it."""
    if transports is None or transports.strip() == "all":
        return True, []
    names = [name.strip().lstrip("\\") for name in transports.removeprefix("^").split(",")]
    return transports.startswith("^"), names


def allows(transports: str | None, kind: str) -> bool:
    """Whether the list allows "tcp", "sysv", "posix", "cma", "cuda_ipc", "rc" or "ud"."""
    excludes, names = _parse(transports)
    return excludes != any(name in names for name in (kind, *_ALIASES.get(kind, ())))


def allows_shared_memory(transports: str | None) -> bool:
    return any(allows(transports, kind) for kind in SHARED_MEMORY)


def allows_network(transports: str | None) -> bool:
    """Whether the list may reach another host. An unknown transport is assumed to."""
    excludes, names = _parse(transports)
    if excludes:
        return not ("tcp" in names and "ib" in names)
    return not all(name in _WITHIN_A_HOST or name.startswith(("cuda", "rocm")) for name in names)


def narrow(transports: str | None, *, one_host: bool, lacking: Sequence[str]) -> str | None:
    """Remove the ``lacking`` kinds of shared memory, and the networks that one host can spare.

    A list of transports to use is returned unchanged if no way to a peer would remain.
    """
    excludes, names = _parse(transports)
    memory = [kind for kind in SHARED_MEMORY if allows(transports, kind) and kind not in lacking]
    if excludes:
        unwanted = [*lacking]
        if one_host and memory:
            unwanted = ["tcp", "ib", *lacking]
        elif one_host and allows(transports, "tcp"):
            unwanted = ["ib", "sm"]
        return "^" + ",".join(dict.fromkeys(names + unwanted)) if unwanted else transports
    if not (memory or any(allows(transports, kind) for kind in ("tcp", "rc", "ud"))):
        return transports
    kept = [name for name in names if not (name == "tcp" and one_host and memory)]
    if any(allows(transports, kind) for kind in lacking):
        kept = [name for name in kept if name not in (*SHARED_MEMORY, *_ALL_SHARED_MEMORY)] + memory
    return transports if kept == names else ",".join(kept)


def beside_rings(transports: str | None, *, one_host: bool) -> str:
    """Remove what ucomm's rings replace: UCX's shared memory, and on one host the networks."""
    excludes, names = _parse(transports)
    if excludes:
        return "^" + ",".join(dict.fromkeys([*names, "sm", *("tcp", "ib") * one_host]))
    kept = [name for name in names if name not in (*_BETWEEN_PROCESSES, *("tcp",) * one_host)]
    return ",".join(dict.fromkeys([*kept, "self"]))  # UCX cannot start without any
