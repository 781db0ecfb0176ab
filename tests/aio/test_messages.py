"""What travels over an endpoint, with both ends in one process."""

import array
import asyncio
import enum
import pickle

import numpy as np
import pytest
from support.endpoints import EAGER, LARGE, SIZES, SMALL, in_loop, pair, pattern, started, until

import ucomm
from ucomm import aio
from ucomm.aio import multipart


@pytest.fixture(autouse=True, params=["shm", "tcp"])
def transport(request):
    if request.param == "tcp":
        aio.init({"TLS": "tcp"})
    return request.param


@pytest.mark.parametrize("nbytes", SIZES)
@in_loop
async def test_bytes_arrive_whichever_side_starts(nbytes, transport):
    client, server = await pair()
    assert client.transport == server.transport == transport
    for seed, (sender, receiver) in enumerate([(client, server), (server, client)] * 2):
        data, out = pattern(nbytes, seed), np.zeros(nbytes + 3, np.uint8)
        steps = [sender.send(data), receiver.recv(out)]
        outcomes = await asyncio.gather(*(steps if seed < 2 else reversed(steps)))
        assert set(outcomes) == {None, nbytes}
        assert out.tobytes() == data.tobytes() + bytes(3)


@in_loop
async def test_every_kind_of_buffer_is_its_bytes_in_c_order():
    client, server = await pair()
    grid = np.arange(24.0).reshape(4, 6)
    region = ucomm.BufferRegion(np.arange(5, dtype="i2"))
    kinds = [b"abc", bytearray(b"de"), memoryview(b"fghi")[::2], array.array("i", [1, 2]), region]
    kinds += [grid, grid.T, grid[::-1, 1::2], grid.astype(">f8"), np.array(7), grid.astype("M8[s]")]
    for data in kinds:
        await client.send(data)
        expected = np.asarray(data if isinstance(data, np.ndarray) else memoryview(data)).tobytes()
        assert await server.recv_obj() == expected

    wide, swapped = np.zeros((4, 12)), np.zeros((4, 6), ">f8")
    region.alloc_host(grid.nbytes)
    for out in wide[:, ::2], swapped, region:
        await client.send(grid)
        await server.recv(out)
    assert (wide[:, ::2] == grid).all() and not wide[:, 1::2].any()
    assert swapped.tobytes() == bytes(region) == grid.tobytes()


@in_loop
async def test_what_is_no_buffer_is_refused_before_anything_happens():
    client, server = await pair()
    for data in "text", {"a": 1}, None, np.array([object()]):
        with pytest.raises(TypeError, match="serialise it first"):
            await client.send(data)
    with pytest.raises(TypeError, match="serialise it first"):
        await client.send_multi([pattern(LARGE), "text"])
    with pytest.raises(TypeError, match="a tag is a number"):
        await client.send(b"x", tag=object())
    await client.send(b"kept")
    with pytest.raises(ValueError, match="read-only"):
        await server.recv(bytes(4))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(client)
    assert await server.recv_obj() == b"kept"


class Colour(enum.Enum):
    RED = "red"


@in_loop
async def test_tags_match_by_value_and_only_on_their_endpoint():
    client, server = await pair()
    other_client, other_server = await pair()
    tags = [None, 0, 1, -1, 2**64 - 1, 2**80, "1", b"1", "", ("a", 1), ("a", "1"), 0.5, Colour.RED]
    for index, tag in enumerate(tags):
        await other_client.send(b"other", tag=tag)
        await client.send(bytes([index]), tag=tag)
    for index, tag in reversed(list(enumerate(tags))):
        assert await server.recv_obj(tag=tag) == bytes([index])
        assert await other_server.recv_obj(tag=tag) == b"other"
    await client.send(b"n", tag=np.int8(5))
    assert await server.recv_obj(tag=5) == b"n"


@in_loop
async def test_concurrent_sends_and_receives_pair_up_in_order():
    client, server = await pair()
    messages = [pattern(SIZES[seed % 4], seed) for seed in range(40)]
    outs = [np.zeros_like(message) for message in messages]
    await asyncio.gather(*map(server.recv, outs), *map(client.send, messages))
    assert all(map(np.array_equal, outs, messages))


