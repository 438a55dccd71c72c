"""Applies the templates to an example and tokenises it."""

import functools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayrl import notices
from rayrl.config.data import DataConfig
from rayrl.errors import Excluded, Unusable, UserError
from rayrl.images import as_written, images_in
from rayrl.models.chat import Chat, Spans
from rayrl.models.spans import TemplatedConversation
from rayrl.records import Completion, Image, Messages, Prompt, ScoredGroup, join_sequences

from .marks import is_trained
from .messages import is_within
from .prompt_template import filled_template
from .row import Content
from .shapes import Example, num_shared

Record = Prompt | ScoredGroup


class _Sequence(NamedTuple):
    text: str
    start: int  # of the first trained character
    token_ids: list[int]
    mask: NDArray[np.bool_]


class Renderer:
    """Turns examples into tokenised records.
    `vocab_size` is the number of rows in the model's embedding. A prompt `for_episodes` keeps its messages."""

    def __init__(
        self, config: DataConfig, chat: Chat, vocab_size: int | None = None, for_episodes: bool = False
    ) -> None:
        self._config, self._chat, self._tokenizer, self._vocab_size = config, chat, chat.tokenizer, vocab_size
        self._for_episodes = for_episodes
        self._specials = tuple(chat.special_ids)
        self._once = notices.Once()

    def render(self, example: Example, id: int, epoch: int, source: str) -> Record:
        """Returns an example's record. Raises Unusable."""
        if example.exclusion:
            raise Excluded(example.exclusion)
        if example.problem:
            raise Unusable(example.problem)
        if not example.is_raw and not (example.prompt.strip() if isinstance(example.prompt, str) else example.prompt):
            raise Unusable("the prompt is empty")
        source = str(example.columns.get("data_source") or source)
        if self._for_episodes and not example.prompt:  # the environment or agent brings it
            system = example.system or self._config.system_prompt
            opening = [{"role": "system", "content": system}] if system else []
            arguments = example.template_arguments
            return Prompt(id, epoch, (), "", "", example.answer, source, example.columns, opening, arguments)
        example = self._with_images(example) if self._chat.vision and example.images else example
        images = _images_of(example.prompt)
        content = self._apply_options(example)
        if example.responses:
            text, token_ids, completions = self._with_responses(content, example)
        else:
            text = content if isinstance(content, str) else self._conversation(content, example).as_prompt()
            token_ids, _ = self._encode(text, images=images)
        if not token_ids:
            raise Unusable("the prompt is empty")
        if (limit := self._config.max_prompt_tokens) and len(token_ids) > limit:
            raise Unusable(f"the prompt is longer than data.max_prompt_tokens ({limit})")
        held = example.prompt if isinstance(example.prompt, str) else as_written(example.prompt)
        prompt = Prompt(id, epoch, tuple(token_ids), text, held, example.answer, source, example.columns, images=images)
        if self._for_episodes and isinstance(content, str):
            raise Unusable("its prompt is already templated, and an episode needs the messages")
        if not example.responses:
            messages = None if isinstance(content, str) else content
            return replace(prompt, messages=messages, template_arguments=example.template_arguments)
        scores = (1.0, 0.0)[: len(completions)]
        return ScoredGroup(prompt, completions, scores, scores)

    def _with_images(self, example: Example) -> Example:
        vision = self._chat.vision
        assert vision and vision.processor  # which says so if the model is refused

        def read(given: Any) -> Image:
            vision.expansion(image := given.read(self._config.max_image_pixels))
            return image

        def opened(part: Content) -> Content:
            if isinstance(part, str):
                return part
            return [turn | {"images": list(map(read, turn["images"]))} if images_in([turn]) else turn for turn in part]

        try:
            return replace(example, prompt=opened(example.prompt), responses=tuple(map(opened, example.responses)))
        except UserError as error:
            raise UserError(f"{example.where}: {error}.") from None

    def _apply_options(self, example: Example) -> Content:
        """Applies the system prompt and the prompt template.
        Returns messages for the chat template, or the text itself where none applies."""
        prompt, system, is_chat = example.prompt, example.system or self._config.system_prompt, self._chat.has_template
        if isinstance(prompt, str):
            is_templated = is_chat and not example.is_raw and prompt.startswith(self._specials)
            if is_templated:
                self._once(notices.ALREADY_TEMPLATED, where=example.where)
            if is_templated or example.is_raw:
                self._refuse_unwritten(example, system)
                return prompt
            if not (is_chat or self._for_episodes) and all(isinstance(each, str) for each in example.responses):
                if example.template_arguments:
                    raise UserError(
                        f"{example.where}: the row's `tools` or `chat_template_kwargs` need a chat template, and there "
                        "is none. Give data.chat_template, or name the column in data.ignore_columns."
                    )
                return (f"{system}\n\n" if system else "") + self._fill(prompt, example)
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat:
            self._once(notices.PLAIN_CHAT, where=example.where)
        last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if last is None and self._config.prompt_template:
            raise Unusable("it has no turn of the user for data.prompt_template to wrap")
        messages = [
            {**m, "content": self._fill(m["content"], example)} if i == last else m for i, m in enumerate(prompt)
        ]
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _refuse_unwritten(self, example: Example, system: str | None) -> None:
        """Refuses a system prompt, tools or a prompt template for running or already templated text,
        which has no place for them."""
        text = "".join(part for part in (example.prompt, *example.responses) if isinstance(part, str))
        tools = [
            tool.get("function", tool) for tool in example.template_arguments.get("tools", ()) if not callable(tool)
        ]
        if system and not is_within(system, text):
            what = "its `system` column" if example.system else "data.system_prompt"
        elif not all(str(tool.get("name")) in text for tool in tools):
            what = "its `tools`"
        elif self._config.prompt_template:
            what = "data.prompt_template"
        else:
            return
        remedy = "leave that option out" if what.startswith("data.") else "name that column in data.ignore_columns"
        raise UserError(
            f"{example.where}: the row is running or already templated text, which has no place for {what}. "
            f"Give the row as messages, or {remedy}."
        )

    def _fill(self, prompt: str, example: Example) -> str:
        template = self._config.prompt_template
        return prompt if template is None else filled_template(template, prompt, example.columns)

    def _conversation(self, messages: Messages, example: Example) -> TemplatedConversation:
        return TemplatedConversation(self._chat, messages, example.template_arguments)

    def _encode(
        self, text: str, spans: Spans | None = None, with_bos: bool = True, images: Sequence[Image] = ()
    ) -> tuple[list[int], NDArray[np.bool_]]:
        """Tokenises a text, with one BOS whether the template writes it, the tokenizer adds it, or both.
        Returns the ids, and a mask of those that hold a character of `spans`."""
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise Unusable("the text holds half of a Unicode surrogate pair")
        tokenizer = self._tokenizer
        encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        if spans and tokenizer.is_fast:
            found = tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
            token_ids, offsets = found["input_ids"], found["offset_mapping"]
        else:
            token_ids, offsets = encode(text), None
        if self._vocab_size and token_ids and max(token_ids) >= self._vocab_size:
            raise Unusable(
                f"the token {tokenizer.convert_ids_to_tokens(max(token_ids))!r} is in the tokenizer's vocabulary, but "
                f"beyond the model's embedding of {self._vocab_size} (resize that with `resize_token_embeddings`)"
            )
        mask = np.zeros(len(token_ids), bool)
        for start, end in spans or ():
            if offsets:
                first = bisect_right(offsets, start, key=lambda pair: pair[1])
                last = bisect_left(offsets, end, key=lambda pair: pair[0])
                # A header's token may swallow the white space that follows it.
                first += (
                    first < last and offsets[first][0] < start and text.startswith(self._specials, offsets[first][0])
                )
            else:
                first, last = num_shared(encode(text[:start]), token_ids), len(encode(text[:end]))
            mask[first:last] = True
        if self._chat.vision and (images or self._chat.vision.token_id in token_ids):
            token_ids, sizes = self._chat.vision.expand(token_ids, images)
            mask = mask.repeat(sizes)
        if with_bos and self._chat.adds_bos and token_ids[:1] != [tokenizer.bos_token_id]:
            return [tokenizer.bos_token_id, *token_ids], np.insert(mask, 0, False)
        return token_ids, mask

    def _with_responses(self, prompt: Content, example: Example) -> tuple[str, list[int], tuple[Completion, ...]]:
        """Returns the prompt's text and ids, and a completion for each response. Each row is tokenised whole, as the
        model would meet it. A token that spans the end of the prompt counts as response, and the prompt is the tokens
        that every response has before it."""
        if len(example.responses) == 2 and example.responses[0] == example.responses[1]:
            raise Unusable("chosen and rejected are the same")
        if not all(example.responses):
            raise Unusable("the response is empty")
        rows: list[list[_Sequence]] = []  # for each response; the last of its sequences is the whole
        later = []
        for response in example.responses:
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            texts = self._with_turns(prompt, turns, example)
            last = max(i for i, turn in enumerate(turns) if _is_learnt(turn))
            later.append(images_in(turns[:last]))
            if len(texts) > 1 and later[-1]:
                raise Unusable("the chat template abridges earlier replies, and images follow the first of them")
            rows.append([self._sequence(text, spans, _images_of(prompt) + later[-1]) for text, spans in texts])

        sequences, first = [each for row in rows for each in row], rows[0][-1]
        size = min(min(num_shared(first.token_ids, each.token_ids), int(each.mask.argmax())) for each in sequences)
        if self._chat.vision and any(later):  # these are the completions', even before their first trained token
            is_slot = np.array(first.token_ids) == self._chat.vision.token_id
            num_own = sum(map(self._chat.vision.num_slots, _images_of(prompt)))
            size = min([size, *np.flatnonzero(is_slot)[num_own:][:1].tolist()])
        limit = self._config.max_tokens or max(len(each.mask) for each in sequences)
        kept = [
            [(each.token_ids[:limit], each.mask[:limit]) for each in row if each.mask[:limit].any()] for row in rows
        ]
        if not all(kept):
            raise Unusable(f"no response token fits in data.max_tokens ({limit})")
        if len(kept) == 2 and [ids for ids, _ in kept[0]] == [ids for ids, _ in kept[1]]:
            within = f" within data.max_tokens ({limit})" if self._config.max_tokens else " as the model reads them"
            raise Unusable(f"chosen and rejected are the same{within}")
        completions = []
        for row, parts, images in zip(rows, kept, later, strict=True):
            token_ids, mask, branches = join_sequences(parts, size)
            if is_cut := any(len(each.mask) > limit for each in row):
                self._once(notices.ROWS_CUT, where=example.where, limit=limit)
            text = row[-1].text[row[-1].start :]
            reason: Literal["length", "stop"] = "length" if is_cut else "stop"
            completions.append(
                Completion(token_ids, np.zeros(0, np.float32), mask, text, reason, branches=branches, images=images)
            )
        opening = rows[0][0]
        return opening.text[: opening.start], opening.token_ids[:size], tuple(completions)

    def _sequence(self, text: str, spans: Spans, images: Sequence[Image]) -> _Sequence:
        token_ids, mask = self._encode(text, spans, images=images)
        mask[0] = False  # nothing predicts the first token
        return _Sequence(text, spans[0][0], token_ids, mask)

    def _with_turns(self, prompt: Content, turns: Messages, example: Example) -> list[tuple[str, Spans]]:
        if not any(map(_is_reply, turns)):
            raise Unusable("the response is empty")
        trained = list(map(_is_learnt, turns))
        if not any(trained):
            raise Excluded("every reply is marked as not to be trained on, by its `weight` or the like")
        if isinstance(prompt, str):
            if len(turns) > 1 or "tool_calls" in turns[0]:
                raise Unusable("its prompt takes no chat template, which its response needs")
            if not (eos := self._tokenizer.eos_token):
                raise Unusable("the model's tokenizer has no EOS token to end responses with")
            is_templated = self._chat.has_template and prompt.startswith(self._specials)
            closer = (is_templated and self._chat.ends.reply.last) or eos
            reasoning, content = turns[0].get("reasoning_content"), turns[0]["content"]
            text = prompt + (self._chat.markup.inline(reasoning, content) if reasoning else content)
            text += "" if text.endswith((closer, eos)) else closer
            return [(text, [(len(prompt), len(text))])]
        count = len(trained) - trained[::-1].index(True)  # later turns teach nothing
        conversation = self._conversation(prompt + turns[:count], example)
        return conversation.sequences([False] * len(prompt) + trained[:count])


def _is_reply(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or turn.get("tool_calls"))


def _is_learnt(turn: dict[str, Any]) -> bool:
    return _is_reply(turn) and is_trained(turn)


def _images_of(content: Content) -> tuple[Image, ...]:
    return () if isinstance(content, str) else images_in(content)
