"""Serves /metrics, /status, /healthz and the status page."""

import contextlib
import io
import ipaddress
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from sidecar.model import Change, History, Snapshot
from sidecar.outputs.base import Output
from sidecar.outputs.report_file import report_json
from sidecar.outputs.scrapers import Scrapers
from sidecar.render.metrics import exposition
from sidecar.settings import DEFAULT_HOST, DEFAULT_PORT, split_address

PORTS_TO_TRY = 100
REBIND_SECONDS = 5.0
MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 16384
REQUEST_SECONDS = 5.0
STALE_SECONDS = 60.0
"""/healthz fails when analysis has published nothing for this long."""
_TEXT = "text/plain; charset=utf-8"

Reply = tuple[HTTPStatus, str, bytes]


class Server(Output):
    def __init__(self, listen: str | None, expose_status: bool, history: Callable[[], History], first: Snapshot):
        self._host, self._ports = DEFAULT_HOST, range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TO_TRY)
        if listen:
            self._host, port = split_address(listen)
            self._ports = range(port, port + 1)
        self._expose_status, self._history = expose_status, history
        self._snapshot, self._final = first, False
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
                listener = _Listener(self._host, port, self)
            except OSError as error:
                self._problem = f"Cannot listen on {self._host}:{port}: {error.strerror}. The job runs all the same."
                continue
            host, port = listener.socket.getsockname()[:2]
            self._on_loopback = ipaddress.ip_address(host).is_loopback
            self.url, self._problem = f"http://{f'[{host}]' if ':' in host else host}:{port}/", None
            threading.Thread(target=listener.serve_forever, args=(3600,), daemon=True).start()
            return

    def answer(self, request: "_Request") -> None:
        path = request.path.partition("?")[0]
        final, snapshot = self._final, self._snapshot
        if path == "/metrics":
            request.reply(HTTPStatus.OK, "text/plain; version=0.0.4; charset=utf-8", exposition(snapshot))
            self.scrapers.served(request.client_address[0], request.headers, time.monotonic(), final=final)
        else:
            request.reply(*self._reply(path, snapshot, request.headers.get("Host", "localhost")))

    def _reply(self, path: str, snapshot: Snapshot, host_header: str) -> Reply:
        if path == "/healthz":
            if self._final or time.monotonic() - self._published_at < STALE_SECONDS:
                return HTTPStatus.OK, _TEXT, b"ok\n"
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"Analysis is stuck.\n"
        if path not in ("/", "/status"):
            return HTTPStatus.NOT_FOUND, _TEXT, b"The routes are /, /metrics, /status and /healthz.\n"
        if not (self._expose_status or (self._on_loopback and _names_loopback(host_header))):
            return HTTPStatus.FORBIDDEN, _TEXT, b"This holds log text. Beyond loopback it needs --expose-status.\n"
        if path == "/status":
            return HTTPStatus.OK, "application/json", report_json(snapshot.report)
        from sidecar.render.page import page  # most runs never show it

        html = page(snapshot.report, self._history(), refresh=not self._final)
        return HTTPStatus.OK, "text/html; charset=utf-8", html.encode()


def _names_loopback(host_header: str) -> bool:
    """A web page can point its own name at 127.0.0.1, but cannot make the browser send ours."""
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host in ("localhost", socket.gethostname().lower()) or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class _Listener(socketserver.ThreadingTCPServer):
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
        """A client that hangs up or dawdles is not worth a line in the job's log."""


class _Request(BaseHTTPRequestHandler):
    server: _Listener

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
