"""The one way in which a loaded config gets other values."""

import pytest

from rayrl import UserError, load_config
from rayrl.config import with_options
from rayrl.models.identity import pinned


def test_the_result_is_validated():
    config = load_config(None, {"agent.max_tokens": 100, "reward.overlong_buffer": 50, "sampling.max_new_tokens": 8})
    with pytest.raises(UserError, match=r"overlong_buffer` \(50\) cannot exceed `sampling.max_new_tokens`"):
        with_options(config, {"agent.max_tokens": None})
    with pytest.raises(UserError, match=r"`data\.max_tokens` cannot be 0"):
        with_options(config, {"data.max_tokens": 0})


def test_commits_and_what_was_left_at_its_default_are_kept():
    config = pinned(load_config(None, {"model.name": "a/b", "lora.rank": 8}), {"model.name": "a/b@123"})
    changed = with_options(config, {"model.dtype": "float32", "seed": 3})
    assert changed.model.revision_of("a/b", None) == "123" and not load_config().model.commits("name")
    assert (changed.seed, changed.optim.lr, changed.is_given("optim.lr")) == (3, 1e-5, False)
