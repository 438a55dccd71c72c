"""Applies the templates to an example and tokenises it."""

import functools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayrl.config.data import DataConfig
from rayrl.errors import Unusable, UserError
from rayrl.images import PLACE, TAG, as_written, images_in
from rayrl.models.chat import Chat, Spans
from rayrl.models.spans import Conversation
from rayrl.notices import WarnOnce
from rayrl.records import Completion, Image, Messages, Prompt, ScoredGroup

from .marks import is_trained
from .shapes import Content, Example, num_shared

Record = Prompt | ScoredGroup


class Renderer:
    """`vocab_size` is the number of rows in the model's embedding. A prompt `for_episodes` keeps its messages."""

    def __init__(
        self, config: DataConfig, chat: Chat, vocab_size: int | None = None, for_episodes: bool = False
    ) -> None:
        self._config, self._chat, self._tokenizer, self._vocab_size = config, chat, chat.tokenizer, vocab_size
        self._for_episodes = for_episodes
        self._specials = tuple(chat.special_ids)
        self._warn_once = WarnOnce()

    def render(self, example: Example, id: int, epoch: int, source: str) -> Record:
        """Raises Unusable."""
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
        example = self._with_images(example) if self._chat.vision and example.pictures else example
        images = _images_of(example.prompt)
        content = self._apply_options(example)
        if example.responses:
            text, token_ids, completions = self._with_responses(content, example)
        else:
            text = content if isinstance(content, str) else self._conversation(content, example).as_prompt()
            token_ids, _ = self._encode(text, images=images)
            if text.rstrip().endswith("<think>"):
                self._announce(
                    example,
                    "the prompt has already opened the thought, so completions do not begin with <think>. The built-in "
                    "rewards allow for that; see that yours do",
                )
        if not token_ids:
            raise Unusable("the prompt is empty")
        if (limit := self._config.max_prompt_tokens) and len(token_ids) > limit:
            raise Unusable(f"the prompt is longer than data.max_prompt_tokens ({limit})")
        held = example.prompt if isinstance(example.prompt, str) else as_written(example.prompt)
        prompt = Prompt(id, epoch, tuple(token_ids), text, held, example.answer, source, example.columns, images=images)
        if self._for_episodes:
            if isinstance(content, str):
                raise Unusable("its prompt is already templated, and an episode needs the messages")
            return replace(prompt, messages=content, template_arguments=example.template_arguments)
        if not example.responses:
            return prompt
        scores = (1.0, 0.0)[: len(completions)]
        return ScoredGroup(prompt, completions, scores, scores)

    def _with_images(self, example: Example) -> Example:
        vision = self._chat.vision
        assert vision and vision.processor  # which says so if the model is refused

        def read(picture: Any) -> Image:
            vision.expansion(image := picture.read(self._config.max_image_pixels))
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
        """Messages for the chat template, or the text itself where none applies."""
        prompt, system, is_chat = example.prompt, example.system or self._config.system_prompt, self._chat.has_template
        if isinstance(prompt, str):
            is_templated = is_chat and not example.is_raw and prompt.startswith(self._specials)
            if is_templated:
                self._announce(example, "prompts that start with a special token are taken as already templated")
            if is_templated or example.is_raw:
                if system or example.template_arguments or self._config.prompt_template:
                    self._announce(example, "such text takes no template, so no system message or `tools` either")
                return prompt
            if not (is_chat or self._for_episodes) and all(isinstance(each, str) for each in example.responses):
                if example.template_arguments:
                    self._announce(example, "with no chat template, `tools` and `chat_template_kwargs` are not used")
                return (f"{system}\n\n" if system else "") + self._fill(prompt, example)
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat:
            self._announce(example, "with no chat template, conversations are written as 'User: ... Assistant: ...'")
        last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
        messages = [
            {**m, "content": self._fill(m["content"], example)} if i == last else m for i, m in enumerate(prompt)
        ]
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif example.system and example.system.strip() not in messages[0]["content"]:
            self._announce(example, "the conversation has a system message, so the `system` column is not used")
        return messages

    def _fill(self, prompt: str, example: Example) -> str:
        """Braces that name no column stay as they are, as in `\\boxed{}`."""
        template = self._config.prompt_template
        if template is None:
            return prompt
        values = {name: "" if value is None else value for name, value in example.columns.items()} | {"prompt": prompt}
        if not any(f"{{{name}}}" in template for name in values):
            raise Unusable("data.prompt_template has no {prompt}, nor any column of the row")
        filled = re.sub(r"\{([^{}]+)\}", lambda match: str(values.get(match[1], match[0])), template)
        if PLACE in prompt and PLACE not in filled:  # the pictures go to the tags of the columns used, or else first
            count = prompt.count(PLACE)
            return filled.replace(TAG, PLACE) if filled.count(TAG) == count else PLACE * count + filled.replace(TAG, "")
        return filled

    def _conversation(self, messages: Messages, example: Example) -> Conversation:
        announce = functools.partial(self._announce, example)
        return Conversation(self._chat, messages, example.template_arguments, announce)

    def _encode(
        self, text: str, spans: Spans | None = None, with_bos: bool = True, images: Sequence[Image] = ()
    ) -> tuple[list[int], NDArray[np.bool_]]:
        """The ids, with one BOS whether the template writes it, the tokenizer adds it, or both; and which of them
        hold a character of `spans`."""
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
        """Each row is tokenised whole, as the model would meet it. A token that spans the end of the prompt counts
        as response, and the prompt is the tokens that every response has before it."""
        if len(example.responses) == 2 and example.responses[0] == example.responses[1]:
            raise Unusable("chosen and rejected are the same")
        if not all(example.responses):
            raise Unusable("the response is empty")
        rows, later = [], []
        for response in example.responses:
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            text, spans = self._with_turns(prompt, turns, example)
            last = max(i for i, turn in enumerate(turns) if _is_learnt(turn))
            later.append(images_in(turns[:last]))
            token_ids, mask = self._encode(text, spans, images=_images_of(prompt) + later[-1])
            mask[0] = False  # nothing predicts the first token
            rows.append((text, spans[0][0], token_ids, mask))

        size = min(num_shared(rows[0][2], rows[-1][2]), *(int(mask.argmax()) for *_, mask in rows))
        if self._chat.vision and any(later):  # these are the completions', even before their first trained token
            is_slot = np.array(rows[0][2]) == self._chat.vision.token_id
            num_own = sum(map(self._chat.vision.num_slots, _images_of(prompt)))
            size = min([size, *np.flatnonzero(is_slot)[num_own:][:1].tolist()])
        limit = self._config.max_tokens or max(len(mask) for *_, mask in rows)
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
                images=images,
            )
            for (text, start, token_ids, mask), images in zip(rows, later, strict=True)
        )
        return rows[0][0][: rows[0][1]], rows[0][2][:size], completions

    def _with_turns(self, prompt: Content, turns: Messages, example: Example) -> tuple[str, Spans]:
        if not any(map(_is_reply, turns)):
            raise Unusable("the response is empty")
        trained = list(map(_is_learnt, turns))
        if not any(trained):
            raise Unusable("every reply is marked as not to be trained on, by its `weight` or the like")
        if isinstance(prompt, str):
            if len(turns) > 1 or turns[0].keys() & {"tool_calls", "reasoning_content", "thinking"}:
                raise Unusable("its prompt takes no chat template, which its response needs")
            if not (eos := self._tokenizer.eos_token):
                raise Unusable("the model's tokenizer has no EOS token to end responses with")
            is_templated = self._chat.has_template and prompt.startswith(self._specials)
            closer = (is_templated and self._chat.ends.reply.last) or eos
            text = prompt + turns[0]["content"]
            text += "" if text.endswith((closer, eos)) else closer
            return text, [(len(prompt), len(text))]
        count = len(trained) - trained[::-1].index(True)
        if count < len(turns):
            self._announce(example, "turns after the last one that is trained on are left out")
        conversation = self._conversation(prompt + turns[:count], example)
        return conversation.with_spans([False] * len(prompt) + trained[:count])

    def _announce(self, example: Example, news: str) -> None:
        self._warn_once(news, f"{example.where}: {news}.")


def _is_reply(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or turn.get("tool_calls"))


def _is_learnt(turn: dict[str, Any]) -> bool:
    return _is_reply(turn) and is_trained(turn)


def _images_of(content: Content) -> tuple[Image, ...]:
    return () if isinstance(content, str) else images_in(content)
