"""A threaded HTTP server on a free loopback port, which can also hang and drop connections."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, Self


class Exchange(BaseHTTPRequestHandler):
    """One connection. `command`, `path`, `headers` and `body` describe its current request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any
    body: dict[str, Any]

    def _serve(self) -> None:
        try:
            self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            if not isinstance(self.body, dict):
                raise ValueError
        except ValueError:
            return self.reply(400, {"error": {"message": "The body must be a JSON object."}})
        try:
            self.server.handle(self)
        except ConnectionError:
            self.drop()
        except Exception as error:
            self.server.errors.append(error)
            self.reply(500, {"error": {"message": "The loopback server's handler raised."}})

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _start(self, status: int, headers: Mapping[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status: int, body: object, headers: Mapping[str, object] | None = None) -> None:
        data = json.dumps(body).encode()
        self._start(status, {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})})
        self.wfile.write(data)

    def start_stream(self) -> None:
        self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})

    def send_chunk(self, text: str) -> None:
        """Send part of a stream. An empty one ends it."""
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def drop(self) -> None:
        """Close the connection, with no more output."""
        self.close_connection = True

    def hang(self, seconds: float | None = None) -> None:
        """Say nothing for `seconds`, or else until the client gives up. Stopping the server ends either."""
        if seconds is None:
            self.rfile.read(1)
            self.drop()
        elif self.server.stopped.wait(seconds):
            raise ConnectionAbortedError


class Server:
    """Serves from entering `with` until leaving it. What a handler raised is raised again on leaving."""

    def __init__(self) -> None:
        self.url = ""
        self.errors: list[Exception] = []
        self.stopped = threading.Event()
        self._connections: dict[socket.socket, threading.Thread] = {}

    def handle(self, exchange: Exchange) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.stopped.clear()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, name="loopback", daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.stopped.set()
        # One last connection wakes the acceptor at once, where `socketserver` would poll.
        with socket.create_connection(self._listener.getsockname()):
            self._acceptor.join()
        self._listener.close()
        connections = self._connections.copy()
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + 1  # a script may be blocked for good
        for thread in connections.values():
            thread.join(max(0, deadline - time.monotonic()))
        if self.errors and error is None:
            raise self.errors[0]

    def _accept(self) -> None:
        while True:
            connection, address = self._listener.accept()
            if self.stopped.is_set():
                return connection.close()
            thread = threading.Thread(target=self._talk, args=(connection, address), name="loopback", daemon=True)
            self._connections[connection] = thread
            thread.start()

    def _talk(self, connection: socket.socket, address: Any) -> None:
        try:
            with connection, contextlib.suppress(OSError):  # clients hang up whenever they time out
                Exchange(connection, address, self)  # type: ignore[arg-type]
        finally:
            del self._connections[connection]
