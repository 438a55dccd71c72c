"""A reply's reasoning, content and calls, in each kind of markup: for rewards, for episodes and for SFT."""

import asyncio
import enum
import functools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.agents.call_form import MAX_REPEATS, written_call
from rayrl.agents.calls import choose_parser, make_parser
from rayrl.agents.dialogue import Dialogue
from rayrl.agents.protocol import EpisodeResult, Turn
from rayrl.agents.spec import load_tools
from rayrl.agents.templating import Writer
from rayrl.agents.tools import Tool, answer_calls, schema_of
from rayrl.config.data import DataConfig
from rayrl.data import open_data
from rayrl.errors import Unusable, UserError
from rayrl.models.chat import Chat
from rayrl.models.reasoning import without_reasoning
from rayrl.models.spans import TemplatedConversation
from rayrl.models.turn_ends import TAG
from rayrl.records import Completion
from tests.tiny import tiny_tokenizer

LISTS_TOOLS = "{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"
JSON_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
XML_CALLS = (
    "{% for c in m.tool_calls or [] %}<invoke={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
    "<arg={{ k }}>\n{{ v }}\n</arg>{% endfor %}</invoke>{% endfor %}"
)
BARE_CALLS = (
    '{% for c in m.tool_calls or [] %}{"name": "{{ c.function.name }}", '
    '"parameters": {{ c.function.arguments | tojson }}}{% endfor %}'
)


def template(body="{{ m.content }}" + JSON_CALLS, opening="", turns="messages", before=LISTS_TOOLS):
    loop = "{% for m in " + turns + " %}<|{{ m.role }}|>" + body + "</s>{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"


def keyed(start, end, key="reasoning", when="true", opening=""):
    reasoning = f"{{% if m.{key} and {when} %}}{start}{{{{ m.{key} }}}}{end}{{% endif %}}"
    return template(reasoning + "{{ m.content }}" + JSON_CALLS, opening)


CUTS = template("{{ m.content.split('</think>')[-1] }}", opening="<think>\n")
CHANNELS = LISTS_TOOLS + (
    "{% for m in messages %}{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('both') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% for c in m.tool_calls or [] %} to=functions.{{ c.function.name }}<|channel|>commentary"
    "<|message|>{{ c.function.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '</s>' if loop.last else '<|end|>' }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
).replace("m.tool_calls or []", "(m.tool_calls or [])[:1]").replace("if loop.last", "if m is sameas messages[-1]")
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
RESPONSE_CALLS = {
    "xml": {
        "open_pattern": r"<invoke=(?P<name>\w+)>",
        "close": "</invoke>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg=(?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>"},
    },
    "quoted": {
        "open_pattern": r"<invoke=(?P<name>\w+)>",
        "close": "</invoke>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r'<arg=(?P<key>\w+)><\|"\|>(?P<value>.*?)<\|"\|></arg>'},
    },
    "bare": {
        "open_pattern": r'\{"name": "(?P<name>[^"]+)", "parameters": ',
        "close_pattern": r'\}(?=</s>|\{"name)',
        "content": "json",
    },
}


@functools.cache
def chat_of(source, response=None):
    """Every tag of the template is a special token."""
    tokenizer = tiny_tokenizer()
    tags = {tag for tag in TAG.findall(source) if "{" not in tag}
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*tags, "<|user|>", "<|assistant|>"})})
    tokenizer.chat_template = source
    if response:
        calls = RESPONSE_CALLS[response] | {"repeats": True, "transform": AS_CALL}
        tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": {"tool_calls": calls, "content": {}}}
    return Chat(tokenizer, DataConfig())


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def sampled(chat, text):
    ids = np.array(chat.tokenizer.encode(text, add_special_tokens=False), np.int32)
    return Completion(ids, np.zeros(len(ids), np.float32), np.ones(len(ids), bool), chat.decode(ids.tolist()))


def read(source, text, question="Hi"):
    chat = chat_of(source)
    return chat.markup.read(sampled(chat, text), chat.render([turn("user", question)], {}, is_open=True))


def note(text: str, limit: int | None = 5, tags: list[str] | None = None, pin: bool = False) -> str:
    """Saves a note."""
    return text


NOTE = schema_of(note)


