"""Estimates memory per GPU from the model's config, and finds options under which a run would fit."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rayrl import notices
from rayrl.algorithms.auxiliary import REFERENCE, TEACHER, Head
from rayrl.cluster.placement import Placement
from rayrl.config import Config, with_options
from rayrl.config.deepspeed_file import apply_deepspeed_file
from rayrl.config.model import ModelConfig
from rayrl.config.objective import objective_of
from rayrl.config.options import value_text
from rayrl.errors import UserError
from rayrl.models.layers import meta_model

GIB = 1 << 30
OVERHEAD = 3 * GIB  # of each process: CUDA context, communication buffers and fragmentation
NF4_BYTES = 0.52  # per weight, with its share of the scales

# Ways to shrink a learner: first those that leave the update as it is.
SAVINGS = [
    ("learner.gradient_checkpointing", True),
    ("learner.micro_batch_tokens", 2048),
    ("learner.zero_stage", 3),
    *(("learner.sequence_parallel", size) for size in (2, 4, 8, 16)),
    ("learner.offload_optimizer", True),
    ("lora.rank", 16),
    ("lora.quantize", True),
]


@dataclass(frozen=True)
class ModelSize:
    num_parameters: int
    num_embedding_parameters: int  # with the head's; they are never quantised
    lora_parameters_per_rank: int  # with an adapter on every projection
    num_layers: int
    hidden_size: int
    mlp_size: int  # that one token passes through
    kv_size: int  # of one token's key in one layer
    vocab_size: int


def measure_model(config: Config) -> ModelSize:
    return _measure(config.model, objective_of(config).head)


@functools.cache
def _measure(source: ModelConfig, head: Head) -> ModelSize:
    model = meta_model(source, head)
    text_config = model.config.get_text_config()
    embeddings = {model.get_input_embeddings().weight, (model.get_output_embeddings() or model.score).weight}
    hidden, heads = text_config.hidden_size, text_config.num_attention_heads
    dense_size = getattr(text_config, "intermediate_size", 4 * hidden)
    mlp_size = getattr(text_config, "moe_intermediate_size", None) or dense_size
    head_size = getattr(text_config, "head_dim", None) or hidden // heads
    return ModelSize(
        num_parameters=model.num_parameters(),
        num_embedding_parameters=sum(weight.numel() for weight in embeddings),
        lora_parameters_per_rank=sum(sum(p.shape) for p in set(model.parameters()) - embeddings if p.ndim == 2),
        num_layers=text_config.num_hidden_layers,
        hidden_size=hidden,
        mlp_size=mlp_size * getattr(text_config, "num_experts_per_tok", 1),
        kv_size=(getattr(text_config, "num_key_value_heads", None) or heads) * head_size,
        vocab_size=text_config.vocab_size if head == "tokens" else 1,
    )


def learner_memory(config: Config, size: ModelSize, placement: Placement) -> dict[str, float]:
    """Bytes on one learner's GPU, by what they hold."""
    learner, lora, ranks = apply_deepspeed_file(config.learner), config.lora, placement.num_learners
    stage = 3 if learner.backend == "fsdp" else learner.zero_stage
    width = 4 if config.model.dtype == "float32" else 2

    def share(sharded_from: int, offloaded: bool) -> float:
        return 1 if stage < sharded_from else 0 if offloaded else 1 / ranks

    def state(size: ModelSize) -> dict[str, float]:
        quantized = size.num_parameters - size.num_embedding_parameters if lora.quantize else 0
        trained = lora.rank * size.lora_parameters_per_rank or size.num_parameters
        optimizer_bytes = 12 if config.optim.name == "adamw" else 4  # float32 masters, and Adam's two moments
        return {
            "weights": ((size.num_parameters - quantized) * width + quantized * NF4_BYTES) * weight_share,
            "gradients": 4 * trained * share(2, learner.offload_optimizer),
            "optimizer": optimizer_bytes * trained * share(1, learner.offload_optimizer),
        }

    weight_share, auxiliary_models = share(3, learner.offload_parameters), objective_of(config).auxiliary
    parts = state(size)
    parts["reference"] = parts["weights"] if REFERENCE in auxiliary_models and not lora.rank else 0
    for auxiliary in sorted((each for each in auxiliary_models if each.option), key=lambda each: each.name):
        own = _measure(config.model_of(auxiliary), auxiliary.head)
        frozen = 0 if auxiliary is TEACHER and config.teacher.num_actors else own.num_parameters * width * weight_share
        parts[auxiliary.name] = sum(state(own).values()) if auxiliary.loss else frozen

    longest = config.longest_sequence / math.gcd(learner.sequence_parallel, ranks)
    tokens = max(learner.micro_batch_tokens or placement.device.micro_batch_tokens, longest)
    layer = 12 * size.hidden_size + 4 * size.mlp_size  # the values that a Llama layer keeps for the backward pass
    kept = size.num_layers * size.hidden_size + layer if learner.gradient_checkpointing else size.num_layers * layer
    return parts | {"activations": tokens * (kept + size.vocab_size) * width, "overhead": OVERHEAD}


