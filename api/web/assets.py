"""Styles and scripts. plotly's JavaScript is served from its wheel."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

_plotly = distribution("plotly")

PLOTLY_PATH = f"/plotly-{_plotly.version}.js"


def install(pages: FastAPI) -> None:
    """Serves the styles and scripts, which need no sign-in."""
    pages.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))

    @pages.get(PLOTLY_PATH)
    def plotly(request: Request) -> Response:
        # It is megabytes long, and its address changes with its version, so a browser fetches it once.
        headers = {"Cache-Control": "public, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(gzip.decompress(_packed_plotly()), 200, headers, "text/javascript")
        return Response(_packed_plotly(), 200, headers | {"Content-Encoding": "gzip"}, "text/javascript")


@cache
def _packed_plotly() -> bytes:
    path = Path(str(_plotly.locate_file("plotly/package_data/plotly.min.js")))
    return gzip.compress(path.read_bytes(), compresslevel=1)
