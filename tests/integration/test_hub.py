"""Pushing a model, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rayrl.config.run import HubConfig
from rayrl.errors import RunError, UserError
from rayrl.runs import hub


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(
                [{"type": "file", "path": "old.safetensors", "size": 1, "oid": "0"}]
                if "/tree/" in self.path
                else {"id": "me/mine"}
            )

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if "/preupload/" in self.path:
                files = json.loads(body)["files"]
                return self.reply(
                    {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
                )
            server.posts[self.path] = [json.loads(line) for line in body.splitlines()]
            self.reply({"url": f"{url}/me/mine", "commitUrl": f"{url}/me/mine/commit/0", "commitOid": "0"})

        def reply(self, content):
            self.send_response(200 if self.headers["Authorization"] == "Bearer made-up" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, url = {}, f"http://127.0.0.1:{server.server_port}"
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_model_replaces_the_one_in_a_private_repository(server, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    hub.push(tmp_path, hub.create_repo(HubConfig(repo="mine")))
    (created,) = server.posts["/api/repos/create"]
    assert created.get("private") or created["visibility"] == "private"
    changes = {
        (line["key"], line["value"].get("path"), line["value"].get("content"))
        for line in server.posts["/api/models/me/mine/commit/main"][1:]
    }
    assert changes == {
        ("file", "config.json", base64.b64encode(b"{}").decode()),
        ("deletedFile", "old.safetensors", None),
    }


def test_a_refusal_shows_early_and_loses_no_model(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(UserError, match="cannot be written to"):
        hub.create_repo(HubConfig(repo="me/mine"))
    with pytest.raises(RunError, match="The same command tries again"):
        hub.push(tmp_path, "me/mine")