def hear(chat, text, tools=(NOTE,)):
    """The reply as it is heard, and what the next call reads."""
    parser = choose_parser(chat, None)
    dialogue, arguments = Dialogue(chat, Writer(chat, parser), make_parser(chat, parser)), {"tools": list(tools)}
    heard = dialogue.hear(dialogue.ask([turn("user", "Hi")], arguments), sampled(chat, text + "</s>"), list(tools), 0)
    following = dialogue.ask([turn("user", "Hi"), heard.turn.message, turn("user", "And?")], arguments)
    return heard, chat.tokenizer.decode(following.token_ids)


def calls_of(heard):
    return [call["function"] for call in heard.turn.message.get("tool_calls", ())]


def call_text(**arguments):
    return f"<tool_call>{json.dumps({'name': 'note', 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<thinking>", "</thinking>"),
        ("<|channel>thought\n", "<channel|>"),
        (ANALYSIS, NEXT + "<|channel|>final <|constrain|>json<|message|>"),
        ("to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ],
)
def test_known_reasoning_is_left_out_with_no_model_at_hand(start, end):
    assert without_reasoning(f"{start}7{end}12") == without_reasoning(f"7{end}12") == without_reasoning("12") == "12"
    assert without_reasoning(f"{start}7") == ""


@pytest.mark.parametrize(
    ("source", "start", "end"),
    [
        (keyed("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]"),
        (keyed("<|muse|>", "<|speak|>", key="thinking"), "<|muse|>", "<|speak|>"),
        (keyed("Musing: ", " Saying: "), "Musing: ", " Saying: "),
        (keyed("<|pad>notes\n", "<pad|>", when="m.tool_calls"), "<|pad>notes\n", "<pad|>"),
        (template("{{ m.content.split('</draft>')[-1] }}"), "<draft>", "</draft>"),
    ],
)
def test_a_templates_own_tags_stay_in_the_text_and_decide_the_content(source, start, end):
    whole = read(source, f"{start}7{end}12</s>")
    assert (whole.text, whole.content) == (f"{start}7{end}12", "12")
    assert read(source, f"{start}7").content == "" and read(source, "12</s>").content == "12"


@pytest.mark.parametrize("name", ["think", "draft"])
def test_a_reply_begins_with_the_tag_that_its_prompt_wrote(name):
    source = template(opening=f"<{name}>\n")
    whole = read(source, f"7</{name}>12</s>")
    assert (whole.text, whole.opening, whole.content) == (f"<{name}>\n7</{name}>12", f"<{name}>\n", "12")
    assert read(source, "Perhaps 7").content == ""


@pytest.mark.parametrize("opening", ["", "<think></think>", "<answer>"])
def test_a_prompt_that_only_names_or_closes_a_tag_opens_no_reasoning(opening):
    whole = read(template(opening=opening), "12</s>", question="Begin with <think>")
    assert (whole.text, whole.content) == ("12", "12")


@pytest.mark.parametrize("header", ["final", "final json", "final <|constrain|>json"])
def test_only_the_final_channel_is_content(header):
    final = f"<|channel|>{header}<|message|>12"
    assert read(CHANNELS, f"{ANALYSIS}7{NEXT}{final}</s>").content == read(CHANNELS, f"{final}</s>").text == "12"
    assert read(CHANNELS, f"{ANALYSIS}7").content == ""
    heard, _ = hear(chat_of(CHANNELS), f"{ANALYSIS}7{NEXT}{final}")
    assert (heard.turn.text, heard.turn.message) == ("12", turn("assistant", "12", thinking="7"))


@pytest.mark.parametrize(("start", "end"), [("[THINK]", "[/THINK]"), ("<|muse|>", "<|speak|>")])
def test_reasoning_stays_with_its_calling_turn_and_a_call_within_it_is_not_run(start, end):
    reply = f"{start}Not {call_text(text='a')}{end}{call_text(text='b')}"
    heard, following = hear(chat_of(keyed(start, end)), reply)
    assert calls_of(heard) == [{"name": "note", "arguments": {"text": "b"}}] and heard.content == ""
    assert reply in following


def test_text_around_calls_and_tags_within_them_are_kept():
    text = 'Ends at </tool_call>, or "</think>".'
    heard, _ = hear(chat_of(template()), f"One.{call_text(text=text)}Two.{call_text(text='<tool_call>')}Three.")
    assert [call["arguments"]["text"] for call in calls_of(heard)] == [text, "<tool_call>"]
    assert heard.turn.message["content"] == "One.\nTwo.\nThree." and not heard.turn.bad_calls


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "  indented\n", "  indented\n"),
        ("text", "None", "None"),
        ("text", "007", "007"),
        ("text", "a </arg> or </invoke> b", "a </arg> or </invoke> b"),
        ("text", "<b><arg=a></arg></b> [</arg>]", "<b><arg=a></arg></b> [</arg>]"),
        ("limit", "None", None),
        ("limit", "null", None),
        ("limit", "3", 3),
        ("tags", "['a', '1']", ["a", "1"]),
        ("pin", "True", True),
    ],
)
def test_a_bare_value_is_read_as_its_schema_says(key, written, value):
    chat = chat_of(template("{{ m.content }}" + XML_CALLS), "xml")
    heard, _ = hear(chat, f"One.<invoke=note><arg={key}>\n{written}\n</arg></invoke>Two.")
    assert calls_of(heard) == [{"name": "note", "arguments": {key: value}}] and heard.content == "One.\nTwo."


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ('{"name": "Ada", "born": 1815}', (0, 0)),
        ('{"name": "Ada", "kind": "note"}', (0, 0)),
        ('{"name": "note", "parameters": {"text": "a"}}', (1, 0)),
        ('{"name": "note", "text": "a"}', (0, 1)),
    ],
)
def test_where_calls_are_bare_json_a_record_is_an_answer(text, counts):
    heard, _ = hear(chat_of(template("{{ m.content }}" + BARE_CALLS), "bare"), text)
    assert (len(calls_of(heard)), len(heard.turn.bad_calls)) == counts


