"""A model hub on loopback, with the routes of Hugging Face's that llama.cpp uses. A test can hold or cut a download."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "t" * 34
"""Opens the gated repositories."""


class Hub:
    def __init__(self, cache):
        self.cache = cache
        self.requests = []
        """Each as "METHOD path"."""
        self.sent = 0
        """Bytes of files."""
        self.resumed_at = []
        self.cuts = False
        """Whether a download breaks off in the middle of its file."""
        self.flowing, self.answering = threading.Event(), threading.Event()
        self.flowing.set()
        self.answering.set()
        self.heads, self.commits, self.blobs, self.gated = {}, {}, {}, set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"MODEL_ENDPOINT": f"{self.url}/", "LLAMA_CACHE": str(cache), "HF_TOKEN": ""}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def publish(self, repo, files, *, gated=False):
        """Makes a new revision of these files, which are bytes by name."""
        oids = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        self.blobs |= {oids[name]: content for name, content in files.items()}
        self.heads[repo] = commit = hashlib.sha1(repr((repo, oids)).encode()).hexdigest()
        self.commits[commit] = oids
        if gated:
            self.gated.add(repo)

    @contextmanager
    def holding(self):
        """Until the block ends, each download stops in the middle of its file."""
        self.flowing.clear()
        try:
            yield
        finally:
            self.flowing.set()

    def close(self):
        """From now on it refuses connections."""
        self.flowing.set()
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hub.requests.append(f"{self.command} {self.path}")
        self.server.hub.answering.wait()
        with suppress(ConnectionError):
            self._route(self.server.hub, self.path.partition("?")[0])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _route(self, hub, path):
        if blob := re.fullmatch(r"/blobs/(\w+)", path):
            return self._send_blob(hub, blob[1])
        repo, route, revision, name = re.fullmatch(
            r"(?:/api/models)?/([^/]*/?[^/]*)/?(\w*)/?(\w*)/?(.*)", path
        ).groups()
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repo not in hub.heads:  # a stranger is not told whether it is private or not there
            status, error = (404, "Repository not found") if has_token else (401, "Invalid username or password.")
            return self._send_json({"error": error}, status)
        files = hub.commits.get(hub.heads[repo] if revision == "main" else revision, {})
        if route == "refs":
            return self._send_json({"branches": [{"name": "main", "targetCommit": hub.heads[repo]}]})
        if route == "tree":
            large = {name: {"oid": oid, "size": len(hub.blobs[oid])} for name, oid in files.items()}
            rows = [{"type": "file", "path": name, "size": lfs["size"], "lfs": lfs} for name, lfs in large.items()]
            return self._send_json(rows)
        if repo in hub.gated and not has_token:
            return self._send_json({"error": f"Access to model {repo} is restricted."}, 401)
        if route != "resolve" or name not in files:
            return self._send_json({"error": "Entry not found"}, 404)
        return self._send_head(302, 0, {"Location": f"{hub.url}/blobs/{files[name]}"})

    def _send_blob(self, hub, oid):
        content, headers = hub.blobs[oid], {"ETag": f'"{oid}"', "Accept-Ranges": "bytes"}
        size, start = len(content), int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if start:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        self._send_head(206 if start else 200, size - start, headers)
        if self.command == "GET":
            hub.resumed_at += [start] if start else []
            middle = max(start, size // 2)
            self._send_part(hub, content[start:middle])
            hub.flowing.wait()
            if not hub.cuts:
                self._send_part(hub, content[middle:])

    def _send_part(self, hub, part):
        self.wfile.write(part)
        hub.sent += len(part)

    def _send_json(self, content, status=200):
        body = json.dumps(content).encode()
        self._send_head(status, len(body), {"Content-Type": "application/json"})
        if self.command == "GET":
            self.wfile.write(body)

    def _send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
