"""The dashboard's web application. It only reads, and no request names a file."""

import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden, NotFound
from werkzeug.routing import Map, Rule
from werkzeug.utils import send_file

from repertory.actors.reporting.dashboard import pages, prometheus
from repertory.actors.reporting.runs import RunReader, RunRecord, run_folders
from repertory.actors.runtime.system.addresses import is_loopback
from repertory.core.errors import UsageError

_ROUTES = Map(
    [
        Rule("/", endpoint="home", methods=["GET"]),
        Rule("/metrics", endpoint="metrics", methods=["GET"]),
        Rule("/live.js", endpoint="script", methods=["GET"]),
        Rule("/run/<key>", endpoint="run", methods=["GET"]),
        Rule("/run/<key>/video/<int:env_steps>", endpoint="video", methods=["GET"]),
    ]
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store"}


class Dashboard:
    """A WSGI application that shows the runs at some paths, and any that appear there later.

    Args:
        paths: Run directories, or folders of them.
        local: Whether it listens on loopback. It then refuses a request under any other name, which is how a
            web page of somebody else's would reach it.
    """

    def __init__(self, paths: Sequence[Path], *, local: bool) -> None:
        self._paths = paths
        self._local = local
        self._readers: dict[str, RunReader] = {}
        self._lock = threading.Lock()

    def __call__(self, environ: Any, start_response: Any) -> Any:
        return Request.application(self._respond)(environ, start_response)

    def _respond(self, request: Request) -> Response:
        if self._local and not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
            raise Forbidden("This dashboard answers only as localhost. To share it, start it with --host.")
        endpoint, arguments = _ROUTES.bind_to_environ(request.environ).match()
        with self._lock:
            response = self._response(request, endpoint, **arguments)
        response.headers.update(_HEADERS)
        return response

    def _response(self, request: Request, endpoint: str, key: str = "", env_steps: int = 0) -> Response:
        if endpoint == "script":
            return Response(pages.SCRIPT, mimetype="text/javascript")
        runs = self._read(only=key)
        if endpoint == "metrics":
            return Response(prometheus.exposition(list(runs.values())), content_type=prometheus.CONTENT_TYPE)
        if key and not runs:
            raise NotFound("There is no such run.")
        if endpoint == "video":
            video = self._readers[key].videos().get(env_steps)
            if not video:
                raise NotFound("There is no such video.")
            return send_file(video, request.environ, mimetype="video/mp4")
        if len(runs) == 1:
            ((only, run),) = runs.items()
            html = pages.run_page(only, run, self._readers[only], among_others=len(self._readers) > 1)
        else:
            html = pages.overview(runs)
        return Response(html.encode(errors="replace"), mimetype="text/html")

    def _read(self, only: str) -> dict[str, RunRecord]:
        """Finds the runs anew, and reads them all or the one with that key. A damaged one is left out."""
        found = {_key(folder): folder for path in self._paths for folder in run_folders(path)}
        self._readers = {key: self._readers.get(key) or RunReader(folder) for key, folder in found.items()}
        runs = {}
        for key, reader in self._readers.items():
            try:
                if only in ("", key):
                    runs[key] = reader.read()
            except (OSError, UsageError):
                continue
        return runs


def _key(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]
