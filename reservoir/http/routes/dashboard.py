"""The dashboard: static files, which hold no data and so need no token."""

from importlib.resources import files
from importlib.resources.abc import Traversable

from aiohttp import web

from reservoir.http.gate import Route

# Trusted Types makes the browser itself refuse to parse a string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def routes() -> list[Route]:
    folder = files("reservoir.http") / "static"
    parts = [file for file in folder.iterdir() if file.name.endswith((".css", ".js"))]
    return [
        _static("/", folder / "index.html"),
        *(_static(f"/static/{file.name}", file) for file in parts),
        Route("GET", "", _add_slash, role=None),
    ]


def _static(path: str, file: Traversable) -> Route:
    content, media_type = file.read_bytes(), _MEDIA_TYPES[file.name.rpartition(".")[2]]
    headers = _HEADERS | {"Content-Type": f"{media_type}; charset=utf-8"}

    async def serve(request: web.Request, body: bytes) -> web.Response:
        return web.Response(body=content, headers=headers)

    return Route("GET", path, serve, role=None)


async def _add_slash(request: web.Request, body: bytes) -> web.Response:
    """When mounted under a prefix, the page's relative links need the final slash."""
    raise web.HTTPTemporaryRedirect(f"./{request.rel_url.raw_name}/")
