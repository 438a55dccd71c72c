"""Finds the prompt, answer and responses in a row, whichever framework it was written for."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rayrl.config.data import DataConfig
from rayrl.errors import UserError
from rayrl.images import images_in
from rayrl.notices import WarnOnce, logger
from rayrl.records import Messages

from . import marks, pictures
from .messages import looks_like_messages, parsed, plain_name, read_messages, read_tools, without_nulls

Kind = Literal["prompt", "task", "sft", "preference"]  # a task is for an environment or agent, and needs no prompt
Content = str | Messages

# For each role, the first of these columns that a row fills is taken.
_CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("reward_model.ground_truth", "answer", "ref_answer", "final_answer", "ground_truth", "expected_answer")
_RESPONSES = ("response", "completion", "output")
_COLUMNS = {
    "prompt": ("prompt", "context_messages", "question", "problem", "instruction", "query", *_CONVERSATIONS, "input"),
    "input": ("input", "context"),  # follows an instruction
    "answer": (*_ANSWERS, "label", "target", "solution", *_RESPONSES),
    "response": (*_RESPONSES, *_CONVERSATIONS, "chosen", "solution", *_ANSWERS, "target"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "image": pictures.COLUMNS,
}
_KNOWN = frozenset(name for role, names in _COLUMNS.items() if role != "image" for name in names)
_OFTEN_LEFT_OUT = ("input", "system", "image")
_SPEAKER = re.compile(r"\n(?:### )?(?:Assistant|Response):")  # in a transcript


class ArrowRow(dict[str, Any]):
    """A row from Parquet or `datasets`, in which a null may stand for a key that only other rows have."""


@dataclass(frozen=True, slots=True)
class Example:
    """A row as rayrl understands it, before any tokenizer."""

    number: int
    where: str
    columns: Mapping[str, Any]
    prompt: Content
    answer: Any = None
    responses: tuple[Content, ...] = ()  # SFT's one, or chosen and rejected
    system: str | None = None
    is_raw: bool = False  # running text, which takes no template
    used: tuple[str, ...] = ()  # the columns that these came from
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # its `tools` and `chat_template_kwargs`
    problem: str | None = None  # why it is skipped

    @property
    def num_chars(self) -> int:
        return sum(len(str(part)) for part in (self.prompt, *self.responses))

    @property
    def pictures(self) -> tuple[Any, ...]:
        return images_in([turn for part in (self.prompt, *self.responses) if isinstance(part, list) for turn in part])


def count_known_columns(names: Iterable[str], config: DataConfig) -> int:
    chosen = (config.prompt_column, config.answer_column, config.response_column, config.chosen_column)
    return len(set(map(plain_name, names)) & (_KNOWN | {plain_name(name.split(".")[0]) for name in chosen if name}))


def num_shared(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the common start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class ShapeReader:
    """Reads the rows of one source, and says which columns it takes whenever that is news."""

    def __init__(self, config: DataConfig, kind: Kind | None, sees_images: bool) -> None:
        self.config, self.kind, self.sees_images = config, kind, sees_images
        self._announced: set[tuple[tuple[str, str], ...]] = set()
        self.warn_once = WarnOnce()  # a source may be read many times
        self._has_instructions = False

    def read(self, columns: Any, number: int, where: str) -> Example:
        if not isinstance(columns, Mapping):
            raise UserError(f'{where}: a row must have named columns, as in {{"prompt": ...}}, not {columns!r:.60}.')
        # A copy, since a generator may go on to change the row that it yielded.
        row = _Row(dict(columns), where, self.config, isinstance(columns, ArrowRow), self.sees_images)
        kind = self.kind = self.kind or row.recognise_kind()
        readers = {"prompt": row.as_prompt, "task": row.as_task, "sft": row.as_sft, "preference": row.as_preference}
        fields = readers[kind]()
        is_instructed = plain_name(row.taken.get("prompt")) == "instruction" and row.fills("instruction")
        self._has_instructions = is_instructed or (self._has_instructions and number > 0)
        takes_input = plain_name(row.taken.get("prompt")) in ("instruction", "input") and row.has("instruction")
        if self._has_instructions and takes_input and not is_instructed:
            fields["prompt"] = ""  # where rows have instructions, an input alone is no question
        if self.sees_images and not (kind == "task" and not fields["prompt"]):
            has_column = bool(self.config.image_column) or any(map(row.has, pictures.COLUMNS))
            parts = fields["prompt"], fields.get("responses", ())
            if found := pictures.with_pictures(*parts, row.take("image"), has_column, where):
                fields |= found | {"is_raw": False}
        system = row.take("system")
        if isinstance(system, list) and all(isinstance(part, Mapping) and "text" in part for part in system):
            system = "".join(part["text"] for part in system)
        self._announce(row)
        return Example(
            number,
            where,
            row.columns,
            system=system and str(system),
            used=tuple(row.taken.values()),
            template_arguments=row.template_arguments(),
            problem=self._look_over(row, fields),
            **fields,
        )

    def _look_over(self, row: "_Row", fields: dict[str, Any]) -> str | None:
        """Announces what the row would lose, and returns why it is to be skipped, if it is."""
        parts = [fields["prompt"], *fields.get("responses", ())]
        turns = [turn for part in parts if isinstance(part, list) for turn in part]
        texts = [part for part in parts if isinstance(part, str)] + [turn["content"] for turn in turns]
        used = set(row.taken.values())
        if isinstance(asked := row.columns.get(row.taken.get("prompt", "")), str) and not looks_like_messages(asked):
            used.remove(row.taken["prompt"])  # a conversation in another column may have taken its place
        others = {
            column: value
            for column, value in row.columns.items()
            if marks.is_watched(plain_name(column))
            and not (column in used or _is_blank(value) or f"{{{column}}}" in (self.config.prompt_template or ""))
        }
        is_whole_input = fields["prompt"] and self.kind != "task"
        for news in marks.unseen(others, texts, turns, trains=self.kind != "prompt") if is_whole_input else ():
            self.warn_once(news, f"{row.where}: {news}.")
        by_name = {plain_name(column): value for column, value in others.items()} if self.kind == "sft" else {}
        answers = answer if isinstance(answer := fields.get("answer"), list) else [answer]
        return marks.marked_bad(by_name) or marks.garbled([*texts, *(one for one in answers if isinstance(one, str))])

    def _announce(self, row: "_Row") -> None:
        layout = tuple(pair for pair in row.taken.items() if pair[0] not in _OFTEN_LEFT_OUT)
        if layout not in self._announced:
            taken = ", ".join(f"{role} from {row.taken[role]!r}" for role in _COLUMNS if role in row.taken)
            if self.kind == "prompt" and "answer" not in row.taken:
                taken += ", no answer"
            taken = taken or "its columns go to the environment or agent"
            if self._announced:
                logger.warning("%s differs from the rows before: %s.", row.where, taken)
            else:
                logger.info("%s: %s.", row.where.rsplit(", ", 1)[0], taken)
            self._announced.add(layout)


class _Row:
    def __init__(
        self, columns: dict[str, Any], where: str, config: DataConfig, from_arrow: bool, sees_images: bool
    ) -> None:
        self.columns, self.where, self.config, self._from_arrow = columns, where, config, from_arrow
        self._sees_images = sees_images
        self.taken: dict[str, str] = {}  # role: column
        self._keys = {plain_name(key): key for key in columns}

    def has(self, name: str) -> bool:
        return name in self._keys

    def fills(self, name: str) -> bool:
        return self._value(name) is not None and not _is_blank(self._value(name))

    def template_arguments(self) -> dict[str, Any]:
        tools, extra = (self._value(name) if self.has(name) else None for name in ("tools", "chat_template_kwargs"))
        extra = parsed(extra, f"{self.where}: the chat_template_kwargs")
        arguments = dict(extra) if isinstance(extra, Mapping) else {}
        if tools := read_tools(tools, self.where):
            arguments["tools"] = tools
        return without_nulls(arguments) if self._from_arrow else arguments

    def recognise_kind(self) -> Kind:
        if self._find("chosen") and self._find("rejected"):
            return "preference"
        if self.config.response_column or plain_name(self._find("answer")) in _RESPONSES:
            return "sft"
        is_whole = plain_name(self._find("prompt") or self._find("text")) in (*_CONVERSATIONS, "text")
        return "sft" if is_whole and not self._find("answer") else "prompt"

    def as_prompt(self) -> dict[str, Any]:
        if not self._find("prompt") and self._find("chosen") and self._find("rejected"):
            return {**self.as_preference(), "responses": ()}
        prompt, answer = self._prompt(), self.take("answer")
        column = plain_name(self.taken.get("answer"))
        is_conversation = plain_name(self.taken["prompt"]) in _CONVERSATIONS
        if is_conversation and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if answer is None:
                answer, column, self.taken["answer"] = prompt[-1:], "response", self.taken["prompt"]
            prompt = prompt[:-1]
        if answer is None:
            self.taken.pop("answer", None)  # so that a blank one is announced
        if self.config.answer_column:
            return {"prompt": prompt, "answer": answer}
        if column in _RESPONSES and isinstance(answer, list) and answer and isinstance(answer[0], Mapping):
            answer = read_messages(answer, self.where)[-1]["content"] if {"role", "from"} & set(answer[0]) else answer
        if isinstance(answer, str):
            answer = _final_answer(answer, is_working=column in ("solution", *_RESPONSES))
        return {"prompt": prompt, "answer": answer}

    def as_task(self) -> dict[str, Any]:
        if self._find("prompt"):
            return self.as_prompt()
        return {"prompt": "", "answer": self.take("answer"), "is_raw": True}

    def as_sft(self) -> dict[str, Any]:
        if not self._find("prompt") and not self._find("response") and self._is_only("text"):
            return {"prompt": "", "responses": (self._content("text"),), "is_raw": True}
        response = self._content("response")
        is_whole = isinstance(response, list) and (
            response[0]["role"] != "assistant" or self.taken["response"] == self._find("prompt")
        )
        prompt = "" if is_whole and not self._find("prompt") else self._prompt()
        if isinstance(response, str) or not is_whole:
            return {"prompt": prompt, "responses": (response,)}
        size = next((i for i, turn in enumerate(response) if i and turn["role"] == "assistant"), len(response))
        asks_last = response[-1]["role"] == "user" and plain_name(self._find("answer")) != "label"
        if (size == len(response) or asks_last) and self._find("answer"):  # the conversation is only the prompt
            return {"prompt": response, "responses": (self._content("answer"),)}
        return {"prompt": _joined(prompt, response[:size], response), "responses": (response[size:],)}

    def as_preference(self) -> dict[str, Any]:
        chosen, rejected = self._content("chosen"), self._content("rejected")
        prompt = self._prompt() if self._find("prompt") else ""
        if isinstance(chosen, str) and isinstance(rejected, str) and not self._find("prompt"):
            # The prompt ends at the assistant's name, or else before the last space, which is part of the next token.
            shared = chosen[: num_shared(chosen, rejected)]
            speakers = [speaker.end() for speaker in _SPEAKER.finditer(shared)]
            shared = shared[: speakers[-1]] if speakers else re.sub(r"\s[a-zA-Z0-9]*\Z", "", shared)
            return {"prompt": shared, "responses": (chosen[len(shared) :], rejected[len(shared) :]), "is_raw": True}
        if not (chosen and rejected) or all(
            isinstance(turns, str) or turns[0]["role"] == "assistant" for turns in (chosen, rejected)
        ):
            return {"prompt": prompt, "responses": (chosen, rejected)}
        if isinstance(chosen, list) and isinstance(rejected, list):  # whole conversations
            for size in range(num_shared(chosen[:-1], rejected[:-1]), 0, -1):
                if chosen[size]["role"] == rejected[size]["role"] == "assistant" != chosen[size - 1]["role"]:
                    prompt = _joined(prompt, chosen[:size], chosen)
                    return {"prompt": prompt, "responses": (chosen[size:], rejected[size:])}
        raise UserError(f"{self.where}: chosen and rejected must be assistant turns that follow the same prompt.")

    def _prompt(self) -> Content:
        if not self._find("prompt") and self._is_only("text"):
            self.taken["prompt"] = self._keys["text"]
            return self._as_content(self._value("text"), "prompt")
        prompt = self._content("prompt")
        if isinstance(prompt, str) and plain_name(self.taken["prompt"]) == "instruction" and self._find("input"):
            extra = self.take("input")
            return prompt if extra is None else f"{prompt}\n\n{extra}"
        return prompt

    def _is_only(self, role: str) -> bool:
        """The row has a value for it or, with no prompt column at all, a null."""
        return bool(self._find(role)) or (self.has(role) and not any(map(self.has, _COLUMNS["prompt"])))

    def _content(self, role: str) -> Content:
        """Empty where the column is null."""
        column = self._find(role) or next((self._keys[name] for name in _COLUMNS[role] if self.has(name)), None)
        if column is None:
            raise UserError(
                f"{self.where}: the row has no value for the {role}; its columns are {list(self.columns)!r:.300}. "
                f"Fill one named {_COLUMNS[role][0]!r}, or set data.{role}_column."
            )
        self.taken[role] = column
        return self._as_content(self._value(column), role)

    def _as_content(self, value: Any, role: str) -> Content:
        if isinstance(value, str) and looks_like_messages(value):  # in a CSV cell
            value = parsed(value, f"{self.where}: the messages in {self.taken[role]!r}")
        if isinstance(value, str | int | float | np.number):
            return "" if _is_blank(value) else str(value)
        if isinstance(value, Mapping | list | tuple | np.ndarray):
            items = [value] if isinstance(value, Mapping) else value
            return read_messages(items, self.where, self._from_arrow, self._sees_images) or ""
        if value is None:
            return ""
        raise UserError(f"{self.where}: {self.taken[role]!r} must be text or messages, not {type(value).__name__}.")

    def take(self, role: str) -> Any:
        """The value for a role; None if it is absent or blank."""
        if (column := self._find(role)) is None:
            return None
        self.taken[role], value = column, self._value(column)
        return None if _is_blank(value) else value

    def _find(self, role: str) -> str | None:
        """The column for a role, as the row spells it."""
        if chosen := getattr(self.config, f"{role}_column", None):
            if chosen not in self.columns and plain_name(chosen.split(".")[0]) not in self._keys:
                raise UserError(
                    f"{self.where}: data.{role}_column is {chosen!r}, but the columns are {list(self.columns)!r:.300}."
                )
            return chosen if chosen in self.columns else self._keys.get(plain_name(chosen), chosen)
        for name in _COLUMNS[role]:
            if name.partition(".")[0] in self._keys:
                column = name if name in self.columns else self._keys.get(name, name)
                is_free = column != self.config.prompt_column or name in _CONVERSATIONS
                if is_free and self._value(column) is not None:
                    return column
        return None

    def _value(self, column: str) -> Any:
        if column in self.columns:
            return self.columns[column]
        first, *path = column.split(".")
        value = self.columns[self._keys[plain_name(first)]]
        for key in path:
            if isinstance(value, Mapping) and key not in value and column not in _KNOWN:
                raise UserError(f"{self.where}: {column!r} does not exist; the fields are {list(value)!r:.300}.")
            value = value.get(key) if isinstance(value, Mapping) else None
        return value


def _is_blank(value: Any) -> bool:
    """pandas writes NaN for a missing value."""
    return not value.strip() if isinstance(value, str) else isinstance(value, float) and value != value


def _joined(prompt: Content, opening: Messages, conversation: Messages) -> Messages:
    """A prompt column and the `opening` turns of a response, which mostly repeat it, with no turn twice."""
    if isinstance(prompt, str):
        has_user = any(turn["role"] == "user" for turn in opening)
        return opening if has_user else [*opening, {"role": "user", "content": prompt}]
    said = Counter((turn["role"], turn["content"]) for turn in conversation)
    own = []
    for turn in reversed(prompt):
        said[turn["role"], turn["content"]] -= 1
        own += [turn] * (said[turn["role"], turn["content"]] < 0)
    return own[::-1] + opening


def _final_answer(text: str, is_working: bool) -> str:
    """What follows a last line's `####` or `A:`, or a worked solution's last box; else the text itself."""
    earlier, _, line = text.rstrip().rpartition("\n")
    match = (
        re.fullmatch(r"\s*####[ \t]*([^#\s].*)", line)
        or (earlier and re.fullmatch(r"A:[ \t]*([^#\s].*)", line))
        or re.search(r"\s####[ \t]*([-+$]*\.?\d[^#\s]*|[A-Z]|\\[^#]+)\Z", line)  # within a line: a value,
        or re.search(r"[.!?] +####[ \t]*([^#\s][^#]*)\Z", line)  # or whatever follows a whole sentence
    )
    if match:
        return match[1].replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+", match[1]) else match[1]
    if is_working and (boxes := list(re.finditer(r"\\(?:boxed|fbox)\s*(?:\{|([^\s$]+))", text))):
        if boxes[-1][1]:
            return boxes[-1][1]
        depth, rest = 1, text[boxes[-1].end() :]
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return rest[: brace.start()]
    return text
