"""The real hub client and its cache, over a mock transport that opens no connection."""

import hashlib
import importlib
import re
from contextlib import contextmanager

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils._http import default_client_factory

httpx = importlib.import_module(errors.HTTPError.__module__)  # httpx or httpx2, by the client's version.

_URL = re.compile(
    r"(?:/api/(?:models|datasets)|/datasets)?/(?P<repo>.+?)"
    r"(?:/(?P<action>revision|tree|resolve)/(?P<revision>refs/convert/parquet|[^/]+)/?(?P<name>.*))?"
)


class MockHub:
    def __init__(self):
        self.commits = {}  # The files of each repository and commit.
        self.refs = {}
        self.fetched = set()
        self.online = True
        self.portal = False
        self.needed_token = None
        self.serves_trees = True
        self.serves_hashes = True
        self.broken = set()  # Files whose download fails.

    def publish(self, repo, files, branch="main"):
        """Make a new commit of these names and contents, or of a folder's files, and return its hash."""
        if not isinstance(files, dict):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repo, commit], self.refs[repo, branch] = files, commit
        return commit

    def answer(self, request):
        if not self.online:
            raise httpx.ConnectError("no network")
        if self.portal:
            return httpx.Response(200, text="<html>Sign in to this network</html>")
        repo, action, revision, name = _URL.fullmatch(request.url.path).groups()
        if repo not in dict(list(self.commits)):
            return _refusal(404, "RepoNotFound")
        commit = self.refs.get((repo, revision or "main"), revision)
        if (files := self.commits.get((repo, commit))) is None:
            return _refusal(404, "RevisionNotFound")
        ids = {name: hashlib.sha1(files[name]).hexdigest() for name in files if action != "resolve"}
        if action == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            return httpx.Response(200, json=tree) if self.serves_trees else httpx.Response(404)
        if action != "resolve":
            with_ids = self.serves_hashes and "blobs" in request.url.params
            siblings = [{"rfilename": name, "blobId": ids[name] if with_ids else None} for name in files]
            return httpx.Response(200, json={"id": repo, "sha": commit, "siblings": siblings})
        if self.needed_token and request.headers.get("authorization") != f"Bearer {self.needed_token}":
            return _refusal(403, "GatedRepo")
        if name not in files:
            return _refusal(404, "EntryNotFound", **{"X-Repo-Commit": commit})
        if name in self.broken:
            return httpx.Response(501)  # The client waits and tries again after the more usual statuses.
        self.fetched.add(name)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}
        return httpx.Response(200, headers=headers, content=files[name])


def _refusal(status, code, **headers):
    return httpx.Response(status, headers={"X-Error-Code": code, **headers})


@contextmanager
def mock_hub(folder, monkeypatch):
    """A hub with nothing on it, and empty caches in `folder`, which becomes the current one."""
    mock = MockHub()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NSPEED_CACHE", str(folder / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(mock.answer)))
    try:
        yield mock
    finally:
        huggingface_hub.set_client_factory(default_client_factory)
