"""Recognises the evaluation sets' prompts among the training rows."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from rayrl.records import Prompt

from .rendering import Record
from .shapes import Content, Example
from .source_state import row_text


class EvalPrompts:
    """Remembers the evaluation sets' prompts, to find them among the training rows.

    Two rows ask the same if the model reads the same, but for letter case and white space. They also do under
    different system messages, if the answer is the same and the evaluation does not tell its rows apart by that one.

    The tasks of an environment or agent, which reads the other columns too, are the same only as `whole_rows`.
    """

    def __init__(self, prompt_template: str | None, whole_rows: bool) -> None:
        self._template, self._whole_rows = prompt_template or "", whole_rows
        self._set_by_key: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self._set_by_key)

    def add(self, name: str, rows: Sequence[tuple[Example, Record]]) -> None:
        keys = [self._keys(*row) for row in rows]
        inputs_by_question = defaultdict(set)
        for whole_input, question, _ in keys:
            inputs_by_question[question].add(whole_input)
        for whole_input, question, answered in keys:
            self._set_by_key.setdefault(whole_input, name)
            if len(inputs_by_question[question]) == 1:
                self._set_by_key.setdefault(answered, name)

    def set_of(self, example: Example, record: Record) -> str | None:
        """Returns the name of an evaluation set that asks the same as this row."""
        whole_input, _, answered = self._keys(example, record)
        return self._set_by_key.get(whole_input) or self._set_by_key.get(answered)

    def _keys(self, example: Example, record: Record) -> tuple[int, int, int]:
        """Returns hashes of all that the model reads; of that without the system message;
        and of the latter with the answer."""
        if self._whole_rows:
            return (hash(row_text(example)),) * 3
        prompt = record if isinstance(record, Prompt) else record.prompt
        later_images = () if isinstance(record, Prompt) else record.completions[0].images
        reply = next(iter(example.responses), "")
        later_turns = _plain(reply, leaving_out="assistant") if isinstance(reply, list) else ""
        rest: Hashable = later_turns, prompt.images, later_images
        if not example.prompt:  # running text
            return (hash((_plain(reply), rest)),) * 3
        shown = [str(value) for name, value in example.columns.items() if f"{{{name}}}" in self._template]
        question = hash((_plain(example.prompt, leaving_out="system"), _plain(" ".join(shown)), rest))
        answer = _plain(reply) or _plain(str(example.answer))
        return hash((_plain(prompt.text), rest)), question, hash((question, answer))


def _plain(content: Content, leaving_out: str = "") -> str:
    """Returns the text in lower case, with a single space between words and none elsewhere."""
    if not isinstance(content, str):
        turns = (turn for turn in content if turn["role"] != leaving_out)
        content = " ".join(
            turn["content"] + (json.dumps(turn["tool_calls"], default=str) if turn.get("tool_calls") else "")
            for turn in turns
        )
    return re.sub(r" (?!\w)|(?<!\w) ", "", " ".join(content.casefold().split()))
