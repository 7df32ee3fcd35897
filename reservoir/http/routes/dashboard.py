"""The dashboard: three static files, which hold no data and so need no token."""

from importlib.resources import files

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


def routes() -> list[Route]:
    return [
        _static("/", "dashboard.html", "text/html"),
        _static("/dashboard.css", "dashboard.css", "text/css"),
        _static("/dashboard.js", "dashboard.js", "text/javascript"),
        Route("GET", "", _add_slash, role=None),
    ]


def _static(path: str, name: str, media_type: str) -> Route:
    content = (files("reservoir.http") / "static" / name).read_bytes()
    headers = _HEADERS | {"Content-Type": f"{media_type}; charset=utf-8"}

    async def serve(request: web.Request, body: bytes) -> web.Response:
        return web.Response(body=content, headers=headers)

    return Route("GET", path, serve, role=None)


async def _add_slash(request: web.Request, body: bytes) -> web.Response:
    """When mounted under a prefix, the page's relative links need the final slash."""
    raise web.HTTPTemporaryRedirect(f"./{request.rel_url.raw_name}/")
