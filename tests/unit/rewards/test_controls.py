"""What a reward can ask for, be made of and apply to; and the filter."""

import asyncio
import dataclasses
import json
import re

import pytest

from rayrl.actors.reward.scorer import Scorer
from rayrl.config import load_config
from rayrl.config.reward import RewardConfig
from rayrl.errors import RunError, UserError
from rayrl.rewards import math_answer, prepare_rewards, rules
from rayrl.sampling.filtering import is_informative
from rayrl.user_code import code_of, load
from tests.unit.rewards.scoring import MAX_NEW_TOKENS, group, summaries

CLASSES = """
class Above:
    def __init__(self, limit, prize=1):
        self.limit, self.prize = limit, prize

    async def __call__(self, completion):
        return {"score": self.prize * (len(completion) > self.limit), "why": f"{len(completion)} > {self.limit}?"}


def scaled(completion, factor):
    return factor * len(completion)
"""


def score(groups, config, functions=None, **more):
    async def main():
        actor = Scorer(prepare_rewards(config, functions, **more), config, max_new_tokens=MAX_NEW_TOKENS, max_steps=9)
        await actor.start()
        try:
            return [await actor.score(each) for each in groups]
        finally:
            await actor.close()

    return asyncio.run(main())


def test_what_a_function_may_ask_for():
    def simple(completion, finish_reason, step, trainer_state):
        return {"score": 0, "got": json.dumps([finish_reason, step, trainer_state.max_steps])}

    def trl(completions, finish_reasons, **kwargs):
        return [{"score": 0, "got": f"{why} {kwargs['trainer_state'].global_step}"} for why in finish_reasons]

    def own_step(completions, step=0.5):
        return [step] * 2

    rollouts = [group("a", "b", lengths=[2, MAX_NEW_TOKENS], columns=columns) for columns in ({}, {"step": 8})]
    rollouts = [
        dataclasses.replace(each, completions=tuple(dataclasses.replace(c, last_version=3) for c in each.completions))
        for each in rollouts
    ]
    (_, plain), (_, with_column) = score(rollouts, RewardConfig(num_workers=1), [simple, trl, own_step])
    assert plain.notes[0] == {"simple/got": '["stop", 3, 9]', "trl/got": "stop 3"}
    assert plain.notes[1] == {"simple/got": '["length", 3, 9]', "trl/got": "length 3"}
    assert plain.details["own_step"] == (0.5, 0.5) and with_column.notes[0]["simple/got"] == '["stop", 8, 9]'


def test_what_one_call_does_to_its_arguments_reaches_no_other():
    def simple(completion, prompt, tests):
        prompt.append(completion)
        return len(prompt) + tests.pop()

    def trl(completions, prompts):
        for prompt in prompts:
            prompt[0]["content"] += "!"
        return [len(prompt[0]["content"]) for prompt in prompts]

    rollout = group("a", "b", content=[{"role": "user", "content": "Q"}], columns={"tests": [0, 10]})
    [(_, scored)] = score([rollout], RewardConfig(num_workers=1), [simple, trl])
    assert scored.details == {"simple": (12, 12), "trl": (2, 2)}


