"""Whatever a row holds reaches the model as it was meant, or the row is refused."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from rayrl.config.data import DataConfig
from rayrl.data import read_rows
from rayrl.errors import UserError
from rayrl.models.chat import Chat
from tests.tiny import TEMPLATE, tiny_tokenizer

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WITH_TOOLS = "{{ tools | tojson if tools }}" + TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
SOME_ROLES = TEMPLATE.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant']")


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def calling(name, arguments):
    return turn("assistant", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


Q, A = turn("user", "Q"), turn("assistant", "A")


@pytest.fixture
def shown(load, tokenizer):
    """The first SFT row, with its trained tokens in brackets."""

    def shown(*rows, **options):
        group = next(load(list(rows) or None, "sft", shuffle=False, **options).train)
        (completion,) = group.completions
        pieces = (tokenizer.decode([id]) for id in completion.token_ids)
        text = "".join(f"[{piece}]" if on else piece for piece, on in zip(pieces, completion.mask, strict=True))
        return tokenizer.decode(group.prompt.token_ids[1:]) + text.replace("][", "")

    return shown


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"masked": True}, {"loss": False}])
@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")]
)
def test_a_marked_turn_is_read_but_not_trained(shown, mark, template):
    row = {"messages": [Q, A, Q, turn("assistant", "bad", **mark), turn("assistant", "B")]}
    expected = "<|user|>Q</s><|assistant|>[A</s>]<|user|>Q</s><|assistant|>bad</s><|assistant|>[B</s>]"
    assert shown(row, chat_template=template) == expected


@pytest.mark.parametrize(
    "call",
    [
        calling("f", {"x": 1}),
        calling("f", '{"x": 1}'),
        turn("assistant", tool_calls=[{"name": "f", "arguments": {"x": 1}}]),
        turn("assistant", tool_calls='[{"name": "f", "arguments": {"x": 1}}]'),
        turn("assistant", tool_calls=[{"name": "f", "args": {"x": 1}}]),
        turn("assistant", None, function_call={"name": "f", "arguments": '{"x": 1}'}),
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ],
)
@pytest.mark.parametrize("template", [WITH_TOOLS, WITH_TOOLS.replace(" | tojson }}{% endfor", " }}{% endfor")])
def test_a_call_is_trained_as_json_once_and_its_result_is_not(shown, call, template):
    row = {"messages": [Q, call, turn("tool", "R</s>"), A], "tools": '[{"name": "f"}]'}
    expected = '[{"name": "f"}]<s><|user|>Q</s><|assistant|>[f{"x": 1}</s>]<|tool|>R</s></s><|assistant|>[A</s>]'
    assert shown(row, chat_template=template) == expected


def test_parquet_adds_no_keys_from_other_rows_and_json_loses_none(shown, tmp_path):
    rows = [
        {"messages": [Q, calling("f", given)], "tools": [given]} for given in ({"x": {"a": 1}}, {"y": 2, "x": {"b": 1}})
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert shown(path=tmp_path / "a.parquet", chat_template=WITH_TOOLS) == shown(*rows, chat_template=WITH_TOOLS)
    assert '{"x": null}' in shown({"messages": [Q, calling("f", {"x": None})]}, chat_template=WITH_TOOLS)


def test_a_system_turn_between_replies_is_not_trained(shown):
    expected = "<|user|>Q</s><|assistant|>[A</s>]<|system|>S</s><|user|>Q</s><|system|>S</s><|assistant|>[A</s>]"
    assert shown({"messages": [Q, A, turn("system", "S"), Q, turn("system", "S"), A]}) == expected


def test_an_answer_column_answers_the_last_question(shown):
    assert shown({"messages": [Q, A, Q], "answer": "B"}).endswith("A</s><|user|>Q</s><|assistant|>[B</s>]")


def test_a_rows_own_template_arguments_and_system_prompt(shown):
    row = {"messages": [Q, A], "chat_template_kwargs": '{"mode": "row"}', "system_prompt": "S"}
    options = {"chat_template": "{{ mode }}{{ other }}" + TEMPLATE, "chat_template_kwargs": {"mode": "run", "other": 1}}
    assert shown(row, **options).startswith("row1<s><|system|>S</s>")


def test_a_developer_turn_becomes_a_system_turn_where_the_template_has_no_such_role(shown):
    row = {"messages": [turn("developer", "D"), Q, A]}
    assert shown(row, chat_template=SOME_ROLES).startswith("<|system|>D") and shown(row).startswith("<|developer|>D")


THINKS = turn("assistant", "<think>why</think>A")


@pytest.mark.parametrize(
    ("kind", "row", "template", "cause"),
    [
        ("sft", {"messages": [Q, THINKS]}, TEMPLATE.replace("m.content", "m.content.split('>')[-1]"), "reasoning"),
        ("prompt", {"prompt": "Q", "tools": [{"name": "f"}]}, None, "leaves out `tools`"),
        ("prompt", {"prompt": "Q", "tools": [{"name": "f"}]}, "plain", "need a chat template"),
        ("prompt", {"prompt": [Q, calling("lookup", {}), Q]}, None, "leaves out a tool call"),
        ("prompt", {"prompt": "<s>Q", "system": "Be brief."}, None, "no place for its `system`"),
        ("prompt", {"prompt": "<s>Q", "tools": [{"name": "lookup"}]}, None, "no place for its `tools`"),
    ],
)
def test_what_a_template_would_lose_is_refused(load, kind, row, template, cause):
    with pytest.raises(UserError, match=cause):
        load([row] * 2, kind, chat_template=template)


def test_what_is_not_lost_is_not_announced(load, caplog):
    rows = [
        {"prompt": [turn("user", "C. Q")], "question": "Q", "images": [], "context": "C", "input": "I", "tools": None}
    ]
    assert list(load(rows, prompt_template="{input} {prompt}").train) and not caplog.messages


@pytest.mark.parametrize(
    ("row", "options", "reason"),
    [
        ({"messages": [Q, calling("f", {})]}, {}, "leaves out a tool call"),
        ({"messages": [Q, A, turn("tool", "R"), A]}, {"chat_template": SOME_ROLES}, "leaves out a `tool` turn"),
        ({"messages": [Q, calling("f", "{oops")]}, {"chat_template": WITH_TOOLS}, "not valid JSON"),
        ({"prompt": "Q", "response": "2 \times 3"}, {}, r"the backslash of \\times"),
        ({"prompt": "In \boxed{}", "response": "A"}, {}, r"the backslash of \\boxed"),
        ({"prompt": None, "response": "A"}, {}, "prompt is empty"),
        ({"prompt": "Q", "response": None}, {}, "response is empty"),
        ({"messages": [Q, turn("assistant", None)]}, {}, "response is empty"),
        (
            {"messages": [Q, turn("assistant", tool_calls=[{"name": "f", "arguments": {"x": n}} for n in (1, 2)])]},
            {"chat_template": WITH_TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")},
            "leaves out a tool call",
        ),
        ({"text": None}, {}, "response is empty"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_are_skipped(load, row, options, reason):
    with pytest.raises(UserError, match=f"skipped 1 row because .*{reason}"):
        load([row], "sft", **options)


def test_an_input_without_its_instruction_is_skipped(load):
    rows = [{"instruction": "Add", "input": "1 2"}, {"instruction": None, "input": "3 4"}]
    assert [prompt.content for prompt in load(rows, num_epochs=2).train] == ["Add\n\n1 2"] * 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "answer": "PIN #### is hidden"}, {"answer": "PIN #### is hidden"}),
        ({"prompt": "Q", "answer": "So it is so. #### yes"}, {"answer": "yes"}),
        ({"prompt": "Q", "answer": "2 + 2 #### 4"}, {"answer": "4"}),
        ({"prompt": "Q", "answer": "C", "reward_model": {"ground_truth": "72"}}, {"answer": "72"}),
        ({"prompt": str([Q])}, {"prompt": [Q]}),
        ({"prompt": f"[{Q}\n {A}\n {Q}]"}, {"prompt": [Q, A, Q]}),
        (
            {"prompt": "[{'from': 'A'}] as CSV?", "tools": ["saw"]},
            {"prompt": "[{'from': 'A'}] as CSV?", "tools": ["saw"]},
        ),
        ({"prompt": [Q, A, Q], "chosen": [Q, turn("assistant", "B")], "rejected": [Q, THINKS]}, {"prompt": [Q, A, Q]}),
        (
            {"chosen": "\n\nHuman: Q\n\nAssistant: Try tea.", "rejected": "\n\nHuman: Q\n\nAssistant: Try again."},
            {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " Try tea."},
        ),
    ],
)
def test_how_rows_are_read(tmp_path, row, expected):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (found,) = read_rows(DataConfig(path=tmp_path / "a.jsonl"))
    assert {key: found[key] for key in expected} == expected


def test_a_conversation_is_rendered_a_few_times_however_long_it_is(load, monkeypatch):
    calls, apply = [], Chat._apply
    monkeypatch.setattr(Chat, "_apply", lambda *given: calls.append(None) or apply(*given))
    counts = []
    for size in (2, 200):
        calls.clear()
        (group,) = load([{"messages": [Q, A] * size}], "sft", max_tokens=9999).train
        assert group.completions[0].mask.sum() == 2 * size
        counts.append(len(calls))
    assert counts[0] == counts[1]
    with pytest.raises(UserError, match="at most 10,000 turns"):
        load([{"messages": [Q, A] * 5001}], "sft")


def test_rewards_read_special_tags_but_not_the_end_of_the_turn():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(
        {"extra_special_tokens": ["<think>", "</think>", "[X]", "[/X]", "<|end|>", "<|over|>"]}
    )
    chat = Chat(tokenizer, DataConfig(chat_template=TEMPLATE.replace("{{ eos_token }}", "<|end|>")), declared_stops=[0])
    assert tokenizer.convert_ids_to_tokens(chat.stop_ids) == ["<pad>", "</s>", "<|end|>"]
    ids = tokenizer.encode("<think>a</think>[X]b[/X]<|over|><|end|>")
    assert (
        chat.decode(ids) == "<think>a</think>[X]b[/X]" == chat.decode(ids, stop=["<|over|>"]).removesuffix("<|over|>")
    )
    assert chat.decode(ids, stop=["<|over|>"]).endswith("<|over|>")


@pytest.mark.parametrize("template", [None, "{{ mode }}{{ 'no' if think is false }}" + TEMPLATE, "plain"])
def test_the_saved_tokenizer_writes_prompts_as_in_training(load, tokenizer, tmp_path, template):
    options = {"chat_template_kwargs": {"mode": "it's", "think": False}}
    data = load([{"prompt": [Q]}], chat_template=template, **options)
    Chat(tokenizer, DataConfig(chat_template=data.chat.template_option, **options)).save_tokenizer(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([Q], tokenize=False, add_generation_prompt=True)
    assert saved == next(data.train).text and tokenizer.chat_template == TEMPLATE
