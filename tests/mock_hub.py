"""A Hub on the loopback interface: as much of its API as the real clients need to push and pull small repos.

The clients read `HF_ENDPOINT` when they are imported, so they run in a process of their own.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from workers import worker

_REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


class Refusal(Exception):
    """Its argument is the Hub's error code."""


class Hub(ThreadingHTTPServer):
    """`repos[name][branch or commit]` maps file names to bytes. `requests` lists the paths that were asked for.

    `private` maps a repo to the token that may read it.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.requests, self.down, self.private = {}, [], False, {}

    def commit(self, repo, branch, files):
        revisions = self.repos.setdefault(repo, {})
        revisions[branch] = files = {**revisions.get(branch, {}), **files}
        revisions[_sha(files)] = files
        return _sha(files)


def _sha(value):
    return hashlib.sha1(repr(sorted(value.items()) if isinstance(value, dict) else value).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down:
            return self.reply(503, {})
        for pattern, answer in self.ROUTES.items():
            if match := re.fullmatch(pattern, path):
                try:
                    result = answer(self, **{key: unquote(value or "") for key, value in match.groupdict().items()})
                except Refusal as refusal:
                    return self.reply(404, {"error": str(refusal)}, {"X-Error-Code": str(refusal)})
                return self.reply(200, *(result if isinstance(result, tuple) else (result,)))
        return self.reply(404, {"error": f"The mock Hub has no {path}"})

    do_HEAD = do_POST = do_GET

    def reply(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def revisions(self, repo):
        token = self.server.private.get(repo)
        if repo not in self.server.repos or (token and self.headers.get("Authorization") != f"Bearer {token}"):
            raise Refusal("RepoNotFound")
        return self.server.repos[repo]

    def files(self, repo, revision):
        if (files := self.revisions(repo).get(revision or "main")) is None:
            raise Refusal("RevisionNotFound")
        return files

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        self.server.commit(repo, "main", {})
        return {"url": f"{self.server.url}/{repo}"}

    def branch(self, repo, revision):
        self.revisions(repo).setdefault(revision, self.files(repo, "main"))
        return {}

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        return {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}

    def commit(self, repo, revision):
        files = [line["value"] for line in map(json.loads, self.body.splitlines()) if line["key"] == "file"]
        sha = self.server.commit(repo, revision, {file["path"]: base64.b64decode(file["content"]) for file in files})
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{repo}/commit/{sha}"}

    def refs(self, repo):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": _sha(files)}
            for name, files in self.revisions(repo).items()
            if name != _sha(files)
        ]
        return {"branches": branches, "tags": [], "converts": []}

    def tree(self, repo, revision, folder):
        entries, prefix = {}, f"{folder}/" if folder else ""
        for name, content in self.files(repo, revision).items():
            if name.startswith(prefix):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash:
                    entries[first] = {"type": "directory", "path": prefix + first, "oid": _sha(first)}
                if not slash or "recursive=true" in self.path.lower():
                    entries[name] = {"type": "file", "path": name, "oid": _sha(content), "size": len(content)}
        return list(entries.values())

    def info(self, repo, revision):
        files = self.files(repo, revision)
        return {"id": repo, "sha": _sha(files), "tags": [], "siblings": [{"rfilename": name} for name in files]}

    def download(self, repo, revision, name):
        if name not in (files := self.files(repo, revision)):
            raise Refusal("EntryNotFound")
        return files[name], {"X-Repo-Commit": _sha(files), "ETag": f'"{_sha(files[name])}"'}

    ROUTES = {  # noqa: RUF012
        "/api/repos/create": create,
        "/api/validate-yaml": lambda self: {},
        "/api/models/.*/preupload/.*": preupload,
        rf"/api/models/{_REPO}/branch/(?P<revision>.+)": branch,
        rf"/api/models/{_REPO}/commit/(?P<revision>.+)": commit,
        rf"/api/\w+/{_REPO}/refs": refs,
        rf"/api/\w+/{_REPO}/tree/(?P<revision>[^/]+)(?:/(?P<folder>.+))?": tree,
        rf"/api/(?:models|kernels)/{_REPO}(?:/revision/(?P<revision>.+))?": info,
        rf"(?:/kernels)?/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": download,
    }


@contextmanager
def serve(home):
    """Yield a `Hub`. `hub.run(function, *arguments)` calls a module-level function in a client of that Hub alone."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.environment = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "KERNELS_CACHE": str(home / "kernels"),
            "HF_TOKEN": "mock",
            "HF_HUB_OFFLINE": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        try:
            with worker(hub.environment) as client:
                hub.run = lambda function, *arguments: client.apply_async(function, arguments).get(timeout=300)
                yield hub
        finally:
            hub.shutdown()
