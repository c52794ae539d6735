"""Proving that one holds a token, and carrying one into child processes, without showing it."""

from __future__ import annotations

import hashlib
import hmac
import multiprocessing
import secrets

_SEALED = "simd-sealed:"


def proof(token: str, *context: object) -> str:
    """What only a holder of `token` can say about `context`."""
    return hmac.new(token.encode(), "\n".join(map(str, context)).encode(), "sha256").hexdigest()


def matches(given: object, expected: str) -> bool:
    """Compares secrets in constant time."""
    return isinstance(given, str) and hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def seal(token: str) -> str:
    """A stand-in for `token` that is safe in a pickle or an env spec.

    Only this program and its multiprocessing children can open it: they share a random key, which the
    standard library keeps out of pickles.
    """
    if token.startswith(_SEALED):
        return token
    nonce = secrets.token_hex(16)
    hidden = _mask(token.encode(), nonce).hex()
    return f"{_SEALED}{nonce}:{hidden}:{_tag(nonce, hidden)}"


def unseal(token: str) -> str | None:
    """The token itself, or None if another program sealed it."""
    if not token.startswith(_SEALED):
        return token
    nonce, _, rest = token[len(_SEALED) :].partition(":")
    hidden, _, tag = rest.partition(":")
    return _mask(bytes.fromhex(hidden), nonce).decode() if matches(tag, _tag(nonce, hidden)) else None


def _key() -> str:
    return bytes(multiprocessing.current_process().authkey).hex()


def _tag(nonce: str, hidden: str) -> str:
    return proof(_key(), "tag", nonce, hidden)


def _mask(raw: bytes, nonce: str) -> bytes:
    stream = hashlib.shake_256(proof(_key(), "mask", nonce).encode()).digest(len(raw))
    return bytes(a ^ b for a, b in zip(raw, stream))
