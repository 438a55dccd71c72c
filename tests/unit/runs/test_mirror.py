"""A run's logs, lease and models in an object store."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import wait

import pytest

from rayrl import storage
from rayrl.errors import RunError, UserError
from rayrl.runs import RunFolder, lease
from rayrl.runs.checkpoints import ObjectCheckpointStore
from rayrl.runs.mirror import Mirror
from rayrl.storage import calls, files, path_of
from tests.unit.runs.samples import make_config


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "RETRY_WAITS", ())
    return path_of(f"memory://{tmp_path.name}/run")


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def pulled(remote, name):
    with Mirror(remote) as mirror:
        mirror.pull([name])
        text = (mirror.local / name).read_text()
        mirror.forget(name)
    return text


def test_the_bytes_sent_grow_in_step_with_a_log(remote, monkeypatch):
    def upload(target, parts, verify):
        sent.append(len(content := b"".join(parts)))
        send(target, iter([content]), verify)

    sent, send, totals = [], files._upload, {}
    monkeypatch.setattr(files, "_upload", upload)
    with Mirror(remote) as mirror:
        for step in range(1, 101):
            append(log := mirror.local / "metrics.jsonl", f"{step:099}\n")
            mirror.push()
            totals[step] = sum(sent)
        assert pulled(remote, "metrics.jsonl") == (whole := log.read_text())
    assert totals[100] / totals[10] < 15  # sending the whole each time, it would be 92
    assert list(storage.files_in(remote)) == ["metrics.jsonl"] and (remote / "metrics.jsonl").read_text() == whole


@pytest.mark.parametrize("kept", [0, 995, 1010])
def test_a_log_that_was_wound_back_or_amended_is_stored_as_it_is_now(remote, kept):
    with Mirror(remote) as mirror:
        for text in ("a" * 1000, "b" * 10, "c" * 10):
            append(log := mirror.local / "metrics.jsonl", text)
            mirror.push()
        os.truncate(log, kept)
        append(log, "d" * 40)
        mirror.push()
        assert pulled(remote, "metrics.jsonl") == log.read_text()


def test_a_cleaned_temporary_folder_costs_nothing(remote):
    with RunFolder(remote, make_config()) as run:
        run.logs.write_answers(1, "test", [])
        (run.logs_dir / "learner-0.log").write_text("its output")
        for step in (1, 2, 3):
            run.logs.write_metrics(step, {})
            with run.saving(step, {}):
                run.logs.write_advice(step, "name", "not sent yet")
            shutil.rmtree(run.path.parent)
        assert [row["step"] for row in run.history()] == [1, 2, 3] and (run.local_files() / "run.json").exists()
    stored = storage.files_in(remote)
    assert {"run.json", "config.yaml", "eval/test-step-1.jsonl", "logs/learner-0.log"} <= stored.keys()
    assert [len(stored[name].read_text().splitlines()) for name in ("metrics.jsonl", "advice.jsonl")] == [3, 3]


def test_what_a_resume_winds_back_goes_from_the_store_too(remote):
    with RunFolder(remote, make_config()) as run:
        with run.saving(1, {}):
            run.logs.write_answers(2, "test", [])
        assert (remote / "eval/test-step-2.jsonl").exists() and run.restore().step == 1
    assert not (remote / "eval/test-step-2.jsonl").exists()


def test_a_live_run_keeps_its_prefix_and_a_dead_one_loses_it(remote, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    with RunFolder(remote, make_config()):
        held = json.loads((remote / ".lock.1").read_text())
        with pytest.raises(UserError, match="Another run is writing"), RunFolder(remote, make_config()):
            pass
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    for known, expiry in [({"pid": dead.pid}, 1e6), ({"machine": "another"}, 0.01)]:
        (remote / ".lock.1").write_text(json.dumps(held | known))
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", expiry)
        with RunFolder(remote, make_config()) as run:
            assert run.restore() is None
    assert not [name for name in storage.listing(remote) if name.startswith(".lock")]


def test_a_run_that_has_lost_its_lease_changes_nothing_more(remote, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.01)
    with RunFolder(remote, make_config()) as old, RunFolder(remote, make_config()):
        before = list(storage.files_in(remote))
        old.logs.write_metrics(1, {})
        for change in (old.saving(1, {}), old.publishing("final")):
            with pytest.raises(RunError, match="taken over"), change:
                pass
        with pytest.raises(RunError, match="taken over"):
            old.finish()
        assert list(storage.files_in(remote)) == before


def test_a_disk_without_locks_gets_a_lease(tmp_path, monkeypatch):
    def unsupported(*given):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(lease.fcntl, "flock", unsupported)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    with RunFolder(tmp_path, make_config()), pytest.raises(UserError, match="Another run is writing"):
        RunFolder(tmp_path, make_config()).__enter__()


def test_a_store_that_deletes_nothing_still_saves(tmp_path, monkeypatch, caplog):
    def refuse(*given):
        raise PermissionError

    monkeypatch.setattr(ObjectCheckpointStore, "_remove", refuse)
    with RunFolder(path_of(f"memory://{tmp_path.name}/run"), make_config(checkpoint={"keep": 1})) as run:
        for step in (1, 2):
            with run.saving(step, {}):
                pass
        assert run.restore().step == 2 and "could not be deleted" in caplog.text


def test_a_log_is_not_wound_back_while_it_is_sent(remote, monkeypatch):
    def write(target, content, write=storage.write):
        if target.name == "groups.jsonl" and not rewinds:
            rewinds.append(storage.in_thread(run.logs.rewind, 1, {"groups.jsonl": len(b'{"step": 1}\n')}))
            wait(rewinds, 0.1)
        return write(target, content)

    rewinds, rows = [], [{"step": step} for step in range(1, 6)]
    with RunFolder(remote, make_config()) as run:
        run.logs.write_groups(rows[:4])
        monkeypatch.setattr(storage, "write", write)
        run._push()
        rewinds[0].result()
        run.logs.write_groups(rows[1:])
        run._push()
        assert list(map(json.loads, pulled(remote, "groups.jsonl").splitlines())) == rows
