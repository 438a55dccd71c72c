"""The reward model and the local judge, against plain transformers on one text at a time."""

import asyncio

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rayrl.actors.reward.scorer import Batcher
from rayrl.errors import UserError
from rayrl.rewards.judge_inputs import in_both_orders
from rayrl.rewards.results import Score
from rayrl.rewards.view import GroupView
from tests.tiny import tiny_model, tiny_tokenizer
from tests.unit.rewards.scoring import group, summaries

TEXTS = [("a much longer answer", "b", ""), ("hello", "four or so")]


def last_logits(model, text):
    with torch.no_grad():
        return model(**tiny_tokenizer()(text, add_special_tokens=False, return_tensors="pt")).logits[0]


@pytest.mark.parametrize(
    ("shape", "options", "form", "read"),
    [
        ({"num_labels": 1}, {}, "<s><|user|>Q</s><|assistant|>{}</s>", lambda x: x[0]),
        (
            {"id2label": {0: "NEUTRAL", 1: "Positive", 2: "negative"}, "pad_token_id": None},
            {"model_input": "completion"},
            "<s>{}",
            lambda x: x.softmax(0)[1],
        ),
        (
            {"id2label": {0: "safe", 1: "funny"}, "problem_type": "multi_label_classification"},
            {"model_input": "completion"},
            "<s>{}",
            lambda x: x.sigmoid()[0],
        ),
        (
            {"num_labels": 2},
            {"model_input": "completion", "model_label": "LABEL_0"},
            "<s>{}",
            lambda x: x.softmax(0)[0],
        ),
    ],
)
def test_reward_model(tmp_path, shape, options, form, read):
    model = AutoModelForSequenceClassification.from_config(tiny_model(**shape).config).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    asked = [{"role": "user", "content": "Q"}]
    results = summaries(
        [group(*texts, messages=asked) for texts in TEXTS], ["reward_model"], model=str(tmp_path), **options
    )
    for summary, texts in zip(results, TEXTS, strict=True):
        expected = [read(last_logits(model, form.format(text))).item() for text in texts]
        assert summary.scores == pytest.approx(expected, abs=1e-5)


def test_a_model_without_a_trained_head_is_refused(tiny_llama):
    with pytest.raises(UserError, match=r"no weights for score\.weight"):
        summaries([], ["reward_model"], model=tiny_llama)


def test_the_local_judge_compares_both_orders(tiny_llama):
    pairs = [("a much longer answer", "b"), ("b", "a much longer answer"), ("hello", "no"), ("1", "2222222")]
    model, (a, b) = tiny_model().eval(), tiny_tokenizer().convert_tokens_to_ids(["A", "B"])
    options = {"judge": "model", "judge_model": tiny_llama, "judge_question": "Which?", "batch_size": 3}
    *results, tied = summaries([*(group(*pair, text="Q") for pair in pairs), group("x", "x")], **options)
    for summary, pair in zip(results, pairs, strict=True):
        texts = [
            f"<s><|user|>{chat[0]['content']}</s><|assistant|>" for chat in in_both_orders(["Q"], [pair], "Which?")
        ]
        straight, swapped = (last_logits(model, text)[-1] for text in texts)
        assert summary.scores == ((1, 0) if straight[a] - straight[b] > swapped[a] - swapped[b] else (0, 1))
    assert tied.scores == (0.5, 0.5)


@pytest.mark.parametrize(("texts", "sizes"), [("1248", [4]), ("1208", [4, 1, 1, 1, 1])])
def test_waiting_groups_share_a_batch_and_fail_alone(texts, sizes):
    seen = []

    def score(groups):
        seen.append(len(groups))
        return [[Score(1 / int(each.completions[0]))] for each in groups]

    async def main():
        batcher = Batcher(score)
        return await asyncio.gather(*(batcher.score(GroupView("", "", 0, "", {}, [t], [], [], 1)) for t in texts))

    values = [getattr(outcome, "value", None) for [outcome] in asyncio.run(main())]
    assert (values, seen) == ([1 / int(text) if int(text) else None for text in texts], sizes)
