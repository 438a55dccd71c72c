import itertools
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from rayrl.monitoring.progress import describe_score
from rayrl.records import Completion, GroupSummary, Prompt, ScoredGroup
from rayrl.sampling import Outcome
from rayrl.sessions.scores import answer_metrics, pass_at_k
from rayrl.sessions.step_metrics import outcome_metrics

PROMPT = Prompt(0, 0, (1,), "", "")
NEW_PROMPTS = itertools.count(100)


def scored(*scores, prompt=None, **details):
    completion = Completion(np.zeros(3, np.int32), np.zeros(3, np.float32), np.ones(3, bool))
    prompt = Prompt(0, 0, (next(NEW_PROMPTS) if prompt is None else prompt,), "", "")
    return ScoredGroup(prompt, (completion,) * len(scores), scores, scores, details)


@pytest.mark.parametrize("num_right", range(6))
@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_all_subsets(num_right, k):
    samples = [True] * num_right + [False] * (5 - num_right)
    assert pass_at_k(5, num_right, k) == pytest.approx(fmean(map(any, itertools.combinations(samples, k))))


def test_avg_at_k_and_standard_errors_are_over_prompts():
    metrics = answer_metrics([scored(1, 0), scored(0, 0), scored(1, 1)], 2, {})
    assert metrics["accuracy"] == metrics["pass@1"] == 0.5
    assert metrics["accuracy_stderr"] == pytest.approx(0.5 / 3**0.5)
    assert (metrics["pass@2"], metrics["pass@2_stderr"]) == pytest.approx((2 / 3, 1 / 3))


def test_a_repeated_prompt_does_not_shrink_the_standard_error():
    once, often = (answer_metrics([scored(i % 2, prompt=i) for i in range(4)] * times, 1, {}) for times in (1, 32))
    assert often["accuracy_stderr"] == pytest.approx(once["accuracy_stderr"]) == pytest.approx(12**-0.5)
    assert often["num_prompts"] == 4


def test_unscored_answers_never_raise_a_score():
    failed = replace(scored(None, mine=(None,), other=(None,)), notes=({"mine/failure": "error"},))
    refused = replace(scored(None), completions=(Completion(*[np.zeros(0)] * 3),))
    metrics = answer_metrics(
        [scored(1, mine=(1,), other=(1,)), *[failed] * 8, refused], 1, {"mine": True, "other": False}
    )
    assert metrics["by_function/other"] == 0.5
    assert (metrics["accuracy"], metrics["by_function/mine"], metrics["num_unscored"]) == (0.1, 0.1, 9)
    assert describe_score({f"eval/{name}": value for name, value in metrics.items()}) == "10.0% (9 unscored)"
    assert answer_metrics([scored(1, None), scored(None, None)], 2, {})["pass@2"] == 0.5
    assert answer_metrics([scored(-1), scored(-3), scored(None)], 1, {})["accuracy"] == pytest.approx(-7 / 3)


@pytest.mark.parametrize(
    ("groups", "shown", "by_function"),
    [
        ([scored(-2, a=(0,), b=(-1,))], "-2.000", [0, -1]),
        ([scored(0.75, a=(0.5,), b=(0.25,))], "0.750", [0.5, 0.25]),
        ([scored(1, a=(1,), b=(None,)), scored(0, b=(0,))], "50.0%", [1, 0]),
        ([scored(1, a=(1,), b=(None,), shape=(0.3,)), scored(7, b=(7,))], "4.000", [1, 7]),
    ],
    ids=["negative", "a sum", "one function a row", "above 1"],
)
def test_only_an_accuracy_is_a_percentage(groups, shown, by_function):
    metrics = answer_metrics(groups, 1, {"a": True, "b": True, "shape": False})
    assert describe_score({f"eval/{name}": value for name, value in metrics.items()}) == shown
    assert [metrics["by_function/a"], metrics["by_function/b"]] == by_function


def test_the_reward_is_the_mean_before_the_filter():
    def outcome(fate, verdict, scores):
        return Outcome(0, PROMPT, fate, GroupSummary(verdict, scores, scores, (2, 4), num_truncated=1), 0)

    outcomes = [
        outcome("trained", "mixed", (0, 1)),
        outcome("flat", "all_wrong", (0, 0)),
        Outcome(0, PROMPT, "aborted", None, None),
    ]
    metrics = outcome_metrics(outcomes, seconds=2)
    assert (metrics["reward/mean"], metrics["sampling/keep_rate"]) == (0.25, 0.5)
    assert (metrics["sampling/groups_generated"], metrics["sampling/groups_trained"]) == (2, 1)
    assert (metrics["sampling/tokens_generated"], metrics["sampling/tokens_trained"]) == (12, 6)
    assert (metrics["sampling/tokens_per_second"], metrics["sampling/truncated_share"]) == (6, 0.5)


def test_pass_at_k_is_by_function_where_several_are_summed():
    two_wrong = scored(1, 1, right=(0, 0), tidy=(1, 1))
    metrics = answer_metrics([two_wrong, scored(1, 0, right=(1, 0), tidy=(0, 0))], 2, {"right": True, "tidy": True})
    assert not [name for name in metrics if name.startswith("pass@")]
    assert [metrics[f"by_function/{name}"] for name in ("right/pass@1", "right/pass@2", "tidy/pass@2")] == [
        0.25,
        0.5,
        0.5,
    ]


def test_a_weight_does_not_change_what_passes():
    assert answer_metrics([scored(0.3, 0, right=(1, 0))], 2, {"right": True})["pass@1"] == 0.5
    assert answer_metrics([scored(0.6, 0, right=(0.2, 0))], 2, {"right": True})["pass@1"] == 0


def test_a_failure_that_was_given_its_groups_lowest_score_is_still_unscored():
    group = replace(scored(1, 0, right=(1, None)), notes=({}, {"right/failure": "timeout"}))
    metrics = answer_metrics([group, scored(-1, -1, right=(-1, -1))], 2, {"right": True})
    assert (metrics["num_unscored"], metrics["accuracy"]) == (1, -0.5)


def test_a_weighted_score_is_no_percentage():
    assert not answer_metrics([scored(0.5, 0, right=(1, 0))], 2, {"right": True})["is_percentage"]
    assert answer_metrics([scored(1, 0, right=(1, 0))], 2, {"right": True})["is_percentage"]
