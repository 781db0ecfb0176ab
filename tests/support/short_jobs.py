"""Short jobs with real communicators, on each transport."""

import textwrap

import pytest

from support.jobs import TRANSPORTS

JOIN = "import numpy as np, ucomm\ncomm = ucomm.world()\n"


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    """The environment that selects a transport."""
    return TRANSPORTS[request.param]


@pytest.fixture
def ranks(launch, transport):
    """Launch code that finds ``comm`` joined."""
    return lambda size, code, *flags: launch(
        size, JOIN + textwrap.dedent(code), *flags, env=transport
    )


@pytest.fixture
def by_hand(python, transport, unused_address):
    """Start such code without the launcher, rank 0 last. Nobody reaps a rank unasked."""

    def by_hand(size, code, **variables):
        code = f"import os, signal, sys, time\n{JOIN}rank = comm.rank\n{textwrap.dedent(code)}"
        job = {"UCOMM_STORE": unused_address, "UCOMM_SIZE": str(size), "UCOMM_TOKEN": "secret"}
        return [
            python(code, env=transport | job | variables | {"UCOMM_RANK": str(rank)})
            for rank in reversed(range(size))
        ][::-1]

    return by_hand
