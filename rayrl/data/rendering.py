"""Applies the templates to an example and tokenises it."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from rayrl.config.data import DataConfig
from rayrl.errors import UserError
from rayrl.records import Completion, Messages, Prompt, ScoredGroup

from .shapes import Content, Example, num_shared

logger = logging.getLogger("rayrl")

Record = Prompt | ScoredGroup
Spans = list[tuple[int, int]]  # the characters to train on

# For conversations, when the model has no chat template.
_PLAIN_CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
_MARKER = "\ue000\ue001"  # private-use characters, which no template changes


class Unusable(Exception):
    """The row is skipped. The message completes "Skipped because ..."."""


class Renderer:
    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._is_chat = config.chat_template != "plain" and bool(config.chat_template or tokenizer.chat_template)
        self._template = _read_template(config.chat_template) if self._is_chat else _PLAIN_CHAT
        self._adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._specials = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._announced: set[str] = set()
        self._turn_closers: list[str] | None = None

    def render(self, example: Example, id: int, epoch: int, source: str) -> Record:
        if not example.is_raw and not (example.prompt.strip() if isinstance(example.prompt, str) else example.prompt):
            raise Unusable("the prompt is empty")
        content = self._apply_options(example)
        if example.responses:
            text, token_ids, completions = self._with_responses(content, example)
        else:
            text = content if isinstance(content, str) else self._chat(content, example, is_open=True)
            token_ids = self._encode(text)
        if not token_ids:
            raise Unusable("the prompt is empty")
        if len(token_ids) > self._config.max_prompt_tokens:
            raise Unusable(f"the prompt is longer than data.max_prompt_tokens ({self._config.max_prompt_tokens})")
        source = str(example.columns.get("data_source") or source)
        prompt = Prompt(id, epoch, tuple(token_ids), text, example.prompt, example.answer, source, example.columns)
        if not example.responses:
            return prompt
        scores = (1.0, 0.0)[: len(completions)]
        return ScoredGroup(prompt, completions, scores, scores)

    def _apply_options(self, example: Example) -> Content:
        """Messages for the chat template, or the text itself where none applies."""
        prompt, system = example.prompt, example.system or self._config.system_prompt
        if example.is_raw:
            return prompt
        if isinstance(prompt, str):
            if self._is_chat and prompt.startswith(self._specials):
                self._announce(example, "prompts that start with a special token are taken as already templated")
                return prompt
            if not self._is_chat and all(isinstance(response, str) for response in example.responses):
                return (f"{system}\n\n" if system else "") + self._fill(prompt, example)
            prompt = [{"role": "user", "content": prompt}]
        if not self._is_chat:
            self._announce(example, "with no chat template, conversations are written as 'User: ... Assistant: ...'")
        last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
        messages = [
            {**m, "content": self._fill(m["content"], example)} if i == last else m for i, m in enumerate(prompt)
        ]
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _fill(self, prompt: str, example: Example) -> str:
        """Braces that name no column stay as they are, as in `\\boxed{}`."""
        template = self._config.prompt_template
        if template is None:
            return prompt
        values = {**example.columns, "prompt": prompt}
        if not any(f"{{{name}}}" in template for name in values):
            raise UserError(f"data.prompt_template has no {{prompt}}, nor any column of {example.where}.")
        return re.sub(r"\{([^{}]+)\}", lambda match: str(values.get(match[1], match[0])), template)

    def _chat(self, messages: Messages, example: Example, is_open: bool = False) -> str:
        """`is_open` ends the text where the assistant goes on."""
        import jinja2

        continues = is_open and messages[-1]["role"] == "assistant"
        tools = example.columns.get("tools")
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=is_open and not continues,
                continue_final_message=continues,
                **{"tools": tools if isinstance(tools, list) and tools else None, **self._config.chat_template_kwargs},
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{example.where}: the chat template failed: {error}") from None

    def _encode(self, text: str) -> list[int]:
        """With one BOS, whether the template writes it, the tokenizer adds it, or both."""
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise Unusable("the text holds half of a Unicode surrogate pair")
        token_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = [self._tokenizer.bos_token_id]
        return bos + token_ids if self._adds_bos and token_ids[:1] != bos else token_ids

    def _with_responses(self, prompt: Content, example: Example) -> tuple[str, list[int], tuple[Completion, ...]]:
        """Each row is tokenised whole, as the model would meet it. A token that spans the end of the prompt counts
        as response, and the prompt is the tokens that every response has before it."""
        if len(example.responses) == 2 and example.responses[0] == example.responses[1]:
            raise Unusable("chosen and rejected are the same")
        rows = []
        for response in example.responses:
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            if not any(m["role"] == "assistant" and (m["content"].strip() or "tool_calls" in m) for m in turns):
                raise Unusable("the response is empty")
            if isinstance(prompt, str):
                text = self._with_eos(prompt + "".join(turn["content"] for turn in turns))
                spans = [(len(prompt), len(text))]
            else:
                text, spans = self._conversation(prompt, turns, example)
            token_ids = self._encode(text)
            mask = np.zeros(len(token_ids), bool)
            for start, end in spans:
                stop = len(token_ids) if end == len(text) else len(self._encode(text[:end]))
                mask[num_shared(self._encode(text[:start]), token_ids) : stop] = True
            mask[0] = False  # nothing predicts the first token
            rows.append((text, spans[0][0], token_ids, mask))

        size = min(num_shared(rows[0][2], rows[-1][2]), *(int(mask.argmax()) for *_, mask in rows))
        limit = self._config.max_tokens
        if not all(mask[:limit].any() for *_, mask in rows):
            raise Unusable(f"no response token fits in data.max_tokens ({limit})")
        if len(rows) == 2 and rows[0][2][:limit] == rows[1][2][:limit]:
            raise Unusable(f"chosen and rejected are the same within data.max_tokens ({limit})")
        if any(len(mask) > limit for *_, mask in rows):
            self._announce(example, f"rows longer than data.max_tokens ({limit}) are cut")
        completions = tuple(
            Completion(
                token_ids=np.array(token_ids[size:limit], np.int32),
                logprobs=np.zeros(0, np.float32),
                mask=mask[size:limit],
                text=text[start:],
                finish_reason="length" if len(token_ids) > limit else "stop",
            )
            for text, start, token_ids, mask in rows
        )
        return rows[0][0][: rows[0][1]], rows[0][2][:size], completions

    def _conversation(self, prompt: Messages, turns: Messages, example: Example) -> tuple[str, Spans]:
        """The text up to the end of the last assistant turn, and the span of each such turn among `turns`.

        Some templates write a turn differently once others follow (Qwen3 drops its reasoning), so a shorter
        conversation need not be a prefix. A turn is found by what changes when a marker replaces its content.
        """
        messages = prompt + turns
        text, spans = self._chat(messages, example), []
        for i in range(len(prompt), len(messages)):
            if messages[i]["role"] != "assistant":
                continue
            marked = self._chat([*messages[:i], {**messages[i], "content": _MARKER}, *messages[i + 1 :]], example)
            before, marker, after = marked.partition(_MARKER)
            if not marker and "tool_calls" not in messages[i]:
                raise UserError(f"{example.where}: the chat template leaves out the text of the assistant's turn.")
            opening = self._chat(messages[:i], example, is_open=True)
            start = len(opening) if text.startswith(opening) else num_shared(before if marker else opening, text)
            end = max(start, len(text) - num_shared(after[::-1], text[::-1])) if marker else start
            ends = [text.index(closer, end) + len(closer) for closer in self._closers(example) if closer in text[end:]]
            spans.append((start, min(ends, default=end)))
        text = text[: spans[-1][1]]
        if not text.endswith(self._specials):
            text = self._with_eos(text)
        return text, [*spans[:-1], (spans[-1][0], len(text))]

    def _closers(self, example: Example) -> list[str]:
        """The special tokens that end an assistant turn, such as `<|im_end|>`. The last turn may have its own."""
        if self._turn_closers is None:
            exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARKER}]
            tails = self._chat(exchange * 2, example).split(_MARKER)[1:]
            found = ([token for token in self._specials if token in tail] for tail in tails)
            self._turn_closers = [min(some, key=tail.find) for some, tail in zip(found, tails, strict=True) if some]
        return self._turn_closers

    def _with_eos(self, text: str) -> str:
        if not self._tokenizer.eos_token:
            raise UserError("The model's tokenizer has no EOS token to end responses with.")
        return text.removesuffix(self._tokenizer.eos_token) + self._tokenizer.eos_token

    def _announce(self, example: Example, news: str) -> None:
        if news not in self._announced:
            self._announced.add(news)
            logger.warning("%s: %s.", example.where, news)


def _read_template(option: str | None) -> str | None:
    if option is None or "{{" in option or "{%" in option:
        return option
    if not os.path.isfile(option):
        raise UserError(f"data.chat_template is {option!r}, which is neither a file, Jinja text nor `plain`.")
    return Path(option).read_text("utf-8-sig")
