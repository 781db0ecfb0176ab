"""Which receive gets which message."""

import random
import subprocess
import sys
import time

import numpy as np
import pytest
from support.jobs import clean_environment
from support.ranks import FRAGMENTED, LARGE, PATIENCE, TINY, assert_same, noise, on_ranks

import ucomm
from ucomm import ANY
from ucomm.bootstrap.store.daemon import start_store_process

COLLIDING_KEYS = "4kmTdp31jBA", "iMliwc5TUJA"
SIZES = [LARGE, TINY, FRAGMENTED, 0, LARGE, 300, FRAGMENTED, TINY, 8000, TINY]


@on_ranks(2)
def test_messages_of_every_protocol_keep_their_order(comm):
    messages = [noise(nbytes, seed) for seed, nbytes in enumerate(SIZES * 3)]
    for posted_first in (False, True):
        if comm.rank == 1 and posted_first:
            receives = [comm.irecv(0) for _ in messages]
        comm.barrier()
        if comm.rank == 0:
            sends = [comm.isend(message, 1) for message in messages]
        comm.barrier()
        if comm.rank == 0:
            ucomm.wait_all(sends)
            continue
        arrived = ucomm.wait_all(receives) if posted_first else [comm.recv(0) for _ in messages]
        for actual, expected in zip(arrived, messages, strict=True):
            assert_same(actual, expected)


@on_ranks(2)
def test_order_holds_while_credit_runs_out_and_returns(comm):
    def message(index):
        return np.arange(index, index + (12_000, 1, 40)[index % 3])

    if comm.rank == 0:
        sends = [comm.isend(message(index), 1) for index in range(600)]
        comm.barrier()
        assert not sends[-3].test(), "the credit was meant to run out for the larger ones"
        comm.barrier()
        sends += [comm.isend(message(index), 1) for index in range(600, 1200)]
        ucomm.wait_all(sends)
    else:
        comm.barrier()
        comm.barrier()
        for index in range(1200):
            assert_same(comm.recv(0), message(index))


@on_ranks(2)
def test_a_later_tag_can_be_received_before_an_earlier_large_message(comm):
    other = 1 - comm.rank
    sends = [comm.isend(noise(nbytes, tag), other, tag) for tag, nbytes in enumerate(SIZES)]
    for tag, nbytes in reversed(list(enumerate(SIZES))):
        assert_same(comm.recv(other, tag), noise(nbytes, tag))
    ucomm.wait_all(sends)


@on_ranks(2)
def test_a_message_goes_to_the_oldest_receive_that_matches(comm):
    patterns = [(0, 5), (ANY, ANY), (0, ANY), (ANY, 5), (0, 5), (ANY, 5), (0, ANY), (ANY, ANY)]
    if comm.rank == 1:
        unrelated = [comm.irecv(1, ANY), comm.irecv(0, 6), comm.irecv(ANY, "5")]
        receives = [comm.irecv(*pattern) for pattern in patterns]
    comm.barrier()
    if comm.rank == 0:
        for index in range(len(patterns)):
            comm.send(index, 1, 5)
    else:
        assert ucomm.wait_all(receives) == list(range(len(patterns)))
        assert all(request.cancel() for request in unrelated)


@on_ranks(2)
def test_random_traffic_matches_as_a_plain_queue_would(comm):
    tags = [0, 1, 2**63 - 1, "", "key", *COLLIDING_KEYS]
    for seed in range(12):
        chance = random.Random(seed)
        sent = [(chance.choice(tags), chance.choice([1, 1, 3000, 40_000])) for _ in range(60)]
        waiting, plan = list(range(len(sent))), []
        while waiting:
            tag = chance.choice([ANY, sent[chance.choice(waiting)][0]])
            index = next(i for i in waiting if tag is ANY or sent[i][0] == tag)
            waiting.remove(index)
            plan.append((chance.choice([0, ANY]), tag, index, ucomm.Status()))
        early = (0, 30, 60)[seed % 3]

        def post(steps):
            return [comm.irecv(source, tag, status=status) for source, tag, _, status in steps]

        requests = post(plan[:early]) if comm.rank == 1 else []
        comm.barrier()
        if comm.rank == 0:
            requests = [comm.isend(np.arange(i, i + n), 1, tag) for i, (tag, n) in enumerate(sent)]
            ucomm.wait_all(requests)
            continue
        arrived = ucomm.wait_all(requests + post(plan[early:]))
        for array, (_, _, index, status) in zip(arrived, plan, strict=True):
            tag, length = sent[index]
            assert_same(array, np.arange(index, index + length))
            assert (status.source, status.tag, status.nbytes) == (0, tag, 8 * length)


