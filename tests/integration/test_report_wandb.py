"""Weights & Biases, in its offline mode."""

import os
import socket

import pytest

from rayrl.errors import UserError
from rayrl.monitoring import Monitor
from rayrl.monitoring.weights_and_biases import check_wandb
from rayrl.runs import RunFolder
from tests.unit.runs.samples import make_config

wandb = pytest.importorskip("wandb")


def test_a_resumed_run_continues_the_same_wandb_run_without_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("sys.argv", ["rayrl", "train", "--rollout.engine_kwargs.hf_token", "SECRET-hub"])
    config = make_config(log={"wandb_project": "test"}, rollout={"engine_kwargs": {"hf_token": "SECRET-hub"}})
    ids = set()
    for steps in ([1, 2, 3], [2]):
        with RunFolder(tmp_path, config) as run, Monitor(config, run) as monitor:
            for step in steps:
                monitor.step(step, {"reward/mean": step / 4})
            ids.add(wandb.run.id)
            assert (wandb.run.summary["step"], wandb.run.summary["reward/mean"]) == (step, step / 4)
            with run.saving(step, {}):
                pass
    wandb.teardown()
    assert len(ids) == 1
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []


KEY = "a" * 40


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WANDB_API_KEY", KEY),
        ("WANDB_IDENTITY_TOKEN_FILE", "token"),
        ("WANDB_MODE", "offline"),
        ("WANDB_MODE", "disabled"),
        (".netrc", f"machine 127.0.0.1:9 login user password {KEY}"),
        (".config/wandb/settings", "[default]\nmode = offline"),
    ],
    ids=["key", "token", "offline", "disabled", "wandb login", "wandb offline"],
)
def test_a_login_is_required_and_found_without_the_server(tmp_path, monkeypatch, name, value):
    wandb.teardown()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9"})
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connects"))
    monkeypatch.setattr("wandb.sdk.wandb_setup._WandbSetup.ensure_service", lambda _: pytest.fail("it starts W&B"))
    with pytest.raises(UserError, match="wandb login"):
        check_wandb()
    if name.startswith("WANDB"):
        os.environ[name] = value
    else:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(value)
    check_wandb()
    wandb.teardown()
