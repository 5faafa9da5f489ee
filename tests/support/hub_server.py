"""A stand-in for the Hugging Face Hub's HTTP API on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_LFS_FROM_BYTES = 30_000


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = False
    gated: bool = False
    commits: list = field(default_factory=list)
    advertised_sha: str | None = None
    """What the API names as the newest commit, where that is not the files' own."""

    @property
    def sha(self):
        return hashlib.sha1(
            repr(sorted((name, _blob_id(data)) for name, data in self.files.items())).encode()
        ).hexdigest()

    def entry(self, name):
        return {"type": "file", "path": name, "size": len(self.files[name]), "oid": _blob_id(self.files[name])}


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class HubServer:
    token = "hf_" + "standInToken" * 3

    def __init__(self):
        self.reset()
        self.url, self.file_url = self._serve(), self._serve()

    def _serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    def reset(self):
        self.repos, self.large_files, self.requests, self._faults = {}, {}, [], []
        self.signature = None
        """With one, weights are served from addresses that hold it."""

    def add(self, repo_id, folder, **options):
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.repos[repo_id] = Repo(files, **options)
        return self.repos[repo_id]

    def fail(self, pattern, status, times=10**6, reason="injected fault"):
        """Answer the next requests whose `METHOD path` matches with `status`."""
        self._faults.append([pattern, status, times, reason])

    def recover(self):
        self._faults.clear()

    def fault_for(self, request):
        self.requests.append(request)
        for fault in self._faults:
            if fault[2] > 0 and re.search(fault[0], request):
                fault[2] -= 1
                return fault[1], fault[3]
        return None


class _Handler(BaseHTTPRequestHandler):
    hub: HubServer

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        if fault := self.hub.fault_for(f"{self.command} {path}"):
            return self.send({"error": fault[1]}, fault[0])
        if path.startswith("/signed/"):
            return self.on_signed(*path.split("/", 5)[2:])
        if self.command == "PUT":
            self.hub.large_files[path.rpartition("/")[2]] = self.body
            return self.send({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return self.send({})
        match = re.fullmatch(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+?)(?:\.git)?(?:/([\w-]+)/?(.*))?", path
        )
        if not match or not (repo := self.hub.repos.get(match[1])):
            return self.send({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        action = (match[2] or "revision").replace("-", "_")
        if repo.gated and action in ("resolve", "auth_check"):
            return self.send({"error": "Access is restricted"}, 403, {"X-Error-Code": "GatedRepo"})
        revision, _, rest = (match[3] or "").partition("/")
        if action in ("revision", "resolve", "tree") and revision not in ("", "main", repo.sha):
            return self.send({"error": "Invalid rev id"}, 404, {"X-Error-Code": "RevisionNotFound"})
        return getattr(self, f"on_{action}")(repo, match[1], rest)

    do_HEAD = do_POST = do_PUT = do_GET

    def send(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def create(self, request):
        if self.headers.get("Authorization") != f"Bearer {self.hub.token}":
            return self.send({"error": "Invalid credentials"}, 401)
        repo_id = f"{request['organization']}/{request['name']}"
        status = 409 if repo_id in self.hub.repos else 200
        self.hub.repos.setdefault(
            repo_id, Repo(private=request.get("private") or request.get("visibility") == "private")
        )
        return self.send({"url": f"{self.hub.url}/{repo_id}"}, status)

    def on_revision(self, repo, repo_id, _):
        siblings = [{"rfilename": name} for name in repo.files]
        self.send(
            {"id": repo_id, "sha": repo.advertised_sha or repo.sha, "private": repo.private, "siblings": siblings}
        )

    def on_auth_check(self, *_):
        self.send({})

    def on_tree(self, repo, _, folder):
        prefix, recursive = folder and f"{folder}/", "recursive=true" in self.path.lower()
        below = [name for name in repo.files if name.startswith(prefix)]
        if folder and not below:
            return self.send({"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound"})
        nested = [name for name in below if "/" in name[len(prefix) :]]
        folders = sorted({prefix + name[len(prefix) :].partition("/")[0] for name in nested})
        files = [repo.entry(name) for name in below if recursive or name not in nested]
        return self.send([{"type": "directory", "path": name, "oid": "0" * 40} for name in folders] + files)

    def on_paths_info(self, repo, *_):
        asked = json.loads(self.body) if self.body.startswith(b"{") else parse_qs(self.body.decode())
        names = [asked["paths"]] if isinstance(asked["paths"], str) else asked["paths"]
        self.send([repo.entry(name) for name in names if name in repo.files])

    def on_resolve(self, repo, repo_id, name):
        headers = {"X-Repo-Commit": repo.sha}
        if name not in repo.files:
            return self.send({"error": "Entry not found"}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if self.hub.signature and name.endswith(".safetensors"):  # large files are on another host
            address = f"{self.hub.file_url}/signed/{self.hub.signature}/{repo_id}/{name}"
            return self.send(b"", 302, headers | {"Location": address})
        return self.send_file(repo, name, headers)

    def on_signed(self, signature, owner, repository, name):
        if signature != self.hub.signature or "Authorization" in self.headers:
            return self.send({"error": "Request has expired"}, 403)
        return self.send_file(self.hub.repos[f"{owner}/{repository}"], name, {})

    def send_file(self, repo, name, headers):
        data, headers = (
            repo.files[name],
            headers | {"ETag": f'"{_blob_id(repo.files[name])}"', "Accept-Ranges": "bytes"},
        )
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            part = data[int(span[1]) : int(span[2] or len(data)) + 1]
            return self.send(
                part, 206, headers | {"Content-Range": f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"}
            )
        return self.send(data, 200, headers)

    def on_preupload(self, *_):
        def answer(file):
            return {
                "path": file["path"],
                "uploadMode": "lfs" if file["size"] >= _LFS_FROM_BYTES else "regular",
                "shouldIgnore": False,
            }

        self.send({"files": [answer(file) for file in json.loads(self.body)["files"]]})

    def on_info(self, *_):
        """Git LFS's batch call."""
        objects = json.loads(self.body)["objects"]
        self.send(
            {
                "objects": [
                    each | {"actions": {"upload": {"href": f"{self.hub.url}/lfs/{each['oid']}"}}} for each in objects
                ]
            }
        )

    def on_commit(self, repo, repo_id, _):
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header":
                repo.commits.append(value["summary"])
            elif line["key"] == "deletedFile":
                del repo.files[value["path"]]
            else:
                is_large = line["key"] == "lfsFile"
                repo.files[value["path"]] = (
                    self.hub.large_files[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        self.send({"commitUrl": f"{self.hub.url}/{repo_id}/commit/{repo.sha}", "commitOid": repo.sha})
