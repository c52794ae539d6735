"""The dashboard and the API reference. They are static files, and hold nothing that needs the token."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

FILES = {
    "/": _FOLDER / "dashboard.html",
    "/docs": _FOLDER / "reference.html",
    **{f"/static/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js", ".svg")},
}


def _endpoint(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()  # Now, so that an upgrade on disk cannot mix versions under a running daemon.

    async def serve() -> Response:
        return Response(content, media_type=_MEDIA_TYPES[file.suffix])

    return serve


def router() -> APIRouter:
    pages = APIRouter(include_in_schema=False)
    for path, file in FILES.items():
        pages.add_api_route(path, _endpoint(file))
    return pages
