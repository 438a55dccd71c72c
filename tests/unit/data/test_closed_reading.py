"""What a row's known columns, roles, keys and parts mean is honoured, or the row is refused."""

import json

import pytest

from rayrl.config.data import DataConfig
from rayrl.data.sources import find_sources
from rayrl.errors import UserError
from tests.tiny import TEMPLATE


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


Q, A, B = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")
KEY, CITIES = "It is under the mat.", ["Bern", "Rome"]
LETTERED = "Q\n\nA. Bern\nB. Rome"


def read(rows, kind="prompt", split="train", **options):
    (source,) = find_sources((), rows, DataConfig(**options), kind, split)
    return list(source.examples())


def one(row, kind="prompt", **options):
    (example,) = read([row], kind, **options)
    assert example.problem is None
    return example


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": "Q", "Context": KEY}, f"{KEY}\n\nQ", None),
        ({"question": "Q", "article": KEY, "options": CITIES, "answer": "B"}, f"{KEY}\n\n{LETTERED}", "B"),
        ({"question": "Q", "passages": [KEY, "Or not."]}, f"{KEY}\n\nOr not.\n\nQ", None),
        ({"instruction": "Q", "context": KEY, "category": "qa"}, f"Q\n\n{KEY}", None),
        ({"instruction": "Double 2", "input": "2"}, "Double 2\n\n2", None),
        ({"instruction": "", "input": "Q"}, "Q", None),
        ({"prompt": "Q", "input": KEY}, f"Q\n\n{KEY}", None),
        ({"prompt": f"{KEY} Q", "context": KEY, "question": "Q"}, f"{KEY} Q", None),
        ({"question": "Q", "document": "notes/7.pdf", "article": 7, "a": 1, "b": 2, "answer": 3}, "Q", 3),
        ({"question": "Q", "A": "Bern", "B": "Rome", "answer": "B"}, LETTERED, "B"),
        ({"question": "Q", "option_a": "Bern", "option_b": "Rome", "answer": "B"}, LETTERED, "B"),
        ({"question": "Q", "choices": json.dumps(CITIES), "answer": "B"}, LETTERED, "B"),
        ({"question": "Q", "choices": "['Bern' 'Rome']", "answer": "B"}, LETTERED, "B"),
        ({"question": "Q", "choices": ["A) Bern", "B) Rome"], "answer": "B"}, LETTERED, "B"),
        ({"question": "Q", "choices": {"text": CITIES, "label": ["A", "B"]}, "answerKey": "B"}, LETTERED, "B"),
        ({"question": "Q", "choices": CITIES, "answer": "Rome"}, "Q\n\n- Bern\n- Rome", "Rome"),
        ({"question": LETTERED, "choices": CITIES, "answer": "B"}, LETTERED, "B"),
        ({"question": "Bern or Rome?", "choices": CITIES, "answer": "B"}, "Bern or Rome?\n\nA. Bern\nB. Rome", "B"),
        ({"question": "Q", "ctx": KEY, "document": "Annual report.pdf"}, f"{KEY}\n\nQ", None),
        ({"question": "Q", "answerA": "Bern", "answerB": "Rome", "answer": "B"}, LETTERED, "B"),
        ({"context_messages": [Q], "context": "user: Q"}, [Q], None),
        (
            {"prompt": "## Task: Q\n## Output:\nA</s>", "instruction": "Q", "output": "A"},
            "## Task: Q\n## Output:\n",
            "A",
        ),
        ({"prompt": "Copy this answer: A", "question": "answer: A", "output": "A"}, "Copy this answer: A", "A"),
        ({"prompt": "R", "history": [["Q", "A"]]}, [Q, A, turn("user", "R")], None),
        ({"prompt": [turn("system", "S"), Q], "chat_history": [Q, A]}, [turn("system", "S"), Q, A, Q], None),
    ],
)
def test_what_has_one_meaning_is_shown(row, prompt, answer):
    example = one(row)
    assert (example.prompt, example.answer) == (prompt, answer)


@pytest.mark.parametrize(("first", "letter"), [(0, "B"), (1, "A")])
def test_the_number_of_a_choice_becomes_its_letter(first, letter):
    row = {"question": "Q", "choices": CITIES, "answer": 1}
    assert (one(row, first_choice=first).prompt, one(row, first_choice=first).answer) == (LETTERED, letter)
    assert one(row, "sft", first_choice=first).responses == (letter,)


SFT = {"prompt": "Q", "response": "A"}


