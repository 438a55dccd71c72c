"""The work that each side of `gpu_step_time` does. The model is random, so nothing is downloaded."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LR = 1e-6
GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    device: str
    dtype: str
    # The model, a Llama with tied embeddings and heads of size 64.
    layers: int
    hidden: int
    intermediate: int
    key_heads: int
    vocabulary: int
    # A step.
    num_prompts: int
    prompt_tokens: int
    completion_tokens: int
    num_steps: int  # that are timed, after one that warms up

    @property
    def num_completions(self) -> int:
        return self.num_prompts * GROUP_SIZE

    @property
    def max_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def layer_parameters(self) -> int:
        """In matrices."""
        return self.layers * self.hidden * (2 * self.hidden + 2 * 64 * self.key_heads + 3 * self.intermediate)

    @property
    def training_flops(self) -> float:
        """Forward and backward, with each prompt computed once. What is computed twice to save memory counts once."""
        generated = self.num_completions * self.completion_tokens
        prompts = self.num_prompts * self.prompt_tokens
        keys_read = prompts * self.prompt_tokens / 2 + generated * (self.prompt_tokens + self.completion_tokens / 2)
        matrices = self.layer_parameters * (prompts + generated) + self.vocabulary * self.hidden * generated
        return 6 * matrices + 12 * self.layers * self.hidden * keys_read

    def prompts(self, step: int) -> list[list[int]]:
        generator = random.Random(step)
        return [generator.choices(range(2, self.vocabulary), k=self.prompt_tokens) for _ in range(self.num_prompts)]

    def rows(self, num_steps: int) -> list[dict[str, str]]:
        return [{"prompt": " ".join(f"w{i}" for i in ids)} for step in range(num_steps) for ids in self.prompts(step)]

    def save_model(self, folder: Path) -> None:
        """One hidden unit is constant and speaks against EOS, so that every completion has the full length."""
        import torch
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

        words = {word: i for i, word in enumerate(["<pad>", "<eos>", *(f"w{i}" for i in range(2, self.vocabulary))])}
        tokenizer = Tokenizer(models.WordLevel(words, "<pad>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>").save_pretrained(
            folder
        )
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.hidden // 64,
            num_key_value_heads=self.key_heads,
            tie_word_embeddings=True,
            bos_token_id=None,
            eos_token_id=words["<eos>"],
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self.dtype)).requires_grad_(False)
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[:, 0] = 0.25
        model.lm_head.weight[words["<eos>"], 0] = -1000
        model.save_pretrained(folder)


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """No two are likely to be equal, so every completion is trained on."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
