"""A bad message header fails its sender, and touches no memory that it should not."""

from support.jobs import TESTS

CHECKED_HEAP = {"MALLOC_PERTURB_": "165", "PYTHONFAULTHANDLER": "1"}


def test_damaged_headers_fail_only_their_peer(start, transport):
    environment = transport | CHECKED_HEAP | {"PYTHONPATH": str(TESTS)}
    process = start("-m", "support.garbling", 0, 250, env=environment).finish()
    assert (process.returncode, process.out) == (0, "survived\n"), process.err
