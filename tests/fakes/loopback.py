"""A simulated HTTP service on loopback, answering with a function of the test's."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.json = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, body, headers = self.server.respond(self)
        is_text = isinstance(body, str)
        content = body if isinstance(body, bytes) else (body if is_text else json.dumps(body)).encode()
        usual = {"Content-Type": "text/plain" if is_text else "application/json", "Content-Length": len(content)}
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (usual | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_DELETE = do_POST

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(respond, port=0):
    """`respond(request)` gives a status, a body (text, bytes or a JSON value) and headers. Yields the URL."""
    with Server(("127.0.0.1", port), Handler) as server:
        server.respond = respond
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
