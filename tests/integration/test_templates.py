"""The trained tokens, and the reading of replies, under every chat template that the installed TRL ships."""

import functools
import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from rayrl.agents.call_form import written_call, written_reply
from rayrl.agents.calls import choose_parser, make_parser
from rayrl.agents.dialogue import Dialogue
from rayrl.agents.templating import Writer
from rayrl.agents.transcript import Call, as_completion
from rayrl.config.data import DataConfig
from rayrl.data import open_data
from rayrl.errors import Unusable, UserError
from rayrl.models.chat import Chat
from rayrl.models.spans import TemplatedConversation
from rayrl.models.turn_ends import ASKING, TOOL, calling, common_start
from rayrl.records import Completion
from rayrl.rewards import math_answer
from tests.tiny import tiny_tokenizer
from tests.unit.agents.test_replies import BARE_CALLS, LISTS_TOOLS, NOTE, chat_of, template

TRL = find_spec("trl")
FILES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
TOKEN = re.compile(r"<\|?[\w▁]+\|>|<\|\w+>|<｜[\w▁]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?SPECIAL_\d+>")

CALL = {"id": "abcde1234", "type": "function", "function": {"name": "tides", "arguments": {"harbour": "NORTH"}}}
SCHEMA = {"type": "object", "properties": {"harbour": {"type": "string", "description": "Which"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "GIVEN tides", "parameters": SCHEMA}}]


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


# Whatever says GIVEN is the model's input, and whatever says OWN or NORTH is its output.
CHAT = [turn("user", "GIVEN a"), turn("assistant", "OWN one"), turn("user", "GIVEN b"), turn("assistant", "OWN two")]
RESULT = turn("tool", "GIVEN result", name="tides", tool_call_id=CALL["id"])
ROWS = {
    "chat": {"messages": CHAT},
    "system": {"messages": [turn("system", "GIVEN rules"), *CHAT]},
    "later system": {"messages": [*CHAT[:2], turn("system", "GIVEN rules"), *CHAT[2:]]},
    "tools": {"messages": [CHAT[0], turn("assistant", tool_calls=[CALL]), RESULT, *CHAT[1:]], "tools": TOOLS},
    "call": {"messages": [CHAT[0], turn("assistant", tool_calls=[CALL])], "tools": TOOLS},
}


def tokenizer_for(file):
    tokenizer, template = tiny_tokenizer(), file.read_text()
    unwritten = ["<|python_tag|>"] if file.stem.startswith("llama3") else []  # which the model's tokenizer has
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*TOKEN.findall(template), *unwritten})})
    tokenizer.chat_template = template
    return tokenizer


def trained_pieces(tokenizer, row):
    config = DataConfig(max_prompt_tokens=9999, max_tokens=9999)
    (group,) = open_data(config, "sft", tokenizer, seed=0, num_epochs=1, dataset=[row]).train
    (completion,) = group.completions
    pieces = "".join(chr(id + 1) if on else "\0" for id, on in zip(completion.token_ids, completion.mask, strict=True))
    return [[ord(char) - 1 for char in piece] for piece in pieces.split("\0") if piece]


