"""Mutual challenge-response authentication with a shared token, which itself is never sent.

Each side sends a random nonce, and then an HMAC of both nonces. This module only computes. The
store, ports and asyncio endpoints each send the bytes in their own way, in this order::

    server: its protocol's magic bytes, nonce
    client: nonce, proof
    server: ACCEPTED, proof        (or REFUSED)
"""

import hmac
import os

from ucomm.errors import ConfigError

NONCE_BYTES = 16
PROOF_BYTES = 32
ACCEPTED, REFUSED = b"+", b"-"


def token_key(token: str) -> bytes:
    """Check a job's token, and return it as the key for a `Challenge`."""
    if not isinstance(token, str):
        raise TypeError(f"a store token is a string, not {type(token).__name__}")
    if not token:
        raise ConfigError("the store token is empty; give every rank the same random string")
    return token.encode(errors="surrogatepass")


def proof(key: bytes, role: bytes, server_nonce: bytes, client_nonce: bytes) -> bytes:
    """The HMAC by which one side shows that it holds the key."""
    return hmac.digest(key, role + server_nonce + client_nonce, "sha256")


class Challenge:
    """One side of one handshake. Send ``nonce`` and `prove`'s result, and `verify` the peer's.

    ``roles`` names the server and the client. They are hashed into the proofs, so that a proof
    cannot be sent back to its maker, or used in a protocol that has other names.
    """

    def __init__(
        self, key: bytes, *, is_server: bool, roles: tuple[bytes, bytes] = (b"server", b"client")
    ) -> None:
        self.nonce = os.urandom(NONCE_BYTES)
        self._key = key
        self._is_server = is_server
        self._own_role, self._peer_role = roles if is_server else roles[::-1]

    def prove(self, peer_nonce: bytes) -> bytes:
        return self._proof_of(self._own_role, peer_nonce)

    def verify(self, peer_nonce: bytes, peer_proof: bytes) -> bool:
        """Return whether the peer holds the key. The comparison takes constant time."""
        return hmac.compare_digest(peer_proof, self._proof_of(self._peer_role, peer_nonce))

    def _proof_of(self, role: bytes, peer_nonce: bytes) -> bytes:
        nonces = (self.nonce, peer_nonce) if self._is_server else (peer_nonce, self.nonce)
        return proof(self._key, role, *nonces)
