"""The benchmark of the flagship's batch, at a small one: its stand-ins must keep up with the real actors."""

import json
import subprocess
import sys

import pytest

from tests.integration.commands import ROOT


@pytest.mark.slow
def test_the_ranks_together_receive_the_batch_once(tmp_path):
    job = json.dumps({"folder": str(tmp_path), "started": 0, "options": {"prompts": 8, "ranks": 3}})
    subprocess.run([sys.executable, "-m", "benchmarks.at_size", job], cwd=ROOT, check=True)
    assert 0.5 < json.loads((tmp_path / "result.json").read_text())["received"] < 1.2
