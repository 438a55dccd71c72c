import pytest

from rayrl.errors import UserError
from tests.tiny import TEMPLATE, tiny_tokenizer

TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "QARB", strict=True)]


@pytest.mark.parametrize("template", [None, "plain", TEMPLATE.replace("{{ bos_token }}", "")])
@pytest.mark.parametrize("prompt", ["Q", "<s>Q", TURNS[:1]])
@pytest.mark.parametrize("kind", ["prompt", "sft"])
def test_exactly_one_bos(load, template, prompt, kind):
    (record,) = load([{"prompt": prompt, "response": "A"}], kind, chat_template=template).train
    ids = record.token_ids if kind == "prompt" else (*record.prompt.token_ids, *record.completions[0].token_ids)
    assert ids[0] == 1 and ids.count(1) == 1


def test_seven_prompt_tokens_and_three_labelled(load, tokenizer):
    (group,) = load([{"prompt": "abc", "response": "de"}], "sft").train
    (completion,) = group.completions
    assert len(group.prompt.token_ids) == 7
    assert completion.token_ids.tolist() == [*tokenizer.convert_tokens_to_ids(["d", "e"]), 2]
    assert completion.mask.tolist() == [True] * 3 and completion.logprobs.tolist() == []


LOOP = "{% for m in messages %}<|{{ m.role }}|>BODY{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("body", "whole", "trained"),
    [
        ("{{ m.content }}</s>;", "A</s>;<|user|>R</s>;<|assistant|>B</s>", "A</s>B</s>"),
        ("{{ '[]' if loop.last and loop.index > 3 }}{{ m.content }}</s>", None, "A</s>[]B</s>"),
        ("{{ m.content }}{{ '</s>' if loop.last else '<pad>' }}", None, "A<pad>B</s>"),
        ("{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}</s>", None, "A</s>B</s>"),
    ],
    ids=["text_after_eos", "last_turn_thinks", "last_turn_ends_differently", "no_prefix"],
)
def test_every_assistant_turn_and_nothing_else_is_trained(load, tokenizer, body, whole, trained):
    (group,) = load([{"messages": TURNS}], "sft", chat_template=LOOP.replace("BODY", body)).train
    (completion,) = group.completions
    assert tokenizer.decode(completion.token_ids[completion.mask]) == trained
    assert whole in (None, tokenizer.decode(completion.token_ids))


def test_a_tokenizer_that_gives_no_offsets_has_the_same_mask(load, tokenizer, monkeypatch):
    masks = []
    for is_fast in (True, False):
        monkeypatch.setattr(type(tokenizer), "is_fast", is_fast)
        masks.append(next(load([{"messages": TURNS}], "sft").train).completions[0].mask.tolist())
    assert masks[0] == masks[1] == [True] * 2 + [False] * 4 + [True] * 2


def test_a_token_across_the_end_of_the_prompt_belongs_to_the_responses(load, tokenizer):
    (group,) = load([{"prompt": "xhe", "chosen": "llo", "rejected": "y"}], "preference", chat_template="plain").train
    assert tokenizer.convert_ids_to_tokens(list(group.prompt.token_ids)) == ["<s>", "x"]
    tokens = [tokenizer.convert_ids_to_tokens(completion.token_ids.tolist()) for completion in group.completions]
    assert tokens == [["hello", "</s>"], ["he", "y", "</s>"]]


def test_a_model_with_no_chat_template_and_no_bos(load):
    bare = tiny_tokenizer()
    bare.chat_template = bare.backend_tokenizer.post_processor = None
    rows = [{"prompt": "Q"}, {"prompt": TURNS[:1]}]
    prompts = load(rows, tokenizer=bare, system_prompt="S", shuffle=False).train
    assert [bare.decode(prompt.token_ids) for prompt in prompts] == ["S\n\nQ", "System: S\n\nUser: Q\n\nAssistant:"]
    text, chat = load([{"text": "abc"}, {"messages": TURNS}], "sft", tokenizer=bare, shuffle=False).train
    assert bare.decode(text.prompt.token_ids) == "a"
    trained = [bare.decode(c.token_ids[c.mask]) for c in text.completions + chat.completions]
    assert trained == ["bc</s>", " A</s> B</s>"]


def test_template_options(load, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE + "{{ 'no' if enable_thinking is false }}")
    (prompt,) = load(
        [{"question": "{unit}?", "unit": "cm"}],
        system_prompt="S",
        prompt_template=r"{prompt} Put {unit} in \boxed{}.",
        chat_template=str(tmp_path / "chat.jinja"),
        chat_template_kwargs={"enable_thinking": False},
    ).train
    assert prompt.text == r"<s><|system|>S</s><|user|>{unit}? Put cm in \boxed{}.</s><|assistant|>no"
    assert prompt.content == "{unit}?"


def test_a_prompt_that_ends_in_an_assistant_turn_is_continued(load):
    assert next(load([{"prompt": TURNS[:2]}]).train).text == "<s><|user|>Q</s><|assistant|>A"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_template": "Solve {}"}, "data.prompt_template has no"),
        ({"chat_template": "missing.jinja"}, "neither a file"),
        ({"chat_template": "{{ raise_exception('no users') }}"}, "because the chat template failed: no users"),
    ],
)
def test_wrong_templates(load, options, message):
    with pytest.raises(UserError, match=message):
        load([{"prompt": "Q"}], **options)


@pytest.mark.parametrize(
    ("kind", "bad", "options", "reason"),
    [
        ("prompt", {"prompt": "QQ"}, {"max_prompt_tokens": 5}, "max_prompt_tokens"),
        ("prompt", {"prompt": " "}, {}, "prompt is empty"),
        ("prompt", {"prompt": "\ud83d"}, {}, "surrogate"),
        ("sft", {"prompt": "QQ"}, {"max_tokens": 6}, "no response token fits"),
        ("sft", {"response": ""}, {}, "response is empty"),
        ("preference", {"rejected": "A"}, {}, "are the same"),
        ("preference", {"chosen": "xA", "rejected": "xB"}, {"max_tokens": 6}, "the same within"),
    ],
)
def test_unusable_rows_are_skipped_counted_and_announced(load, caplog, kind, bad, options, reason):
    good = {"prompt": "Q", "response": "A", "chosen": "A", "rejected": "B"}
    loader = load([good | bad, good], kind, num_epochs=2, **options).train
    assert [getattr(record, "prompt", record).id for record in loader] == [1, 1]
    assert (loader.num_rows, loader.num_skipped) == (1, 1)
    assert any("row 1 is skipped" in message and reason in message for message in caplog.messages)
    with pytest.raises(UserError, match=f"no usable row: skipped 2 rows because .*{reason}"):
        load([good | bad] * 2, kind, **options)


def test_long_responses_are_cut_without_an_eos(load, tokenizer, caplog):
    (group,) = load([{"prompt": "Q", "chosen": "abc", "rejected": "d"}], "preference", max_tokens=7).train
    cut = [(tokenizer.decode(completion.token_ids), completion.finish_reason) for completion in group.completions]
    assert cut == [("ab", "length"), ("d</s>", "stop")]
    assert "are cut" in caplog.text
