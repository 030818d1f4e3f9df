"""A Hub on this machine, which serves one model's folder and can go down."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub.hf_api
import transformers.utils.hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, self.path.partition("?")[0]
        hub.requests.append(route)
        file = hub.folder / route.rpartition("/")[2]
        status, body, headers = 404, b"", {"X-Error-Code": "EntryNotFound"} if hub.explains else {}
        if hub.is_down():
            status, headers = 503, {}
        elif "/owner/" not in route:
            headers = {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in route:
            sizes = {path.name: path.stat().st_size for path in hub.folder.iterdir()}
            tree = [{"type": "file", "path": name, "size": size, "oid": "0" * 40} for name, size in sizes.items()]
            status, body, headers = 200, json.dumps(tree).encode(), {}
        elif route.startswith("/api/"):
            status, body, headers = 200, json.dumps({"id": "owner/tiny", "sha": COMMIT}).encode(), {}
        elif "/resolve/" in route and file.is_file():
            status, body = 200, file.read_bytes()
            headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Like some mirrors, it names no commit for a missing file, so the client's cache cannot note that it is."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.requests, hub.is_down, hub.explains = folder, [], lambda: False, True
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def use_hub(url, cache, set_attribute=setattr):
    """Point this process at it, with no pause between the client's retries."""
    set_attribute(constants, "ENDPOINT", url)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    set_attribute(constants, "HF_HUB_CACHE", str(cache))
    set_attribute(constants, "HF_HUB_OFFLINE", False)
    set_attribute(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
    set_attribute(huggingface_hub.hf_api.api, "endpoint", url)
    set_attribute(transformers.utils.hub, "_hf_api", huggingface_hub.HfApi(url))
