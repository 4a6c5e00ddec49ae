"""A proxy in front of an S3 server on loopback, which counts requests and can fail them."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit


@dataclass(frozen=True)
class Request:
    operation: str
    path: str
    # How often this very request has come, this time included.
    tries: int


@dataclass(frozen=True)
class Fault:
    status: int
    code: str
    # The server carries the request out, and only its reply is replaced.
    takes_effect: bool = False


Rule = Callable[[Request], Fault | None]


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, upstream: str, rule: Rule = lambda _: None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(upstream).netloc
        self.requests: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._rule = rule
        self._tries: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def judge(self, method: str, path: str) -> Fault | None:
        operation = _operation(method, path)
        with self._lock:
            self.requests[operation] += 1
            self._tries[method, path] += 1
            request = Request(operation, path, self._tries[method, path])
        if fault := self._rule(request):
            with self._lock:
                self.faults[operation] += 1
        return fault


def _operation(method: str, path: str) -> str:
    query = parse_qs(urlsplit(path).query, keep_blank_values=True)
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[method]
    named = {"uploads": "begin", "list-type": "list", "delete": "delete"}
    return next((named[name] for name in named if name in query), method.lower())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        # Clients that are interrupted hang up.
        with suppress(ConnectionError):
            super().handle()

    def relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        fault = self.server.judge(self.command, self.path)
        if not fault or fault.takes_effect:
            with closing(HTTPConnection(self.server.upstream)) as upstream:
                # The Host header goes along unchanged, since it is signed.
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, headers, body = reply.status, reply.getheaders(), reply.read()
        if fault:
            status, headers = fault.status, []
            body = f"<Error><Code>{fault.code}</Code></Error>".encode()
        self._reply(status, {name.lower(): value for name, value in headers}, body)

    def _reply(self, status: int, headers: dict[str, str], body: bytes) -> None:
        if self.command == "HEAD":
            body = b""
        else:
            headers["content-length"] = str(len(body))
        self.send_response_only(status)
        for name in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay  # noqa: N815

    def log_message(self, format: str, *args: Any) -> None:
        pass
