"""Rows and rewards that are refused before a run."""

import asyncio

import pytest

import rayrl
from rayrl.config.reward import RewardConfig
from rayrl.errors import UserError
from rayrl.prepare.reward_trial import require_working_rewards, try_rewards
from rayrl.rewards import math_answer, prepare_rewards
from rayrl.rewards.rows import row_problem
from tests.unit.rewards.scoring import group

PROSE = "The author wants to show that friendship matters more to people than any wealth does."
CALLS = []


class Tokenizer:
    def encode(self, text, add_special_tokens):
        return list(text.encode())


def row(**fields):
    return group(**fields).prompt


def problem(functions=None, options=None, evaluation=False, needs_scores=True, judge=None, **fields):
    spec = prepare_rewards(RewardConfig(**options or {}), functions, judge, needs_scores=needs_scores)
    return row_problem(spec, row(**fields), evaluation)


@pytest.mark.parametrize("answer", [None, " ", [], float("nan")])
@pytest.mark.parametrize(
    "functions",
    [
        None,
        ["exact_match", "length"],
        ["math_answer", lambda completion: "boxed" in completion],
        ["math_answer", lambda prompts, completions, **kwargs: ["boxed" in text for text in completions]],
        "base_rl",
        lambda completion, answer: completion == answer,
        lambda completions, answer, **_: [text in answer for text in completions],
        lambda solution_str, ground_truth: solution_str == ground_truth,
    ],
)
def test_a_row_without_the_ground_truth_that_its_rewards_need(functions, answer):
    assert "no ground truth" in problem(functions, answer=answer) and problem(functions) is None


@pytest.mark.parametrize(
    "functions",
    [
        "length",
        ["math_answer", lambda completion, prompt: prompt in completion],
        ["math_answer", lambda completions, **kwargs: [kwargs["tests"] in text for text in completions]],
        lambda completion, answer=None: completion == answer,
        lambda queries, prompts, labels: list(map(len, queries)),
    ],
)
def test_a_row_needs_no_ground_truth_if_a_reward_does_without(functions):
    assert problem(functions, answer=None) is None


@pytest.mark.parametrize("blank", [None, ""])
def test_a_ground_truth_that_is_taken_by_its_columns_name_must_be_there(blank):
    def same(completions, solution):
        return [text == truth for text, truth in zip(completions, solution, strict=True)]

    assert "no ground truth" in problem(same, answer=None, columns={"solution": blank})
    assert problem(same, answer=None, columns={"solution": "4"}) is None
    assert problem(lambda completion, hint: hint in completion, answer=None, columns={"hint": blank}) is None


def test_sources_columns_and_ground_truths_that_cannot_be_graded():
    only = {"sources": {"math_answer": "math"}}
    assert "reward.sources" in problem(options=only, source="code") and problem(options=only, source="math") is None
    assert "`tests`" in problem(lambda completion, tests: 1)
    assert problem(lambda completion, tests: 1, columns={"tests": []}) is None
    assert problem(answer=PROSE) and problem(math_answer, answer=PROSE) and problem(answer=[2, 3])
    assert problem("exact_match", answer=PROSE) is None and "a dict" in problem("exact_match", answer={"text": ["a"]})
    assert problem(["math_answer", "exact_match"], only, answer=PROSE, source="prose") is None


def test_a_judge_and_distillation_need_no_ground_truth_to_train():
    def judge(prompts, pairs): ...

    assert problem(judge=judge, answer=None) is None and problem(judge=judge, answer=None, evaluation=True)
    assert problem(needs_scores=False, answer=PROSE) is None
    assert problem(needs_scores=False, answer=None, evaluation=True) is None


def trial(function, prompts=None, run=require_working_rewards, **options):
    config = rayrl.load_config(None, options)
    return list(run(prepare_rewards(config.reward, function), config, prompts or [row()], Tokenizer()) or ())


@pytest.mark.parametrize("run", [require_working_rewards, try_rewards])
def test_a_reward_that_always_fails_is_refused(run):
    with pytest.raises(UserError, match=r"(?s)custom failed on every .* row 7 of train.*ZeroDivisionError"):
        trial(lambda completion: 1 / 0, run=run)
    assert trial(lambda completion: 1 / 0, run=run, **{"reward.trial": False}) == []


def test_a_reward_that_fails_on_a_whole_source_is_refused_but_not_for_one_row():
    def compute_score(data_source, solution_str):
        return {"math": 1}[data_source]

    rows = [row(source="math"), row(source="code"), row(source="code")]
    assert trial(compute_score, rows[:2]) == []
    with pytest.raises(UserError, match="of code"):
        trial(compute_score, rows)


@pytest.mark.parametrize("run", [require_working_rewards, try_rewards])
def test_a_source_that_every_function_passes_over_is_refused(run):
    def only(wanted):
        return lambda completion, source: 1 if source == wanted else None

    rows = [row(source=source) for source in ("math", "code", "code")]
    with pytest.raises(UserError, match="None for the rows of code"):
        trial(only("math"), rows, run)
    trial([only("math"), only("code")], rows, run)
    trial(only("neither"), rows, run)


def test_the_trial_finds_the_form_has_no_side_effects_and_runs_inside_an_event_loop():
    def strict(completion, answer, trainer_state, messages, seen=CALLS):
        seen.append(completion)
        return (completion.split("#### ")[1] == answer) / trainer_state.max_steps

    async def main():
        return trial(strict, run=try_rewards, max_steps=2)

    assert "  strict: gold 0.5, wrong 0, written as `#### ANSWER`" in asyncio.run(main()) and not CALLS


def test_a_helper_may_read_trls_environments():
    def doors(given):
        return [each.doors for each in given["environments"]]

    def through_helper(completions, **kwargs):
        return doors(kwargs)

    def without(completions, **kwargs):
        return [0] * len(completions)

    spec = prepare_rewards(RewardConfig(), [through_helper, without], has_environments=True)
    assert [reward.in_episode for reward in spec.rewards] == [True, False]