@in_loop
async def test_more_than_the_credit_can_be_sent_ahead_of_its_receives():
    client, server = await pair()
    sends = [await started(client.send(pattern(EAGER, seed))) for seed in range(60)]
    await client.send(b"last", tag=1)
    assert await server.recv_obj(tag=1) == b"last"
    assert not sends[-1].done()
    for seed in range(60):
        assert await server.recv_obj() == pattern(EAGER, seed).tobytes()
    await asyncio.gather(*sends)


@in_loop
async def test_a_blind_receive_gives_what_was_sent_and_keeps_its_place():
    client, server = await pair()
    sent = [pattern(LARGE), np.arange(6.0).reshape(2, 3).T, np.array(1 + 2j), np.ones((0, 3), "i2")]
    futures = [server.recv_future() for _ in sent]
    _, last, *_ = await asyncio.gather(
        server.recv_future(tag="t"), server.recv_obj(), *map(client.send, [*sent, b"end"]),
        client.send(b"tagged", tag="t"),
    )  # fmt: skip
    for future, data in zip(futures, sent, strict=True):
        np.testing.assert_array_equal(await future, data, strict=True)
    assert (type(last), last) == (bytearray, b"end")
    await client.send(np.zeros(2, "i1,i2"))
    np.testing.assert_array_equal(await server.recv_future(), np.zeros(6, "u1"), strict=True)


@in_loop
async def test_objects_are_bytes_from_the_allocator():
    client, server = await pair()
    await client.send_obj(pickle.dumps(print), tag="t")
    with pytest.raises(ZeroDivisionError):
        await server.recv_obj(tag="t", allocator=lambda n: n / 0)
    with pytest.raises(aio.UCXMsgTruncated):
        await server.recv_obj(tag="t", allocator=lambda n: bytearray(n - 1))
    got = await server.recv_obj(tag="t", allocator=lambda n: np.empty(n, "u1"))
    assert got.tobytes() == pickle.dumps(print)


@in_loop
async def test_lists_of_frames_stay_whole_among_each_other():
    client, server = await pair()
    lists = [[], [b""], [pattern(size, size) for size in [*SIZES, 16383, 16384, 1]] * 2]
    lists += [[pattern(LARGE, 9), np.arange(6.0)[::2]], [bytes([n % 256]) for n in range(3000)]]
    received = await asyncio.gather(
        *(server.recv_multi(tag="m") for _ in lists),
        *(client.send_multi(frames, tag="m") for frames in lists),
    )
    for frames, got in zip(lists, received, strict=False):
        assert [frame.tobytes() for frame in got] == [memoryview(f).tobytes() for f in frames]
        assert all(frame.flags.writeable and frame.ctypes.data % 16 == 0 for frame in got)


@in_loop
async def test_active_messages_are_apart_from_others_and_use_the_allocator():
    client, server = await pair()
    await client.send(b"tagless")
    assert not server.am_probe()
    _, got = await asyncio.gather(client.am_send(pattern(LARGE)), server.am_recv())
    np.testing.assert_array_equal(got, pattern(LARGE), strict=True)
    aio.register_am_allocator(bytearray, "host")
    aio.register_am_allocator(lambda _: pytest.fail("this is for devices"), "cuda")
    await client.am_send(np.arange(2, dtype="u2"))
    await until(server.am_probe)
    got = await server.am_recv()
    assert (type(got), got) == (bytearray, b"\0\0\1\0")
    assert await server.recv_obj() == b"tagless"
    with pytest.raises(ValueError, match="'host' or 'cuda'"):
        aio.register_am_allocator(bytearray, "disk")


