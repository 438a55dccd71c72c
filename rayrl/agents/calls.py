"""Reads tool calls from a reply, with transformers' or vLLM's parser."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from rayrl.errors import Unusable, UserError
from rayrl.models.chat import Chat, call_arguments
from rayrl.models.spans import common_start
from rayrl.models.turn_ends import ASKING, MARK, TOOL, calling
from rayrl.notices import logger
from rayrl.records import Messages
from rayrl.rewards.rules import opened_thought

from .link import Schema

OWN = "response_template"  # the tokenizer's
HERMES = {
    "start_anchor": "\0",
    "fields": {
        "calls": {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*", "repeats": True},
        "content": {"content_args": {"strip": False}},
    },
}
HARMONY = {  # gpt-oss
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>",
            "close": "<|call|>",
            "repeats": True,
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        "content": {"open": "<|channel|>final<|message|>", "close": ["<|return|>", "<|end|>"]},
    },
}
CALL_FORM = '{"name": <function name>, "arguments": <JSON object>}'
CALLING = calling({"key": MARK})


class Parsed(NamedTuple):
    fields: dict[str, Any]  # `content`, and perhaps the reasoning
    calls: list[dict[str, Any]]  # each with a `name` and a dict of `arguments`
    bad_calls: list[str]


Parser = Callable[[str, str, list[Schema]], Parsed]  # of a reply with its special tokens, its prompt and the tools


def choose_parser(chat: Chat, name: str | None, for_tools: bool = True) -> str:
    """Without a name, the first that reads back a call as the template writes it."""
    written = written_call(chat)
    if name:
        make_parser(chat, name)
        if name != "hermes" and written and not reads_back(chat, name):
            logger.warning(f"agent.tool_parser {name} does not read this chat template's calls: {written[1]!r:.200}.")
        return name
    if written and "<|channel|>" in written[1] and reads_back(chat, "harmony"):  # its plain replies need reading too
        return "harmony"
    if written is None or not for_tools:
        return "hermes"
    if found := next((candidate for candidate in _candidates(chat) if reads_back(chat, candidate)), None):
        return found
    raise UserError(
        f"No parser reads the tool calls of this chat template, which look like {written[1]!r:.200}. Give the "
        "tokenizer a `response_template`, or set agent.tool_parser to hermes to have calls written in that form."
    )


def reads_back(chat: Chat, name: str) -> bool:
    with suppress(Exception):  # most parsers are for other models, and may fail in any way
        prompt, reply = written_call(chat)  # type: ignore[misc]
        return make_parser(chat, name)(reply, prompt, [TOOL]).calls == [{"name": "tool", "arguments": {"key": MARK}}]
    return False


def make_parser(chat: Chat, name: str) -> Parser:
    if name == "hermes":
        return _hermes
    if name in (OWN, "harmony"):
        return _guarded(chat, partial(_by_template, chat.tokenizer, None if name == OWN else HARMONY))
    if name not in (known := _vllm_names()):
        raise UserError(
            f"agent.tool_parser is `{name}`. Choose one of: {', '.join(dict.fromkeys(['hermes', 'harmony', *known]))}."
        )
    from vllm.tool_parsers import ToolParserManager

    logging.getLogger("vllm.tool_parsers").setLevel(logging.CRITICAL)  # or each bad call prints a traceback
    cls = ToolParserManager.get_tool_parser(name)
    try:
        cls(chat.tokenizer)
    except Exception as error:
        raise UserError(f"agent.tool_parser `{name}` does not fit this model: {error}") from None
    return _guarded(chat, partial(_by_vllm, cls, chat.tokenizer))


def writes(chat: Chat, messages: Messages) -> bool:
    """Whether the template shows the mark that these messages hold."""
    with suppress(Unusable):
        return MARK in chat.render(messages, {"tools": [TOOL]})
    return False


def _hermes(text: str, prompt: str, tools: list[Schema]) -> Parsed:
    """Each call is read by itself, so that a bad one spoils no other."""
    from transformers.utils.chat_parsing import parse_response

    thought, reply = _split_thought(text, prompt)
    found = parse_response(reply, HERMES, prefix="")
    content, calls, bad_calls = thought + found.get("content", ""), [], []
    for body in found.get("calls", []):
        try:
            calls.append(_checked(json.loads(body)))
        except (ValueError, RecursionError, Unusable) as error:
            bad_calls.append(f"A tool call could not be read ({error}). Write it as {CALL_FORM}.")
            content += f"\n<tool_call>\n{body}\n</tool_call>"
    return Parsed({"content": content if calls else text}, calls, bad_calls)


def _by_template(tokenizer: Any, template: Any, text: str, prompt: str, tools: list[Schema]) -> Parsed:
    message = tokenizer.parse_response(text, template, prefix=prompt, tools=tools)
    calls = [_checked(call.get("function", call)) for call in message.pop("tool_calls", None) or ()]
    return Parsed({key: value for key, value in message.items() if key != "role" and value}, calls, [])


def _by_vllm(cls: Any, tokenizer: Any, text: str, prompt: str, tools: list[Schema]) -> Parsed:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")
    thought, reply = _split_thought(text, prompt)
    found = cls(tokenizer, request.tools).extract_tool_calls(reply, request)
    calls = [_checked(call.function.model_dump()) for call in found.tool_calls]
    return Parsed({"content": thought + (found.content or "") if calls else text}, calls, [])


def _guarded(chat: Chat, parse: Parser) -> Parser:
    """These parsers take a call that they cannot read for plain text, or raise. Its opening tag gives it away."""
    written = written_call(chat)
    tags = re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", written[1]) if written else []
    opener = next((tag for tag in tags if re.search("tool|call|function", tag, re.IGNORECASE)), None)
    opener = '{"name"' if written and written[1].startswith('{"name"') else opener  # Llama 3 has no tag

    def guarded(text: str, prompt: str, tools: list[Schema]) -> Parsed:
        try:
            parsed = parse(text, prompt, tools)
        except Exception as error:  # the text is the model's, and may be anything
            return Parsed({"content": text}, [], [f"A tool call could not be read ({error})."])
        if opener and not parsed.calls and opener in _split_thought(text, prompt)[1]:
            return Parsed({"content": text}, [], ["A tool call could not be read."])
        return parsed

    return guarded


def _split_thought(text: str, prompt: str) -> tuple[str, str]:
    """The thought that a reply begins with, and the rest. What is only thought of is no call."""
    if not (opened_thought(prompt) or text.lstrip().startswith("<think>")):
        return "", text
    thought, end, rest = text.partition("</think>")
    return thought + end, rest


def _checked(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("it has no name")
    if "arguments" not in call and len(call) > 1:
        raise ValueError("it has no `arguments`")
    if not isinstance(arguments := call_arguments(call), dict):
        raise ValueError("its arguments are no object")
    return {"name": call["name"], "arguments": arguments}


def written_call(chat: Chat) -> tuple[str, str] | None:
    """A prompt, and the reply with a call that follows it, without its stop token."""
    if not writes(chat, CALLING):
        return None
    prompt, whole = chat.render([ASKING], {"tools": [TOOL]}, is_open=True), chat.render(CALLING, {"tools": [TOOL]})
    reply, closer = whole[common_start(whole, prompt) :], chat.ends.call.last
    return whole.removesuffix(reply), reply.rpartition(closer)[0] if closer and closer in reply else reply


def _candidates(chat: Chat) -> Iterator[str]:
    yield from [OWN] if getattr(chat.tokenizer, OWN, None) else []
    yield "hermes"
    yield from _vllm_names()


def _vllm_names() -> list[str]:
    if not find_spec("vllm"):
        return []
    from vllm.tool_parsers import ToolParserManager

    return ToolParserManager.list_registered()
