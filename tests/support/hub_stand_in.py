"""Enough of the Hub's HTTP interface, on loopback, to push a model and to load a model or a data set."""

import base64
import hashlib
import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from sapwood.hub.repository import find

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.requests, self.pauses = {}, {}, [], []
        self.commit, self.earlier = COMMIT, {}
        self.branches = {}  # the files of each repository and branch but main
        self.fault = lambda request: None  # the status to answer with, if not the right one

    def add(self, name, folder):
        self.files[name] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def move_on(self):
        """A new commit on main, of every repository."""
        self.earlier[self.commit] = {name: dict(files) for name, files in self.files.items()}
        self.commit = hashlib.sha1(self.commit.encode()).hexdigest()
        find.cache_clear()

    def new_machine(self, cache):
        """As for a process whose copy of the Hub's files is in `cache`."""
        constants.HF_HUB_CACHE = str(cache)
        self.requests.clear(), self.pauses.clear(), find.cache_clear()


@contextmanager
def serving(cache):
    """A stand-in that this process takes for the Hub. No other host can be looked up, and no retry waits."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", host
        return look_up(host, *arguments, **options)

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        values |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in values.items():
            patch.setattr(constants, name, value)
        clock = SimpleNamespace(**vars(time) | {"sleep": hub.pauses.append})
        patch.setattr("huggingface_hub.utils._http.time", clock)
        patch.setattr("sapwood.hub.repository.time", clock)
        patch.setattr(socket, "getaddrinfo", only_loopback)
        patch.setenv("HF_TOKEN", "hf_test")
        patch.setenv("NO_PROXY", "127.0.0.1")
        find.cache_clear()
        try:
            yield hub
        finally:
            find.cache_clear()
            hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body=None, status=200, commit=None, **headers):
        content = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(content), "ETag": hashlib.sha1(content).hexdigest()}
        for name, value in (headers | {"X-Repo-Commit": commit or self.server.commit}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def has_failed(self):
        self.server.requests.append(request := f"{self.command} {unquote(self.path)}")
        if status := self.server.fault(request):
            self.reply(status=status)
        return bool(status)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.has_failed():
            return None
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if name == "me/forbidden":
                return self.reply(status=403)
            if name in hub.files:
                return self.reply({"url": f"{hub.url}/{name}"}, status=409)
            hub.files[name], hub.private[name] = {}, asked.get("private") or asked.get("visibility") == "private"
            return self.reply({"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        if found := re.match(r"/api/models/(.+)/branch/(.+)", self.path):
            if (branch := (found[1], unquote(found[2]))) in hub.branches or branch[1] == "main":
                return self.reply(status=409)
            hub.branches[branch] = dict(hub.files[found[1]])
        if found := re.match(r"/api/models/(.+)/commit/(.+)", self.path):
            files = hub.files[found[1]] if found[2] == "main" else hub.branches[found[1], unquote(found[2])]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return self.reply({"commitUrl": f"{hub.url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply()

    def do_GET(self):
        if self.has_failed():
            return None
        hub, path = self.server, re.sub("^(/api)?(/models|/datasets)?", "", unquote(self.path.partition("?")[0]))
        name, (action, revision, file) = "/".join(path.split("/")[1:3]), [*path.split("/", 5)[3:], "", "", ""][:3]
        commit = hub.commit if revision in ("", "main") or (name, revision) in hub.branches else revision
        files = hub.branches.get((name, revision), hub.earlier.get(commit, hub.files).get(name))
        if name == "me/gated":
            return self.reply(status=403, X_Error_Code="GatedRepo")
        if files is None:
            return self.reply(status=404, X_Error_Code="RepoNotFound")
        if commit not in (hub.commit, *hub.earlier):
            return self.reply(status=404, X_Error_Code="RevisionNotFound")
        if action == "tree" and not file:
            return self.reply(
                [
                    {"type": "file", "path": key, "size": len(files[key]), "oid": hashlib.sha1(files[key]).hexdigest()}
                    for key in files
                ]
            )
        if action in ("", "revision"):
            siblings = [{"rfilename": key} for key in files]
            return self.reply({"id": name, "sha": commit, "siblings": siblings, "private": hub.private.get(name)})
        if file not in files:
            return self.reply(status=404, commit=commit, X_Error_Code="EntryNotFound")
        return self.reply(files[file], commit=commit)

    do_HEAD = do_GET
