"""The HTTP server. It admits, limits and reads requests, and passes their calls on to be answered."""

import asyncio
import functools
import hmac
import logging
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

import prometheus_client
from aiohttp import web
from aiohttp.http import HttpProcessingError

from repertory.actors.runtime.system import descriptors
from repertory.actors.runtime.system.addresses import is_loopback
from repertory.actors.serving import openapi
from repertory.actors.serving.access import Credentials
from repertory.actors.serving.calls import Answer, Call, CallReader
from repertory.actors.serving.encodings import JSON, MSGPACK, Encoding, Refusal
from repertory.core.settings.external import ServerSettings

log = logging.getLogger(__name__)
# Bytes that are not HTTP get their 400, but must not let a client fill the log.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

MOST_CONNECTIONS = 4096
_MOST_WAITING = 16384  # calls without an answer
_SPARE_FILES = 128  # that connections leave to the rest of the process
_POSTS = {f"/v1/{kind}": kind for kind in ("start", "act", "reward", "end", "batch")}
_GETS = ("/health", "/metrics", "/openapi.json")
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)


def _most_connections() -> int:
    """Raises the limit on open files as far as it may, and returns how many connections can have."""
    soft, hard = descriptors.limits()
    soft = max(soft, min(MOST_CONNECTIONS + _SPARE_FILES, hard))
    descriptors.set_soft_limit(soft)
    return min(MOST_CONNECTIONS, soft - _SPARE_FILES)


class _Connections(web.Server):
    """aiohttp's server, which here closes at once a connection that is one too many."""

    most = MOST_CONNECTIONS

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self.connections) > self.most:
            asyncio.get_running_loop().call_soon(transport.abort)  # by when its handler has been started