@on_ranks(3)
def test_any_source_hears_everyone_and_keeps_each_senders_order(comm):
    sends = [comm.isend((comm.rank, i, noise(n)), 0, i) for i, n in enumerate(SIZES)]
    if comm.rank == 0:
        heard = {rank: [] for rank in range(3)}
        status = ucomm.Status()
        for _ in range(3 * len(SIZES)):
            sender, index, data = comm.recv(status=status)
            assert (status.source, status.tag) == (sender, index)
            assert_same(data, noise(SIZES[index]))
            heard[sender].append(index)
        assert heard == {rank: list(range(len(SIZES))) for rank in range(3)}
    ucomm.wait_all(sends)


@on_ranks(3)
def test_communicators_and_collectives_do_not_see_each_others_messages(comm):
    backwards = comm.split(0, -comm.rank)
    anything = comm.irecv()
    backwards.send(comm.rank, (backwards.rank + 1) % 3)
    assert comm.allgather(comm.rank) == [0, 1, 2]
    status = ucomm.Status()
    assert backwards.recv(status=status) == (comm.rank + 1) % 3
    assert status.source == (backwards.rank - 1) % 3
    assert anything.cancel()


@on_ranks(2)
def test_a_send_to_self_does_not_wait_and_is_a_snapshot(comm):
    for nbytes in (0, TINY, FRAGMENTED, 5 * LARGE):
        x = noise(nbytes)
        comm.send(x, comm.rank)
        comm.send({"x": x[::-1]}, comm.rank)
        x[:] = 0
        assert_same(comm.recv(comm.rank), noise(nbytes))
        assert_same(comm.recv()["x"], noise(nbytes)[::-1])

        out = np.zeros(2 * nbytes, np.uint8)
        receive = comm.irecv(comm.rank, out=out[::2])
        comm.send(noise(nbytes)[::-1], comm.rank)
        assert_same(receive.wait(), noise(nbytes)[::-1])
        assert not out[1::2].any()


