"""Serves /metrics, /status, /healthz and the status page."""

import contextlib
import io
import ipaddress
import logging
import os
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Sequence
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from operator import attrgetter
from typing import Any
from urllib.parse import urlsplit

from cachetools import LRUCache

from sidecar.model import Change, History, Snapshot
from sidecar.outputs.base import Output
from sidecar.render.metrics import CONTENT_TYPE, exposition
from sidecar.render.verdict import report_json
from sidecar.settings import DEFAULT_HOST, DEFAULT_PORT, split_address
from sidecar.system.tcp import peer_user

PORTS_TO_TRY = 100
REBIND_SECONDS = 5.0
MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 16384
REQUEST_SECONDS = 5.0
STALE_SECONDS = 60.0
"""/healthz fails when analysis has published nothing for this long."""
MAX_SCRAPERS = 16
MISSED_SCRAPES = 3
SHORTEST_SCRAPE_WAIT_SECONDS = 15.0
LONGEST_SCRAPE_INTERVAL_SECONDS = 120.0
_ROOT = 0
_TEXT = "text/plain; charset=utf-8"

Reply = tuple[HTTPStatus, str, bytes]

log = logging.getLogger(__name__)


class Scrapers:
    """Who has been scraping us, and whether they have seen how the run ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: LRUCache[str, tuple[float, float]] = LRUCache(MAX_SCRAPERS)
        """By address: the last scrape, and how long after it the scraper counts as gone."""

    def served(self, address: str, headers: Message, now: float, *, final: bool) -> None:
        """Only Prometheus and its relatives count. Nobody wants to wait for another `curl`."""
        agent = headers.get("User-Agent", "")
        if "X-Prometheus-Scrape-Timeout-Seconds" not in headers and not agent.startswith("Prometheus"):
            return
        with self._lock:
            if final:
                self._seen.pop(address, None)
            elif previous := self._seen.get(address):
                self._seen[address] = now, max(SHORTEST_SCRAPE_WAIT_SECONDS, MISSED_SCRAPES * (now - previous[0]))
            else:
                self._seen[address] = now, LONGEST_SCRAPE_INTERVAL_SECONDS

    def expected(self, now: float) -> bool:
        """Whether a scraper that has not seen the end is due to come again."""
        with self._lock:
            return any(now - last < wait for last, wait in self._seen.values())


class Server(Output):
    """Answers each request, in a thread of its own, from the latest snapshot. A busy port is tried again later."""

    def __init__(
        self,
        listen: str | None,
        expose_status: bool,
        history: Callable[[], History],
        first: Snapshot,
        newer_snapshot: Callable[[], Snapshot | None] = lambda: None,
    ) -> None:
        """`newer_snapshot` is asked at each request, because a healthy run is published only every few seconds."""
        self._host, self._ports = DEFAULT_HOST, range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TO_TRY)
        if listen:
            self._host, port = split_address(listen)
            self._ports = range(port, port + 1)
        self._expose_status, self._history = expose_status, history
        self._snapshot = self._asked_for = first
        self._newer_snapshot, self._final = newer_snapshot, False
        self._published_at = time.monotonic()
        self._problem: str | None = None
        self._on_loopback = False
        self.scrapers = Scrapers()
        self.url: str | None = None
        self._bind()

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        self._snapshot, self._published_at = snapshot, time.monotonic()
        if self.url is None and self._published_at - self._tried_at >= REBIND_SECONDS:
            self._bind()

    def finish(self, snapshot: Snapshot) -> None:
        self._final = True

    def problem(self) -> str | None:
        return self._problem

    def _bind(self) -> None:
        self._tried_at = time.monotonic()
        for port in self._ports:
            try:
                listener = _HttpServer(self._host, port, self)
            except OSError as error:
                self._problem = f"Cannot listen on {self._host}:{port}: {error.strerror}. The job runs all the same."
                continue
            host, port = listener.socket.getsockname()[:2]
            self._on_loopback = ipaddress.ip_address(host).is_loopback
            self.url, self._problem = f"http://{f'[{host}]' if ':' in host else host}:{port}/", None
            log.info("Listening on %s", self.url)
            threading.Thread(target=listener.serve_forever, args=(3600,), daemon=True).start()
            return

    def answer(self, request: "_Request") -> None:
        path = request.path.partition("?")[0]
        final = self._final
        self._asked_for = self._newer_snapshot() or self._asked_for
        # Never one older than the last: Prometheus would take a counter that goes back for a restart.
        snapshot = max(self._snapshot, self._asked_for, key=attrgetter("now"))
        if path == "/metrics":
            request.reply(HTTPStatus.OK, CONTENT_TYPE, exposition(snapshot))
            self.scrapers.served(request.client_address[0], request.headers, time.monotonic(), final=final)
        else:
            request.reply(*self._reply(path, snapshot, request))

    def _reply(self, path: str, snapshot: Snapshot, request: "_Request") -> Reply:
        if path == "/healthz":
            if self._final or time.monotonic() - self._published_at < STALE_SECONDS:
                return HTTPStatus.OK, _TEXT, b"ok\n"
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"Analysis is stuck.\n"
        if path not in ("/", "/status"):
            return HTTPStatus.NOT_FOUND, _TEXT, b"The routes are /, /metrics, /status and /healthz.\n"
        if refusal := self._refusal(request):
            log.debug("Refused %s: %s", path, refusal)
            return HTTPStatus.FORBIDDEN, _TEXT, f"This holds log text. {refusal} it needs --expose-status.\n".encode()
        if path == "/status":
            return HTTPStatus.OK, "application/json", report_json(snapshot.report)
        from sidecar.render.page import page  # most runs never show it

        html = page(snapshot.report, self._history(), refresh=not self._final)
        return HTTPStatus.OK, "text/html; charset=utf-8", html.encode()

    def _refusal(self, request: "_Request") -> str | None:
        """Why this client may not see log text, or None if it may."""
        if self._expose_status:
            return None
        # A wider listener refuses loopback clients too: they may be proxies that run as root and speak for anyone.
        if not (self._on_loopback and _names_loopback(request.headers.get("Host", "localhost"))):
            return "Beyond loopback"
        user = peer_user(request.connection)
        if user is None:
            return "Where the system does not say which user is asking,"
        return None if user in (os.geteuid(), _ROOT) else "For other users"


def _names_loopback(host_header: str) -> bool:
    """A web page can point its own name at 127.0.0.1, but cannot make the browser send ours."""
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host in ("localhost", socket.gethostname().lower()) or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class _HttpServer(socketserver.ThreadingTCPServer):
    """The listening socket, with a cap on open connections."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, owner: Server) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.owner = owner
        self._open: list[socket.socket] = []
        self._lock = threading.Lock()
        super().__init__((host, port), _Request)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """At the cap the oldest connection gives way, so that idle clients cannot lock Prometheus out."""
        with self._lock:
            self._open = [connection for connection in self._open if connection.fileno() >= 0]
            self._open.append(request)
            if len(self._open) > MAX_CONNECTIONS:
                with contextlib.suppress(OSError):
                    self._open.pop(0).shutdown(socket.SHUT_RDWR)
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up or dawdles raises OSError. Anything else is a bug of ours."""
        if not isinstance(sys.exception(), OSError):
            log.exception("Could not answer a request")


class _Request(BaseHTTPRequestHandler):
    server: _HttpServer

    def handle(self) -> None:
        """Reads the whole head first, within one deadline and size: the base class bounds neither."""
        head, deadline = b"", time.monotonic() + REQUEST_SECONDS
        while b"\n\r\n" not in head and b"\n\n" not in head:
            self.connection.settimeout(max(0.001, deadline - time.monotonic()))
            if not (more := self.connection.recv(4096)):
                return
            if len(head := head + more) > MAX_REQUEST_BYTES:
                self.connection.sendall(b"HTTP/1.0 431 Request Header Fields Too Large\r\n\r\n")
                return
        self.connection.settimeout(REQUEST_SECONDS)
        self.rfile.close()
        self.rfile = io.BytesIO(head)
        self.handle_one_request()

    def do_GET(self) -> None:
        self.server.owner.answer(self)

    do_HEAD = do_GET

    def reply(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
