import asyncio
from dataclasses import replace

import numpy as np
import pytest

from rayrl.rewards import rules
from rayrl.rewards.calling import Caller
from rayrl.rewards.results import Score
from rayrl.rewards.signatures import find_style
from rayrl.rewards.view import GroupView

CHAT = [{"role": "user", "content": "Q"}]
COLUMNS = {"answer": "so #### 4", "pair": (1, None), "data_source": "gsm8k", "extra_info": {"k": 1}}
GROUP = GroupView("Q", "<u>Q<a>", "4", "train", COLUMNS, ["4", "5"], [[8, 2], [9]], [False, True], 20)


def call(function, group=GROUP, style=None, timeout=10):
    with asyncio.Runner() as runner:
        caller = Caller(function, style or find_style(function, "f"), timeout, runner)
        return caller(group, range(len(group.completions)))


def values(*args, **kwargs):
    return [each.value if isinstance(each, Score) else each.kind for each in call(*args, **kwargs)]


def test_the_simple_form_takes_what_it_names():
    seen = []

    def reward(completion, answer, prompt, prompt_text, token_ids, truncated, pair, source, absent=3):
        seen.append((completion, answer, prompt, prompt_text, token_ids, truncated, pair, source, absent))
        return completion == answer

    assert values(reward) == [1, 0]
    assert seen[1] == ("5", "4", "Q", "<u>Q<a>", [9], True, (1, None), "train", 3)


def test_a_missing_column_is_named():
    assert "`solution`" in call(lambda completion, solution: 1)[0].detail


@pytest.mark.parametrize("chat", [False, True])
def test_trl(chat):
    seen = {}

    def reward(prompts, completions, **kwargs):
        seen.update(prompts=prompts, completions=completions, **kwargs)
        return [None, 2]

    assert values(reward, replace(GROUP, prompt=CHAT) if chat else GROUP) == [None, 2]
    assert all(seen.pop(name) for name in ("trainer_state", "log_metric", "log_extra"))
    assert seen == {
        "prompts": [CHAT if chat else "Q"] * 2,
        "completions": [[{"role": "assistant", "content": text}] if chat else text for text in "45"],
        "completion_ids": [[8, 2], [9]],
        **{key: [value, value] for key, value in COLUMNS.items()},
    }
    assert values(lambda completion_ids, **kwargs: [len(ids) for ids in completion_ids]) == [2, 1]


def test_trls_hooks_work_by_name_and_through_a_helper():
    def progress(given):
        return given["trainer_state"].global_step / given["trainer_state"].max_steps

    def named(completions, log_metric, log_extra=None, **kwargs):
        for text in completions:
            log_metric("value", int(text))
        log_extra("parsed", list(map(int, completions)))
        return [progress(kwargs)] * 2

    async def singly(completion, log_metric):
        await asyncio.sleep(0)
        log_metric("value", int(completion))
        return 0

    found = call(named, replace(GROUP, step=3, max_steps=4))
    assert found == [Score(0.75, {"value": 4.5}, notes={"parsed": text}) for text in "45"]
    assert call(singly) == [Score(0, {"value": 4}), Score(0, {"value": 5})]


def test_any_style_gets_truncated_by_naming_it_and_kwargs_only_what_its_framework_passes():
    assert values(lambda completions, truncated: truncated) == [0, 1]
    assert values(lambda queries, truncated: truncated) == [0, 1]
    assert values(lambda samples, truncated: truncated) == [0, 1]
    assert values(lambda solution_str, truncated=False: truncated) == [0, 1]
    assert values(lambda completion, finish_reason="stop": finish_reason == "length") == [0, 1]
    assert values(lambda solution_str, **more: set(more) == {"data_source", "ground_truth", "extra_info"}) == [1, 1]
    assert values(lambda queries, **more: [set(more) == {"prompts", "labels"}] * 2) == [1, 1]


def test_the_tag_that_the_prompt_opened_is_in_a_query_once():
    group = replace(GROUP, prompt_text="<a><think>", completions=["<think>x</think>4"], openings=["<think>"])
    assert values(lambda queries: [queries == ["<a><think>x</think>4"]], group) == [1]
    assert values(lambda completion_content: completion_content == "4", group) == [1]


