"""`ray job submit` on a head with token authentication: several actors, a reward file, `ray job stop`, a resume."""

import json
import os
import re
import shutil
import sys
import urllib.request
from pathlib import Path

from tests.integration.commands import (
    ROOT,
    Command,
    assert_whole_run,
    held_after,
    largest_logprob_gap,
    last_step,
    read_jsonl,
    write_task,
)
from tests.integration.ray_nodes import cluster_environment, free_port, ray_command, start_node

NUM_ROWS = 50


def test_a_job_is_submitted_watched_stopped_and_resumed(tiny_llama, tmp_path):
    work = write_task(tmp_path / "work", tiny_llama, NUM_ROWS, output_dir=f"runs/{tmp_path.name}")
    for name in ("rayrl", "actors", "learners", "configs"):
        shutil.copytree(ROOT / name, work / name, ignore=shutil.ignore_patterns("__pycache__"))
    with (work / "actors" / "rollout.py").open("a") as file:
        file.write("\nRolloutActor.__repr__ = lambda self: f'uploaded {self._name}'\n")
    port = free_port()
    env = cluster_environment(PYTHONPATH="", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    run = Path(env["HOME"], "rayrl", "runs", tmp_path.name)
    token = Path(env["RAY_AUTH_TOKEN_PATH"]).read_text().strip() if "RAY_AUTH_TOKEN_PATH" in env else None

    def dashboard(path):
        headers = {"Authorization": f"Bearer {token or os.environ['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)) as reply:
            return json.load(reply)

    def submit(*flags):
        script = [
            "env",
            f"RAY_ADDRESS=http://127.0.0.1:{port}",
            "bash",
            "-c",
            'exec "$0" "${@:2}"',
            ROOT / "launch/submit.sh",
        ]
        return Command(work, "--config", "task.yaml", *flags, env=env, prefix=script)

    ports = ["--port", free_port(), "--dashboard-port", port, "--dashboard-agent-listen-port", free_port()]
    with start_node(tmp_path, "--head", *ports, env=env):
        with held_after(2, work, run), submit("--rollout.num_actors", 2, "--learner.num_actors", 2) as job:
            job.wait_until(lambda: last_step(run) >= 2)
            actors = dashboard("/api/v0/actors?detail=1")["data"]["result"]["result"]
            (name,) = {row["submission_id"] for row in dashboard("/api/jobs/")}
            with ray_command(tmp_path, "job", "stop", "--address", f"http://127.0.0.1:{port}", name, env=env) as stop:
                stop.finish()
            output = job.finish(None)
        stopped_at = last_step(run)
        assert (run / "checkpoints" / f"step-{stopped_at}").is_dir(), output
        with submit("--rollout.engine", "transformers") as job:
            resumed = job.finish()

    names = {"uploaded rollout-0", "uploaded rollout-1", "learner-0", "learner-1", "reward-0"}
    assert names <= {actor["repr_name"] for actor in actors}
    assert f"This job's output goes to {run}." in output and f"Resuming from step {stopped_at}." in resumed
    assert len(re.findall(r"^step \d+", resumed, re.MULTILINE)) >= last_step(run) - stopped_at
    assert_whole_run(run, NUM_ROWS)
    assert largest_logprob_gap(read_jsonl(run / "metrics.jsonl")[1:]) < 1e-3
    assert not token or not any(token.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
