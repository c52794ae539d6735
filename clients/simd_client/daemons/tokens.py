"""Proving that one holds a token, and keeping it out of pickles and env specs."""

from __future__ import annotations

import hmac
import multiprocessing
import secrets
from multiprocessing.reduction import ForkingPickler
from typing import Any

_SEALED = "simd-sealed:"


def proof(token: str, *context: object) -> str:
    """What only a holder of `token` can say about `context`."""
    return hmac.new(token.encode(), "\n".join(map(str, context)).encode(), "sha256").hexdigest()


def matches(given: object, expected: str) -> bool:
    """Compares secrets in constant time."""
    return isinstance(given, str) and hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class _Handle(str):
    """A random name for a token. Only multiprocessing's own pickler sends the token along."""

    def __reduce__(self) -> tuple[Any, ...]:
        return seal, (str(self),)


def seal(token: str) -> str:
    """A stand-in for `token` that says nothing about it, and means it only in this program and its children."""
    if token.startswith(_SEALED):
        return _Handle(token)
    known = (handle for handle, kept in _vault().copy().items() if kept == token)
    return _keep(next(known, _SEALED + secrets.token_hex(16)), token)


def unseal(token: str) -> str | None:
    """The token itself, or None if another program sealed it."""
    return _vault().get(token) if token.startswith(_SEALED) else token


def _vault() -> dict[str, str]:
    # Where multiprocessing keeps its own authkey: children inherit it however they start, and it is never saved.
    config: dict[str, dict[str, str]] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return config.setdefault("simd_tokens", {})


def _keep(handle: str, token: str | None) -> str:
    if token is not None:
        _vault()[handle] = token
    return _Handle(handle)


# For a child that is already running, such as a pool's, and for what it sends back.
ForkingPickler.register(_Handle, lambda handle: (_keep, (str(handle), unseal(handle))))
