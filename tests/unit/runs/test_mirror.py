import shutil

import pytest

from rayrl.runs import RunFolder
from rayrl.runs.checkpoints import ObjectCheckpointStore
from rayrl.runs.mirror import Mirror
from rayrl.storage import path_of
from tests.unit.runs.samples import make_config


def test_a_download_that_breaks_off_harms_nothing_in_the_store(tmp_path, monkeypatch):
    def break_off(source, sink, size):
        sink.write(source.read(2))
        raise ConnectionResetError

    remote = path_of(f"memory://{tmp_path.name}/run")
    (remote / "run.json").write_text("whole")
    monkeypatch.setattr(shutil, "copyfileobj", break_off)
    with pytest.raises(ConnectionResetError), Mirror(remote) as mirror:
        mirror.pull(["run.json"])
    assert (remote / "run.json").read_text() == "whole"


def test_a_store_that_deletes_nothing_still_saves(tmp_path, monkeypatch, caplog):
    def refuse(*given):
        raise PermissionError

    monkeypatch.setattr(ObjectCheckpointStore, "_remove", refuse)
    with RunFolder(path_of(f"memory://{tmp_path.name}/run"), make_config(checkpoint={"keep": 1})) as run:
        for step in (1, 2):
            with run.saving(step, {}):
                pass
        assert run.restore().step == 2 and "could not be deleted" in caplog.text