@pytest.mark.parametrize(
    ("message", "name", "arguments"),
    [
        ('<|channel|>commentary to=note <|constrain|>json<|message|>{"text": "a"}', "note", {"text": "a"}),
        (' to=functions.note<|channel|>commentary<|message|>{"text": "a"}', "note", {"text": "a"}),
        ("<|channel|>analysis to=python code<|message|>print(1)", "python", {"code": "print(1)"}),
        (f" to=python{ANALYSIS}print(1)", "python", {"code": "print(1)"}),
    ],
)
def test_a_channel_with_any_recipient_is_a_call(message, name, arguments):
    heard, following = hear(
        chat_of(CHANNELS), f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}{message}"
    )
    assert calls_of(heard) == [{"name": name, "arguments": arguments}]
    assert "Hm." in following and "Wait." in following


def test_a_call_within_reasoning_that_follows_a_call_is_not_run():
    reply = f"{call_text(text='<think>a</think>')}<think>Not {call_text(text='b')}</think>One.{call_text(text='c')}"
    heard, following = hear(chat_of(template()), reply)
    assert [call["arguments"]["text"] for call in calls_of(heard)] == ["<think>a</think>", "c"]
    assert heard.content == "One." and "<think>Not" in following


def test_reasoning_tags_stay_in_the_argument_of_a_bare_call():
    call = {"name": "note", "parameters": {"text": "<think>a</think>b"}}
    heard, _ = hear(chat_of(template("{{ m.content }}" + BARE_CALLS), "bare"), json.dumps(call))
    assert calls_of(heard) == [{"name": "note", "arguments": call["parameters"]}]


def test_where_every_value_is_quoted_the_schema_gives_its_type():
    chat = chat_of(template("{{ m.content }}" + XML_CALLS.replace("\n{{ v }}\n", '<|"|>{{ v }}<|"|>')), "quoted")
    heard, _ = hear(chat, '<invoke=note><arg=text><|"|>7<|"|></arg><arg=limit><|"|>7<|"|></arg></invoke>')
    assert calls_of(heard) == [{"name": "note", "arguments": {"text": "7", "limit": 7}}]


def test_a_second_call_is_not_run_if_the_template_writes_only_the_first():
    source = template("{{ m.content }}" + JSON_CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    heard, _ = hear(chat_of(source), call_text(text="a") + call_text(text="b"))
    assert len(calls_of(heard)) == len(heard.turn.bad_calls) == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (call_text(text="a") * (MAX_REPEATS + 1), "at most"),
        ("<tool_call>" + '{"a":' * 20_000, "JSON is broken"),
        (call_text(tags=json.loads("[" * 100 + "]" * 100)), "nested too deeply"),
    ],
    ids=["many", "broken", "deep"],
)
def test_a_reply_that_would_be_costly_to_read_is_one_bad_call(text, problem):
    reply = make_parser(chat_of(template()), "hermes")(text, [NOTE])
    assert not reply.calls and len(reply.bad_calls) == 1 and problem in reply.bad_calls[0]


