"""A Hugging Face hub on the loopback interface, and a machine that has downloaded nothing."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # "owner/repo/path", or "plain/name" for /plain/name: content
        self.damaged = {}  # the same keys: what is sent instead, under the true headers
        self.cuts = {}  # the same keys: for each next answer, the bytes sent before the line drops
        self.etags = {}  # the same keys: in place of the content's SHA-256
        self.starts = []  # the offset that each request for content began at
        self.refusal = None  # a status to answer everything with
        self.requests = []
        self.sent = []  # the keys of the files whose content was asked for

    def add_folder(self, repo, folder):
        self.files |= {f"{repo}/{path.name}": path.read_bytes() for path in folder.iterdir()}

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.refusal:
            return self.answer(hub.refusal)
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/.*", path):
            names = [key.split("/", 2)[2] for key in hub.files if key.startswith(f"{match[1]}/")]
            if not names:
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            tree = [{"type": "file", "path": name, "size": 0, "oid": COMMIT} for name in names]
            return self.answer(200, content=json.dumps(tree).encode())
        key = re.sub(r"/resolve/[^/]+", "", path)[1:]
        if key not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        content = hub.files[key]
        etag = hub.etags.get(key) or hashlib.sha256(content).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            return self.answer(200, headers, content)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])
        hub.sent.append(key)
        hub.starts.append(start)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        sent = hub.damaged.get(key, content)[start:]
        if hub.cuts.get(key):
            sent = sent[: hub.cuts[key].pop(0)]
        return self.answer(206 if start else 200, headers, content[start:], sent)

    do_HEAD = do_GET

    def answer(self, status, headers=None, content=b"", instead=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content if instead is None else instead)

    def log_message(self, *args):
        pass


@contextmanager
def loopback_hub(monkeypatch, home):
    """Point this process and its children at a new hub, with every cache under ``home``."""
    from huggingface_hub import constants

    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    for name in ("HARNESS_MODELS", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    read_at_import = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in read_at_import.items():
        monkeypatch.setattr(constants, name, value)
    try:
        yield hub
    finally:
        hub.stop()
