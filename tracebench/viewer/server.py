"""Serves the viewer's pages on loopback, to requests whose path starts with a random token."""

import secrets
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from http import HTTPStatus
from os import strerror
from tempfile import NamedTemporaryFile
from urllib.parse import parse_qs

lazy from aiohttp import web

from tracebench.errors import TracebenchError
from tracebench.loopback import HOST, LoopbackServer, run_in_thread
from tracebench.viewer import batch_pages, run_pages
from tracebench.viewer.cache import NoBatchError, ViewerCache
from tracebench.viewer.query import Query
from tracebench.viewer.templating import VIEWER_POLICY, render_page

_RENDERERS_BY_PAGE: dict[str, Callable[[ViewerCache, Query], str]] = {
    "": batch_pages.render_overview,
    "batches": batch_pages.render_batch_list,
    "batch": batch_pages.render_overview,
    "answer": batch_pages.render_comparison_summary,
    "report": batch_pages.render_report,
    "runs": batch_pages.render_run_list,
    "gradings": batch_pages.render_gradings,
    "run": run_pages.render_run,
    "event": run_pages.render_event,
}
_RESPONSE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": f"{VIEWER_POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ViewerServer(LoopbackServer):
    """Inside `with`, serves the pages for `cache` on `port`, or on a free port if that is 0. `url` has the token."""

    def __init__(self, cache: ViewerCache, port: int = 0) -> None:
        try:
            super().__init__(self._serve_page, port)
        except OSError as error:
            cause = strerror(error.errno or 0)
            raise TracebenchError(f"--port {port}: {cause}. Omit --port to use a free port.") from error
        self._cache = cache
        self._token = secrets.token_urlsafe(24)
        self.url += f"/{self._token}/"

    async def _serve_page(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET":
            return web.Response(status=HTTPStatus.NOT_IMPLEMENTED)
        status, html = await run_in_thread(lambda: self._render_page(request.headers.get("Host", ""), request.raw_path))
        return web.Response(status=status, body=html.encode(errors="replace"), headers=_RESPONSE_HEADERS)

    def _render_page(self, host: str, target: str) -> tuple[HTTPStatus, str]:
        """Return the status and HTML for the request target `target` with the Host header `host`."""
        path, _, query = target.partition("?")
        token, slash, page = path.removeprefix("/").partition("/")
        # Checking the host name prevents DNS rebinding. The port is not checked, because a tunnel may change it.
        is_local = host.lower().partition(":")[0] in (HOST, "localhost")
        if not (is_local and slash and token.isascii() and secrets.compare_digest(token, self._token)):
            return HTTPStatus.FORBIDDEN, "Open the complete URL that `tracebench view` printed.\n"
        # Read before the page's data, so that a change in between causes an update.
        version = str(self._cache.store.data_version)
        if page == "version":
            return HTTPStatus.OK, version
        if page not in _RENDERERS_BY_PAGE:
            status, html = HTTPStatus.NOT_FOUND, render_page("error", message="There is no such page.")
        else:
            try:
                status, html = HTTPStatus.OK, _RENDERERS_BY_PAGE[page](self._cache, Query(parse_qs(query)))
            except NoBatchError:
                status, html = HTTPStatus.OK, render_page("empty", path=str(self._cache.store.path))
            except TracebenchError as error:
                status, html = HTTPStatus.BAD_REQUEST, render_page("error", message=str(error))
        return status, html.replace("<main ", f'<main data-version="{version}" ', 1)


@contextmanager
def open_in_browser(url: str) -> Iterator[None]:
    """Open `url` through a redirect file that only this user can read, since any user can read a browser's argv."""
    with NamedTemporaryFile("w", prefix="tracebench-view-", suffix=".html") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={escape(url)}">')
        file.flush()
        webbrowser.open(f"file://{file.name}")
        yield
