"""Wait reports name a regular team in a few numbers, and the monitor reads the same ranks back."""

import json
import random

import pytest

from ucomm.bootstrap.monitor.deadlock_detector import DeadlockDetector
from ucomm.bootstrap.monitor.rank_sets import pack_ranks
from ucomm.bootstrap.monitor.schema import Validator
from ucomm.bootstrap.monitor.wait_graph import WaitGraph

SIZE = 4096


def read_back(packed):
    agreement = {"name": "", "members": packed, "value": 0, "last_try": False}
    return list(Validator(SIZE).read_agreement(json.dumps(agreement).encode())["members"])


@pytest.mark.parametrize(
    ("ranks", "items"),
    [
        (range(SIZE), 1),
        (range(SIZE - 1, -1, -1), 1),
        (range(5, SIZE, 64), 1),
        ([rank for rank in range(SIZE) if rank != 77], 2),
    ],
)
def test_a_regular_set_is_a_few_items(ranks, items):
    assert len(pack_ranks(ranks)) == items
    assert read_back(pack_ranks(ranks)) == sorted(ranks)


def test_any_set_is_read_back():
    generator = random.Random(0)
    for _ in range(300):
        ranks = generator.choices(range(SIZE - 30, SIZE), k=generator.randrange(60))
        assert read_back(pack_ranks(ranks)) == sorted(set(ranks))


@pytest.mark.parametrize(
    "packed", [[[0, SIZE + 1, 1]], [[0, 9, 0]], [[9, 0, -1]], [[0, 9]], [[0, SIZE, 1]] * 2, [SIZE]]
)
def test_a_set_that_the_job_cannot_have_is_refused(packed):
    with pytest.raises(ValueError):
        read_back(packed)


def test_a_deadlock_is_found_among_4096_ranks_that_each_report_a_few_hundred_bytes():
    """Rank 7 waits for a message from rank 9, and all others in a barrier."""
    team, reports = pack_ranks(range(SIZE)), {}
    for rank in range(SIZE):
        edge = {"any": [9]} if rank == 7 else {"queue": "0"}
        running = {"sequence": 1, "queued": 1, "moves": 0, "needs": team, "team": team}
        report = {
            "waits": [{"serial": 1, "text": "a call", "edges": [edge | {"team": team}]}],
            "queues": {"0": {"sequence": 0, "queued": 0} if rank == 7 else running},
            "traffic": {},
            "uncertainty": "",
            "same_process": [],
            "finalizing": False,
        }
        reports[rank] = Validator(SIZE).read_report(json.dumps(report).encode())
    missing = DeadlockDetector(SIZE, 60, {}).agreements.missing
    assert WaitGraph(reports, missing, certain=True).cycles() == {7: {9}, 9: {7}}
