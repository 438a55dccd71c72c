"""rayrl from git trains the quickstart's recipe. warm/test_train.py runs a wheel."""

import pytest

from tests.integration.commands import Command, last_step, write_task
from tests.integration.installing import add_clashing_modules, install


@pytest.mark.slow
def test_install_and_train(tiny_llama, tmp_path):
    site, work = install("git", tmp_path), write_task(tmp_path / "work", tiny_llama)
    add_clashing_modules(work)
    flags = ["--config", "quickstart", "--model.name", tiny_llama, "--reward.functions", "my_reward.py:reward"]
    flags += ["--max_steps", 1, "--sampling.prompts_per_step", 2, "--eval.max_prompts", 2, "--cluster.threads", 1]
    with Command(work, "-m", "rayrl", "train", *flags, env={"PYTHONPATH": str(site)}) as command:
        command.finish()
    assert last_step(work / "runs" / "quickstart") == 1 and (work / "runs" / "quickstart" / "report.html").exists()
    assert len(set((site / "imported-by").read_text().split())) >= 2  # the controller and the actor