@pytest.mark.parametrize(
    ("column", "row"),
    [
        ("choices", {"question": "Q", "choices": CITIES, "answer": 1}),
        ("options", SFT | {"options": {"seed": 1}}),
        ("context", {"messages": [Q, A], "context": KEY}),
        ("context", SFT | {"context": {"sentences": [KEY]}}),
        ("context", SFT | {"prompt": "<|user|>Q", "context": KEY}),
        ("input", {"question": "Q", "response": "A", "input": KEY}),
        ("premise", SFT | {"premise": KEY}),
        ("history", SFT | {"history": KEY}),
        ("history", SFT | {"prompt": "<|user|>R", "history": [["Q", "A"]]}),
        ("context", {"text": "Q", "context": KEY}),
        ("system", {"messages": [turn("system", "T"), Q, A], "system": "S"}),
        ("system_prompt", SFT | {"system": "S", "system_prompt": "T"}),
        ("images", SFT | {"images": ["a.png"]}),
        ("audio_path", {"text": "Q", "audio_path": "a.wav"}),
        ("chat_template_kwargs", SFT | {"chat_template_kwargs": [1]}),
        ("reasoning", {"messages": [Q, A, Q, B], "reasoning": KEY}),
        ("label", SFT | {"label": 0}),
        ("weight", SFT | {"weight": -1}),
        ("weight", SFT | {"weight": "0.1"}),
        ("train", SFT | {"train": "later"}),
        ("completion_mask", SFT | {"completion_mask": [0, 1]}),
        ("train_detail", SFT | {"train_detail": [{"begin_offset": 0, "train": False}]}),
    ],
)
def test_the_rest_is_refused_until_it_is_ignored(column, row):
    with pytest.raises(UserError, match=f"row 1: the column '{column}' .*data.ignore_columns"):
        read([row], "sft")
    assert column in one(row, "sft", ignore_columns=column).other_columns


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Or this?", "messages": [Q, A]},
        SFT | {"question": "Or this?"},
        {"question": "Q", "response": "A", "text": KEY},
    ],
)
def test_a_second_prompt_makes_a_row_unusable(row):
    assert "which is not in the prompt" in read([row], "sft")[0].problem


@pytest.mark.parametrize(
    ("kind", "row", "others"),
    [
        ("sft", {"instruction": "Say hi", "input": "", "output": "Hi", "text": "## Say hi\n## Hi", "id": 1}, "text id"),
        (
            "sft",
            SFT | {"labels": ["easy"], "label": 3, "weight": "9 kg", "reasoning": "on"},
            "labels label weight reasoning",
        ),
        ("sft", {"prompt": "Q", "chosen": "A", "rejected": "B", "rationale": "A is right."}, "rejected rationale"),
        ("sft", {"prompt": "why , then ?", "messages": [turn("user", "Why, then?"), A]}, ""),
        ("sft", {"prompt": "<s>[INST] Q [/INST]", "messages": [Q, A]}, ""),
        ("sft", {"text": "Dull film.", "label": 0}, "label"),
        ("prompt", {"prompt": [Q], "reward_model": {"ground_truth": 1}, "weight": 0.5}, "weight"),
        ("task", {"prompt": "Q", "context": KEY, "image": "python:3.12"}, "context image"),
        ("preference", {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, "messages"),
    ],
)
def test_ordinary_columns_are_only_passed_on(kind, row, others):
    example = one(row, kind)
    assert example.other_columns == tuple(others.split()) and not example.exclusion


@pytest.mark.parametrize(
    "bad",
    [
        *(SFT | {name: value} for name, value in [("label", False), ("Label", "False"), ("kto_tag", 0)]),
        *(SFT | {name: value} for name, value in [("weight", 0), ("loss_scale", "0.0"), ("train", "no")]),
        {"messages": [Q, turn("assistant", "A", loss_scale=0)]},
        {"messages": [Q, turn("assistant", [{"type": "text", "text": "A", "train": False}])]},
    ],
)
def test_rows_marked_as_not_to_be_trained_on_are_left_out_however_many(load, bad):
    loader = load([bad, bad, bad, {"prompt": "Good", "response": "B", "weight": 1, "train": True}], "sft").train
    assert [group.completions[0].text for group in loader] == ["B</s>"]


def test_a_row_that_is_not_to_be_trained_on_is_still_evaluated():
    rows = [SFT | {"train": False}, SFT | {"label": False}]
    assert [example.exclusion for example in read(rows, "sft", "test")] == [None, "its `label` is false"]
    assert one({"prompt": "Q", "train": False}).exclusion == "its `train` is false"


@pytest.mark.parametrize(
    "row",
    [
        SFT | {"reasoning": KEY},
        SFT | {"Complex_CoT": KEY},
        SFT | {"messages": [Q, turn("assistant", "A", reasoning_content=KEY)]},
        {"messages": [Q, A], "reasoning_content": KEY},
        {"messages": [Q, turn("assistant", "A", thinking=KEY)], "response": "A"},
        {"messages": [Q, turn("assistant", [{"type": "thinking", "thinking": KEY}, {"type": "text", "text": "A"}])]},
    ],
)
def test_reasoning_is_trained_on(load, tokenizer, row):
    template = TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think>%s</think>' % m.reasoning_content if m.reasoning_content }}{{ m.content }}"
    )
    (completion,) = next(load([row], "sft", chat_template=template).train).completions
    assert tokenizer.decode(completion.token_ids[completion.mask]) == f"<think>{KEY}</think>A</s>"


