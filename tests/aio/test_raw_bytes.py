"""An asyncio endpoint deals in memory, whatever an array's class makes of it."""

import numpy as np
from support.endpoints import in_loop, pair


class WithUnit(np.ndarray):
    def __array_ufunc__(self, *_):
        return NotImplemented


@in_loop
async def test_a_subclass_with_its_own_meaning_is_sent_and_filled_as_bytes():
    client, server = await pair()
    out = np.zeros(3).view(WithUnit)
    await client.send(np.arange(3.0).view(WithUnit))
    assert await server.recv(out) == 24
    assert out.tolist() == [0, 1, 2]