@on_ranks(2)
def test_keys_are_exact(comm):
    keys = ["", "0", 0, "a", "A", "a\0", "\0a", "\u00e9", "e\u0301", "鍵🔑", "\ud800"]
    keys += ["k" * 1024, "k" * 1023 + "j", "\u00e9" * 512]
    other, status = 1 - comm.rank, ucomm.Status()
    for nbytes in (TINY, FRAGMENTED, LARGE // 4):
        sends = [comm.isend(noise(nbytes, i), other, key) for i, key in enumerate(keys * 2)]
        for index, key in reversed(list(enumerate(keys))):
            assert_same(comm.recv(other, key, status=status), noise(nbytes, index))
            assert status.tag == key
        for key in keys:
            assert comm.probe().tag == key
            comm.recv(status=status)
            assert status.tag == key
        ucomm.wait_all(sends)


@on_ranks(2)
def test_keys_with_the_same_hash_stay_apart(comm):
    from ucomm.runtime.p2p.payloads import key_tag

    first, second = COLLIDING_KEYS
    assert key_tag(first.encode()) == key_tag(second.encode())
    other = 1 - comm.rank
    posted = comm.irecv(other, second)
    comm.barrier()
    comm.send("first", other, first)
    comm.probe(other, first)
    assert not posted.test()
    assert comm.probe(ANY, second, block=False) is None
    comm.barrier()
    comm.send("posted", other, second)
    comm.send("queued", other, second)
    assert posted.wait() == "posted"
    assert comm.recv(ANY, second) == "queued"
    assert comm.recv(other, first) == "first"


@on_ranks(2, ["shm"])
def test_bad_ranks_and_tags_are_refused_before_anything_is_sent(comm):
    refusals = [
        (ValueError, "dest is 2, but the ranks are 0 to 1", lambda: comm.send(1, 2)),
        (ValueError, "dest is -1", lambda: comm.isend(1, -1)),
        (ValueError, "source is -1", lambda: comm.recv(-1)),
        (ValueError, "source is 2", lambda: comm.probe(2)),
        (ValueError, "dest is 2", lambda: comm.sendrecv(1, dest=2, source=0)),
        (ValueError, "source is 2", lambda: comm.sendrecv(1, dest=0, source=2)),
        (TypeError, "dest", lambda: comm.send(1, ANY)),
        (TypeError, "dest", lambda: comm.send(1, None)),
        (TypeError, "dest", lambda: comm.send(1, 0.0)),
        (TypeError, "source", lambda: comm.recv(None)),
        (ValueError, "negative", lambda: comm.send(1, 0, -1)),
        (ValueError, "negative", lambda: comm.recv(0, -1)),
        (ValueError, "64 bits", lambda: comm.send(1, 0, 2**63)),
        (TypeError, "tag", lambda: comm.send(1, 0, b"key")),
        (TypeError, "ANY is only for receiving", lambda: comm.send(1, 0, ANY)),
        (TypeError, "ANY is only", lambda: comm.sendrecv(1, dest=0, source=0, tag=ANY)),
        (ValueError, "1024 bytes, but this has 1025", lambda: comm.send(1, 0, "k" * 1025)),
        (ValueError, "this has 1026", lambda: comm.irecv(0, "\u00e9" * 513)),
        (TypeError, "ucomm.Status", lambda: comm.recv(status={})),
        (ValueError, "timeout", lambda: comm.send(1, 0, timeout=-1)),
        (ValueError, "timeout", lambda: comm.recv(timeout=float("nan"))),
        (TypeError, "timeout", lambda: comm.recv(timeout="1")),
    ]
    for kind, text, call in refusals:
        with pytest.raises(kind, match=text):
            call()
    comm.barrier()
    comm.send("only", np.int8(1 - comm.rank), np.uint64(7))
    assert comm.recv() == "only"
    assert comm.probe(block=False) is None


@on_ranks(2)
def test_probe_describes_a_message_and_leaves_it(comm):
    other = 1 - comm.rank
    for nbytes in (0, TINY, FRAGMENTED, LARGE):
        assert comm.probe(block=False) is None
        comm.barrier()
        send = comm.isend(noise(nbytes), other, "probed")
        while comm.probe(block=False) is None:
            pass
        for status in comm.probe(), comm.probe(other, "probed"), comm.probe(ANY, "probed"):
            assert (status.source, status.tag, status.nbytes) == (other, "probed", nbytes)
        assert comm.probe(comm.rank, block=False) is None
        assert comm.probe(other, 0, block=False) is None
        assert_same(comm.recv(out=np.empty(status.nbytes, np.uint8)), noise(nbytes))
        send.wait()


@on_ranks(2)
def test_the_status_of_a_refused_message_says_how_to_receive_it(comm):
    comm.send(np.arange(4), 1 - comm.rank, "wide")
    status = ucomm.Status()
    with pytest.raises(ucomm.MismatchError):
        comm.recv(out=np.zeros(2, int), status=status)
    assert (status.source, status.tag, status.nbytes) == (1 - comm.rank, "wide", 32)
    assert_same(comm.recv(status.source, status.tag), np.arange(4))


@pytest.mark.lengthy
def test_any_source_waits_until_no_other_rank_is_left():
    def rank(comm):
        if comm.rank > 0:
            time.sleep(1.3 * (comm.rank - 1))  # long enough for the receiver to look around
            return comm.send(comm.rank, 0)
        assert sorted([comm.recv(), comm.recv()]) == [1, 2]
        for call in comm.probe, comm.recv:
            with pytest.raises(ucomm.RankFailedError, match="every other rank") as caught:
                call(timeout=PATIENCE)
            assert caught.value.ranks == (1, 2)
        comm.send("own", 0)
        return comm.recv()

    assert ucomm.spawn(rank, n=3)[0] == "own"


RANK_1_DIES = """
import os, sys, ucomm

comm = ucomm.init(store=sys.argv[1], rank=int(sys.argv[2]), size=3, token="secret")
comm.barrier()
if comm.rank == 1:
    comm.recv(0)
    os._exit(1)
if comm.rank == 2:
    comm.send(None, 0)
    comm.recv(0)
else:
    comm.recv(2)
    try:
        comm.sendrecv(None, dest=1, source=ucomm.ANY)
    except ucomm.RankFailedError as error:
        print(error.ranks)
    comm.send(None, 2)
"""


@pytest.mark.lengthy
def test_any_source_stops_waiting_once_a_rank_has_died():
    command = [sys.executable, "-c", RANK_1_DIES, start_store_process("127.0.0.1:0", "secret")]
    options = {"env": clean_environment(), "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(3)]
    try:
        assert [rank.communicate(timeout=PATIENCE)[0] for rank in ranks] == ["(1,)\n", "", ""]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
