"""The benchmark of the flagship's batch, at a small one: its stand-ins must keep up with the real actors."""

import json
import subprocess
import sys

import pytest

from tests.integration.commands import ROOT


@pytest.mark.slow
def test_the_ranks_together_receive_the_batch_once_and_the_controller_no_token(tmp_path):
    job = json.dumps({"folder": str(tmp_path), "started": 0, "options": {"prompts": 8, "ranks": 3}})
    subprocess.run([sys.executable, "-m", "benchmarks.at_size", job], cwd=ROOT, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert 0.5 < result["received"] < 1.2
    assert result["tokens_in_steps"] == 0
    assert result["tokens_in_resume"] > 0  # so the count works
