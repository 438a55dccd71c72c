"""Data and a run's folder on a real S3 server."""

import gzip
import io
import json
import os
import signal
import tempfile

import pyarrow
import pyarrow.parquet
import pytest

import rayrl
from rayrl.config.data import DataConfig
from rayrl.data import read_rows
from rayrl.runs import RunFolder
from tests.integration.warm.runs import ROWS, assert_as_if_unbroken, train
from tests.unit.runs.samples import make_config

LINES = "\n".join(map(json.dumps, ROWS)).encode()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_files_folders_splits_globs_and_slices(bucket):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:2]), table := io.BytesIO())
    (bucket / "sums/train.jsonl.gz").write_bytes(gzip.compress(LINES))
    (bucket / "sums/test.parquet").write_bytes(table.getvalue())
    for ending, count in [("", 60), ("/", 60), (":test", 2), ("/train.jsonl.gz[:5]", 5), ("/*.parquet", 2)]:
        assert list(read_rows(DataConfig(path=f"s3://runs/sums{ending}"))) == ROWS[:count]
    for wrong in ("s3://runs/sums/none.jsonl", "s3://no-such-bucket/a.jsonl"):
        with pytest.raises(rayrl.UserError, match="No file matches"):
            list(read_rows(DataConfig(path=wrong)))


def test_a_run_on_two_ranks_resumes_on_one_with_nothing_on_disk(bucket, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (bucket / "rows.jsonl").write_bytes(LINES)
    options = {"algo": "sft", "data.path": "s3://runs/rows.jsonl", "checkpoint": {"every": 1, "keep": 1}}

    def stop(step, metrics):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    assert train(tiny_llama, "s3://runs/a", options | {"learner.num_actors": 2}, callbacks=[stop]).stopped
    assert len(names(bucket / "a/checkpoints")) == 1 and os.listdir(tmp_path) == []
    result = train(tiny_llama, "s3://runs/a", options)
    assert str(result.final_dir) == "s3://runs/a/final" and os.listdir(tmp_path) == []
    assert_as_if_unbroken(result, tiny_llama, "sft")
    assert (bucket / "a/logs/learner-0.log").read_text()
    assert {"config.yaml", "report.html", "tb"} <= set(names(bucket / "a")) and "attempts" not in names(bucket / "a")
    assert train(tiny_llama, "s3://runs/a", options).metrics == result.metrics
    with pytest.raises(rayrl.UserError, match="is not a run's folder"):
        train(tiny_llama, "s3://runs/a/final", options)


def test_a_checkpoint_is_whole_or_absent(bucket, caplog):
    def save(run, step, text, fails=False):
        with run.saving(step, {"text": text}) as draft:
            (draft.learner_dir / "weights").write_text(text)
            assert not fails

    with RunFolder(bucket / "b", make_config()) as run:
        save(run, 1, "one")
        save(run, 2, "two")
        for step in (2, 3):
            with pytest.raises(AssertionError):
                save(run, step, "cut short", fails=True)
    with RunFolder(bucket / "b", make_config()) as run:
        assert (run.restore().learner_dir / "weights").read_text() == "two" and not caplog.messages
        save(run, 2, "again")
        assert run.restore().state == {"text": "again"}
        assert names(bucket / "b/checkpoints") == ["step-1", "step-2.3", "step-3"]
        (bucket / "b/checkpoints/step-2.3/learner/weights").write_text("damaged")
        assert run.restore().step == 1 and "does not match its checksum" in caplog.text


def test_an_attempt_that_left_no_checkpoint_is_kept(bucket):
    for _ in range(2):
        with RunFolder(bucket / "c", make_config()) as run:
            assert run.restore() is None and run.history() == []
            run.logs.write_metrics(1, {"a": 1})
    assert {"metrics.jsonl", "run.json", "tb"} <= set(names(bucket / "c/attempts/1"))
