"""Reads tool calls from a reply, with transformers' or vLLM's parser."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from rayrl.errors import Unusable, UserError
from rayrl.models.chat import Chat, call_arguments
from rayrl.models.spans import common_start
from rayrl.models.turn_ends import CALL_ID, MARK, TOOL
from rayrl.records import Messages

from .link import Schema

OWN = "response_template"  # the tokenizer's
HERMES = {
    "start_anchor": "\0",
    "fields": {
        "calls": {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*", "repeats": True},
        "content": {"content_args": {"strip": False}},
    },
}
CALL_FORM = '{"name": <function name>, "arguments": <JSON object>}'
ASKING: Messages = [{"role": "user", "content": "Hi"}]
CALL = {"id": CALL_ID, "type": "function", "function": {"name": "tool", "arguments": {"key": MARK}}}
CALLING: Messages = [*ASKING, {"role": "assistant", "content": "", "tool_calls": [CALL]}]


class Parsed(NamedTuple):
    fields: dict[str, Any]  # `content`, and perhaps the reasoning
    calls: list[dict[str, Any]]  # each with a `name` and a dict of `arguments`
    bad_calls: list[str]


Parser = Callable[[str, str, list[Schema]], Parsed]  # of a reply with its special tokens, its prompt and the tools


def choose_parser(chat: Chat, name: str | None) -> str:
    """Without a name, the first that reads back a call as the template writes it."""
    if name:
        make_parser(chat, name)
        return name
    if (written := _written_call(chat)) is None:
        return "hermes"
    for candidate in _candidates(chat):
        with suppress(Exception):  # most are for other models, and may fail in any way
            if make_parser(chat, candidate)(written[1], written[0], [TOOL]).calls == [CALL["function"]]:
                return candidate
    raise UserError(
        f"No parser reads the tool calls of this chat template, which look like {written[1]!r:.200}. "
        "Set agent.tool_parser, or give the tokenizer a `response_template`."
    )


def make_parser(chat: Chat, name: str) -> Parser:
    if name == "hermes":
        return _hermes
    if name == OWN:
        return _guarded(chat, lambda *arguments: _by_template(chat.tokenizer, *arguments))
    if name not in (known := _vllm_names()):
        raise UserError(
            f"agent.tool_parser is `{name}`. Choose one of: {', '.join(dict.fromkeys(['hermes', *known]))}."
        )
    from vllm.tool_parsers import ToolParserManager

    cls = ToolParserManager.get_tool_parser(name)
    try:
        cls(chat.tokenizer)
    except Exception as error:
        raise UserError(f"agent.tool_parser `{name}` does not fit this model: {error}") from None
    return _guarded(chat, lambda text, _, tools: _by_vllm(cls, chat.tokenizer, text, tools))


def writes(chat: Chat, messages: Messages) -> bool:
    """Whether the template shows the mark that these messages hold."""
    with suppress(Unusable):
        return MARK in chat.render(messages, {"tools": [TOOL]})
    return False


def _hermes(text: str, prompt: str, tools: list[Schema]) -> Parsed:
    """Each call is read by itself, so that a bad one spoils no other. One within a thought is no call."""
    from transformers.utils.chat_parsing import parse_response

    thought, end, reply = text.rpartition("</think>")
    if not end and ("<think>" in text or prompt.rstrip().endswith("<think>")):
        return Parsed({"content": text}, [], [])
    found = parse_response(reply, HERMES, prefix="")
    content, calls, bad_calls = thought + end + found.get("content", ""), [], []
    for body in found.get("calls", []):
        try:
            calls.append(_checked(json.loads(body)))
        except (ValueError, RecursionError, Unusable) as error:
            bad_calls.append(f"A tool call could not be read ({error}). Write it as {CALL_FORM}.")
            content += f"\n<tool_call>\n{body}\n</tool_call>"
    return Parsed({"content": content if calls else text}, calls, bad_calls)


def _by_template(tokenizer: Any, text: str, prompt: str, tools: list[Schema]) -> Parsed:
    message = tokenizer.parse_response(text, prefix=prompt, tools=tools)
    calls = [_checked(call.get("function", call)) for call in message.pop("tool_calls", None) or ()]
    return Parsed({key: value for key, value in message.items() if key != "role" and value}, calls, [])


def _by_vllm(cls: Any, tokenizer: Any, text: str, tools: list[Schema]) -> Parsed:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")
    thought, end, reply = text.rpartition("</think>")
    found = cls(tokenizer, request.tools).extract_tool_calls(reply, request)
    calls = [_checked(call.function.model_dump()) for call in found.tool_calls]
    return Parsed({"content": thought + end + (found.content or "") if calls else text}, calls, [])


def _guarded(chat: Chat, parse: Parser) -> Parser:
    """These parsers take a call that they cannot read for plain text, or raise. Its opening tag gives it away."""
    written = _written_call(chat)
    tags = re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", written[1]) if written else []
    opener = next((tag for tag in tags if re.search("tool|call|function", tag, re.IGNORECASE)), None)

    def guarded(text: str, prompt: str, tools: list[Schema]) -> Parsed:
        try:
            parsed = parse(text, prompt, tools)
        except Exception as error:  # the text is the model's, and may be anything
            return Parsed({"content": text}, [], [f"A tool call could not be read ({error})."])
        if opener and not parsed.calls and opener in text.rpartition("</think>")[2]:
            return Parsed({"content": text}, [], ["A tool call could not be read."])
        return parsed

    return guarded


def _checked(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("it has no name")
    if not isinstance(arguments := call_arguments(call), dict):
        raise ValueError("its arguments are no object")
    return {"name": call["name"], "arguments": arguments}


def _written_call(chat: Chat) -> tuple[str, str] | None:
    """A prompt, and the reply with a call that follows it, without its stop token."""
    if not writes(chat, CALLING):
        return None
    prompt, whole = chat.render(ASKING, {"tools": [TOOL]}, is_open=True), chat.render(CALLING, {"tools": [TOOL]})
    reply, closer = whole[common_start(whole, prompt) :], chat.ends.call.last
    return whole.removesuffix(reply), reply.rpartition(closer)[0] if closer and closer in reply else reply


def _candidates(chat: Chat) -> Iterator[str]:
    yield from [OWN] if getattr(chat.tokenizer, OWN, None) else []
    yield "hermes"
    names, quiet = _vllm_names(), logging.getLogger("vllm")
    level = quiet.level
    quiet.setLevel(logging.CRITICAL)
    try:
        yield from names
    finally:
        quiet.setLevel(level)


def _vllm_names() -> list[str]:
    if not find_spec("vllm"):
        return []
    from vllm.tool_parsers import ToolParserManager

    return ToolParserManager.list_registered()