def test_classes_arguments_sources_and_text(tmp_path):
    (tmp_path / "r.py").write_text(CLASSES)
    (tmp_path / "run.yaml").write_text(
        f"reward:\n  functions: [{tmp_path}/r.py:Above, {tmp_path}/r.py:scaled]\n  num_workers: 1\n"
        "  kwargs: {Above: {limit: 1}, scaled: {factor: 0.5}}\n  sources: {scaled: 2024}"
    )
    config = load_config(tmp_path / "run.yaml", {"reward.kwargs.Above.prize": 3}).reward
    (_, other), (_, chosen) = score([group("a", "bb"), group("a", "bb", source="2024", columns={"factor": 9})], config)
    assert (other.scores, chosen.scores) == ((0, 3), (0.5, 4))
    assert other.notes == ({"Above/why": "1 > 1?"}, {"Above/why": "2 > 1?"})
    for change, message in [
        ({"kwargs": {"scaled": {"factor": 1}}}, "missing a required argument: 'limit'"),
        ({"kwargs": {"Above": {"limit": 1}, "scaled": {"facto": 1}}}, "unexpected keyword argument 'facto'"),
        ({"sources": {"above": ("a",)}}, "reward.sources names above"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare_rewards(config.model_copy(update=change))


def test_the_built_in_rewards_know_that_the_prompt_opened_the_reasoning():
    rollout = group(
        "<think>\nhm</think>4", "<think>\nIt may be \\boxed{4}", lengths=[2, MAX_NEW_TOKENS], text="<a><think>\n"
    )
    config = RewardConfig(functions=["math_answer", "regex_format"], format_pattern="^<think>.+</think>", num_workers=1)
    assert score([rollout], config)[0][1].details == {"math_answer": (1, 0), "regex_format": (1, 0)}
    assert rules.regex_format("<think>\nhm</think>4", "<a><think>\n", pattern=re.compile("^[^<]+</think>")) == 1


def test_the_built_in_rules_grade_neither_reasoning_nor_the_last_number_of_a_cut_off_reply():
    rollout = group("[THINK]5[/THINK]4", "[THINK]final_answer: 4", "So far 4", lengths=[2, 2, MAX_NEW_TOKENS])
    details = score([rollout], RewardConfig(num_workers=1), [math_answer, "exact_match", "base_rl"])[0][1].details
    assert details["math_answer"] == details["exact_match"] == (1, 0, 0) and max(details["base_rl"]) < 1


def test_a_limit_on_requests_holds_over_all_workers(tmp_path):
    async def busy(completion):
        with (tmp_path / "log").open("a", buffering=1) as log:
            log.write("1\n")
            await asyncio.sleep(0.05)
            log.write("-1\n")
        return 1

    found = summaries([group(*"abcde")] * 4, [busy], num_workers=2, max_requests=3)
    changes = list(map(int, (tmp_path / "log").read_text().split()))
    assert max(sum(changes[:end]) for end in range(len(changes))) == 3
    assert [summary.scores for summary in found] == [(1,) * 5] * 4


def test_a_filter_decides_in_place_of_flatness():
    def keep(group):
        return 1 / group.prompt.id and max(group.scores) < 2

    def reward(completion):
        return int(completion) if completion else None

    config = RewardConfig(num_workers=1)
    found = score([group("1", "1", ""), group("0", "2")], config, reward, filter=keep)
    assert [(each.verdict, is_informative(each)) for each, _ in found] == [("all_right", True), ("mixed", False)]
    with pytest.raises(RunError, match=r"(?s)The filter failed on row 0.*ZeroDivisionError"):
        score([group("0", "1", id=0)], config, reward, filter=keep)


FILE = """
import functools, json, numpy, re
class Odd(dict):
    __getattr__ = dict.__getitem__
ODD, WEIGHTS = Odd(a=object()), numpy.array([1.5, 2.5])
SECRET, PATTERN = "hunter2", re.compile("a+")

def helper(text):
    return len(text)

def unrelated():
    return 1

def doubled(function):
    @functools.wraps(function)
    def wrapper(text):
        return 2 * function(text)
    return wrapper

@doubled
def count(text):
    return text.count("x") * WEIGHTS

class Grader:
    @staticmethod
    def static(text, how=count):
        return how(text)

    def __call__(self, completion):
        return [helper(word) for word in PATTERN.findall(completion + SECRET)] and json.dumps(1) and ODD
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("len(text)", "2 * len(text)", ["helper"]),
        ("a+", "b+", ["PATTERN"]),
        ("dumps(1)", "dumps(2)", ["Grader.__call__"]),
        ("return 1", "return 22", []),
        ("2 * function", "3 * function", ["Grader.static's default 1"]),
        ('count("x")', 'count("y")', ["Grader.static's default 1 within its decorator"]),
        ("2.5", "3.5", ["WEIGHTS"]),
    ],
)
def test_the_code_of_a_reward_takes_in_what_it_uses(tmp_path, old, new, changed):
    codes = []
    for name, text in (("a.py", FILE), ("b.py", FILE.replace(old, new))):
        (tmp_path / name).write_text(text)
        codes.append(code_of(load(f"{tmp_path / name}:Grader", ".")))
    assert [name for name in codes[0] if codes[0][name] != codes[1][name] and name != "Grader"] == changed
    assert "return len(text)" in codes[0]["helper"] and "hunter2" not in str(codes)
