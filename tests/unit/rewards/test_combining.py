import numpy as np
import pytest

from rayrl.rewards.combining import combine
from rayrl.rewards.plan import Reward
from rayrl.rewards.results import Failure, Score
from tests.unit.rewards.scoring import MAX_NEW_TOKENS, group

LOST = Failure("timeout", "")


def reward(name="main", **options):
    return Reward(name, b"", "simple", 1.0, **options)


def summarize(values, lengths=None, buffer=0, eos=0.0):
    values = values if isinstance(values, dict) else {reward(): values}
    outcomes = {key: [each if each is LOST else Score(each) for each in row] for key, row in values.items()}
    texts = [""] * len(next(iter(values.values())))
    options = {"max_new_tokens": MAX_NEW_TOKENS, "overlong_buffer": buffer, "missing_eos_penalty": eos}
    return combine(group(*texts, lengths=lengths), outcomes, **options)[0]


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([0.5] * 4, "all_right"),
        ([float(np.float32(0.35))] * 7, "all_wrong"),
        ([0.35, float(np.float32(0.35))], "all_wrong"),
        ([0, 1, 0, 1], "mixed"),
        ([-1, 1, -1, -1], "mixed"),
        ([0, 1e-5], "mixed"),
        ([1, 1, None, 1], "all_right"),
        ([1, 1, LOST, 1], "all_right"),
        ([1, 0, None, 1], "mixed"),
        ([1, None, LOST], "failed"),
        ([1], "all_right"),
        ([0], "all_wrong"),
        ([LOST], "failed"),
    ],
)
def test_verdict(scores, verdict):
    summary = summarize(scores)
    assert summary.verdict == verdict
    assert summary.scores == summary.rewards == tuple(None if each is LOST else each for each in scores)
    assert summary.failures == ({"timeout": 1} if LOST in scores else {})


def test_the_overlong_penalty_leaves_a_group_flat():
    summary = summarize([0, 0, 0, 0], lengths=[3, 16, 18, 20], buffer=4)
    assert (summary.verdict, summary.scores, summary.rewards) == ("all_wrong", (0, 0, 0, 0), (0, 0, -0.5, -1))
    assert (summary.num_truncated, summary.details["overlong_penalty"]) == (1, -0.375)


def test_the_missing_eos_penalty_breaks_and_makes_ties():
    summary = summarize([1, 1], lengths=[19, 20], eos=0.25)
    assert (summary.verdict, summary.scores, summary.rewards) == ("mixed", (1, 1), (1, 0.75))
    assert summarize([1, 1], lengths=[20, 20], eos=0.25).verdict == "all_right"
    assert summarize([0, 1], lengths=[19, 20], eos=1).verdict != "mixed"


def test_weights_and_shaping():
    summary = summarize({reward(weight=4): [0.25] * 3, reward("format", weight=0.5, shaping=True): [1, 0, None]})
    assert (summary.verdict, summary.scores, summary.rewards) == ("all_wrong", (1, 1, 1), (1.5, 1, 1))
    assert summary.details == {"main": 0.25, "format": 0.5}


def test_a_reward_that_does_not_apply_is_skipped_but_one_that_fails_is_not():
    summary = summarize({reward(): [1, 1, 1, LOST], reward("other", weight=5): [None, None, LOST, LOST]})
    assert (summary.verdict, summary.scores, summary.failures) == ("all_right", (1, 1, None, None), {"timeout": 2})
