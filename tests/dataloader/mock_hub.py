"""A Hub on this machine with one dataset, `owner/set`. It answers what `datasets` asks, and counts what it sends."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.sent = Counter()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def commit(self, files, *refs):
        sha = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[sha] = files
        self.refs |= dict.fromkeys((sha, *refs), sha)
        return sha


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        pattern = r"(?:/api)?/datasets/owner/set(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, urlsplit(self.path).path)):
            return self._fail("RepoNotFound")
        action, sha, name = match[1], self.server.refs.get(match[2] or "main"), unquote(match[3] or "")
        if not sha:
            return self._fail("RevisionNotFound")
        files = self.server.commits[sha]
        entries = [{"type": "file", "path": path, "size": len(data), "oid": sha} for path, data in files.items()]
        if action == "resolve":
            return self._file(sha, name, files[name]) if name in files else self._fail("EntryNotFound", sha)
        if action == "tree":
            return self._fail("EntryNotFound") if name else self._send(200, json.dumps(entries).encode())
        if action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return self._send(200, json.dumps([entry for entry in entries if entry["path"] in asked]).encode())
        return self._send(200, json.dumps({"id": "owner/set", "sha": sha}).encode())

    do_HEAD = do_POST = do_GET

    def _file(self, sha, name, data):
        status, headers = 200, {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            status, data = 206, data[int(span[1]) : int(span[2] or len(data)) + 1]
        self.server.sent[name] += len(data) * (self.command == "GET")
        self._send(status, data, headers)

    def _fail(self, code, sha=None):
        self._send(404, b"{}", {"X-Error-Code": code} | ({"X-Repo-Commit": sha} if sha else {}))

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
