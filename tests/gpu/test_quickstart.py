"""The quickstart, from the command line, with a real model."""

from importlib.util import find_spec

import pytest
from huggingface_hub import try_to_load_from_cache

from rayrl import load_config
from tests.integration.commands import read_jsonl, run_rayrl

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")


def test_the_quickstart_learns(tmp_path):
    model = load_config("quickstart").model.name
    if not try_to_load_from_cache(model, "model.safetensors"):
        pytest.skip(f"needs the model: hf download {model}")
    run_rayrl(tmp_path, "train", "--config", "quickstart", "--output_dir", "run")
    first, *steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert steps[-1]["eval/accuracy"] - first["eval/accuracy"] > 0.15
    assert max(step["policy/logprob_gap"] for step in steps) < 0.1 and steps[-1]["cluster/restarts"] == 0
