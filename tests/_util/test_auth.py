"""The challenge-response that the store, ports and asyncio endpoints share."""

import pytest

from ucomm._util.auth import Challenge


def test_two_sides_with_one_key_accept_each_other():
    server, client = Challenge(b"key", is_server=True), Challenge(b"key", is_server=False)
    assert server.verify(client.nonce, client.prove(server.nonce))
    assert client.verify(server.nonce, server.prove(client.nonce))


@pytest.mark.parametrize(
    ("key", "roles"), [(b"other", (b"server", b"client")), (b"key", (b"listener", b"caller"))]
)
def test_a_proof_for_another_key_or_protocol_is_rejected(key, roles):
    server, client = Challenge(b"key", is_server=True), Challenge(key, is_server=False, roles=roles)
    assert not server.verify(client.nonce, client.prove(server.nonce))
    assert not client.verify(server.nonce, server.prove(client.nonce))


def test_a_proof_cannot_be_reflected_or_replayed():
    server, client = Challenge(b"key", is_server=True), Challenge(b"key", is_server=False)
    assert not server.verify(server.nonce, server.prove(server.nonce))
    assert not Challenge(b"key", is_server=True).verify(client.nonce, client.prove(server.nonce))
