"""Serves the web page at `/` and its static files under `/page`. There is no build step."""

import os
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import PathLike, StaticFiles
from starlette.types import Scope

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# `mimetypes` reads the host's configuration, and a browser does not run a module that has the wrong type.
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _PageFiles(StaticFiles):
    """Static files with the page's security headers and host-independent content types."""

    def file_response(
        self, full_path: PathLike, stat_result: os.stat_result, scope: Scope, status_code: int = 200
    ) -> Response:
        response = super().file_response(full_path, stat_result, scope, status_code)
        response.headers.update(_HEADERS)
        response.headers["Content-Type"] = _CONTENT_TYPES.get(Path(full_path).suffix, "application/octet-stream")
        return response


def add_page(app: FastAPI) -> None:
    """Add the page's routes to `app`. They require no API key, because the files contain no data."""
    page_files = _PageFiles(directory=_STATIC_DIRECTORY)
    app.mount("/page", page_files)

    @app.get("/", include_in_schema=False)
    async def get_index(request: Request) -> Response:
        return await page_files.get_response("index.html", request.scope)