REFUSALS = "failed|moves a turn|does not mark|leaves out (`tools`|a tool call|a `(tool|system)` turn|the user's turn)"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_mask_is_right_or_the_row_is_refused_with_the_reason(file):
    tokenizer = tokenizer_for(file)
    stops, markers = Chat(tokenizer, DataConfig()).stop_ids, "endgeneration" in tokenizer.chat_template
    for name, row in ROWS.items():
        try:
            pieces = trained_pieces(tokenizer, row)
        except UserError as error:
            assert re.search(f"because the chat template ({REFUSALS})", str(error)), name
            assert name != "chat"
            assert name not in ("tools", "call") or not file.stem.startswith(("qwen3", "gptoss", "glm", "gemma4"))
            continue
        replies = [message["content"] or "NORTH" for message in row["messages"] if message["role"] == "assistant"]
        texts = [tokenizer.decode(piece) for piece in pieces]
        assert len(texts) == len(replies), name
        for text, reply in zip(texts, replies, strict=True):
            assert reply in text and "GIVEN" not in text, name
            assert TOKEN.search(text.rstrip()[-30:]) or text.rstrip().endswith(("</s>", "</assistant>")), name
        # Generation stops where the last turn was trained to end, and not before.
        stopped = next(i for i, id in enumerate(pieces[-1]) if id in stops)
        assert tokenizer.decode(pieces[-1][stopped + 1 :]).strip() == "", name
        if markers:
            options = {"tools": row.get("tools"), "return_assistant_tokens_mask": True, "return_dict": True}
            messages = row["messages"]
            if file.stem.startswith(("idefics", "llava", "smolvlm")):  # which take only lists of parts
                messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
            try:
                theirs = tokenizer.apply_chat_template(messages, **options)
            except TypeError:  # it wants the arguments as text, which rayrl sees to
                continue
            marked = [id for id, on in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True) if on]
            ours = [id for piece in pieces for id in piece]
            found, wanted = (tokenizer.decode([id for id in ids if id not in stops]).rstrip() for ids in (ours, marked))
            assert found == wanted, name


EXACT = {
    "qwen2_5": [
        '<tool_call>\n{"name": "tides", "arguments": {"harbour": "NORTH"}}\n</tool_call><|im_end|>',
        "<|im_end|>",
    ],
    "gptoss": [' to=functions.tides<|channel|>commentary json<|message|>{"harbour": "NORTH"}<|call|>', "<|return|>"],
    "gemma4": ['<|tool_call>call:tides{harbour:<|"|>NORTH<|"|>}<tool_call|><|tool_response>', "<turn|>"],
    "glm4moe": ["</arg_value>\n</tool_call><|observation|>", "<|user|>"],
    "inkling": ['{"harbour":"NORTH"}}<|end_message|><|content_model_end_sampling|>', "<|content_model_end_sampling|>"],
}


@pytest.mark.parametrize("file", [file for file in FILES if file.stem in EXACT], ids=lambda file: file.stem)
def test_the_tokens_that_end_a_call_and_a_reply(file):
    tokenizer = tokenizer_for(file)
    call, _, reply = map(tokenizer.decode, trained_pieces(tokenizer, ROWS["tools"]))
    assert call.endswith(EXACT[file.stem][0]) and reply.endswith(EXACT[file.stem][1])


@pytest.mark.parametrize(
    ("name", "joins"),
    [
        ("qwen2_5", True),
        ("qwen3", True),
        ("gemma", True),
        ("gptoss", False),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("llama3_1", "glm4moe", "deepseekv3_v4")),
    ],
)
def test_a_tool_loop_reads_calls_as_the_template_writes_them(name, joins):
    if not (file := next((file for file in FILES if file.stem == name), None)):
        pytest.skip("TRL is not installed")
    chat = Chat(tokenizer_for(file), DataConfig())
    parser = choose_parser(chat, None)
    dialogue = Dialogue(chat, Writer(chat, parser), make_parser(chat, parser))
    written = '<tool_call>{"name": "tool", "arguments": {"key": "zQmarkQz"}}</tool_call>'
    if written_call(chat):
        written = written_reply(chat, calling({"key": "zQmarkQz"})[-1])[1]
        written = written.replace("<think>\n\n", "<think>\nHm\n")  # Qwen3 drops an empty thought from the history
    messages, calls = [turn("user", "Hi")], []
    replies = [written, "Seven"]
    if name == "gptoss":
        thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>"
        call = 'commentary to=functions.tool <|constrain|>json<|message|>{"key":"zQmarkQz"}'
        replies = [thought + call, thought + "final<|message|>Seven"]
    for number, text in enumerate(replies):
        question = dialogue.ask(messages, {"tools": [TOOL]})
        ids = np.array(
            chat.tokenizer.encode(
                text + (chat.ends.reply if number else chat.ends.call).last, add_special_tokens=False
            ),
            np.int32,
        )
        reply = Completion(ids, np.zeros(len(ids), np.float32), np.ones(len(ids), bool), chat.decode(ids.tolist()))
        heard = dialogue.hear(question, reply, [TOOL], number).turn
        calls.append(Call(question.token_ids, reply))
        messages += [heard.message, turn("tool", "GIVEN", name="tool", tool_call_id="c00000000")]
    assert messages[1]["tool_calls"][0]["function"] == {"name": "tool", "arguments": {"key": "zQmarkQz"}}
    assert heard.text == "Seven" and "tool_calls" not in heard.message
    assert all(word in chat.tokenizer.decode(question.token_ids) for word in ("zQtoolQz", "zQmarkQz", "GIVEN"))
    assert not joins or not as_completion((), calls, 0).branches


