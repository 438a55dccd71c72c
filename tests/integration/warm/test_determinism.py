"""A deterministic run that is killed and resumed ends where an unbroken one does."""

import pytest
from safetensors.torch import load_file

from rayrl.cli.main import main
from tests.integration.commands import held_after, last_step, rayrl, read_jsonl, write_task


@pytest.mark.parametrize("streaming", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["stream", "file"])
def test_sigkill_changes_nothing(streaming, tiny_llama, tmp_path, monkeypatch, capsys, at_the_end):
    monkeypatch.chdir(tmp_path)
    write_task(
        tmp_path,
        tiny_llama,
        deterministic=True,
        max_steps=12,
        sampling={"max_staleness": 0},
        data={"streaming": streaming, "shuffle_buffer": 16},
        loss={"kl_coeff": 0.05, "kl_target": 0.01},
        optim={"schedule": "cosine", "warmup_ratio": 0.2},
        checkpoint={"every": 3},
    )
    unbroken, broken = tmp_path / "unbroken", tmp_path / "run"
    first = at_the_end.enter_context(rayrl(tmp_path, "train", "--config", "task.yaml"))
    with held_after(4, tmp_path, broken):
        first.wait_until(lambda: last_step(broken) >= 4)
        first.processes()
        first.process.kill()
        first.process.wait()
    at_the_end.callback(first.finish, -9)  # its Ray agents take a minute to give up
    assert main(["train", "--config", "task.yaml"]) == 0
    assert "Resuming from step 3." in capsys.readouterr().err
    assert main(["train", "--config", "task.yaml", "--output_dir", str(unbroken)]) == 0

    assert read_jsonl(broken / "groups.jsonl") == read_jsonl(unbroken / "groups.jsonl")
    start, expected, got = (
        load_file(f"{path}/model.safetensors") for path in (tiny_llama, unbroken / "final", broken / "final")
    )
    assert max((got[name] - expected[name]).abs().max() for name in start) < 1e-6
    assert max((start[name] - expected[name]).abs().max() for name in start) > 1e-3