def engine_memory(config: Config, size: ModelSize, placement: Placement) -> dict[str, float]:
    """The fewest bytes with which each of an engine's GPUs can work. vLLM fills the rest of its share with cache."""
    dtype = config.model.dtype if config.rollout.dtype == "auto" else config.rollout.dtype
    width = (4 if dtype == "float32" else 2) / placement.tensor_parallel
    return {
        "weights": size.num_parameters * width,
        "cache for one sequence": config.longest_sequence * size.num_layers * 2 * size.kv_size * width,
        "overhead": OVERHEAD,
    }


def describe_memory(config: Config, size: ModelSize, placement: Placement, gpu_bytes: float | None) -> Iterator[str]:
    """The estimate as lines. With the size of a GPU, it also warns of what will not fit."""
    yield f"Memory per GPU, a rough estimate for {size.num_parameters / 1e9:.2f}B parameters:"
    yield f"  learner: {_breakdown(learner_memory(config, size, placement))}"
    engine = engine_memory(config, size, placement)
    if placement.num_engines:
        yield f"  engine, at least: {_breakdown(engine)}"
    teacher = {}
    if placement.num_teachers:
        own = replace(placement, tensor_parallel=placement.teacher_width)
        teacher = engine_memory(config, _measure(config.model_of(TEACHER), "tokens"), own)
        yield f"  teacher's engine, at least: {_breakdown(teacher)}"
    if gpu_bytes is None:
        yield "  Give --gpu_memory GIB to see whether that fits."
        return
    problems = []
    if (peak := _learner_peak(config, size, placement, gpu_bytes)) > gpu_bytes:
        beside = ", with its engine's share" if placement.shares_gpus else ""
        problems.append(
            f"A learner's GPU needs about {peak / GIB:.1f} GiB of {gpu_bytes / GIB:.1f}{beside}. "
            + _learner_advice(config, size, placement, gpu_bytes)
        )
    room = config.rollout.gpu_share(placement.shares_gpus) * gpu_bytes
    if placement.num_engines and sum(engine.values()) > room:
        problems.append(
            f"An engine needs about {sum(engine.values()) / GIB:.1f} GiB per GPU and gets {room / GIB:.1f}. Raise "
            "rollout.tensor_parallel or rollout.gpu_memory_utilization, or lower sampling.max_new_tokens."
        )
    if sum(teacher.values()) > config.teacher.gpu_memory_utilization * gpu_bytes:
        problems.append(
            f"The teacher needs about {sum(teacher.values()) / GIB:.1f} GiB per GPU. Raise teacher.tensor_parallel."
        )
    for problem in problems:
        notices.DOES_NOT_FIT(problem=problem)
    if not problems:
        yield f"  That should fit in {gpu_bytes / GIB:.0f} GiB."


def _learner_peak(config: Config, size: ModelSize, placement: Placement, gpu_bytes: float) -> float:
    """The most bytes on a learner's GPU. A colocated engine sleeps while it computes, but its state always stays."""
    parts = learner_memory(config, size, placement)
    engine = config.rollout.gpu_share(placement.shares_gpus) * gpu_bytes if placement.shares_gpus else 0
    return sum(parts.values()) + max(0, engine - parts["activations"])


def _learner_advice(config: Config, size: ModelSize, placement: Placement, gpu_bytes: float) -> str:
    """Says with which options a learner would fit."""

    def peak(changes: dict[str, Any]) -> float:
        try:
            return _learner_peak(with_options(config, changes), size, placement, gpu_bytes)
        except UserError:  # these options do not go together
            return float("inf")

    changes: dict[str, Any] = {}
    for key, value in SAVINGS:
        if peak(changes) > gpu_bytes and peak(changes | {key: value}) < peak(changes):
            changes[key] = value
    if peak(changes) > gpu_bytes:
        apart = " The teacher can have GPUs of its own, with --teacher.num_actors 1."
        has_teacher = learner_memory(config, size, placement).get("teacher")
        return "It needs more GPUs for learners, larger ones, or a smaller model." + (apart if has_teacher else "")
    for key in list(changes):  # a later change can make an earlier one needless
        if peak(fewer := {other: value for other, value in changes.items() if other != key}) <= gpu_bytes:
            changes = fewer
    return "It should fit with: " + " ".join(f"--{key} {value_text(value)}" for key, value in changes.items())


def _breakdown(parts: dict[str, float]) -> str:
    details = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
    return f"{sum(parts.values()) / GIB:.1f} GiB ({details})"
