import json

import pytest

from rayrl.config.data import DataConfig
from rayrl.data import read_rows
from rayrl.errors import UserError


def turns(*texts):
    return [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)]


def reply(text):
    return [{"role": "assistant", "content": text}]


SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
PROMPTS = {
    "base_rl": ({"prompt": "一加一？", "ref_answer": "二"}, "一加一？", "二"),
    "no_answer": ({"prompt": "Q"}, "Q", None),
    "gsm8k": ({"question": "Q", "answer": "600*2=<<600*2=1200>>1200\n#### 1,200"}, "Q", "1200"),
    "gsm8k_outputs": ({"question": "Q", "ground_truth": "9 * 2 = 18\nA: 18"}, "Q", "18"),
    "as_it_stands": ({"prompt": "Q", "answer": "A: 1,200"}, "Q", "A: 1,200"),
    "aime": ({"Problem": "Q", "Solution": r"\boxed{1}", "Answer": 0}, "Q", 0),
    "math": ({"problem": "Q", "solution": r"\boxed{1}, so $\boxed{\frac{1}{\{3}}$."}, "Q", r"\frac{1}{\{3}"),
    "null_answer": ({"problem": "Q", "answer": None, "solution": r"$\boxed 2$"}, "Q", "2"),
    "verl": ({"prompt": turns("Q"), "reward_model": {"ground_truth": "7"}, "extra_info": {}}, turns("Q"), "7"),
    "openrlhf": ({"context_messages": turns("Q"), "label": 2.5}, turns("Q"), 2.5),
    "text": ({"text": "Q"}, "Q", None),
    "messages": ({"messages": turns("Q", "A", "R", "B")}, turns("Q", "A", "R"), "B"),
    "completion": ({"prompt": turns("Q"), "completion": reply("A")}, turns("Q"), "A"),
    "pairs": ({"chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, turns("Q"), None),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, "Q\n\nI", "A"),
    "sharegpt": ({"prompt": SHAREGPT[:1], "final_answer": "7"}, turns("Q"), "7"),
    "csv_messages": ({"prompt": json.dumps(turns("Q"))}, turns("Q"), None),
    "parts": ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, turns("Q"), None),
}


@pytest.mark.parametrize(("row", "content", "answer"), PROMPTS.values(), ids=PROMPTS)
def test_prompt_shapes(load, row, content, answer):
    (prompt,) = load([row]).train
    assert (prompt.content, prompt.answer, prompt.columns) == (content, answer, row)


CHAT = "<s><|user|>Q</s><|assistant|>"
LONG_CHAT = CHAT + "A</s><|user|>R</s><|assistant|>"
SFT = {
    "base_rl": ({"prompt": "Q", "response": "好"}, CHAT, "好</s>"),
    "gsm8k": ({"question": "Q", "answer": "So\n#### 1,200"}, CHAT, "So\n#### 1,200</s>"),
    "math": ({"problem": "Q", "solution": "So 2", "answer": 2}, CHAT, "So 2</s>"),
    "number": ({"problem": "Q", "answer": 2}, CHAT, "2</s>"),
    "text": ({"text": "Q and A"}, "<s>", "Q and A</s>"),
    "messages": ({"messages": turns("Q", "A", "R", "B", "S")}, CHAT, "A</s>B</s>"),
    "messages_and_prompt": ({"prompt": "Q", "messages": turns("Q", "A", "R", "B")}, CHAT, "A</s>B</s>"),
    "messages_and_answer": ({"messages": turns("Q"), "answer": "A"}, CHAT, "A</s>"),
    "completion": ({"prompt": turns("Q", "A", "R"), "completion": reply("B")}, LONG_CHAT, "B</s>"),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A", "chosen": "B", "rejected": "C"}, CHAT, "A</s>"),
    "sharegpt": ({"conversations": SHAREGPT}, CHAT, "A</s>"),
    "system": ({"system": "S", "conversations": SHAREGPT}, CHAT.replace("<s>", "<s><|system|>S</s>"), "A</s>"),
    "chosen": ({"chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, CHAT, "A</s>"),
}
PREFERENCES = {
    "strings": ({"prompt": "Q", "chosen": "A", "rejected": "B"}, CHAT, "A</s>", "B</s>"),
    "messages": ({"prompt": turns("Q"), "chosen": reply("A"), "rejected": reply("B")}, CHAT, "A</s>", "B</s>"),
    "repeated": ({"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, CHAT, "A</s>", "B</s>"),
    "repeated_messages": (
        {"prompt": turns("Q"), "chosen": turns("Q", "A"), "rejected": turns("Q", "B")},
        *(CHAT, "A</s>", "B</s>"),
    ),
    "implicit": (
        {"chosen": turns("Q", "A", "R", "B"), "rejected": turns("Q", "A", "R", "C")},
        *(LONG_CHAT, "B</s>", "C</s>"),
    ),
    "implicit_text": ({"chosen": "Sky is blue", "rejected": "Sky is black"}, "<s>Sky is", " blue</s>", " black</s>"),
}


@pytest.mark.parametrize(
    ("kind", "case"),
    [pytest.param("sft", case, id=f"sft-{name}") for name, case in SFT.items()]
    + [pytest.param("preference", case, id=f"preference-{name}") for name, case in PREFERENCES.items()],
)
def test_shapes_with_responses(load, tokenizer, kind, case):
    row, prompt, *trained = case
    (group,) = load([row], kind).train
    assert tokenizer.decode(group.prompt.token_ids) == prompt
    assert [tokenizer.decode(c.token_ids[c.mask]) for c in group.completions] == trained
    assert group.scores == group.rewards == (1, 0)[: len(trained)]


def test_pairs_that_answer_different_prompts_are_refused(load):
    with pytest.raises(UserError, match=r"row 1: .*follow the same prompt"):
        load([{"chosen": turns("Q", "A"), "rejected": turns("R", "B")}], "preference")


def test_options_override_the_columns(load):
    row = {"prompt": "no", "answer": "no", "Task": "Q", "meta": {"gold": "x\n#### 1"}, "good": "A", "bad": "B"}
    (prompt,) = load([row], prompt_column="task", answer_column="meta.gold").train
    assert (prompt.content, prompt.answer) == ("Q", "x\n#### 1")
    (group,) = load([row], "preference", chosen_column="good", rejected_column="bad").train
    assert [completion.text for completion in group.completions] == ["A</s>", "B</s>"]
    assert next(load([row], "sft", response_column="bad").train).completions[0].text == "B</s>"
    for wrong in ("gold", "meta.glod"):
        with pytest.raises(UserError, match=f"row 1: .*'{wrong}'"):
            load([row], answer_column=wrong)


def test_the_columns_taken_are_said_once_and_again_when_they_change(load, caplog):
    caplog.set_level("INFO", "rayrl")
    load([{"question": "Q", "label": 1}] * 2 + [{"question": "Q", "label": " "}] * 2)
    assert caplog.messages == [
        "dataset: prompt from 'question', answer from 'label'.",
        "dataset, row 3: prompt from 'question', no answer.",
    ]


def test_other_columns_are_the_same_objects(load):
    row = {"prompt": "Q", "data_source": "mine", "check": len, "pair": (1, None)}
    (prompt,) = load([row]).train
    assert prompt.source == "mine" and all(prompt.columns[key] is row[key] for key in row)


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"question": "Q", "answer": "#### 1", "id": 3}, {"prompt": "Q", "answer": "1", "id": 3}),
        ({"instruction": "Q", "input": "", "output": "A"}, {"prompt": "Q", "response": "A"}),
        ({"conversations": SHAREGPT}, {"prompt": turns("Q"), "response": reply("A")}),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    ],
)
def test_read_rows_recognises_the_kind(tmp_path, row, shown):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert list(read_rows(DataConfig(path=tmp_path / "a.jsonl"))) == [shown]