def test_openrlhf():
    def reward_func(queries, prompts, labels, **kwargs):
        assert (queries, prompts, labels) == (["<u>Q<a>4", "<u>Q<a>5"], ["<u>Q<a>"] * 2, ["4", "4"])
        logs = {"each": np.array([3, 4]), "mean": np.float32(0.5)}
        return {"rewards": np.array([1.5, 0]), "scores": np.array([1, 0]), "extra_logs": logs}

    assert call(reward_func) == [
        Score(1.5, {"scores": 1, "each": 3, "mean": 0.5}),
        Score(0, {"scores": 0, "each": 4, "mean": 0.5}),
    ]


def test_verl():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("gsm8k", {"k": 1})
        return {"score": solution_str == ground_truth, "acc": np.True_, "pred": solution_str}

    assert call(compute_score) == [Score(1, {"acc": 1}, notes={"pred": "4"}), Score(0, {"acc": 1}, notes={"pred": "5"})]


def test_base_rl():
    def reward_fn(samples):
        return [sample.prompt == "Q" and sample.output == sample.meta["ref_answer"] for sample in samples]

    assert values(reward_fn) == [1, 0]


def test_async_calls_run_at_once_and_time_out_alone():
    second_began = asyncio.Event()

    async def meets(completion):
        if completion == "5":
            second_began.set()
        return await second_began.wait()

    async def hangs(completion):
        return await asyncio.sleep(1000 * (completion == "5"), 1)

    async def batch(completions):
        return [1, 2]

    assert values(meets) == [1, 1]
    assert values(hangs, timeout=0.05) == [1, "timeout"]
    assert values(batch) == [1, 2]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e39, 10**400, "1", [1.0], {"acc": 1}, {"score": "1"}])
def test_only_a_finite_number_is_a_score(bad):
    assert values(lambda completion: bad if completion == "5" else 1) == [1, "invalid"]
    assert values(lambda completions: [1, bad]) == [1, "invalid"]


@pytest.mark.parametrize("bad", [[1], [1, 1, 1], 1.0, "11", {"rewards": [1]}, {"acc": [1, 1]}])
def test_a_batch_needs_one_score_each(bad):
    assert values(lambda completions: bad) == ["invalid", "invalid"]


def test_a_judge_gives_shares_of_wins():
    def longer(prompts, pairs):
        assert prompts == ["Q"] * len(pairs)
        return [None if len(a) == len(b) else int(len(b) > len(a)) for a, b in pairs]

    three = replace(
        GROUP, completions=["aa", "a", "aaa"], token_ids=[[1]] * 3, truncated=[False] * 3, prompt_messages=CHAT
    )
    assert values(longer, three, "judge") == [0.5, 0, 1]
    assert values(longer, replace(three, completions=["a", "b", "cc"]), "judge") == [0.25, 0.25, 1]
    assert values(lambda prompts, pairs: [0] * len(pairs), replace(GROUP, completions=["a", "a"]), "judge") == [0.5] * 2
    for bad in ([0, 1], [0, 1, -1], [0, 1, float("nan")], None):
        assert values(lambda prompts, pairs, bad=bad: bad, three, "judge") == ["invalid"] * 3


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("First add two and two, which makes four in all. final_answer: 4", "4", 1.4),
        ("final_answer: 4", 4, 1.15),
        ("final_answer: 5", "4", 0.15),
        ("final_answer:", None, 0.15),
        ("4", "4", -0.05),
        ("因为二加二等于四，所以是四。final_answer: 四", "四", 1.4),
        ("因为。，。，。，。，。，", "四", 0.05),
        ("word " * 800, "4", 0.1),
        ("word " * 801, "4", -0.05),
    ],
    ids=range(9),
)
def test_base_rls_rule(completion, answer, expected):
    assert rules.base_rl(completion, completion, answer) == pytest.approx(expected)


def test_special_tokens_reach_only_a_function_that_asks_for_them():
    group, seen = replace(GROUP, raw_completions=["4</s>", "5"]), []
    call(lambda completion, raw_completion: seen.append((completion, raw_completion)), group)
    call(lambda completions, raw_completions: seen.append((completions, raw_completions)), group)
    call(lambda queries, completions: seen.append((completions, queries)), group)
    assert seen == [
        ("4", "4</s>"),
        ("5", "5"),
        (["4", "5"], ["4</s>", "5"]),
        (["4", "5"], ["<u>Q<a>4</s>", "<u>Q<a>5"]),
    ]
    for function in (lambda completion, **more: seen.append(more), lambda queries, **more: seen.append(more)):
        call(function, group)
        assert "</s>" not in str(seen[-1])
