from collections.abc import Sequence

def plan_send(
    transports: Sequence[str], fragment: int, address: int, nbytes: int, rendezvous: bool
) -> tuple[str, int, bool]: ...
