"""A loss, an advantage function and a filter that are named in the config reach the actors."""

import json

from tests.integration.warm.runs import assert_as_if_unbroken, train

OWN = """
from pathlib import Path

import named_helper
from rayrl.algorithms import ADVANTAGES, ppo_loss

def loss(batch, config, scale):
    return named_helper.times(ppo_loss(batch, config), scale)

def advantage(rewards, group, scale):
    return named_helper.times(ADVANTAGES["standardized"](rewards), scale)

def keep(group, marker):
    Path(marker).write_text(str(named_helper.times(len(group.rewards), 2)))
    return True
"""


def test_named_functions_get_their_options_and_their_sibling_modules(tiny_llama, tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    (tmp_path / "named_helper.py").write_text("def times(value, scale):\n    return value * scale\n")
    options = {
        "algo": "grpo",
        "loss": {"function": f"{own}:loss", "kwargs": {"scale": 4}},  # which the advantage's scale undoes
        "loss.advantage": f"{own}:advantage",
        "loss.advantage_kwargs.scale": 0.25,
        "sampling.filter": f"{own}:keep",
        "sampling.filter_kwargs.marker": str(tmp_path / "marker"),
    }
    assert_as_if_unbroken(train(tiny_llama, tmp_path / "run", options), tiny_llama, "grpo")
    assert (tmp_path / "marker").read_text() == "6"
    (stretch,) = json.loads((tmp_path / "run" / "code.json").read_text())
    assert all(
        "named_helper.times" in stretch["code"][f"the custom {what}"] for what in ("loss", "advantage", "filter")
    )
