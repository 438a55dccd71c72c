"""How a chat template writes a tool call, and what that tells of the values in a model's calls.

Parsers trim a string, end a call at a tag within a string, and guess at types. So what they would get wrong is taken
out of a reply before they read it, and put back afterwards.
"""

import ast
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from rayrl.errors import Unusable
from rayrl.models.chat import Chat
from rayrl.models.turn_ends import ASKING, MARK, TAG, TOOL, calling, common_start
from rayrl.records import Messages

_NONCE = f"zQ{secrets.token_hex(8)}x"
_LITERAL = re.compile(r"""\{\s*"|(?<=\w=)(["'])(?:(?!\1)[^\\\n]|\\.)*+\1(?=[,)])""")
_TAG_START = re.compile(r"<[^<>\s=\"]{2,}(?=[>\s=])|\[[A-Z_]{2,}\]")
# Parsers search a reply anew at each tag and each broken object, so their time is linear only if those are few.
MAX_REPEATS = 256
MAX_DEPTH = 32  # of an argument, which templates and JSON encoders walk by recursion
_BARE_CALL = re.compile(r'\{\s*"name"\s*:[^{}]{0,200}"(?:parameters|arguments)"\s*:')
_SECOND_KEY, _SECOND_VALUE = "zQsecondQz", "zQvalueQz"


def writes(chat: Chat, messages: Messages, count: int = 1) -> bool:
    """Tells whether the template shows the `count` marks that these messages hold."""
    with suppress(Unusable):
        return chat.render(messages, {"tools": [TOOL]}).count(MARK) >= count
    return False


def written_reply(chat: Chat, message: dict[str, Any]) -> tuple[str, str]:
    """Returns a prompt, and what the model has to write after it for this turn, without its stop token.
    Raises Unusable."""
    prompt = chat.render([ASKING], {"tools": [TOOL]}, is_open=True)
    whole, closer = chat.render([ASKING, message], {"tools": [TOOL]}), chat.ends.of(message).last
    reply = whole[common_start(whole, prompt) :]
    return whole.removesuffix(reply), reply.rpartition(closer)[0] if closer and closer in reply else reply


def written_call(chat: Chat, arguments: dict[str, Any] | None = None) -> str:
    """Returns a call of TOOL alone, as the template writes it; "" if it writes none."""
    if not writes(chat, calling({"key": MARK})):
        return ""
    prompt, reply = written_reply(chat, calling(arguments or {"key": MARK})[-1])
    rest = chat.markup.split(chat.markup.opening(prompt) + reply).rest
    return rest if chat.markup.has_channels else chat.markup.unframed(rest.removeprefix(chat.markup.tags.end))


