import json
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from rayrl.runs import RunFolder
from rayrl.runs.jsonl import read_rows
from tests.unit.runs.samples import make_config, make_group


def tensorboard_values(path, tag):
    for file in sorted(path.glob("tb/*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            yield from ((event.step, value) for value in event.summary.value if value.tag == tag)


def write_steps(run, steps):
    for step in steps:
        run.logs.write_metrics(step, {"reward/mean": step / 4})
        run.logs.write_groups([{"step": step}])
        run.logs.write_samples(step, [make_group("2", "3")])
        run.logs.write_answers(step, "val", [make_group("2")])
        run.logs.write_advice(step, "name", "text")


def assert_steps(path, steps):
    for name in ("metrics", "groups", "samples", "advice"):
        assert [row["step"] for row in read_rows(path / f"{name}.jsonl")] == steps
    assert sorted(file.name for file in path.glob("eval/*")) == [f"val-step-{step}.jsonl" for step in steps]
    scalars = [(step, value.simple_value) for step, value in tensorboard_values(path, "reward/mean")]
    assert scalars == [(step, step / 4) for step in steps]
    assert [step for step, _ in tensorboard_values(path, "samples/text_summary")] == steps


@pytest.fixture
def run(tmp_path):
    with RunFolder(tmp_path, make_config()) as run:
        yield run


def test_logs_continue_with_no_repeated_or_missing_step(tmp_path):
    with RunFolder(tmp_path, make_config()) as run:
        write_steps(run, [0, 1])
        assert run.restore() is None
        assert_steps(tmp_path, [])
        write_steps(run, [0, 1, 2])
        with run.saving(2, {}):
            run.logs.write_groups([{"step": 3}])  # the state was taken before this group met its fate
        write_steps(run, [3, 4])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    with RunFolder(tmp_path, make_config()) as run:
        assert len(run.history()) == 5
        for _ in range(2):
            assert run.restore().step == 2
            assert_steps(tmp_path, [0, 1, 2])
            write_steps(run, [3, 4])
        assert_steps(tmp_path, [0, 1, 2, 3, 4])


def test_a_row_amended_after_its_checkpoint_stays_whole(run):
    write_steps(run, [1, 2])
    with run.saving(2, {}):
        run.logs.amend_metrics(2, {"eval/accuracy": 0.75})
    run.restore()
    write_steps(run, [3])
    assert run.history()[1] == {"step": 2, "reward/mean": 0.5, "eval/accuracy": 0.75}
    assert_steps(run.path, [1, 2, 3])


def test_a_log_that_lost_its_end_is_reported_and_stays_readable(run, caplog):
    write_steps(run, [1, 2])
    with run.saving(2, {}):
        path = run.path / "metrics.jsonl"
        path.write_bytes(path.read_bytes()[:-5])
    run.restore()
    write_steps(run, [3])
    assert [row["step"] for row in run.history()] == [1, 3]
    assert "metrics.jsonl has lost rows" in caplog.text


def test_rows_are_strict_json(run):
    run.logs.write_metrics(1, {"a": float("nan"), "b": np.float32("inf"), "c": np.float32(0.5), "d": np.int64(3)})
    assert (run.path / "metrics.jsonl").read_text() == '{"step": 1, "a": null, "b": null, "c": 0.5, "d": 3}\n'


def test_samples_keep_any_text(run):
    text = "四十二\n```\n<b>\ud800\u2028"
    run.logs.write_samples(3, [make_group("2", text, answer=[float("nan"), b"x"])])
    row = json.loads((run.path / "samples.jsonl").read_bytes().decode())
    assert (row["step"], row["prompt_id"], row["prompt"], row["answer"]) == (3, 7, "1 + 1?", [None, "b'x'"])
    assert row["completions"][1] == {
        "text": text,
        "score": 0.0,
        "reward": 0.0,
        "length": 3,
        "finish_reason": "stop",
        "details": {"math": 0.0},
    }
    [(_, value)] = tensorboard_values(run.path, "samples/text_summary")
    assert "    四十二\n    ```\n    <b>" in value.tensor.string_val[0].decode()


def test_a_sets_name_stays_inside_the_folder(run):
    run.logs.write_answers(0, "../org/set", [make_group("2")])
    assert [path.name for path in (run.path / "eval").iterdir()] == [".._org_set-step-0.jsonl"]