@functools.cache
def chat_for(file):
    return Chat(tokenizer_for(file), DataConfig())


def as_sampled(chat, text):
    ids = np.array(chat.tokenizer.encode(text, add_special_tokens=False), np.int32)
    return Completion(ids, np.zeros(len(ids), np.float32), np.ones(len(ids), bool), chat.decode(ids.tolist()))


WHY, SAID = "First \\boxed{7},\nthen 9.", "It is 12."
# These close the reasoning before the model can write any, unless thinking is turned on.
THINKING_OFF = r"deepseekv3_v[56]|gemma4_v[789]_training|laguna_(v3|training|v2_training)|qwen3_5_nothink_training"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_reasoning_is_trained_as_written_and_rewards_get_the_text_without_it(file):
    chat = chat_for(file)
    messages = [turn("user", "Is <think> a tag?"), turn("assistant", SAID, reasoning_content=WHY)]
    try:
        ((text, spans),) = TemplatedConversation(chat, messages, {}).sequences([False, True])
    except Unusable as error:
        assert re.match(THINKING_OFF, file.stem) and "leaves out the reasoning" in str(error)
        return
    assert WHY in "".join(text[start:end] for start, end in spans)
    at = common_start(text, chat.render(messages[:1], {}, is_open=True))
    reply = text[at:].rstrip()
    read = chat.markup.read(as_sampled(chat, reply), text[:at])
    assert (chat.markup.split(read.text).reasoning, read.content) == (WHY, SAID)
    cut = chat.markup.read(as_sampled(chat, reply[: reply.index("then")]), text[:at])
    assert (cut.content, math_answer(cut.text, "7"), math_answer(read.text, "12")) == ("", 0, 1)


WHYS = [turn("assistant", f"OWN {word}.", reasoning_content=f"WHY {word}.") for word in ("one", "two")]
LOOP = [CHAT[0], WHYS[0] | {"content": "", "tool_calls": [CALL]}, RESULT]
REASONED = {
    "chat": [CHAT[0], WHYS[0], CHAT[2], WHYS[1]],
    "loop": [*LOOP, WHYS[1]],
    "loop, then chat": [*LOOP, turn("assistant", "OWN three."), CHAT[2], WHYS[1]],
    "text beside a call": [CHAT[0], turn("assistant", "OWN one.", tool_calls=[CALL]), RESULT, CHAT[3]],
}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_turn_is_trained_once_after_the_reasoning_that_its_prompt_has(file):
    chat = reader_for(file, False)[0]
    for name, messages in REASONED.items():
        arguments = {} if name == "chat" else {"tools": TOOLS}
        if arguments and not (chat.ends.writes_tools and written_call(chat)):
            continue
        try:
            sequences = TemplatedConversation(chat, messages, arguments).sequences(
                [m["role"] == "assistant" for m in messages]
            )
        except Unusable:
            assert re.match(NO_SFT if name == "chat" else f"{NO_SFT}|{NO_REASONING}|{NO_TEXT}", file.stem), name
            continue
        for i, message in enumerate(messages):
            for own in re.findall(r"(?:OWN|WHY) \w+", str(message)):
                (context,) = (text[:a] for text, spans in sequences for a, b in spans if own in text[a:b])
                prompt = chat.render(messages[:i], arguments, is_open=True)
                earlier = [why for why in re.findall(r"WHY \w+", context) if why not in str(message)]
                assert earlier == re.findall(r"WHY \w+", prompt), name


