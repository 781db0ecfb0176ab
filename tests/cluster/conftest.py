"""The fixtures that provide a cluster of several hosts."""

import tempfile
from pathlib import Path

import pytest
from support.clusters import Cluster, part


def _cluster(**options):
    # pytest's own folders are too deep for Unix sockets.
    with tempfile.TemporaryDirectory() as folder, Cluster(3, Path(folder), **options) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def cluster():
    """Three hosts, which need no root."""
    yield from _cluster()


@pytest.fixture(scope="module")
def real_cluster():
    """Three hosts, on which servers can change users."""
    part("nsenter")
    yield from _cluster(as_root=True)
