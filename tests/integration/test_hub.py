"""Pushing a model, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rayrl.config.run import HubConfig
from rayrl.errors import RunError, UserError
from rayrl.runs import hub
from rayrl.storage import path_of

MINE = HubConfig(repo="mine")


@dataclass
class Repository:
    private: bool | None = None  # until it exists
    writable: bool = True
    files: dict = field(default_factory=dict)  # each one's content, and the title of its last commit

    def add(self, *names):
        self.files |= dict.fromkeys(names, (b"theirs", "Upload"))

    def contents(self):
        return {name: content for name, (content, _) in self.files.items()}


@pytest.fixture
def repository(monkeypatch):
    repository = Repository()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("/auth-check/write"):
                return self.reply({}, 200 if repository.writable else 403)
            if "/tree/" not in self.path:
                return self.reply({"id": "me/mine", "private": repository.private})
            files = []
            for name, (_, title) in repository.files.items():
                commit = {"id": "0", "title": title, "date": "2026-01-01T00:00:00.000Z"}
                expanded = {"lastCommit": commit} if "expand=true" in self.path.lower() else {}
                files.append({"type": "file", "path": name, "size": 1, "oid": "0", **expanded})
            self.reply(files)

        def do_POST(self):
            first, *lines = map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines())
            if "/preupload/" in self.path:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return self.reply({"files": [file | modes for file in first["files"]]})
            if self.path.endswith("/repos/create"):
                exists = repository.private is not None
                if not exists:
                    repository.private = bool(first.get("private") or first.get("visibility") == "private")
                return self.reply({"url": f"{url}/me/mine"}, 409 if exists else 200)
            for kind, file in ((line["key"], line["value"]) for line in lines):
                if kind == "deletedFile":
                    del repository.files[file["path"]]
                else:
                    repository.files[file["path"]] = base64.b64decode(file["content"]), first["value"]["summary"]
            self.reply({"commitUrl": f"{url}/me/mine/commit/0", "commitOid": "0"})

        def reply(self, content, status=200):
            self.send_response(status if self.headers["Authorization"] == "Bearer made-up" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield repository
        server.shutdown()


def model(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(folder.name.encode())
    return folder


@pytest.mark.parametrize("in_store", [False, True])
def test_a_push_replaces_the_one_before_and_nothing_else(repository, tmp_path, in_store):
    home = path_of(f"memory://{tmp_path.name}") if in_store else tmp_path
    repo = hub.create_repo(MINE)
    assert repository.private
    repository.add("README.md", "v1/model.safetensors", "v1/config.json", "vae/diffusion_pytorch_model.safetensors")
    others = repository.contents()
    hub.push(model(home / "a", "config.json", "model.safetensors", "chat_template.jinja"), repo)
    second = ("config.json", "model-00001.safetensors", "adapter/adapter_config.json")
    hub.push(model(home / "b", *second), hub.create_repo(MINE))
    assert repository.contents() == others | dict.fromkeys(second, b"b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"private": False}, "me/mine is public.*--hub.private false"),
        ({"writable": False}, "403"),
        ({"files": {"model.safetensors": (b"", "Upload")}}, r"did not push \(model.safetensors\)"),
        ({"files": {"adapter_config.json": (b"", "Upload")}}, r"did not push \(adapter_config.json\)"),
    ],
)
def test_a_repository_is_refused_before_training_and_again_before_the_push(repository, tmp_path, change, message):
    repo = hub.create_repo(MINE)
    vars(repository).update(change)
    before = repository.contents()
    with pytest.raises(UserError, match=message):
        hub.create_repo(MINE)
    with pytest.raises(RunError, match=f"(?s){message}.*The same command tries again"):
        hub.push(model(tmp_path, "config.json", "model.safetensors"), repo)
    assert repository.contents() == before


def test_a_public_repository_is_used_when_asked_for(repository, tmp_path):
    repository.private = False
    hub.push(model(tmp_path, "config.json"), hub.create_repo(HubConfig(repo="mine", private=False)))
    assert list(repository.files) == ["config.json"]


def test_a_model_that_is_gone_deletes_nothing(repository, tmp_path):
    hub.push(model(tmp_path / "a", "config.json"), repo := hub.create_repo(MINE))
    with pytest.raises(RunError, match="was not pushed"):
        hub.push(model(tmp_path / "b"), repo)
    with pytest.raises(RunError, match="was not pushed"):
        hub.push(path_of("memory://nothing/final"), repo)
    assert list(repository.files) == ["config.json"]


def test_a_wrong_token_shows_early(repository, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(UserError, match="cannot be written to"):
        hub.create_repo(MINE)
