"""The dashboard and the API reference. They are static files, and hold nothing that needs the token."""

from importlib.resources import files
from pathlib import Path

from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("static")
_SWAGGER_UI = Path(str(files("fastapi_offline")), "static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_FILES = {
    "/": _FOLDER / "dashboard.html",
    "/docs": _FOLDER / "reference.html",
    **{f"/static/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js", ".svg")},
    **{f"/static/{name}": _SWAGGER_UI / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
# Read now, so that an upgrade on disk cannot mix versions under a running daemon.
_RESPONSES = {path: Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix]) for path, file in _FILES.items()}
_RESPONSES["/docs/"] = RedirectResponse("../docs")  # Relative, for a reverse proxy's prefix.
ROUTES = [Route(path, response, methods=["GET"]) for path, response in _RESPONSES.items()]

# The pages hold the token, so nothing on this origin may run or reach anything but the daemon's own files.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def content_policy(path: str) -> str:
    if path == "/docs":  # Swagger UI turns the spec's Markdown into markup, and has its icons inline.
        return f"{_POLICY}; img-src 'self' data: blob:"
    return f"{_POLICY}; img-src 'self'; require-trusted-types-for 'script'"
