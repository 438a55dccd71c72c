"""Finds the characters of a conversation that the assistant wrote, and what the template has left out of it.

A shorter conversation need not be a prefix of a longer one (Qwen3 drops earlier reasoning), so the whole is rendered
once more, with marks around what others said. The assistant's turns lie between those marks.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import dropwhile, groupby
from typing import Any

from rayrl.errors import Unusable
from rayrl.images import PLACE
from rayrl.records import Messages

from .chat import Chat, Spans, call_arguments

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_MARKS = re.compile(r"zQ(\d+)([be])Qz")
_UNIT = re.compile(r"<[^<>\s]{1,60}>|\w+|.", re.DOTALL)
# Templates look at how a text begins and ends, so the marks go inside these.
_LEAD = re.compile(rf"[\s{PLACE}]*(?:<tool_response>\s*)?")
_TRAILS = ("</tool_response>", "/nothink", "/no_think", "/think")


class Conversation:
    """Each tool call has a `function`. `announce` hears of what is lost on the way to the model.

    Methods raise Unusable where too much is.
    """

    def __init__(
        self, chat: Chat, messages: Messages, arguments: Mapping[str, Any], announce: Callable[[str], None]
    ) -> None:
        self._chat, self._arguments, self._announce = chat, arguments, announce
        self._messages = messages
        if arguments.get("tools") and not chat.ends.writes_tools:
            announce("the chat template does not write `tools`, so the model does not see them")
        if any(m["role"] == "developer" for m in messages) and "developer" in self._roles_left_out():
            announce("the chat template has no `developer` role, so those turns are written as `system`")
            self._messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]

    def as_prompt(self) -> str:
        text = self._chat.render(self._messages, self._arguments, is_open=True)
        if len(self._messages) > 1 or self._messages[0]["content"].strip() not in text:
            self._check_context(text, self._messages)
        return text

    def with_spans(self, trained: Sequence[bool]) -> tuple[str, Spans]:
        """The text up to the end of the last turn, which is trained, and the spans of those that are."""
        chat, messages = self._chat, self._messages
        text = chat.render(messages, self._arguments)
        self._check_context(text, [message for message, flag in zip(messages, trained, strict=True) if not flag])
        marked, header = chat.generation_spans(messages, self._arguments), chat.ends.own_header
        spans: Spans = []
        for run, start, limit, opening in self._gaps(text):
            if not any(trained[i] for i in run):
                continue
            floor, start = start, start + self._header_length(text[start:limit], opening)
            for part in self._parts_of(run, text[start:limit], trained):
                i, is_last = part[-1], part[-1] == len(messages) - 1
                text, end = self._end_of_turn(text, i, start, None if run[-1] == len(messages) - 1 else limit, run)
                ceiling = (len(text) if is_last else limit) if i == run[-1] else end
                own = [(start, end)] if marked is None else _marked_part(marked, floor, end, ceiling, text)
                if trained[i] and own:
                    turns, learnt = [messages[j] for j in part], "".join(text[a:b] for a, b in own)
                    self._check_replies(turns, text[floor : own[-1][1]], learnt, is_last)
                    spans += own
                floor, start = end, end + common_start(text[end : end + len(header)], header)
        if not spans:
            raise Unusable("the chat template's {% generation %} markers leave nothing to train on")
        return text[: spans[-1][1]], spans

    def _gaps(self, text: str) -> Iterator[tuple[list[int], int, int, str]]:
        """Each run of assistant turns, the characters between its neighbours' texts, and what a prompt has there."""
        messages = self._messages
        runs = [list(run) for _, run in groupby(range(len(messages)), lambda i: messages[i]["role"] == "assistant")]
        # Templates move and rewrite the first system message, so it is a landmark only where there is no other.
        runs[0] = list(dropwhile(lambda i: messages[i]["role"] in ("system", "developer"), runs[0])) or runs[0]
        marked, edges = list(messages), {}
        for i in (i for run in runs for i in run if messages[i]["role"] != "assistant"):
            content = messages[i]["content"]
            head = _LEAD.match(content).end()  # type: ignore[union-attr]
            core = content[head:].rstrip()
            core = next((core.removesuffix(trail).rstrip() for trail in _TRAILS if core.endswith(trail)), core)
            edges[i] = content[head + len(core) :].strip()
            marked[i] = {
                **messages[i],
                "content": f"{content[:head]}zQ{i}bQz{core}zQ{i}eQz{content[head + len(core) :]}",
            }
        traced, places, removed = self._chat.render(marked, self._arguments), {}, 0
        for mark in _MARKS.finditer(traced):
            places[int(mark[1]), mark[2]] = mark.start() - removed
            removed += len(mark[0])
        if _MARKS.sub("", traced) != text:
            raise Unusable("the chat template rewrites a user or tool turn, so the assistant's cannot be told from it")

        openings: dict[tuple[str, str] | None, str] = {None: ""}
        for number, run in enumerate(runs):
            if messages[run[0]]["role"] != "assistant":
                continue
            before, after = runs[number - 1] if number else [], runs[number + 1] if number + 1 < len(runs) else []
            if lost := [i for i in (*before, *after) if (i, "b") not in places or (i, "e") not in places]:
                raise Unusable(f"the chat template leaves out a `{messages[lost[0]]['role']}` turn")
            start = max((places[i, "e"] for i in before), default=0)
            limit = min((places[i, "b"] for i in after), default=len(text))
            if limit < start:
                raise Unusable("the chat template moves a turn from the middle of the conversation")
            kind = (messages[before[-1]]["role"], edges[before[-1]]) if before else None
            if kind not in openings:
                openings[kind] = _MARKS.split(self._chat.render(marked[: run[0]], self._arguments, is_open=True))[-1]
            yield run, start, limit, openings[kind]

    def _parts_of(self, run: list[int], gap: str, trained: Sequence[bool]) -> list[list[int]]:
        """Each of the assistant's turns in a row by itself, unless the template joins them into one."""
        ends, last = self._chat.ends, len(self._messages) - 1
        closers = {getattr(ends.of(self._messages[i]), "last" if i == last else "middle") for i in run}
        if len(run) == 1 or sum(map(gap.count, closers - {""})) >= len(run):
            return [[i] for i in run]
        if not all(trained[i] for i in run):
            raise Unusable("the chat template joins a turn that is to be trained on to one that is not")
        return [run]

    def _header_length(self, gap: str, opening: str) -> int:
        """What the model is given, and does not write: the end of the turn before, and the start of its own."""
        if (shared := common_start(gap, opening)) == len(opening):
            return shared
        header = self._chat.ends.header
        return max(shared, len(header) if gap.startswith(header) else 0)

    def _end_of_turn(self, text: str, i: int, start: int, limit: int | None, run: list[int]) -> tuple[str, int]:
        """The text, with a token to end the last turn if the template writes none, and where turn `i` ends in it."""
        ending, is_last = self._chat.ends.of(self._messages[i]), i == len(self._messages) - 1
        closer = ending.last if is_last else ending.middle
        if closer and (at := (text.rfind if i == run[-1] else text.find)(closer, start, limit)) >= 0:
            return text, at + len(closer)
        written = ending.tail[
            : common_start(ending.tail, ending.between)
        ].rstrip()  # such as </assistant>, as plain text
        if is_last:
            if not (closer := closer or self._chat.tokenizer.eos_token):
                raise Unusable("the model's tokenizer has no EOS token to end responses with")
            text = (text if ending.last else text.removesuffix(ending.tail) + written).removesuffix(closer) + closer
            return text, len(text)
        if i == run[-1] and ending.between and text.endswith(ending.between, start, limit):
            return text, (limit or len(text)) - len(ending.between) + len(written)
        raise Unusable("the chat template does not mark where an assistant's turn ends")

    def _check_replies(self, turns: Messages, written: str, learnt: str, is_last: bool) -> None:
        """`written` is all that the template made of the turns, and `learnt` the part of it that is trained."""
        letters = _letters(written)
        calls = [_words_of(call) for turn in turns for call in turn.get("tool_calls") or ()]
        needed = Counter(word for name, *keys in calls for word in keys or [name])
        if any(letters.count(word) < count for word, count in needed.items()):
            raise Unusable("the chat template leaves out a tool call, or some of its arguments")
        if any(name not in letters for name, *_ in calls):
            self._announce("the chat template writes a tool call's arguments, but not the tool's name")
        for turn in turns:
            thought, reply = map(_letters, _parts(turn))
            if reply not in letters and reply not in _letters(written.replace("\\n", "\n")):
                if not calls:
                    raise Unusable("the chat template leaves out the text of the assistant's turn")
                self._announce("the chat template drops or moves the text beside a tool call, so it is not trained on")
            if thought and thought not in _letters(learnt):
                which = "the reply" if is_last else "earlier turns"
                how = "does not mark" if thought in letters else "drops"
                self._announce(f"the chat template {how} the reasoning of {which}, so that is not trained on")

    def _check_context(self, text: str, context: Messages) -> None:
        for role in self._roles_left_out():
            self._announce(f"the chat template leaves out a `{role}` turn, so the model does not see it")
        replies = [message for message in context if message["role"] == "assistant"]
        letters, at = _letters(text) if replies else "", 0
        for message in replies:
            calls = [("tool calls", _words_of(call)[:2][-1]) for call in message.get("tool_calls") or ()]
            for what, part in [("reasoning", _letters(_parts(message)[0])), *calls]:
                if (found := letters.find(part, at)) < 0:
                    return self._announce(f"the chat template drops the {what} of earlier turns from the prompt")
                at = found + len(part)

    def _roles_left_out(self) -> list[str]:
        """Raises Unusable if the last thing that the user said is among the turns."""
        messages = self._messages
        asked = {i for i, m in enumerate(messages) if m["role"] != "assistant" and m["content"].strip()}
        marked = [{**m, "content": f"zQ{i}bQz{m['content']}"} if i in asked else m for i, m in enumerate(messages)]
        try:
            text = self._chat.render(marked, self._arguments, is_open=messages[-1]["role"] != "assistant")
        except Unusable:
            text = "".join(f"zQ{i}bQz" for i in asked if messages[i]["role"] != "developer")
        lost = asked - {int(mark[1]) for mark in _MARKS.finditer(text)}
        if max((i for i in asked if messages[i]["role"] == "user"), default=None) in lost:
            raise Unusable("the chat template leaves out the user's turn")
        return list(dict.fromkeys(messages[i]["role"] for i in sorted(lost)))


