"""Checks the token, and bounds the body, before anything parses a request."""

from collections import Counter
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simd.errors import Refusal
from simd.serving.identity import Identity
from simd.serving.rest.bodies import Stalled, read_json_body
from simd.serving.rest.pages import content_policy
from simd.serving.rest.problems import error_response
from simd_client.daemons import tokens

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, identity: Identity, public: Collection[str], refusals: Counter[str]) -> None:
        self._app, self._identity, self._public, self._refusals = app, identity, public, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # Uvicorn still knows to leave the body out.
        send = _with_headers(send, {**_HEADERS, "Content-Security-Policy": content_policy(scope["path"])})
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if self._identity.tls and scope["scheme"] != "https":
            detail = "this daemon speaks only TLS. Write https://, or upgrade simd-client, which needs no scheme"
            response = error_response(426, "tls_required", detail)
            response.headers["Connection"] = "close"
            await response(scope, receive, send)
        elif scheme.lower() == "bearer" and tokens.matches(given.strip(), self._identity.token):
            scope["state"]["connection"].trust()
            await self._serve(scope, receive, send)
        elif scope["path"] in self._public and scope["method"] == "GET":
            await self._app(scope, receive, send)
        else:
            self._refusals["unauthorized"] += 1
            detail = f"the token is {'wrong' if given else 'missing'}; run `simd token` on the daemon's host to get it"
            await error_response(401, "unauthorized", detail)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_json_body(Headers(scope=scope), receive)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            response = error_response(refusal.status, refusal.code, str(refusal))
            if isinstance(refusal, Stalled):
                response.headers["Connection"] = "close"
            await response(scope, receive, send)
            return
        # Whatever it was labelled: `curl -d` says that it sends a form.
        MutableHeaders(scope=scope)["Content-Type"] = "application/json"
        await self._app(scope, _replay(body, receive), send)


def _with_headers(send: Send, headers: dict[str, str]) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(headers)
        await send(message)

    return sending


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
