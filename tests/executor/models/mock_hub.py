"""A hub on loopback, which the real `huggingface_hub` talks to."""

import contextlib
import hashlib
import http.server
import json
import re
import threading

from huggingface_hub import constants, hf_api

COMMIT = "c0" * 20
GATED = (401, {"X-Error-Code": "GatedRepo"})
BAD_TOKEN = (401, {"X-Error-Message": "Invalid credentials in Authorization header"})
DOWN = (503, {})


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        repository, revision, filename = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)/\w+/(\w+)/?([^?]*)", self.path
        ).groups()
        fault = next((fault for part, fault in hub.faults.items() if part in self.path), None)
        if fault:
            return self._answer(*fault)
        if (directory := hub.repositories.get(repository)) is None:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        commit = COMMIT
        if revision not in ("main", COMMIT):
            if (repository, revision) not in hub.revisions:
                return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
            commit, directory = hub.revisions[repository, revision]
        files = {str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()}
        if not filename:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            return self._answer(200, {}, json.dumps(tree).encode())
        if filename not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = hashlib.sha1(files[filename]).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": etag}, files[filename])

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def mock_hub(monkeypatch, cache):
    """`repositories` maps hub ids to folders, and `faults` maps parts of a URL to the answers they get.

    `revisions` maps a hub id and another revision than main to its commit and its folder.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repositories, hub.revisions, hub.faults, hub.requests = {}, {}, {}, []
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)  # The module's functions share this client.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its retries.
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
