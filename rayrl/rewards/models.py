"""The reward model and the local judge. A reward actor holds one copy of each."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rayrl.config.reward import RewardConfig
from rayrl.errors import UserError
from rayrl.models.source import OWN_KERNELS

from .calling import Group, messages_of
from .questions import as_text, in_both_orders
from .results import Result, pairs_to_judge, read_score, read_winners


class LocalModel:
    def __init__(self, auto_class: Any, key: str, config: RewardConfig, device: str) -> None:
        name, trusted = getattr(config, key), config.trust_remote_code
        has_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        try:
            # Cutting from the left keeps the completion, or the question.
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusted, truncation_side="left")
            model, info = auto_class.from_pretrained(
                name, dtype=dtype, trust_remote_code=trusted, output_loading_info=True, **OWN_KERNELS
            )
        except (OSError, ValueError) as error:
            raise UserError(f"reward.{key}: {name} could not be loaded: {error}") from None
        if missing := sorted(info["missing_keys"]):
            raise UserError(f"reward.{key}: {name} has no weights for {missing[0]}, so its scores would be random.")
        self.model, self.config = model.to(device).eval(), config
        positions = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        self.max_length = min(self.tokenizer.model_max_length, positions)

    def encode(self, text: str, templated: bool) -> list[int]:
        """A chat template brings its own special tokens."""
        encoded = self.tokenizer(text, add_special_tokens=not templated, truncation=True, max_length=self.max_length)
        return encoded["input_ids"]

    @torch.inference_mode()
    def read(self, rows: list[list[int]], batch_size: int, pad_id: int) -> list[float]:
        """`self.output` for each row. Rows of like length share a batch, padded on the right."""
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        results: dict[int, float] = {}
        for start in range(0, len(rows), batch_size):
            batch = order[start : start + batch_size]
            padded = [rows[index] + [pad_id] * (len(rows[batch[-1]]) - len(rows[index])) for index in batch]
            ids = torch.tensor(padded, device=self.model.device)
            lengths = torch.tensor([len(rows[index]) for index in batch], device=ids.device)
            mask = (torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]).long()
            results |= dict(zip(batch, self.output(ids, mask).tolist(), strict=True))
        return [results[index] for index in range(len(rows))]

    def output(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """One number per row."""
        raise NotImplementedError

    def score(self, groups: list[Group]) -> list[list[Result]]:
        raise NotImplementedError


class RewardModel(LocalModel):
    """The reward is the logit of a model with one output, else the probability of one class."""

    def __init__(self, config: RewardConfig, device: str) -> None:
        super().__init__(AutoModelForSequenceClassification, "model", config, device)
        labels = [label for _, label in sorted(self.model.config.id2label.items())]
        if config.model_label not in (None, *labels):
            raise UserError(f"reward.model_label is {config.model_label}, and the model has: {', '.join(labels)}.")
        self._label = labels.index(config.model_label or labels[-1])

    def output(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits = self.model(input_ids=ids, attention_mask=mask).logits.float()  # [rows, classes]
        return (logits if logits.shape[1] == 1 else logits.softmax(-1))[:, self._label]

    def score(self, groups: list[Group]) -> list[list[Result]]:
        rows = [self._row(group, index) for group in groups for index in range(len(group.completions))]
        # A decoder finds each row's last token by its pad id. Without one it takes a row at a time.
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        values = iter(self.read(rows, 1 if pad_id is None else self.config.batch_size, pad_id or 0))
        return [[read_score(next(values)) for _ in group.completions] for group in groups]

    def _row(self, group: Group, index: int) -> list[int]:
        completion = group.completions[index]
        if self.config.model_input == "completion":
            return self.encode(completion, templated=False) or [self.tokenizer.eos_token_id]
        if not self.tokenizer.chat_template:
            before = group.episodes[index].messages[:-1] if group.episodes else group.prompt
            return self.encode(as_text(before) + completion, templated=False)
        return self.encode(
            self.tokenizer.apply_chat_template(messages_of(group, index), tokenize=False), templated=True
        )


class ModelJudge(LocalModel):
    """Compares the log-odds of the replies A and B in the two orders, which cancels a liking for one position."""

    TIE = 1e-3  # log-odds closer than this differ by rounding alone

    def __init__(self, config: RewardConfig, device: str) -> None:
        super().__init__(AutoModelForCausalLM, "judge_model", config, device)
        if not self.tokenizer.chat_template:
            raise UserError(f"reward.judge_model: {config.judge_model} has no chat template; use an instruction model.")
        self._letters = [self.encode(letter, templated=True)[-1] for letter in "AB"]

    def output(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        last, places = (mask.sum(1) - 1).unique(return_inverse=True)
        logits = self.model(input_ids=ids, attention_mask=mask, logits_to_keep=last, use_cache=False).logits
        a, b = logits[torch.arange(len(ids), device=ids.device), places][:, self._letters].float().T
        return a - b

    def score(self, groups: list[Group]) -> list[list[Result]]:
        texts = [group.completions for group in groups]
        pairs = [[(own[first], own[second]) for first, second in pairs_to_judge(own)] for own in texts]
        rows = [
            self._row(chat)
            for group, own in zip(groups, pairs, strict=True)
            for chat in in_both_orders([group.prompt] * len(own), own, self.config.judge_question)
        ]
        odds = iter(self.read(rows, self.config.batch_size, pad_id=0))
        leads = [[next(odds) - next(odds) for _ in own] for own in pairs]
        return [read_winners(list(map(self._winner, own)), some) for some, own in zip(texts, leads, strict=True)]

    def _row(self, chat: list[dict[str, str]]) -> list[int]:
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return self.encode(self.tokenizer.apply_chat_template(chat, **options), templated=True)

    def _winner(self, lead: float) -> float | None:
        if abs(lead) <= self.TIE:
            return None
        return 0 if lead > 0 else 1 if lead < 0 else lead  # NaN goes on, to be refused
