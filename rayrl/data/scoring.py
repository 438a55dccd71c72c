"""Renders a pair of responses for a reward model to be trained on."""

import math
from dataclasses import replace

import numpy as np

from rayrl.errors import Unusable, UserError
from rayrl.models.source import pad_id_of
from rayrl.records import Completion

from .messages import plain_name
from .rendering import Record, Renderer
from .shapes import Content, Example, num_shared


class ScoringRenderer(Renderer):
    def render(self, example: Example, id: int, epoch: int, source: str) -> Record:
        if example.pictures:
            raise UserError(f"{example.where}: a reward model cannot be trained on images.")
        return super().render(
            replace(example, columns={**example.columns, "margin": _margin(example)}), id, epoch, source
        )

    def _apply_options(self, example: Example) -> Content:
        return example.prompt

    def _with_responses(self, prompt: Content, example: Example) -> tuple[str, list[int], tuple[Completion, ...]]:
        """The very tokens that `reward.model` and plain transformers read, up to the one that they read the score at.
        A value is taken just before a trained token, so a stand-in follows as the only one."""
        if example.system or example.template_arguments or self._config.system_prompt or self._config.prompt_template:
            self._announce(
                example,
                "a reward model reads a row's own messages, as `reward.model` will, so `system`, `tools`, "
                "data.system_prompt and data.prompt_template are not used",
            )
        if not all(example.responses):
            raise Unusable("the response is empty")
        if example.is_raw or (isinstance(example.prompt, str) and example.prompt.startswith(self._specials)):
            self._announce(
                example,
                "a reward model reads a conversation, as `reward.model` will, so running text and transcripts go into "
                "one user turn and one reply. Give them as messages if the model is to score real conversations",
            )
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        rows = []
        for response in example.responses:
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            text = self._chat.render([*prompt, *turns], {})
            token_ids, _ = self._encode(text, with_bos=False)
            while token_ids[-1:] == [pad_id_of(self._tokenizer)]:
                token_ids.pop()
            if len(token_ids) > (self._config.max_tokens or math.inf):
                raise Unusable(
                    f"it is longer than data.max_tokens ({self._config.max_tokens}), and its score is read at its end"
                )
            rows.append((text, token_ids))
        if rows[0][1] == rows[1][1]:
            raise Unusable("chosen and rejected are the same")
        opening = self._chat.render(prompt, {}, is_open=True)
        size = min(num_shared(rows[0][1], rows[1][1]), len(self._encode(opening, with_bos=False)[0]))
        completions = tuple(
            Completion(
                np.array([*ids[size:], 0], np.int32),
                np.zeros(0, np.float32),
                np.arange(size, len(ids) + 1) == len(ids),
                text,
            )
            for text, ids in rows
        )
        return opening, rows[0][1][:size], completions


def _margin(example: Example) -> float:
    """0 where the cell is blank, which pandas writes as NaN."""
    given = next((value for name, value in example.columns.items() if plain_name(name) == "margin"), None)
    try:
        margin = float("nan" if given is None or not str(given).strip() else given)
    except (TypeError, ValueError, OverflowError):
        raise Unusable("its `margin` is no number") from None
    if math.isinf(margin):
        raise Unusable("its `margin` is infinite")
    return 0.0 if math.isnan(margin) else margin
