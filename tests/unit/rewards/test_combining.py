import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayrl.rewards.combining import combine
from rayrl.rewards.results import Failure, Score
from rayrl.rewards.spec import Reward
from tests.unit.rewards.scoring import MAX_NEW_TOKENS, group

LOST, FAULT = Failure("outage", ""), Failure("timeout", "")


def reward(name="main", **options):
    return Reward(name, b"", "simple", 1.0, **options)


def summarize(values, lengths=None, buffer=0, eos=0.0, evaluation=False):
    values = values if isinstance(values, dict) else {reward(): values}
    outcomes = {
        key: [each if isinstance(each, Failure) else Score(each) for each in row] for key, row in values.items()
    }
    texts = [""] * len(next(iter(values.values())))
    options = {"max_new_tokens": MAX_NEW_TOKENS, "overlong_buffer": buffer, "missing_eos_penalty": eos}
    return combine(group(*texts, lengths=lengths), outcomes, **options, evaluation=evaluation)[0]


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
    assert summary.failures == ({"outage": 1} if LOST in scores else {})


def test_the_overlong_penalty_leaves_a_group_zero_variance():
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
    assert (summary.verdict, summary.scores, summary.failures) == ("all_right", (1, 1, None, None), {"outage": 2})


@pytest.mark.parametrize(
    ("results", "scores", "verdict"),
    [
        ([1, FAULT], (1, 0), "mixed"),
        ([1, -1, FAULT, LOST], (1, -1, -1, None), "mixed"),
        ([-1, FAULT, FAULT], (-1, -1, -1), "all_wrong"),
        ([0.5, 0.5, FAULT], (0.5, 0.5, 0), "mixed"),
        ([FAULT, FAULT], (None, None), "failed"),
        ([FAULT, None, LOST], (None, None, None), "failed"),
    ],
)
def test_a_failure_that_the_policy_caused_gets_the_lowest_score_and_at_most_0(results, scores, verdict):
    summary = summarize(results)
    assert (summary.scores, summary.rewards, summary.verdict) == (scores, scores, verdict)
    assert summary.failures["timeout"] == results.count(FAULT)


@pytest.mark.parametrize("failure", [FAULT, LOST])
def test_a_function_that_does_not_count_costs_no_score_when_it_fails(failure):
    logged = summarize({reward(): [1, 0], reward("logged", weight=0): [failure, 1]})
    assert (logged.scores, logged.failures) == ((1, 0), {failure.kind: 1})
    shaped = {reward(): [1, 0], reward("tidy", shaping=True): [failure, 1]}
    assert summarize(shaped, evaluation=True).scores == (1, 0) and not summarize(shaped).scores[0]


def test_failing_escapes_no_penalty_and_no_other_reward():
    assert summarize([1, 0, FAULT], lengths=[2, 18, 2], buffer=4).rewards == (1, -0.5, -0.5)
    assert summarize([1, 0, FAULT], lengths=[2, 2, 20], buffer=4).rewards == (1, 0, -1)
    assert summarize({reward(): [1, 0, FAULT], reward("safety"): [0, 0, -5]}).scores == (1, 0, -5)
    assert summarize({reward(): [1, 0, FAULT], reward("format", shaping=True): [1, 1, 1]}).rewards == (2, 1, 0)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3), st.integers(1, 20)), min_size=2, max_size=5))
def test_failing_never_beats_a_group_mate(rows):
    main, shaping, lengths = zip(*rows, strict=True)
    outcomes = {reward(weight=-2): [FAULT, *main[1:]], reward("shaping", shaping=True): shaping}
    summary = summarize(outcomes, lengths, buffer=4, eos=0.5)
    assert summary.scores[0] == min(0, *summary.scores[1:]) and summary.rewards[0] <= min(0, *summary.rewards[1:])
