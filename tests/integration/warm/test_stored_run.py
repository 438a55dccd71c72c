"""A run folder as the release of each format version wrote it. Never regenerate one: add a new one beside it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rayrl
from rayrl import storage
from tests.integration.commands import assert_whole_run, read_jsonl

STEP, NUM_ROWS = 5, 24


def copy_folder(source, target):
    for name, file in storage.files_in(source).items():
        storage.copy(file, target / name)


@pytest.mark.parametrize("where", ["disk", "store"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_resumes(version, where, tmp_path, monkeypatch, request):
    """It is DAPO with adaptive KL, stopped with groups waiting. Every version's has the task and model of the first."""
    stored = Path(__file__).parents[1]
    shutil.copytree(stored / "format-1", tmp_path, ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    shutil.copytree(stored / f"format-{version}/run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    (run / "run.json").write_text((run / "run.json").read_text().replace("/FOLDER", str(tmp_path)))
    before = read_jsonl(run / "metrics.jsonl")
    saved = load_file(run / f"checkpoints/step-{STEP}/learner/learner-00000.safetensors")

    home = run if where == "disk" else request.getfixturevalue("bucket") / f"format-{version}"
    if home != run:
        copy_folder(run, home)
        shutil.rmtree(run)

    config = rayrl.load_config("task.yaml", {"optim.lr": 0.0, "output_dir": str(home)})
    assert rayrl.train(config).metrics == rayrl.train(config).metrics  # the second finds it finished
    if home != run:
        copy_folder(home, run)

    assert_whole_run(run, NUM_ROWS)
    rows = read_jsonl(run / "metrics.jsonl")
    assert rows[: STEP + 1] == before
    assert rows[STEP + 1]["sampling/staleness"] > 0  # only a stored group can be stale so soon
    assert rows[STEP + 1]["policy/kl_coeff"] != rows[1]["policy/kl_coeff"]
    start, final = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", run / "final"))
    for name, tensor in final.items():
        assert torch.equal(tensor.flatten(), saved[f"weight/{name}"]) and not torch.equal(tensor, start[name])