def _marked_part(marked: Spans, floor: int, end: int, ceiling: int, text: str) -> Spans:
    """The template's own spans in a turn. The token that ends the turn joins them, if it is all that they omit."""
    index = bisect_right(marked, floor, key=lambda span: span[1])
    own: Spans = []
    while index < len(marked) and marked[index][0] < end:
        own.append((max(marked[index][0], floor), min(marked[index][1], ceiling)))
        index += 1
    if own and own[-1][1] < end and re.fullmatch(r"\s*\S*", text[own[-1][1] : end]):
        own[-1] = own[-1][0], end
    return own


def common_start(text: str, other: str) -> int:
    """The length of the common start, in whole words and tags: <think> and <tool_call> share nothing."""
    if text.startswith(other):
        return len(other)
    pairs = zip(_UNIT.finditer(text), _UNIT.finditer(other), strict=False)
    return next((a.start() for a, b in pairs if a[0] != b[0]), len(text))


def _parts(message: dict[str, Any]) -> tuple[str, str]:
    """A turn's reasoning and its reply."""
    thought, _, reply = message["content"].rpartition("</think>")
    given = (message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str) and message[key])
    return next(given, thought.rpartition("<think>")[2]), reply


def _words_of(call: Mapping[str, Any]) -> list[str]:
    """The letters of the function's name, and of its arguments' names."""
    arguments = call_arguments(call["function"])
    keys = [key for key in map(str, arguments) if key.isascii()] if isinstance(arguments, Mapping) else []
    return [_letters(str(word)) for word in (call["function"].get("name") or "", *keys)]


def _letters(text: str) -> str:
    """Templates trim and re-wrap text, and may write its thinking tags in their own way."""
    return re.sub(r"</?think>|\W+", "", text)
