"""The reward model and the local judge. A reward actor holds one copy of each."""

import re
from itertools import groupby
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rayrl.config.data import DataConfig
from rayrl.config.model import ModelConfig
from rayrl.config.reward import RewardConfig
from rayrl.errors import UserError
from rayrl.models.chat import Chat
from rayrl.models.rope import rope_switch
from rayrl.models.scored_text import MARK, ScoredText
from rayrl.records import Messages

from .judge_inputs import as_text, for_judge, in_both_orders, prompt_as_read, replies_of, tools_as_text
from .model_files import load_scorer
from .results import Failure, Result, read_score
from .tournament import pairs_to_judge, read_winners
from .view import GroupView

GOOD_CLASS = re.compile(
    r"pos(itive)?|good|helpful|harmless|safe|correct|chosen|preferred|accept(ed|able)|(non|not?)[ _-]?(toxic|hate)",
    re.IGNORECASE,
)
LESSER_CLASS = re.compile(r"neg(ative)?|neu(tral)?|mixed", re.IGNORECASE)


class LocalModel:
    def __init__(self, auto_class: Any, key: str, config: RewardConfig, device: str) -> None:
        self.option, self.name, self.config = f"reward.{key}", getattr(config, key), config
        model = config.named_model(key, ModelConfig(trust_remote_code=config.trust_remote_code))
        self.model, self.tokenizer = load_scorer(auto_class, model, self.option, device)
        self.chat = Chat(self.tokenizer, DataConfig())
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        self.max_length = min(self.tokenizer.model_max_length, positions)
        switch = rope_switch(self.model.config)
        self._short_length = switch.length if switch else self.max_length

    def encode(self, text: str, templated: bool) -> list[int]:
        """Tokenises a text. Templated text gets no further special tokens: a chat template brings its own."""
        return self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False)

    @torch.inference_mode()
    def read(self, rows: list[list[int]], batch_size: int, pad_id: int) -> list[float | Failure]:
        """Returns `self.output` for each row that fits, and a failure for the others.
        Rows of like length share a batch, padded on the right."""
        results: dict[int, float | Failure] = {
            index: Failure("error", f"The text has {len(row)} tokens, and {self.name} reads {self.max_length}.")
            for index, row in enumerate(rows)
            if len(row) > self.max_length
        }
        order = sorted((index for index in range(len(rows)) if index not in results), key=lambda i: len(rows[i]))
        # A row beyond LongRoPE's switch would change the positions of shorter ones.
        for _, alike in groupby(order, lambda index: len(rows[index]) > self._short_length):
            indices = list(alike)
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                results |= dict(zip(batch, self._read_batch([rows[index] for index in batch], pad_id), strict=True))
        return [results[index] for index in range(len(rows))]

    def output(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Returns one number per row."""
        raise NotImplementedError

    def score(self, groups: list[GroupView]) -> list[list[Result]]:
        raise NotImplementedError

    def _read_batch(self, rows: list[list[int]], pad_id: int) -> list[float]:
        width = max(map(len, rows))
        ids = torch.tensor([row + [pad_id] * (width - len(row)) for row in rows], device=self.model.device)
        lengths = torch.tensor(list(map(len, rows)), device=ids.device)
        return self.output(ids, (torch.arange(width, device=ids.device) < lengths[:, None]).long()).tolist()


class RewardModel(LocalModel):
    """Scores with a classifier: the reward is the logit of a model with one output,
    else the probability of one class."""

    def __init__(self, config: RewardConfig, device: str) -> None:
        super().__init__(AutoModelForSequenceClassification, "model", config, device)
        self._label = self._find_label([label for _, label in sorted(self.model.config.id2label.items())])
        self._text = ScoredText(self.chat)

    def output(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits = self.model(input_ids=ids, attention_mask=mask).logits.float()  # [rows, classes]
        kind = self.model.config.problem_type
        if logits.shape[1] > 1 and kind != "regression":
            logits = logits.sigmoid() if kind == "multi_label_classification" else logits.softmax(-1)
        return logits[:, self._label]

    def score(self, groups: list[GroupView]) -> list[list[Result]]:
        rows = [self._row(group, index) for group in groups for index in range(len(group.completions))]
        # A decoder finds each row's last token by its pad id. Without one it takes a row at a time.
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        values = iter(self.read(rows, 1 if pad_id is None else self.config.batch_size, pad_id or 0))
        return [[read_score(next(values)) for _ in group.completions] for group in groups]

    def _find_label(self, labels: list[str]) -> int:
        if (named := self.config.model_label) is not None:
            if named not in labels:
                raise UserError(f"reward.model_label is {named}, and the model has: {', '.join(labels)}.")
            return labels.index(named)
        good = [index for index, label in enumerate(labels) if len(labels) == 1 or GOOD_CLASS.fullmatch(label)]
        unknown = [label for label in labels if not (GOOD_CLASS.fullmatch(label) or LESSER_CLASS.fullmatch(label))]
        if len(good) != 1 or (len(labels) > 2 and unknown):  # as `very positive` is, another may be better still
            raise UserError(
                f"reward.model: {self.name} has {len(labels)} classes, and none is plainly the good one. Name the "
                f"class to maximise as reward.model_label: {', '.join(labels)}."
            )
        return good[0]

    def _row(self, group: GroupView, index: int) -> list[int]:
        if self.config.model_input == "completion":
            return self.encode(group.completions[index], templated=False) or [self.tokenizer.eos_token_id]
        prompt, replies = prompt_as_read(group, index), replies_of(group, index)
        if self.chat.has_template:
            return self.encode(self._text.of(prompt, replies, group.template_arguments or {}), templated=True)
        gap = "" if isinstance(prompt, str) else "\n"  # a model with no template continues its prompt
        return self.encode(tools_as_text(group) + as_text(prompt) + gap + as_text(replies), templated=False)


class ModelJudge(LocalModel):
    """Compares the log-odds of the replies A and B in the two orders, which cancels a liking for one position."""

    TIE = 1e-3  # log-odds closer than this differ by rounding alone
    reads_transcripts = True

    def __init__(self, config: RewardConfig, device: str) -> None:
        super().__init__(AutoModelForCausalLM, "judge_model", config, device)
        if not self.chat.has_template:
            raise UserError(f"reward.judge_model: {config.judge_model} has no chat template; use an instruction model.")
        self._letters = [self.encode(letter, templated=True)[-1] for letter in "AB"]

    @property
    def num_own_tokens(self) -> int:
        """Counts the tokens of the judge's question, without the prompt and the two completions."""
        return len(self._row(in_both_orders([""], [("", "")], self.config.judge_question)[0]))

    def output(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        last, places = (mask.sum(1) - 1).unique(return_inverse=True)
        logits = self.model(input_ids=ids, attention_mask=mask, logits_to_keep=last, use_cache=False).logits
        a, b = logits[torch.arange(len(ids), device=ids.device), places][:, self._letters].float().T
        return a - b

    def score(self, groups: list[GroupView]) -> list[list[Result]]:
        groups = [for_judge(group, self) for group in groups]
        texts = [group.completions for group in groups]
        pairs = [[(own[first], own[second]) for first, second in pairs_to_judge(own)] for own in texts]
        rows = [
            self._row(chat)
            for group, own in zip(groups, pairs, strict=True)
            for chat in in_both_orders([group.prompt] * len(own), own, self.config.judge_question)
        ]
        odds = iter(self.read(rows, self.config.batch_size, pad_id=0))
        winners = [[self._winner(next(odds), next(odds)) for _ in own] for own in pairs]
        return list(map(read_winners, winners, texts))

    def _row(self, chat: Messages) -> list[int]:
        """Tokenises a chat up to where the template writes a reply's text,
        which is past any reasoning that a prompt would open."""
        whole = [*chat, {"role": "assistant", "content": MARK}]
        text = self.chat.render(whole, {"enable_thinking": False})
        return self.encode(text.rpartition(MARK)[0].rstrip(" "), templated=True)

    def _winner(self, straight: float | Failure, swapped: float | Failure) -> float | Failure | None:
        if isinstance(straight, Failure):
            return straight
        if isinstance(swapped, Failure):
            return swapped
        if abs(lead := straight - swapped) <= self.TIE:
            return None
        return 0 if lead > 0 else 1 if lead < 0 else lead  # NaN goes on, to be refused
