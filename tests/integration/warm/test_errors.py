"""Whatever ends a run, it saves first, and resumes to the weights of an unbroken one. Or it says what is lost."""

import json
import os
import signal
import sys

import pytest

import rayrl
from tests.integration.warm.runs import ROWS, assert_as_if_unbroken, train


def saved(folder):
    return os.listdir(folder / "checkpoints")


def test_a_stream_resumes_once_its_bad_row_is_mended(tiny_llama, tmp_path, capsys):
    lines, path = list(map(json.dumps, ROWS)), tmp_path / "rows.jsonl"
    options = {"algo": "sft", "data.path": path, "data.streaming": True}
    path.write_text("\n".join([*lines[:9], "{oops", *lines[10:]]))
    with pytest.raises(rayrl.UserError, match="line 10"):
        train(tiny_llama, tmp_path / "run", options)
    assert saved(tmp_path / "run") == ["step-2"] and "Step 2 is saved" in capsys.readouterr().err
    path.write_text("\n".join(lines))
    assert_as_if_unbroken(train(tiny_llama, tmp_path / "run", options), tiny_llama, "sft")


def test_one_error_after_another_and_a_hangup(tiny_llama, tmp_path, capsys):
    """A generator, a loss and SIGHUP each stop the same run."""

    def failing_rows():
        yield from ROWS[:6]
        raise KeyError("the generator's own")

    def loss(batch, config):
        return -batch.advantages * batch.ratio

    def failing_loss(batch, config):
        return loss(batch, config) + 0 / (batch.step - 1)

    def hang_up(step, metrics):
        os.kill(os.getpid(), signal.SIGHUP)
        os.kill(os.getpid(), signal.SIGHUP)

    options, rows = {"algo": "grpo"}, {"dataset": lambda: iter(ROWS)}
    with pytest.raises(KeyError, match="the generator's own"):
        train(tiny_llama, tmp_path, options, dataset=failing_rows, loss=loss)
    assert saved(tmp_path) == ["step-1"]
    with pytest.raises(rayrl.RunError, match=r"(?s)The loss function failed.*ZeroDivisionError"):
        train(tiny_llama, tmp_path, options, loss=failing_loss, **rows)
    assert (
        "The code of the custom loss has changed since step 1 was trained, in failing_loss" in capsys.readouterr().err
    )
    assert train(tiny_llama, tmp_path, options, loss=loss, callbacks=[hang_up], **rows).stopped
    assert_as_if_unbroken(train(tiny_llama, tmp_path, options, loss=loss, **rows), tiny_llama, "grpo")
    assert [stretch["from_step"] for stretch in json.loads((tmp_path / "code.json").read_text())] == [0, 1, 1]


def test_a_callbacks_exit_saves_its_step(tiny_llama, tmp_path):
    with pytest.raises(rayrl.RunError, match="A callback called exit"):
        train(tiny_llama, tmp_path, {"algo": "sft"}, callbacks=[lambda step, metrics: step == 2 and sys.exit()])
    assert saved(tmp_path) == ["step-2"]


def test_a_save_that_fails_is_not_called_saved(tiny_llama, tmp_path):
    def block_and_stop(step, metrics):
        if step == 1:
            (tmp_path / "checkpoints").touch()
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(
        rayrl.RunError, match=r"could not be saved \(.*\)\. Steps? 1 .*lost; the same command starts again"
    ):
        train(tiny_llama, tmp_path, {"algo": "sft"}, callbacks=[block_and_stop])