@in_loop
async def test_a_stream_has_no_boundaries():
    client, server = await pair()
    data = pattern(LARGE + EAGER + 20)
    pieces = np.split(data, [3, 3, 10, LARGE + 10])
    wide = np.zeros((len(data), 2), np.uint8)
    outs = np.split(wide[:, 0], [1, 1, 5, 500, LARGE + 100, len(data) - 1])
    await asyncio.gather(*map(client.stream_send, pieces), *map(server.stream_recv, outs))
    assert np.array_equal(wide[:, 0], data) and not wide[:, 1].any()


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@in_loop
async def test_probing_and_taking_by_handle(nbytes):
    client, server = await pair()
    assert not server.tag_probe(tag=4)
    sends = asyncio.gather(client.send(pattern(nbytes), tag=4), client.send(b"next", tag=4))
    await until(lambda: server.tag_probe(tag=4))
    seen = server.tag_probe(tag=4)
    assert (seen.matched, seen.length, seen.sender_tag, seen.handle) == (True, nbytes, 4, None)
    removed = server.tag_probe(tag=4, remove=True)
    assert await server.recv_obj(tag=4) == b"next"
    out = np.zeros(nbytes, np.uint8)
    await server.recv_with_handle(out, removed)
    assert np.array_equal(out, pattern(nbytes))
    with pytest.raises(ValueError, match="unused match"):
        await server.recv_with_handle(out, removed)
    await sends


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@in_loop
async def test_a_small_buffer_raises_with_both_sizes_and_loses_nothing(nbytes):
    client, server = await pair()
    send = await started(client.send(pattern(nbytes)))
    for _ in range(2):
        with pytest.raises(aio.UCXMsgTruncated, match=f"has {nbytes} bytes.* room for 5"):
            await server.recv(bytearray(5))
    assert await server.recv_obj() == pattern(nbytes).tobytes()
    await send


@in_loop
async def test_a_send_that_finishes_at_once_never_pauses():
    client, server = await pair()
    for step in client.send(b"warm"), server.recv(bytearray(4)), client.flush():
        await step
    for send in client.send(b"tiny"), client.send(pattern(4000), tag=1), client.am_send(b"a"):
        with pytest.raises(StopIteration):
            send.send(None)


@in_loop
async def test_receives_that_never_wait_still_let_the_loop_run():
    client, server = await pair()
    for _ in range(5000):
        await client.send(b"x")
    await client.flush()
    await client.send(b"", tag="all there")
    await server.recv_obj(tag="all there")
    turns, out = [], bytearray(2)
    asyncio.get_running_loop().call_soon(turns.append, 1)
    for _ in range(5000):
        assert await server.recv(out) == 1
    assert turns


@in_loop
async def test_forced_tags_belong_to_the_process():
    (client, _server), (_client, other_server) = await pair(), await pair()
    out = np.zeros(LARGE, np.uint8)
    await asyncio.gather(aio.recv(out, tag=7), client.send(pattern(LARGE), 7, force_tag=True))
    assert np.array_equal(out, pattern(LARGE))
    await client.send(b"hi", tag=7, force_tag=True)
    assert await other_server.recv_future(tag=7, force_tag=True) == b"hi"
    await client.send_multi([b"a", pattern(EAGER)], tag=7, force_tag=True)
    assert list(map(len, await other_server.recv_multi(tag=7, force_tag=True))) == [1, EAGER]


@pytest.mark.lengthy
@in_loop
async def test_any_number_of_large_frames_may_wait_for_their_receive():
    client, server = await pair()
    count, size = 21_000, 16 << 10
    data = pattern(count + size)
    sending = await started(client.send_multi([data[at : at + size] for at in range(count)]))
    received = await server.recv_multi()
    await sending
    assert {len(frame) for frame in received} == {size}
    assert [frame[-1] for frame in received] == list(data[size - 1 : -1])


@in_loop
async def test_a_small_frame_does_not_keep_a_long_list_in_memory():
    client, server = await pair()
    sent = [pattern(4000, seed) for seed in range(200)]
    _, frames = await asyncio.gather(client.send_multi(sent), server.recv_multi())
    assert [frame.tobytes() for frame in frames] == [frame.tobytes() for frame in sent]
    assert all(frame.flags.owndata for frame in frames)


@in_loop
async def test_only_the_limit_on_its_size_bounds_the_number_of_frames(monkeypatch):
    monkeypatch.setattr(multipart, "_FEW_FRAMES", 10)
    client, server = await pair(max_message_size=10_000)
    await client.send_multi([b""] * 100)
    with pytest.raises(aio.UCXExceedsLimitError, match="max_message_size is 10000"):
        await server.recv_multi()
    server.max_message_size = 100_000
    assert len(await server.recv_multi()) == 100
