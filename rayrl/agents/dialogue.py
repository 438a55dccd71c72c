"""From a conversation's messages to the tokens of its next model call. No sampled token is tokenised again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayrl.models.chat import Chat
from rayrl.records import Completion, Messages

from .calls import Parser
from .link import Schema, Turn
from .writing import Writer


class Question(NamedTuple):
    """What a model call reads."""

    text: str  # as `Writer.render` gives it
    token_ids: NDArray[np.int32]


class _Reply(NamedTuple):
    question: Question
    token_ids: list[int]  # without its stop token: in the history, the template ends the turn
    gist: str


class Dialogue:
    """The template writes the whole conversation for each call. Wherever that text still holds a reply, but for white
    space, the reply's own tokens stand for it. Where a template or an agent has changed it, the new text counts."""

    def __init__(self, chat: Chat, writer: Writer, parser: Parser) -> None:
        self._chat, self._writer, self._parse = chat, writer, parser
        self._replies: list[_Reply] = []

    def ask(self, messages: Messages, arguments: Mapping[str, Any]) -> Question:
        """Raises Unusable."""
        text, header = self._writer.render(messages, arguments), self._writer.header
        asked = [reply for reply in self._replies if text.startswith(reply.question.text)]
        at, token_ids = max((len(reply.question.text) for reply in asked), default=0), []
        if latest := [reply for reply in asked if len(reply.question.text) == at]:
            reply, at = self._reply_at(text, at, latest)
            token_ids = (reply or latest[-1]).question.token_ids.tolist() + (reply.token_ids if reply else [])
        start = at
        while self._replies and header and (start := text.find(header, start)) >= 0:  # after a rewritten turn
            start += len(header)
            reply, end = self._reply_at(text, start, self._replies)
            if reply:
                token_ids += self._writer.encode(text[at:start], is_first=not at) + reply.token_ids
                at = start = end
        return Question(text, np.array(token_ids + self._writer.encode(text[at:], is_first=not at), np.int32))

    def hear(self, question: Question, completion: Completion, tools: list[Schema], number: int) -> Turn:
        """`number` is that of the call. Without `tools`, no call is read; nor is one in a reply that was cut off."""
        token_ids, is_cut_off = completion.token_ids.tolist(), completion.finish_reason == "length"
        token_ids = token_ids[:-1] if token_ids[-1] in self._chat.stop_ids else token_ids
        raw = self._chat.tokenizer.decode(token_ids)
        self._replies.append(_Reply(question, token_ids, self._writer.gist(raw)))
        message: dict[str, Any] = {"role": "assistant", "content": completion.text}
        if not tools or is_cut_off:
            return Turn(message, completion.text)
        fields, calls, bad_calls = self._parse(raw, self._writer.plain(question.text), tools)
        if calls or fields.keys() != {"content"}:
            message |= fields | {"content": self._writer.visible(fields.get("content", ""))}
        if calls:  # Mistral's templates insist on ids of nine letters and digits
            message["tool_calls"] = [
                {"id": f"c{number:04}{i:04}", "type": "function", "function": call} for i, call in enumerate(calls)
            ]
        return Turn(message, completion.text, tuple(bad_calls))

    def _reply_at(self, text: str, start: int, replies: list[_Reply]) -> tuple[_Reply | None, int]:
        """The newest of these that the turn from `start` on holds, and the turn's end; else None and `start`."""
        if closer := self._writer.closers.search(text, start):
            gist = self._writer.gist(text[start : closer.start()])
            for reply in reversed(replies):
                if reply.gist == gist:
                    return reply, closer.start()
        return None, start
