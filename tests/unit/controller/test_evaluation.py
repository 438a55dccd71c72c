"""An evaluation gives an accuracy only if that is the model's."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

from rayrl import api, load_config
from rayrl.cluster.supervision import ActorLost
from rayrl.records import Completion, Episode, Prompt, ScoredGroup
from rayrl.rewards import prepare_rewards
from rayrl.runs.logs import RunLogs
from rayrl.sessions.evaluation import AnswerEvaluator


def answer(number, score=1.0, finish_reason="stop", failure=None):
    completion = Completion(np.zeros(3, np.int32), np.zeros(3, np.float32), np.ones(3, bool), "", finish_reason)
    notes = ({"math_answer/failure": failure} if failure else {},)
    return ScoredGroup(Prompt(number, 0, (number,), "", ""), (completion,), (score,), (score,), {}, notes)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    def evaluate(groups, options=None):
        async def answer_all(self, prompts):
            return groups

        monkeypatch.setattr(AnswerEvaluator, "_answer_all", answer_all)
        config, data = load_config(None, options), SimpleNamespace(eval_sets={"val": []})
        ready = SimpleNamespace(config=config, data=data, rewards=prepare_rewards(config.reward))
        return asyncio.run(AnswerEvaluator(ready, SimpleNamespace(engines=None, rewards=None), RunLogs(tmp_path))(0))

    return evaluate


@pytest.mark.parametrize(
    ("num_cut", "options", "accuracy"),
    [(3, {}, None), (2, {}, 0.5), (3, {"eval.max_new_tokens": 3}, 0.25), (3, {"sampling.max_new_tokens": 512}, 0.25)],
)
def test_answers_cut_at_a_limit_that_nobody_chose_give_no_accuracy(evaluate, num_cut, options, accuracy):
    metrics = evaluate([answer(i, 0.0, "length") if i < num_cut else answer(i) for i in range(4)], options)
    assert (metrics.get("eval/accuracy"), metrics["eval/truncated_share"]) == (accuracy, num_cut / 4)


@pytest.mark.parametrize(
    ("num_failed", "kind", "accuracy"), [(2, "outage", None), (1, "outage", 0.75), (2, "timeout", 0.5)]
)
def test_an_outage_gives_no_accuracy_and_the_models_own_failures_count_as_wrong(evaluate, num_failed, kind, accuracy):
    metrics = evaluate([answer(i, None, failure=kind) if i < num_failed else answer(i) for i in range(4)])
    assert (metrics.get("eval/accuracy"), metrics["eval/num_unscored"]) == (accuracy, num_failed)


@pytest.mark.parametrize(
    ("ending", "options", "option", "truncated_share"),
    [
        ("max_turns", {}, "agent.max_turns", 1),
        ("max_turns", {"sampling.max_new_tokens": 9}, "agent.max_turns", 1),
        ("max_turns", {"agent.max_turns": 3}, None, 1),
        ("max_new_tokens", {"agent.max_turns": 3}, "eval.max_new_tokens", 1),
        ("error", {}, None, 0),
    ],
)
def test_an_episode_is_cut_off_by_the_limit_that_it_reached(evaluate, caplog, ending, options, option, truncated_share):
    group = answer(0, finish_reason="length")
    metrics = evaluate([replace(group, completions=(replace(group.completions[0], episode=Episode(ending)),))], options)
    assert metrics["eval/truncated_share"] == truncated_share
    assert ("eval/accuracy" not in metrics and f"Set {option}" in caplog.text) if option else metrics["eval/accuracy"]


def test_a_source_that_no_reward_scores_gives_no_accuracy(evaluate):
    unscored = answer(1, None)
    assert evaluate([answer(0), unscored])["eval/accuracy"] == 0.5
    assert "eval/accuracy" not in evaluate([unscored])
    assert "eval/accuracy" not in evaluate([answer(0), replace(unscored, prompt=replace(unscored.prompt, source="b"))])
    assert evaluate([answer(0, None, failure="timeout")])["eval/accuracy"] == 0


@pytest.mark.parametrize("options", [{"reward.weights": [1, 0]}, {"reward.shaping": "length"}])
def test_a_function_that_is_no_part_of_the_score_changes_no_figure(evaluate, options):
    logged = replace(answer(0), details={"math_answer": (1.0,), "length": (-0.5,)})
    lost = [replace(answer(i), details={"math_answer": (1.0,)}, notes=({"length/failure": "outage"},)) for i in (1, 2)]
    metrics = evaluate([logged, *lost], {"reward.functions": ["math_answer", "length"]} | options)
    assert metrics["eval/accuracy"] == metrics["eval/is_percentage"] == 1


def test_a_row_that_takes_its_engine_down_each_time_is_asked_three_times_and_counts_as_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("rayrl.sessions.evaluation.answer", AsyncMock(side_effect=lambda group, timeout: group))
    asked = []

    async def generate(engine, request):
        asked.append(number := request.prompt.id)
        if number == 0:
            assert len(asked) < 99
            raise ActorLost
        return answer(number)

    async def score(parts, evaluation):
        return None, None, parts[0]

    engines = SimpleNamespace(available={0}, recover=AsyncMock(), generate=generate)
    cluster = SimpleNamespace(engines=engines, rewards=SimpleNamespace(score=score))
    config, data = load_config(), SimpleNamespace(eval_sets={"val": [answer(i).prompt for i in range(4)]})
    ready = SimpleNamespace(config=config, data=data, rewards=prepare_rewards(config.reward))
    metrics = asyncio.run(AnswerEvaluator(ready, cluster, RunLogs(tmp_path))(0))
    assert (asked, metrics["eval/accuracy"]) == ([0, 1, 2, 3, 0, 0], 0.75)


def test_a_result_does_not_take_a_withheld_accuracy_from_an_earlier_evaluation():
    history = [
        {"step": 0, "eval/accuracy": 0.5, "time/eval": 1},
        {"step": 1, "eval/truncated_share": 1, "time/eval": 1},
    ]
    result = api._result(SimpleNamespace(history=lambda: history, final_dir=None, finished=True), None)
    assert "eval/accuracy" not in result.metrics and result.initial_metrics["eval/accuracy"] == 0.5
