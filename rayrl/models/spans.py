"""Finds the characters of a conversation that the assistant wrote, and what the template has left out of it.

A shorter conversation need not be a prefix of a longer one (Qwen3 drops earlier reasoning), so the whole is rendered
once more, with marks around what others said. The assistant's turns lie between those marks.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, groupby
from typing import Any, NamedTuple

from rayrl.errors import Unusable
from rayrl.images import PLACE
from rayrl.records import Messages

from .chat import Chat, Spans, call_arguments
from .markup import REASONING_KEYS
from .turn_ends import common_start

_REASONING = "the reasoning of a reply"
_OTHER_TEMPLATE = "give data.chat_template a template that writes it"
_MARKS = re.compile(r"zQ(\d+)([be])Qz")
# Templates look at how a text begins and ends, so the marks go inside these.
_LEAD = re.compile(rf"[\s{PLACE}]*(?:<tool_response>\s*)?")
_TRAILS = ("</tool_response>", "/nothink", "/no_think", "/think")


class _Written(NamedTuple):
    text: str
    spans: dict[int, Spans]  # by trained turn
    omissions: dict[int, str]  # by trained turn, what the template has left out of it


class TemplatedConversation:
    """Applies the chat template to a conversation, and finds its trained spans.
    Each tool call must have a `function`. Raises Unusable where something would be lost on the way to the model."""

    def __init__(self, chat: Chat, messages: Messages, arguments: Mapping[str, Any]) -> None:
        self._chat, self._messages, self._arguments = chat, messages, arguments
        self._shown: dict[int, int] = {}  # undoes the hiding of reasoning tags from the template
        if any(m["role"] == "developer" for m in messages) and "developer" in self._roles_left_out():
            self._messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]

    def as_prompt(self) -> str:
        text = self._render(self._messages, is_open=True)
        self._check_tools()
        if len(self._messages) > 1 or self._messages[0]["content"].strip() not in text:
            self._check_context(text, self._messages)
        return text

    def sequences(self, trained: Sequence[bool]) -> list[tuple[str, Spans]]:
        """Returns texts that end with a trained turn, shortest first, each with the spans that are trained in it.

        Mostly there is one. A turn is trained where it is the last if the template abridges it, or what leads to it,
        once others follow, as Qwen3 drops reasoning. So each turn follows what the model would have read before it.
        """
        found, count = [], len(self._messages)
        while count:
            part, last = TemplatedConversation(self._chat, self._messages[:count], self._arguments), count - 1
            text, spans, omissions = part._whole(trained)
            lost = max(omissions, default=-1)
            later = (i for i in reversed(spans) if i > lost)
            count = next((i for i in later if part._reads_more(i, text[: spans[i][0][0]])), lost) + 1
            if count > last:
                found.append(part._after_own_prompt(text, spans[last]))
                count = max((i for i in spans if i < last), default=-1) + 1
            elif own := [span for i, each in spans.items() if i >= count for span in each]:
                found.append((text[: own[-1][1]], own))
        if not found:
            raise Unusable("the chat template's {% generation %} markers leave nothing to train on")
        return found[::-1]

    def check_turns(self) -> None:
        """Raises Unusable if the template leaves out something that anyone but the assistant said."""
        if roles := self._roles_left_out():
            what = "the user's turn" if roles[0] == "user" else f"a `{roles[0]}` turn"
            raise Unusable(f"the chat template leaves out {what}, so the model would not see it ({_OTHER_TEMPLATE})")

    def _reads_more(self, i: int, context: str) -> bool:
        """Tells whether the prompt for turn `i` has reasoning that `context`, the text before it, has lost."""
        if not i or self._messages[i - 1]["role"] == "assistant":
            return False
        markup, end = self._chat.markup, self._chat.markup.tags.end
        earlier = (markup.parts_of(m)[0].strip() for m in self._messages[:i] if m["role"] == "assistant")
        reasonings = tuple(filter(None, earlier))

        def count(text: str) -> int:
            return sum(piece.rstrip().endswith(reasonings) for piece in text.split(end)[:-1])

        held = count(context)
        return held < len(reasonings) and held < count(self._render(self._messages[:i], is_open=True))

    def _after_own_prompt(self, text: str, spans: Spans) -> tuple[str, Spans]:
        """Returns the text and spans of the last turn, with the turns before it rendered as a prompt."""
        *_, (run, start, _, opening) = self._gaps(self._render(self._messages))
        context = self._render(self._messages[: run[0]], is_open=True).removesuffix(opening)
        shift = len(context) - start
        return context + text[start : spans[-1][1]], [(a + shift, b + shift) for a, b in spans]

    def _whole(self, trained: Sequence[bool]) -> _Written:
        """Renders the conversation so that nothing is lost from its last turn, or raises Unusable."""
        last, markup = len(self._messages) - 1, self._chat.markup
        written = self._written(trained)
        if written.omissions.get(last) == _REASONING and not markup.has_channels:
            # Some templates cut it from every reply, though the model writes it. They do not get to see its tags.
            stand_ins = {ord(tag[0]): 0xF8F0 + i for i, tag in enumerate(markup.tags)}
            turn = self._messages[last]
            content = markup.inline(*markup.parts_of(turn))
            for tag in markup.tags:
                content = content.replace(tag, tag[0].translate(stand_ins) + tag[1:])
            self._shown = {hidden: shown for shown, hidden in stand_ins.items()}
            rest = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
            self._messages = [*self._messages[:last], rest | {"content": content}]
            written = self._written(trained)
        if last in written.omissions:
            hint = "turn thinking on in data.chat_template_kwargs, or " * (written.omissions[last] == _REASONING)
            raise Unusable(
                f"the chat template leaves out {written.omissions[last]}, so that would not be trained on "
                f"({hint}{_OTHER_TEMPLATE})"
            )
        return written

    def _written(self, trained: Sequence[bool]) -> _Written:
        chat, messages = self._chat, self._messages
        text = self._render(messages)
        self._check_tools()
        self._check_context(text, [message for message, flag in zip(messages, trained, strict=False) if not flag])
        marked, header = chat.generation_spans(messages, self._arguments), chat.ends.own_header
        spans: dict[int, Spans] = {}
        omissions: dict[int, str] = {}
        for run, start, limit, opening in self._gaps(text):
            if not any(trained[i] for i in run):
                continue
            floor, start = start, start + self._header_length(text[start:limit], opening)
            beside = next((m["content"].strip() for m in reversed(messages[: run[0]]) if m.get("tool_calls")), "")
            if beside and beside in text[floor:start]:  # Gemma writes the text of a calling turn after the results
                floor = start
            for part in self._parts_of(run, text[start:limit], trained):
                i, is_last = part[-1], part[-1] == len(messages) - 1
                text, end = self._end_of_turn(text, i, start, None if run[-1] == len(messages) - 1 else limit, run)
                ceiling = (len(text) if is_last else limit) if i == run[-1] else end
                own = [(start, end)] if marked is None else _marked_part(marked, floor, end, ceiling, text)
                if trained[i] and own:
                    spans[i], learnt = own, "".join(text[a:b] for a, b in own)
                    if omission := self._dropped([messages[j] for j in part], text[floor : own[-1][1]], learnt):
                        omissions[i] = omission
                floor, start = end, end + common_start(text[end : end + len(header)], header)
        return _Written(text, spans, omissions)

    def _render(self, messages: Messages, is_open: bool = False) -> str:
        text = self._chat.render(messages, self._arguments, is_open)
        return text.translate(self._shown) if self._shown else text

    def _gaps(self, text: str) -> Iterator[tuple[list[int], int, int, str]]:
        """Yields each run of assistant turns, the span between its neighbours' texts, and what a prompt has there."""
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
        traced, places, removed = self._render(marked), {}, 0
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
                raise Unusable(f"the chat template leaves out a `{messages[lost[0]]['role']}` turn ({_OTHER_TEMPLATE})")
            start = max((places[i, "e"] for i in before), default=0)
            limit = min((places[i, "b"] for i in after), default=len(text))
            if limit < start:
                raise Unusable("the chat template moves a turn from the middle of the conversation")
            kind = (messages[before[-1]]["role"], edges[before[-1]]) if before else None
            if kind not in openings:
                openings[kind] = _MARKS.split(self._render(marked[: run[0]], is_open=True))[-1]
            yield run, start, limit, openings[kind]

    def _parts_of(self, run: list[int], gap: str, trained: Sequence[bool]) -> list[list[int]]:
        """Splits a run of assistant turns into single turns, unless the template joins them into one."""
        ends, last = self._chat.ends, len(self._messages) - 1
        closers = {getattr(ends.of(self._messages[i]), "last" if i == last else "middle") for i in run}
        if len(run) == 1 or sum(map(gap.count, closers - {""})) >= len(run):
            return [[i] for i in run]
        if not all(trained[i] for i in run):
            raise Unusable("the chat template joins a turn that is to be trained on to one that is not")
        return [run]

    def _header_length(self, gap: str, opening: str) -> int:
        """Measures what the model is given and does not write: the end of the turn before, and the start of its own."""
        if (shared := common_start(gap, opening)) == len(opening):
            return shared
        header = self._chat.ends.header
        return max(shared, len(header) if gap.startswith(header) else 0)

    def _end_of_turn(self, text: str, i: int, start: int, limit: int | None, run: list[int]) -> tuple[str, int]:
        """Returns the text, with a token to end the last turn if the template writes none,
        and where turn `i` ends in it."""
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

    def _dropped(self, turns: Messages, written: str, learnt: str) -> str | None:
        """Names what the template has dropped from some turns, if anything.
        `written` is all that the template made of them, and `learnt` the part of it that is trained."""
        markup, letters = self._chat.markup, self._letters(written)
        calls = [self._words_of(call) for turn in turns for call in turn.get("tool_calls") or ()]
        needed = Counter(word for name, *keys in calls for word in keys or [name])
        if any(letters.count(word) < count for word, count in needed.items()):
            raise Unusable(f"the chat template leaves out a tool call, or some of its arguments ({_OTHER_TEMPLATE})")
        if any(name not in letters for name, *_ in calls) and self._has_choice_of_tools():
            raise Unusable(f"the chat template leaves out a tool call's name ({_OTHER_TEMPLATE})")
        for turn in turns:
            parts = markup.parts_of(turn | {"content": turn["content"].translate(self._shown)})
            reasoning, reply = map(self._letters, parts)
            if reasoning:
                _, found, after = self._letters(learnt).partition(reasoning)
                is_within_reply = reasoning in reply and reply not in after
                # With thinking off, a template closes the reasoning before the model can write any.
                head = written.partition(parts[0].strip()[:40])[0]
                if not found or is_within_reply or (turn is turns[0] and self._closes_reasoning(head)):
                    return _REASONING
            if reply not in letters and reply not in self._letters(written.replace("\\n", "\n")):
                return "the text beside a tool call" if calls else "the text of the assistant's turn"
        return None

    def _has_choice_of_tools(self) -> bool:
        called = {call["function"].get("name") for turn in self._messages for call in turn.get("tool_calls") or ()}
        return max(len(called), len(self._arguments.get("tools") or ())) > 1

    def _closes_reasoning(self, head: str) -> bool:
        start, end = self._chat.markup.tags
        return not self._chat.markup.has_channels and start in head and end in head[: head.rindex(start)]

    def _check_tools(self) -> None:
        """Raises Unusable if the template leaves out the tools, unless the row describes them in a message as well."""
        if not self._arguments.get("tools") or self._chat.ends.names_tools:
            return
        said = "".join(m["content"] for m in self._messages if m["role"] in ("system", "developer", "user"))
        described = (tool.get("function", tool) for tool in self._arguments["tools"])
        if not all(re.search(rf"[\"'`]{re.escape(str(tool.get('name')))}[\"'`]", said) for tool in described):
            raise Unusable(f"the chat template leaves out `tools`, so the model would not see them ({_OTHER_TEMPLATE})")

    def _check_context(self, text: str, context: Messages) -> None:
        """Raises Unusable if the template leaves out an untrained turn.
        What a template drops of earlier reasoning, or beside earlier calls, a served model does not read either."""
        self.check_turns()
        replies = [message for message in context if message["role"] == "assistant"]
        letters, at = self._letters(text.replace("\\n", "\n")) if replies else "", 0
        for message in replies:
            calls = [("a tool call", self._words_of(call)[:2][-1]) for call in message.get("tool_calls") or ()]
            reply = self._letters(self._chat.markup.content(message["content"]).replace("\\n", "\n"))
            for what, part in calls or [("an `assistant` turn", reply)]:
                if (found := letters.find(part, at)) < 0:
                    raise Unusable(
                        f"the chat template leaves out {what}, so the model would not see it ({_OTHER_TEMPLATE})"
                    )
                at = found + len(part)

    def _words_of(self, call: Mapping[str, Any]) -> list[str]:
        """Returns the letters of the function's name, and of its arguments' names."""
        arguments = call_arguments(call["function"])
        keys = [key for key in map(str, arguments) if key.isascii()] if isinstance(arguments, Mapping) else []
        return [self._letters(str(word)) for word in (call["function"].get("name") or "", *keys)]

    def _letters(self, text: str) -> str:
        """Keeps only a text's letters and digits, for comparing.
        Templates trim and re-wrap text, and may write its reasoning tags in their own way."""
        return re.sub(r"\W+", "", self._chat.markup.any_tag.sub("", text))

    def _roles_left_out(self) -> list[str]:
        messages = self._messages
        asked = {i for i, m in enumerate(messages) if m["role"] != "assistant" and m["content"].strip()}
        marked = [{**m, "content": f"zQ{i}bQz{m['content']}"} if i in asked else m for i, m in enumerate(messages)]
        try:
            text = self._render(marked, is_open=messages[-1]["role"] != "assistant")
        except Unusable:
            text = "".join(f"zQ{i}bQz" for i in asked if messages[i]["role"] != "developer")
        lost = asked - {int(mark[1]) for mark in _MARKS.finditer(text)}
        return list(dict.fromkeys(messages[i]["role"] for i in sorted(lost)))


def _marked_part(marked: Spans, floor: int, end: int, ceiling: int, text: str) -> Spans:
    """Returns the template's own `{% generation %}` spans in a turn.
    The token that ends the turn joins them, if it is all that they omit."""
    index = bisect_right(marked, floor, key=lambda span: span[1])
    own: Spans = []
    while index < len(marked) and marked[index][0] < end:
        own.append((max(marked[index][0], floor), min(marked[index][1], ceiling)))
        index += 1
    if own and own[-1][1] < end and re.fullmatch(r"\s*\S*", text[own[-1][1] : end]):
        own[-1] = own[-1][0], end
    return own