def test_reasoning_is_trained_on_without_a_chat_template(load):
    (group,) = load([{"prompt": "<s>Q", "response": "A", "reasoning": KEY}], "sft").train
    assert group.completions[0].text.split() == f"<think> {KEY} </think> A</s>".split()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (turn("narrator", "A"), "role 'narrator' is unknown.*data.roles.narrator"),
        (turn("assistant", "A", channel="analysis"), "a turn has the key `channel`"),
        (turn("assistant", [{"type": "text", "text": "A", "hidden": True}]), "a part has the key `hidden`"),
        (turn("assistant", [{"type": "code", "text": "A"}]), "type 'code'"),
        (turn("assistant", tool_calls=[{"name": "f", "params": {"x": 1}}]), "a tool call has the key `params`"),
        (turn("assistant", "A", weight=0.5), "`weight` is 0.5"),
        (turn("assistant", "A", train_detail=[{"train": False}]), "`train_detail` marks single tokens"),
        (turn("assistant", [{"text": "A", "train": False}, {"text": "B"}]), "only some parts"),
        (turn("assistant", "A", reasoning="So.", thinking="Not so."), "must be one text"),
        (turn("user", "Q", train=True), "what the assistant did not say"),
        (turn("user", "Q", images=["a.png"]), "reads no images"),
    ],
)
def test_inside_a_conversation_what_is_unknown_is_refused(reply, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        read([{"messages": [Q, reply, A]}], "sft")


def test_options_name_a_conversations_own_roles_and_keys():
    row = {"messages": [turn("note", "N"), turn("Customer", "Q"), turn("assistant", "A", mood="calm", weight=0.5)]}
    example = one(row, "sft", roles={"customer": "user", "note": "note"}, ignore_columns=("mood", "weight"))
    assert (example.prompt, example.responses) == ([turn("note", "N"), Q], ([A | {"mood": "calm"}],))


@pytest.mark.parametrize(
    "reply",
    [
        {"from": "chatgpt", "value": "A", "markdown": None, "text": "A"},
        {"from": "Bing", "value": "A", "weight": 1},
        {"from": "Assistant:", "value": "A"},
        turn("assistant", "A", refusal=None, annotations=None, audio=None, function_call=None, tool_calls=None),
        turn("assistant", None, refusal="A"),
    ],
)
def test_a_reply_as_exports_store_it(reply):
    assert one({"messages": [Q, reply]}, "sft").responses == ([A],)


def test_text_and_the_calls_after_it_are_one_turn_and_results_are_unwrapped():
    calls = [turn("tool_call", json.dumps({"name": name, "arguments": {}})) for name in "fg"]
    results = turn("tool", "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>")
    ((first, *rest),) = one({"messages": [Q, A, *calls, results, B]}, "sft").responses
    assert (first["content"], [call["function"]["name"] for call in first["tool_calls"]]) == ("A", ["f", "g"])
    assert rest == [turn("tool", "1"), turn("tool", "2"), B]


def test_functions_are_tools():
    tools = one({"prompt": "Q", "functions": [{"name": "f"}]}).template_arguments["tools"]
    assert tools == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(("chosen", "rejected"), [("A", "B"), ("B", "A"), ([A], [B]), ([Q, A], [Q, B])])
def test_messages_that_end_in_a_response_do_not_put_it_in_the_prompt(chosen, rejected):
    row = {"messages": [Q, A], "chosen": chosen, "rejected": rejected}
    assert one(row, "preference").prompt == [Q]
    assert "another reply" in read([row | {"messages": [Q, turn("assistant", "C")]}], "preference")[0].problem


@pytest.mark.parametrize("gap", [{"prompt": None}, {}])
@pytest.mark.parametrize("place", [0, 2])
def test_no_other_column_stands_in_for_a_missing_prompt(gap, place):
    rows = [{"prompt": "Q", "text": "note"}] * 2
    rows.insert(place, gap | {"text": "note"})
    assert [example.prompt for example in read(rows)] == ["" if i == place else "Q" for i in range(3)]


def test_a_streams_columns_are_chosen_once_too():
    rows = [{"prompt": None, "text": "note"}, {"prompt": "Q", "text": "note"}]
    assert [example.prompt for example in read(lambda: iter(rows))] == ["", "Q"]
    with pytest.raises(UserError, match=r"row 2: .*earlier rows were read from 'text'.*data.prompt_column"):
        read(lambda: iter([{"text": "note"}, rows[1]]))


def test_a_pair_whose_prompt_is_missing_is_not_running_text():
    pair = {"chosen": "It is A", "rejected": "It is B"}
    example = read([pair | {"prompt": "Q"}, pair | {"prompt": None}], "preference")[1]
    assert (example.prompt, example.is_raw) == ("", False)


@pytest.mark.parametrize("prompt", [None, "", [], float("nan")])
def test_a_task_may_have_a_blank_prompt(prompt):
    example = one({"prompt": prompt, "seed": 1}, "task")
    assert (example.prompt, example.is_raw) == ("", True)


def test_an_object_with_a_length_and_items_is_a_table():
    class Sums:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"prompt": f"{index} + 1"}

    assert [example.prompt for example in read(Sums())] == ["0 + 1", "1 + 1"]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{prompt} Reply.", f"{KEY}\n\nQ Reply."),
        ("{prompt} ({context})", f"Q ({KEY})"),
        (
            r"{context}{prompt} \boxed{answer} \frac{a}{b} x^{n} {{name}}",
            KEY + r"Q \boxed{answer} \frac{a}{b} x^{n} {name}",
        ),
    ],
)
def test_a_prompt_template_shows_a_column_once(load, template, text):
    (prompt,) = load([{"question": "Q", "context": KEY, "answer": "7"}], prompt_template=template).train
    assert prompt.text == f"<s><|user|>{text}</s><|assistant|>"


