import asyncio
import errno
import glob
import io
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl import storage
from rayrl.data.splits import files_of_split
from rayrl.runs.atomic import writing_folder
from rayrl.storage import calls, files


@pytest.mark.parametrize(
    "pattern", ["*", "*.jsonl", "**/*.jsonl", "**", "*/b?.jsonl", "[ab]*/**/*", ".*", "d/c.csv", "x/*"]
)
def test_a_glob_matches_as_pythons_does(tmp_path, pattern):
    for name in ("a.jsonl", ".hidden.jsonl", "a/b1.jsonl", "a/b/b2.jsonl", "d/c.csv", ".git/e.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = {Path(name) for name in glob.glob(f"{tmp_path}/{pattern}", recursive=True) if os.path.isfile(name)}
    assert sorted(storage.matching(tmp_path, pattern)) == sorted(expected)


@pytest.mark.parametrize(
    "look", [storage.exists, storage.is_file, storage.listing, lambda path: storage.matching(path, "*")]
)
def test_an_error_is_not_absent(tmp_path, look):
    assert not look(tmp_path / "none")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(OSError) as error:
        look(tmp_path / "loop")
    assert error.value.errno == errno.ELOOP


@given(st.lists(st.binary(max_size=20)))
def test_parts_are_the_content(pieces):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "PART_BYTES", 8)
        *whole, last = files._in_parts(pieces)
    assert b"".join([*whole, last]) == b"".join(pieces) and {len(part) for part in whole} <= {8} and len(last) < 8


def test_a_file_that_does_not_read_back_replaces_nothing(tmp_path, monkeypatch):
    storage.write(file := tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.ftruncate(descriptor, 1))
    with pytest.raises(OSError, match="does not read back"):
        storage.write(file, b"new")
    assert os.listdir(tmp_path) == ["file"] and file.read_bytes() == b"old"


def test_a_call_that_hangs_is_given_up_while_the_loop_goes_on(monkeypatch):
    async def main():
        task = asyncio.create_task(storage.off_loop(storage.call, "s3://bucket", hang))
        await asyncio.sleep(0)
        assert not task.done()
        await task

    def hang():
        tries.append(1)
        released.wait()

    tries, released = [], threading.Event()
    monkeypatch.setenv(calls.TIMEOUT_VARIABLE, "0.05")
    with pytest.raises(OSError, match="s3://bucket gave no answer"):
        asyncio.run(main())
    released.set()
    assert tries == [1]


def test_deleting_a_folder_follows_no_link(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").touch()
    (tmp_path / "gone").mkdir()
    (tmp_path / "gone/link").symlink_to(tmp_path / "kept")
    storage.remove_tree(tmp_path / "gone")
    assert list(storage.files_in(tmp_path)) == ["kept/file"]


def test_a_link_to_a_folder_does_not_double_its_files(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/a.jsonl").touch()
    for name, target in {"latest": "v2", "here": ".", "b.jsonl": "v2/a.jsonl"}.items():
        (tmp_path / name).symlink_to(target)
    assert list(storage.files_in(tmp_path)) == ["b.jsonl", "v2/a.jsonl"]
    assert storage.matching(tmp_path, "*.jsonl") == [tmp_path / "b.jsonl"]


@pytest.mark.parametrize("name", ["lost+found", ".Trash-0"])
def test_a_data_folder_may_hold_a_private_folder_of_the_system(tmp_path, monkeypatch, name):
    def scandir(folder, scandir=os.scandir):
        if folder.name == name:
            raise PermissionError
        return scandir(folder)

    (tmp_path / name).mkdir()
    (tmp_path / "a.jsonl").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert files_of_split(tmp_path, None, "train") == storage.matching(tmp_path, "**") == [tmp_path / "a.jsonl"]


def test_a_web_servers_error_is_not_absent(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(int(self.path[1:]))
            self.end_headers()  # with no length
            self.wfile.write(b"content" * (self.command == "GET"))

        do_HEAD = do_GET

    monkeypatch.setattr(calls, "RETRY_WAITS", ())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = storage.path_of(f"http://127.0.0.1:{server.server_port}")
        assert storage.read(root / "200") == b"content" and not storage.exists(root / "404")
        for status, kind in {"503": OSError, "403": PermissionError}.items():
            with pytest.raises(kind, match=status):
                storage.exists(root / status)
        server.shutdown()


def test_a_large_file_gets_longer_to_reach_the_disk(tmp_path, monkeypatch):
    def wait(futures, seconds, wait=calls.wait):
        deadlines.append(seconds)
        return wait(futures)

    deadlines = []
    monkeypatch.setattr(calls, "wait", wait)
    with writing_folder(tmp_path / "final") as folder, (folder / "weights").open("wb") as file:
        file.truncate(2 << 30)
    assert max(deadlines) == 9 * calls.TIMEOUT_SECONDS


def test_lines_from_a_store_are_fetched_in_few_requests(tmp_path, monkeypatch):
    storage.write(file := storage.path_of(f"memory://{tmp_path.name}/rows"), b"a row\n" * 100_000)
    requests = []
    monkeypatch.setattr(files, "call", lambda path, function: requests.append(path) or function())
    with io.TextIOWrapper(storage.reading(file)) as text:
        assert list(text) == ["a row\n"] * 100_000
    assert len(requests) == 3  # to open it, to read it, and to find its end
