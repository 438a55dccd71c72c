"""Short deterministic runs, to compare a broken one with an unbroken one."""

import functools
import tempfile

from safetensors.torch import load

import rayrl
from rayrl.runs.jsonl import read_rows

ROWS = [{"prompt": f"What is {row}?", "response": f"It is {row}.", "level": row % 3} for row in range(60)]
OPTIONS = {
    "deterministic": True,
    "max_steps": 3,
    "model.dtype": "float32",
    "rollout.engine": "transformers",
    "data.shuffle": False,
    "sampling": {"mode": "off", "max_staleness": 0, "prompts_per_step": 4, "group_size": 3, "max_new_tokens": 6},
    "optim": {"name": "sgd", "lr": 0.1},
    "reward.num_workers": 1,
    "cluster.threads": 1,
}


def train(model, folder, options=None, **arguments):
    config = rayrl.load_config(None, OPTIONS | {"model.name": model, "output_dir": str(folder)} | (options or {}))
    given = {"dataset": None if config.data.path else ROWS, "rewards": lambda token_ids: token_ids[0] % 2}
    return rayrl.train(config, **given | arguments)


def weights_of(result):
    return load((result.final_dir / "model.safetensors").read_bytes())


@functools.cache
def unbroken(model, algo):
    with tempfile.TemporaryDirectory() as folder:
        return weights_of(train(model, folder, {"algo": algo}))


def assert_as_if_unbroken(result, model, algo):
    got, want = weights_of(result), unbroken(model, algo)
    assert max((got[name] - want[name]).abs().max() for name in want) < 1e-6
    assert [row["step"] for row in read_rows(result.final_dir.parent / "metrics.jsonl")] == [0, 1, 2, 3]