@functools.cache
def parser_of(source, response):
    chat = chat_of(source, response)
    return make_parser(chat, choose_parser(chat, None)), written_call(chat, {"text": "a", "tags": ["b"]})


@pytest.mark.parametrize(
    ("source", "response"),
    [
        (template(), None),
        (template("{{ m.content }}" + XML_CALLS), "xml"),
        (template("{{ m.content }}" + BARE_CALLS), "bare"),
        (CHANNELS, None),
    ],
    ids=["json", "xml", "bare", "channels"],
)
@given(data=st.data())
def test_any_text_is_read_and_no_call_comes_from_within_reasoning(source, response, data):
    (parser, call), markup = parser_of(source, response), chat_of(source, response).markup
    pieces = [
        call,
        *(call[:size] for size in range(len(call))),
        *TAG.findall(call),
        *markup.tags,
        "\\ud800",
        "[" * 2000,
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces) | st.text(max_size=3))))
    reply = parser(text, [NOTE])
    assert "zQ" not in str(reply) and isinstance(markup.content(text), str)
    unfinished = markup.tags.start + text.replace(markup.tags.end, " ")
    assert not parser(unfinished, [NOTE]).calls and not markup.content(unfinished)


@pytest.mark.parametrize("source", [template(), template("{{ m.content }}")])
def test_a_parser_that_reads_no_call_is_refused(source):
    with pytest.raises(UserError, match=r"agent\.tool_parser `harmony` does not read"):
        choose_parser(chat_of(source), "harmony")


def test_a_path_and_an_enum_are_described_and_given_as_such():
    class Mode(enum.Enum):
        READ, WRITE = "r", "w"

    def look(path: Path, mode: Mode, others: list[Path] | None = None) -> str:
        """Looks at a file."""
        return f"{path.suffix} {mode.name} {others[0].stem}"

    properties = schema_of(look)["function"]["parameters"]["properties"]
    assert (properties["path"]["type"], properties["mode"]["type"]) == ("string", "string")
    assert properties["mode"]["enum"] == ["r", "w"] and properties["others"]["items"]["type"] == "string"
    call = {"id": "1", "function": {"name": "look", "arguments": {"path": "a.py", "mode": "w", "others": ["b.c"]}}}
    with asyncio.Runner() as runner:
        (result,) = answer_calls(Turn({"tool_calls": [call]}, ""), {"look": Tool(look, {})}, runner, EpisodeResult())
    assert result["content"] == ".py WRITE b"


def test_a_tool_files_suffix_may_be_in_capitals(tmp_path):
    (tmp_path / "tools.YAML").write_text("tools: []")
    assert load_tools("tools.YAML", str(tmp_path)) == []


def trained(source, *messages):
    """Each sequence that the learner sees, with its trained tokens in brackets."""
    tokenizer, rows = chat_of(source).tokenizer, [{"messages": list(messages)}]
    (group,) = open_data(DataConfig(), "sft", tokenizer, seed=0, num_epochs=1, dataset=rows).train
    return [
        "".join(
            f"⟦{piece}⟧" if at in sequence.trained else piece
            for at, piece in enumerate(tokenizer.decode([id]) for id in sequence.token_ids.tolist())
        )
        .replace("⟧⟦", "")
        .removeprefix("<s>")
        for sequence in group.completions[0].sequences(np.array(group.prompt.token_ids, np.int32))
    ]


@pytest.mark.parametrize(
    "reply",
    [
        turn("assistant", "<think>Why</think>So"),
        *(turn("assistant", "So", **{key: "Why"}) for key in ("reasoning_content", "reasoning", "thinking")),
    ],
)
@pytest.mark.parametrize(
    ("source", "written"),
    [
        (keyed("[THINK]", "[/THINK]", key="thinking"), "⟦[THINK]Why[/THINK]So</s>⟧"),
        (CUTS, "<think>\n⟦Why\n</think>\n\nSo</s>⟧"),
    ],
)
def test_reasoning_in_any_form_is_trained_in_the_models_own(source, written, reply):
    assert trained(source, turn("user", "Q"), reply) == [f"<|user|>Q</s><|assistant|>{written}"]


def test_reasoning_is_written_into_the_text_where_the_template_has_no_place_for_it():
    (text,) = trained(template(), turn("user", "Q"), turn("assistant", "So", reasoning_content="Why"))
    assert text.endswith("⟦<think>\nWhy\n</think>\n\nSo</s>⟧")