ARGUMENTS = {
    "text": " <think> </tool_call>\n",
    "code": "007",
    "n": 3,
    "limit": None,
    "xs": ["a", {"b": [1]}],
    "on": False,
}
TYPES = {
    "text": "string",
    "code": "string",
    "n": "integer",
    "limit": ["integer", "null"],
    "xs": "array",
    "on": "boolean",
}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TYPED_TOOL = {"type": "function", "function": {"name": "tool", "description": "A", "parameters": PARAMETERS}}
THINKING_ON = DataConfig(chat_template_kwargs={"enable_thinking": True, "thinking": True})
# What a template has no place for in a turn with calls. Every other writes all three.
NO_REASONING = "deepseekv3_v[234]|llama3_[12]|gemma4_v[26]$"
NO_TEXT = "gptoss|llama3_[12]|muse_glimmer"
NO_SFT = "deepseekv3_v[56]"  # on reasoning, which a prompt opens, and which these close before each reply


@functools.cache
def reader_for(file, with_response_template):
    """None where TRL has no `response_template` for it."""
    from trl.chat_template_utils import add_response_schema

    tokenizer = tokenizer_for(file)
    if with_response_template:
        try:
            add_response_schema(tokenizer)
        except ValueError:
            return None
    chat = Chat(tokenizer, THINKING_ON)
    parser = choose_parser(chat, None)
    return chat, Writer(chat, parser), make_parser(chat, parser)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_reply_with_reasoning_text_and_calls_reads_back_as_the_template_writes_it(file):
    why = "" if re.match(NO_REASONING, file.stem) else WHY
    said = "" if re.match(NO_TEXT, file.stem) else SAID
    for chat, writer, parser in filter(None, (reader_for(file, False), reader_for(file, True))):
        message = calling(ARGUMENTS, 1 + writer.takes_several_calls)[-1] | {"content": said, "reasoning_content": why}
        wanted = [call["function"] for call in message["tool_calls"]]
        if not written_call(chat):  # rayrl then has calls written into the text
            message["content"] += "".join(f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in wanted)
            del message["tool_calls"]
        # The reply is what SFT trains on, and it is read by the code of episodes.
        messages, arguments = [ASKING, message], {"tools": [TOOL]} if chat.ends.writes_tools else {}
        dialogue = Dialogue(chat, writer, parser)
        question = dialogue.ask([ASKING], arguments)
        if re.match(NO_SFT, file.stem):
            reply = why + written_reply(chat, message)[1].partition(why)[2]
        else:
            ((text, _),) = TemplatedConversation(chat, messages, arguments).sequences([False, True])
            reply = text[common_start(text, question.text) :].rstrip()
        heard = dialogue.hear(question, as_sampled(chat, reply), [TYPED_TOOL], 0)
        assert [call["function"] for call in heard.turn.message["tool_calls"]] == wanted and not heard.turn.bad_calls
        assert (chat.markup.parts_of(heard.turn.message)[0], heard.content) == (why, said)


def test_bare_calls_are_read_side_by_side_with_the_text_around_them():
    chat = chat_of(template("{{ m.content }}" + BARE_CALLS, before=LISTS_TOOLS + "{# <|python_tag|> #}"))
    calls = "".join(json.dumps({"name": "note", "parameters": {"text": text}}) for text in "ab")
    reply = make_parser(chat, "llama3_json")(f"One. {calls} Two.", [NOTE])
    assert ([call["arguments"]["text"] for call in reply.calls], reply.content) == (["a", "b"], "One.\nTwo.")
