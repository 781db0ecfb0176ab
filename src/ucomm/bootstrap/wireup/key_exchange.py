"""Encrypts rank 0's invitation for each other rank, over a channel that anybody can use.

A Diffie-Hellman exchange protects against readers. Only a shared secret protects against writers,
so each side also signs with one from the user's private folder. A rank requires that signature if
the others can be expected to see its folder. It decides that locally, since anything on the channel
may be forged.
"""

import hashlib
import hmac
import os
import secrets
from contextlib import suppress

from ucomm._util import env_vars
from ucomm._util.session_dir import is_on_shared_file_system, jobs_folder, user_secret
from ucomm.errors import ConfigError

# The group ffdhe2048 of RFC 7919, whose generator is 2.
_PRIME = int(
    "FFFFFFFFFFFFFFFFADF85458A2BB4A9AAFDC5620273D3CF1D8B9C583CE2D3695A9E13641146433FBCC939DCE"
    "249B3EF97D2FE363630C75D8F681B202AEC4617AD3DF1ED5D5FD65612433F51F5F066ED0856365553DED1AF3"
    "B557135E7F57C935984F0C70E0E68B77E2A689DAF3EFE8721DF158A136ADE73530ACCA4F483A797ABC0AB182"
    "B324FB61D108A94BB2C8E3FBB96ADAB760D7F4681D4F42A3DE394DF4AE56EDE76372BB190B07A7C8EE0A6D70"
    "9E02FCE1CDF7E2ECC03404CD28342F619172FE9CE98583FF8E4F1232EEF28183C3FE3B1B4C6FAD733BB5FCBC"
    "2EC22005C58EF1837D1683B2C6F34A26C1B2EFFA886B423861285C97FFFFFFFFFFFFFFFF",
    16,
)
_KEY_BYTES, _TAG_BYTES = 256, 32
_EXPONENT_BITS = 256


class KeyExchange:
    """One rank's side of the exchange. Methods raise ConfigError with only a reason.

    With ``UCOMM_TOKEN`` set, the text holds no secret, and no signature is made or required.
    """

    def __init__(self, is_one_host: bool) -> None:
        self._exponent = secrets.randbits(_EXPONENT_BITS) | 1 << _EXPONENT_BITS
        self._public_key = pow(2, self._exponent, _PRIME).to_bytes(_KEY_BYTES)
        self._secret = b""
        self._common_folder: str | None = None  # if signatures are demanded
        if not os.environ.get(env_vars.TOKEN):
            with suppress(*(() if is_one_host else (ConfigError,))):  # a home may be read-only
                folder = jobs_folder(is_one_host)
                self._secret = user_secret(folder)
                if is_one_host or is_on_shared_file_system(folder):
                    self._common_folder = folder

    def request(self, rank: int) -> bytes:
        """Return the signed public key that this rank sends to rank 0."""
        return self._signed(f"from {rank}", self._public_key)

    def encrypt(self, text: str, rank: int, request: bytes) -> bytes:
        """On rank 0: the reply to a rank's request, from which only that rank gets the text."""
        public_key = self._verified(f"from {rank}", request, rank)
        key = self._common_key(public_key, rank)
        body = _xor_stream(key, text.encode())
        reply = self._public_key + hmac.digest(key, body, "sha256") + body
        return self._signed(f"to {rank} {public_key.hex()}", reply)

    def decrypt(self, rank: int, reply: bytes) -> str:
        """The text in rank 0's reply to this rank's request."""
        reply = self._verified(f"to {rank} {self._public_key.hex()}", reply, 0)
        key = self._common_key(reply[:_KEY_BYTES], 0)
        tag, body = reply[_KEY_BYTES:][:_TAG_BYTES], reply[_KEY_BYTES + _TAG_BYTES :]
        if not hmac.compare_digest(tag, hmac.digest(key, body, "sha256")):
            raise ConfigError(
                f"rank 0's reply is not for this process: another claims to be rank {rank}, or has "
                f"altered the reply. Set {env_vars.TOKEN} for all ranks to keep strangers out"
            )
        return _xor_stream(key, body).decode(errors="replace")

    def _common_key(self, public_key: bytes, sender: int) -> bytes:
        number = int.from_bytes(public_key)
        if len(public_key) != _KEY_BYTES or not 1 < number < _PRIME - 1:
            raise ConfigError(f"the public key of rank {sender} is malformed")
        common = pow(number, self._exponent, _PRIME).to_bytes(_KEY_BYTES)
        return hmac.digest(common, b"".join(sorted([public_key, self._public_key])), "sha256")

    def _signed(self, purpose: str, message: bytes) -> bytes:
        return hmac.digest(self._secret, f"{purpose}:".encode() + message, "sha256") + message

    def _verified(self, purpose: str, signed: bytes, sender: int) -> bytes:
        message = signed[_TAG_BYTES:]
        if self._common_folder and not hmac.compare_digest(signed, self._signed(purpose, message)):
            raise ConfigError(
                f"rank {sender} has not proven the secret in folder {self._common_folder}: it does "
                "not see that folder, or another process has claimed its place. Set "
                f"{env_vars.JOBS_DIR} to a folder that all ranks see, or {env_vars.TOKEN} for all"
            )
        return message


def _xor_stream(key: bytes, data: bytes) -> bytes:
    stream = hashlib.shake_256(key).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, stream, strict=True))