def test_a_turn_whose_reasoning_is_dropped_later_is_trained_where_it_is_the_last():
    replies = [turn("assistant", "A", reasoning="a"), turn("assistant", "B"), turn("assistant", "C", reasoning="c")]
    messages = [each for number, reply in enumerate(replies) for each in (turn("user", str(number)), reply)]
    assert trained(keyed("<think>", "</think>", when="loop.last"), *messages) == [
        "<|user|>0</s><|assistant|>⟦<think>a</think>A</s>⟧",
        "<|user|>0</s><|assistant|>A</s><|user|>1</s><|assistant|>⟦B</s>⟧<|user|>2</s><|assistant|>⟦<think>c</think>C</s>⟧",
    ]


def test_a_turn_is_trained_after_the_reasoning_that_only_its_prompt_has():
    source = keyed("<think>", "</think>", when="loop.revindex <= 2")
    first, second = turn("assistant", "A", reasoning="a"), turn("assistant", "B")
    start = "<|user|>0</s><|assistant|>"
    assert trained(source, turn("user", "0"), first, turn("user", "1"), second, turn("user", "2"), second) == [
        start + "⟦<think>a</think>A</s>⟧",
        start + "<think>a</think>A</s><|user|>1</s><|assistant|>⟦B</s>⟧",
        start + "A</s><|user|>1</s><|assistant|>B</s><|user|>2</s><|assistant|>⟦B</s>⟧",
    ]


CALLS = {"tool_calls": [{"type": "function", "function": {"name": "note", "arguments": {"text": "a"}}}]}
ASKED, TOOLS = turn("user", "Q"), {"tools": [schema_of(note)]}


@pytest.mark.parametrize(
    ("source", "messages", "arguments", "lost"),
    [
        (template(before=""), [ASKED], TOOLS, "`tools`"),
        (template(turns="messages if m.role != 'system'"), [turn("system", "S"), ASKED], {}, "a `system` turn"),
        (template(turns="messages[-1:]"), [ASKED, turn("assistant", "A"), ASKED], {}, "the user's turn"),
        (
            template(turns="messages if m.role == 'user'"),
            [ASKED, turn("assistant", "Zero"), ASKED],
            {},
            "an `assistant`",
        ),
        (template("{{ m.content }}"), [ASKED, turn("assistant", **CALLS), ASKED], {}, "a tool call"),
        (
            template(JSON_CALLS + "{{ m.content if not m.tool_calls }}"),
            [ASKED, turn("assistant", "Wait", **CALLS)],
            {},
            "the text beside",
        ),
        (
            CUTS.replace("{{ m.content", "</think>{{ m.content"),
            [ASKED, turn("assistant", "<think>Why</think>So")],
            {},
            "the reasoning",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused(source, messages, arguments, lost):
    conversation = TemplatedConversation(chat_of(source), messages, arguments)
    with pytest.raises(Unusable, match=rf"leaves out {lost}.*data\.chat_template"):
        conversation.as_prompt() if messages[-1] is ASKED else conversation.sequences([False, True])


def test_tools_that_a_message_describes_need_no_template():
    messages = [turn("system", json.dumps(TOOLS)), ASKED]
    assert "Saves a note" in TemplatedConversation(chat_of(template(before="")), messages, TOOLS).as_prompt()


def test_an_episodes_turn_that_the_template_leaves_out_is_refused():
    writer = Writer(chat_of(template(turns="messages if m.role != 'system'")), "hermes")
    with pytest.raises(Unusable, match="leaves out a `system` turn"):
        writer.render([turn("system", "Be brief."), ASKED], {})


def test_a_template_may_list_only_tools_names_and_leave_the_only_tool_unnamed_in_a_call():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
    chat = chat_of(template("{{ m.content }}" + calls, before=LISTS_TOOLS.replace("description", "name")))
    call = {"type": "function", "function": {"name": "note", "arguments": {"text": "a"}}}
    messages = [turn("user", "Hi"), turn("assistant", tool_calls=[call])]
    ((text, [(start, end)]),) = TemplatedConversation(chat, messages, {"tools": [NOTE]}).sequences([False, True])
    assert text.startswith("note") and text[start:end] == '{"text": "a"}</s>'
    other = {"type": "function", "function": NOTE["function"] | {"name": "erase"}}
    with pytest.raises(Unusable, match="a tool call's name"):
        TemplatedConversation(chat, messages, {"tools": [NOTE, other]}).sequences([False, True])