@pytest.mark.parametrize(
    ("template", "cause"), [("{prompt}{contxt}", "has {contxt}"), ("Say {question}", "'context' is not in the prompt")]
)
def test_a_prompt_template_that_loses_a_column_is_refused(load, template, cause):
    with pytest.raises(UserError, match=cause):
        load([{"question": "Q", "context": KEY}], prompt_template=template)


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("answers", [(1, 0, 1), ("1", "0", "1"), (2, 1, 2)])
def test_a_files_answers_show_how_its_choices_are_numbered(answers, as_stream):
    choices = [["0", "1"], CITIES, CITIES]
    rows = [{"question": "Q", "choices": each, "answer": answer} for each, answer in zip(choices, answers, strict=True)]
    assert [example.answer for example in read((lambda: iter(rows)) if as_stream else rows)] == ["B", "A", "B"]


def test_answers_that_are_choices_themselves_or_follow_the_question_are_not_numbers_of_choices():
    values = [{"question": "Q", "choices": ["1", "0"], "answer": answer} for answer in "01"]
    listed = [{"question": "A. Bern or B. Rome?", "choices": CITIES, "answer": answer} for answer in (0, 1)]
    assert [example.answer for rows in (values, listed) for example in read(rows)] == ["0", "1", 0, 1]


def test_naming_the_prompts_column_settles_a_second_prompt_but_not_an_instruction():
    assert one({"question": "Q", "query": "SELECT a FROM b"}, prompt_column="question").prompt == "Q"
    assert "'instruction'" in read([{"instruction": "Add them.", "input": "1 2"}], prompt_column="input")[0].problem


def test_a_conversation_that_goes_on_after_the_response_column_is_trained_on_whole():
    example = one(SFT | {"Messages": [turn("system", "S"), Q, A, Q, B]}, "sft")
    assert (example.prompt, example.responses) == ([turn("system", "S"), Q], ([A, Q, B],))
    assert "other replies" in read([SFT | {"messages": [Q, B]}], "sft")[0].problem


def test_a_worked_solution_is_trained_on_rather_than_its_bare_answer():
    assert one({"problem": "Q", "generated_solution": "So 4.", "expected_answer": "4"}, "sft").responses == ("So 4.",)


def test_a_pair_with_no_prompt_column_reads_its_context_or_is_refused():
    pair = {"chosen": "It is A", "rejected": "It is B"}
    example = one(pair | {"context": [Q]}, "preference")
    assert (example.prompt, example.responses) == ([Q], ("It is A", "It is B"))
    with pytest.raises(UserError, match=r"'context' would not reach the model.*data.prompt_column"):
        read([{"context": KEY, "chosen": "Yes", "rejected": "No"}], "preference")


def test_sft_on_a_pair_of_transcripts_trains_on_the_chosen_reply():
    opening = "\n\nHuman: Q\n\nAssistant:"
    example = one({"chosen": f"{opening} A", "rejected": f"{opening} B"}, "sft")
    assert (example.prompt, example.responses, example.is_raw) == (opening, (" A",), True)


@pytest.mark.parametrize("key", ["remarks", "info", "system_fingerprint"])
def test_a_note_on_a_turn_is_no_reason_to_refuse_it(key):
    assert one({"messages": [Q, A | {key: "checked"}]}, "sft").responses[0][0]["content"] == "A"