@dataclass(frozen=True)
class CallForm:
    start: str = ""  # the tags around calls, where there are any
    end: str = ""
    values: re.Pattern[str] | None = None  # finds the strings, if they stand between tags with no escapes
    needs_types: bool = False  # the text 7 is written as the number is, so only a tool's schema tells them apart
    quotes_all: bool = False  # `values` finds the strings within lists too, so whatever else is there is no string
    markers: tuple[str, ...] = ()  # how each of a call's tags begins

    @classmethod
    def of(cls, chat: Chat) -> "CallForm":
        written = written_call(chat).strip()
        tags = [re.sub(r"(?<==)tool>$", "", tag) for tag in TAG.findall(written)]  # without the function's name
        start = next((tag for tag in tags if re.search("tool|call|function", tag, re.IGNORECASE)), "")
        if not start and not chat.markup.has_channels and (first := re.match(r"<[^<>=]+[>=]", written)):
            start = first[0]
        last = re.search(rf"(?:{TAG.pattern}|</[^<>]+>)$", written)
        end = last[0] if last and start and written.startswith(start) else ""
        form = cls(start, end, markers=tuple(dict.fromkeys(_TAG_START.findall(written))))
        if (awkward := f'{MARK}"\n') not in written_call(chat, {"key": awkward}):
            return form
        is_bare = written_call(chat, {"key": "7"}) == written_call(chat, {"key": 7})
        if quote := next((re.escape(tag) for tag in tags if f"{tag}{MARK}{tag}" in written), None):
            quoted = re.compile(f"({quote})(.*?)({quote})", re.DOTALL)
            return replace(form, values=quoted, needs_types=is_bare, quotes_all=True)
        values = _value_pattern(written_call(chat, {"key": MARK, _SECOND_KEY: _SECOND_VALUE}))
        return replace(form, values=values, needs_types=is_bare and values is not None)

    def hide(self, text: str) -> tuple[str, list[str]]:
        """Replaces each string, or tag in a string, that a parser might change with a mark.
        Returns the text and what was replaced."""
        hidden: list[str] = []

        def mark(value: str) -> str:
            hidden.append(value)
            return f"{_NONCE}{len(hidden) - 1}Qz"

        at = max(text.find(self.start), 0)
        if self.values:
            return text[:at] + self.values.sub(lambda each: each[1] + mark(each[2]) + each[3], text[at:]), hidden
        pieces, done = [], 0
        for start, end in _literals(text, at):
            pieces += [text[done:start], TAG.sub(lambda tag: mark(tag[0]), text[start:end])]
            done = end
        return "".join(pieces) + text[done:], hidden

    def restore(self, text: str, hidden: list[str]) -> str:
        return re.sub(rf"{_NONCE}(\d+)Qz", lambda mark: hidden[int(mark[1])], text)

    def value(self, parsed: Any, hidden: list[str], schema: Any = None) -> Any:
        """Restores an argument's value from what a parser made of the text that `hide` gave."""
        if isinstance(parsed, Mapping):
            return {self.restore(key, hidden): self.value(item, hidden) for key, item in parsed.items()}
        if isinstance(parsed, list):
            return [self.value(item, hidden) for item in parsed]
        if not isinstance(parsed, str):
            return parsed
        if self.quotes_all and _NONCE not in parsed:
            return _typed(parsed, schema)
        text = self.restore(parsed, hidden)
        return _typed(text, schema) if self.needs_types else text

    def around_calls(self, text: str) -> str | None:
        """Returns what a reply says before, between and after its calls; None where that cannot be told."""
        if not self.start and (calls := [span for span in _literals(text, 0) if _BARE_CALL.match(text, span[0])]):
            edges = [0, *(edge for span in calls for edge in span), len(text)]
            pieces = (text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
            return "\n".join(piece for piece in pieces if piece.strip(";,[]"))
        if not self.end:
            return None
        parts = re.split(rf"{re.escape(self.start)}.*?(?:{re.escape(self.end)}|\Z)", text, flags=re.DOTALL)
        return "\n".join(filter(None, map(str.strip, parts)))


HERMES_FORM = CallForm("<tool_call>", "</tool_call>", markers=("<tool_call>", "</tool_call>"))
HARMONY_FORM = CallForm(markers=("<|channel|>", "<|message|>"))


def set_apart(text: str) -> str:
    """Puts a space between JSON objects that touch, of which vLLM's parser for Llama misses the second."""
    cuts = [end for (_, end), (start, _) in pairwise(_literals(text, 0)) if end == start]
    return " ".join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))


def _literals(text: str, at: int) -> Iterator[tuple[int, int]]:
    """Yields the spans of JSON objects, and of strings given to keywords as in Python, from `at` on."""
    decoder, num_broken = json.JSONDecoder(), 0
    while found := _LITERAL.search(text, at):
        at = found.end()
        if found[1]:
            yield found.span()
            continue
        try:
            at = decoder.raw_decode(text, found.start())[1]
        except (ValueError, RecursionError):
            if (num_broken := num_broken + 1) > MAX_REPEATS:
                raise ValueError("its JSON is broken") from None
        else:
            yield found.start(), at


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inner for item in items]
    return bool(level)


def _typed(text: str, schema: Any) -> Any:
    """Returns the value that a template writes as this text, in JSON or as Python prints it."""
    types = _types(schema)
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text.strip()), allow_nan=False))
            kinds = _JSON_TYPES[type(value)]
            if not isinstance(value, str) and (kinds & types or "string" not in types):
                return value
    return text


_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def _types(schema: Any) -> set[str]:
    """Returns the types that a JSON schema allows; none if it does not say."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else {each for each in declared if isinstance(each, str)}
    types |= {kind for value in schema.get("enum") or () for kind in _JSON_TYPES[type(value)]}
    types |= {kind for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())) for kind in _types(choice)}
    return types | ({"null"} if schema.get("nullable") else set())


def _value_pattern(written: str) -> re.Pattern[str] | None:
    """Derives the pattern of an argument's value from a written call with two arguments.
    Its groups are what leads to a value, the value, and what closes it."""
    found = re.search(rf"{MARK}(.*?){_SECOND_KEY}(.*?){_SECOND_VALUE}(.*)", written, re.DOTALL)
    closing = found and re.match(r"\s*<[^<>]+>", found[1])
    if not found or not closing:
        return None

    def loosely(text: str) -> str:  # models leave out line breaks
        return "\n?".join(map(re.escape, text.split("\n")))

    to_next, to_end = found[1][closing.end() :].strip(), found[3][closing.end() :].strip()
    key = rf'{loosely(to_next)}[^\s<>"]+' if "<" in to_next else ""
    # The closing tag counts only where another argument, or the call's end, follows it.
    followers = [to_next, *(re.findall(r"<[^<>]+>", to_end) if to_end.startswith("<") else [to_end[:1]])]
    following = rf"(?=\s*+(?:{'|'.join(map(re.escape, filter(None, followers)))}|\Z))"
    return re.compile(rf"({key}{loosely(found[2])})(.*?)({loosely(closing[0])}){following}", re.DOTALL)
