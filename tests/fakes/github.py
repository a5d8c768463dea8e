"""A loopback fake of the parts of GitHub's REST API that evalkit uses."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

REPOSITORY = "acme/agent"
TOKEN = "token-that-can-write"
FORK_TOKEN = "token-that-only-reads"
BOT = {"login": "github-actions[bot]", "type": "Bot"}


class FakeGitHub:
    """The lists are oldest first. `broken_page` makes that page of any list fail.

    Each of `faults` is a method, a status and headers. It replaces one answer, after a 5xx's write has gone through.
    """

    def __init__(self):
        self.comments, self.issues, self.pulls, self.events, self.runs = [], [], [], [], []
        self.broken_page = None
        self.faults = []
        self.env = {"GITHUB_REPOSITORY": REPOSITORY}
        self._ticks = count(1)

    def now(self):
        minutes, seconds = divmod(next(self._ticks), 60)
        return f"2030-01-01T00:{minutes:02}:{seconds:02}Z"

    def answer(self, method, path, query, token, body):
        if token not in (TOKEN, FORK_TOKEN):
            return 401, {"message": "Bad credentials"}
        if method == "GET":
            return self._read(path, query)
        if token == FORK_TOKEN:
            return 403, {"message": "Resource not accessible by integration"}
        if len(body["body"]) > 65_536:
            return 422, {"message": "Body is too long"}
        return self._write(method, path, body)

    def _read(self, path, query):
        if path == "actions/runs":
            runs = [run for run in self.runs if run["created_at"] < query["created"].removeprefix("<")]
            return 200, {"workflow_runs": runs[::-1][: int(query["per_page"])]}
        if number := re.fullmatch(r"pulls/(\d+)", path):
            return 200, next(pull for pull in self.pulls if pull["number"] == int(number[1]))
        lists = {"pulls": self.pulls, "issues": self.issues, "issues/7/comments": self.comments}
        items = (lists | {"issues/7/events": self.events}).get(path)
        page, size = int(query["page"]), int(query["per_page"])
        if items is None or page == self.broken_page:
            return 404 if items is None else 502, {"message": "No"}
        items = [item for item in items if item.get("state", "open") == query.get("state", "open")]
        return 200, items[(page - 1) * size : page * size]

    def _write(self, method, path, body):
        posts = self.comments if "comments" in path else self.issues
        if method == "POST":
            posts.append({"id": len(posts) + 1001, "number": len(posts) + 1, "user": BOT, "state": "open", **body})
            return 201, posts[-1]
        key = "id" if posts is self.comments else "number"
        post = next(post for post in posts if post[key] == int(path.rpartition("/")[2]))
        post.update(body)
        return 200, post


@contextmanager
def fake_github():
    github = FakeGitHub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            url = urlsplit(self.path)
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {}
            fault = github.faults and github.faults[0][0] == self.command and github.faults.pop(0)
            if not fault or fault[1] >= 500:
                status, answer = github.answer(
                    self.command,
                    url.path.removeprefix(f"/repos/{REPOSITORY}/"),
                    dict(parse_qsl(url.query)),
                    self.headers.get("Authorization", "").removeprefix("Bearer "),
                    json.loads(content or "{}"),
                )
            if fault:
                _, status, headers = fault
                answer = {"message": "Server Error" if status >= 500 else "API rate limit exceeded"}
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST = do_PATCH = respond

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        github.env |= {"GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield github
        finally:
            server.shutdown()