class Server:
    """Serves the protocol on the running event loop, from whose thread all its methods must be called.

    Args:
        reader: Reads the requests' bodies.
        on_calls: Is given all the calls that arrived together. Each must come back through `deliver`.
        health: Returns what `/health` adds to its status.

    Attributes:
        registry: The figures that `/metrics` gives. The owner may add its own.
    """

    def __init__(
        self,
        settings: ServerSettings,
        credentials: Credentials,
        reader: CallReader,
        on_calls: Callable[[list[Call]], None],
        health: Callable[[], dict[str, Any]],
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        self._reader = reader
        self._on_calls = on_calls
        self._health = health
        self._arrived: list[Call] = []
        self._unanswered: set[Call] = set()
        self._closed: Refusal | None = None
        self._trusted_host = ""  # the last `Host` header that was found to be loopback
        self.registry = prometheus_client.CollectorRegistry()
        self._calls = prometheus_client.Counter(
            "repertory_calls", "Calls that were answered.", ["call", "status"], registry=self.registry
        )
        self._counters: dict[tuple[str, int], Any] = {}
        self._seconds = prometheus_client.Histogram(
            "repertory_request_seconds",
            "The time from a request to its answer.",
            buckets=_SECONDS,
            registry=self.registry,
        )

    async def start(self, listener: socket.socket) -> None:
        """Starts to take connections from a socket that listens."""
        settings, tls = self._settings, self._credentials.tls
        loop = self._loop = asyncio.get_running_loop()
        make_request: Any = web.BaseRequest
        self._connections = _Connections(
            self._respond,
            request_factory=functools.partial(
                make_request, loop=loop, client_max_size=settings.max_request_bytes
            ),
            keepalive_timeout=settings.request_timeout,  # which covers the headers too
            auto_decompress=False,
            access_log=None,
            logger=log,
        )
        self._connections.most = _most_connections()
        self._acceptor = await loop.create_server(
            self._connections,
            sock=listener,
            backlog=MOST_CONNECTIONS,
            ssl=tls,
            ssl_handshake_timeout=settings.request_timeout if tls else None,
        )

    def deliver(self, answers: Iterable[tuple[Call, Answer]]) -> None:
        """Sends each call its answer."""
        for call, answer in answers:
            self._unanswered.discard(call)
            if not call.future.done():
                call.future.set_result(answer)

    def refuse_all(self, refusal: Refusal) -> None:
        """Gives this answer to every call that waits, and to every later one."""
        self._closed = refusal
        self.deliver([(call, refusal) for call in self._unanswered])

    async def stop(self) -> None:
        """Takes no more connections, finishes the requests that are under way, and closes."""
        self._acceptor.close()
        self._connections.pre_shutdown()
        await self._connections.shutdown(timeout=1)

    async def _respond(self, request: web.BaseRequest) -> web.Response:
        began = time.perf_counter()
        encoding = MSGPACK if "msgpack" in request.headers.get("Content-Type", "") else JSON
        kind = _POSTS.get(request.path)
        answer: Answer
        try:
            self._admit(request)
            if not kind or request.method != "POST":
                return self._page(request)
            parsed = encoding.parsed(await self._body(request))
            if kind == "batch":
                answer = await self._batch(parsed, encoding)
            else:
                answer = await self._submit(self._reader.read(kind, parsed, encoding))
        except Refusal as refusal:
            answer = refusal
        self._seconds.observe(time.perf_counter() - began)
        body = encoding.encode(self._counted(kind or "other", answer))
        if not isinstance(answer, Refusal):
            return web.Response(body=body, content_type=encoding.media_type)
        response = web.Response(body=body, status=answer.status, content_type=encoding.media_type)
        if answer.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if answer.status == 408:
            response.force_close()
        return response

    def _counted(self, kind: str, answer: Answer) -> dict[str, Any]:
        """Counts an answer, and returns its body."""
        key = kind, answer.status if isinstance(answer, Refusal) else 200
        if key not in self._counters:
            self._counters[key] = self._calls.labels(*key)
        self._counters[key].inc()
        return answer.body() if isinstance(answer, Refusal) else answer

    def _admit(self, request: web.BaseRequest) -> None:
        """Refuses a request without the token. Where there is none, it refuses one that a web page made."""
        headers = request.headers
        if token := self._credentials.token:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            valid = scheme.lower() == "bearer" and hmac.compare_digest(given.encode(errors="replace"), token)
            if not valid and request.path != "/health":
                raise Refusal(401, "Authorization", "it should be `Bearer` and the server's token")
            return
        if "Origin" in headers:
            raise Refusal(403, "Origin", "a server without a token does not answer web pages")
        host = headers.get("Host", "localhost")
        if host != self._trusted_host:
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if not is_loopback(name):
                raise Refusal(403, "Host", "a server without a token answers only as localhost")
            self._trusted_host = host

    def _page(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        if path not in _POSTS and path not in _GETS:
            raise Refusal(404, "path", f"it should be one of {', '.join([*_POSTS, *_GETS])}")
        if path in _POSTS or request.method not in ("GET", "HEAD"):
            raise Refusal(405, "method", f"it should be {'POST' if path in _POSTS else 'GET'}")
        if path == "/metrics":
            text = prometheus_client.generate_latest(self.registry)
            return web.Response(body=text, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})
        if path == "/openapi.json":
            page = openapi.document(self._reader.schema, token=bool(self._credentials.token))
        elif self._closed:
            raise self._closed
        else:
            page = {"status": "ok"} | self._health()
        return web.Response(body=JSON.encode(page), content_type=JSON.media_type)

    async def _body(self, request: web.BaseRequest) -> bytes:
        most, seconds = self._settings.max_request_bytes, self._settings.request_timeout
        try:
            if (request.content_length or 0) > most:
                raise web.HTTPRequestEntityTooLarge(most, 0)
            if request.content.is_eof():  # It is all here, as it nearly always is.
                return await request.read()
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with asyncio.timeout(seconds):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(413, "body", f"it is larger than the limit of {most:,} bytes") from None
        except TimeoutError:
            raise Refusal(408, "body", f"it did not arrive within {seconds:g} s") from None
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "body", "it broke off") from None

    async def _batch(self, parsed: Any, encoding: Encoding) -> Answer:
        calls = encoding.calls(parsed)
        futures = []
        for kind, body in calls:
            try:
                futures.append(self._submit(self._reader.read(kind, body, encoding)))
            except Refusal as refusal:
                futures.append(self._loop.create_future())
                futures[-1].set_result(refusal)
        return {
            "answers": [
                self._counted(kind, await each) for (kind, _), each in zip(calls, futures, strict=True)
            ]
        }

    def _submit(self, call: Call) -> "asyncio.Future[Answer]":
        if self._closed:
            raise Refusal(self._closed.status, None, str(self._closed))
        if len(self._unanswered) >= _MOST_WAITING:
            raise Refusal(503, None, "too many calls are waiting; try again")
        call.future = self._loop.create_future()
        self._unanswered.add(call)
        if not self._arrived:  # This runs after the other requests that are ready now have been read.
            self._loop.call_soon(self._pass_on)
        self._arrived.append(call)
        return call.future

    def _pass_on(self) -> None:
        calls, self._arrived = self._arrived, []
        self._on_calls(calls)
