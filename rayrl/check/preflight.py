"""All that is checked, and read, before an actor starts. `rayrl check` and `rayrl train` both run just this."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from rayrl.agents import stand_ins
from rayrl.agents.plan import AgentPlan, prepare_agent
from rayrl.algorithms import ALGORITHMS
from rayrl.algorithms.objective import Objective
from rayrl.config import Config
from rayrl.config.cluster import SET_BY_RAYRL
from rayrl.config.objective import objective_of
from rayrl.data import Data, open_data
from rayrl.data.loading import Use
from rayrl.errors import UserError
from rayrl.models.layers import blank_model, linear_layers, target_layers
from rayrl.models.source import load_shape, load_tokenizer
from rayrl.models.vision import Vision
from rayrl.notices import logger
from rayrl.rewards import RewardPlan, prepare_rewards
from rayrl.runs.hub import check_login

from .episodes import kind_of_rows, ready_to_run, rows_for, with_episodes
from .images import with_tower_settled
from .installation import check_environment
from .resolve import chosen_engine
from .roles import check_roles, check_writes

MAX_VLLM_LORA_RANK = 512


@dataclass(frozen=True)
class Prepared:
    config: Config  # with what episodes settle
    agent: AgentPlan | None  # if completions are episodes
    objective: Objective
    rewards: RewardPlan | None  # if the run generates
    data: Data
    reopen_data: Callable[[], Data]


def prepare(config: Config, *, trains: bool = True, starts_here: bool = True, **given: Any) -> Prepared:
    """`given` are the arguments of `rayrl.train`. Unless it `trains`, the model is only to be evaluated."""
    generates = ALGORITHMS[config.algo].online or not trains
    if given.get("filter") and not generates:
        raise UserError(f"algo {config.algo} samples no groups, so it cannot take a filter.")
    check_environment(chosen_engine(config) if generates and starts_here else None)
    if trains:
        _check_outputs(config)
    agent = prepare_agent(config, *(given.get(name) for name in ("tools", "environment", "agent")))
    if agent and not generates:
        raise UserError(f"algo {config.algo} samples nothing, so it cannot take tools, an environment or an agent.")
    config = with_episodes(config, agent)
    objective = objective_of(config, given.get("advantage"), given.get("loss"))
    functions, judge, filter = (given.get(name) for name in ("rewards", "judge", "filter"))
    scores = objective.algorithm.scores if trains else "compared"
    rewards = None
    if generates:
        own = (agent.own_score, agent.form == "trl") if agent else (None, False)
        rewards = prepare_rewards(config.reward, functions, judge, filter, *own, needs_scores=scores != "logged")
        rewards = replace(
            rewards, keeps_flat=scores == "logged" or (scores == "valued" and config.sampling.mode == "off")
        )
    if scores == "logged" and (functions or agent or config.reward.functions not in ((), ("math_answer",))):
        logger.info(
            "algo %s logs and evaluates scores, and does not train on them. To mix the two, give a policy gradient "
            "such as grpo a loss.distill_coeff.",
            config.algo,
        )
    tokenizer, shape = load_tokenizer(config.model), load_shape(config.model)
    _check_model(config, shape, generates, trains)
    if generates or objective.head == "tokens":
        check_writes(config.model)
    if trains:
        check_roles(config, objective, tokenizer)

    use: Use = "episodes" if agent else "scoring" if objective.head == "number" and trains else "plain"
    read = functools.partial(
        open_data,
        config.data,
        kind_of_rows(agent) if generates else objective.algorithm.data,
        tokenizer,
        seed=config.seed,
        num_epochs=config.num_epochs,
        dataset=rows_for(config, agent, given.get("dataset")) if trains else None,
        eval_dataset=given.get("eval_dataset"),
        max_eval_prompts=config.eval.max_prompts,
        vocab_size=getattr(shape.get_text_config(), "vocab_size", None),
        use=use,
        vision=Vision.of(config.model, config.data, even_if_refused=True),
    )
    data = read()
    if trains:
        _check_data(config, data)
    config = with_tower_settled(config, objective if trains else None, rewards, data)
    if agent and rewards:
        rewards = replace(rewards, prelude=f"{stand_ins.__name__}:install")
        agent = ready_to_run(agent, config, rewards, data.chat)
    return Prepared(config, agent, objective, rewards, data, read)


def _check_outputs(config: Config) -> None:
    if config.log.wandb_project and not find_spec("wandb"):
        raise UserError("log.wandb_project needs Weights & Biases: pip install wandb")
    check_login(config.hub)


def _check_model(config: Config, shape: Any, generates: bool, trains: bool) -> None:
    name, length = config.model.name, config.longest_rollout if generates else config.data.max_tokens
    text_shape = shape.get_text_config()
    positions = getattr(text_shape, "max_position_embeddings", None) or length
    if generates and length > positions:
        longest = "eval" if (config.eval.max_new_tokens or 0) > config.sampling.max_new_tokens else "sampling"
        limit = "agent.max_tokens" if config.agent.max_tokens else f"{longest}.max_new_tokens"
        raise UserError(f"data.max_prompt_tokens + {limit} is {length}, but {name} reads at most {positions} tokens.")
    if length > positions:
        logger.warning(f"data.max_tokens is {length}, but {name} reads at most {positions}: longer rows will not work.")
    if generates and (taken := sorted(SET_BY_RAYRL & config.rollout.engine_kwargs.keys())):
        raise UserError(f"rollout.engine_kwargs.{taken[0]} cannot be given: rayrl sets it from its own options.")
    rope = getattr(text_shape, "rope_parameters", None) or {}
    switch = (
        rope.get("original_max_position_embeddings", positions) if rope.get("rope_type") == "longrope" else positions
    )
    if rope.get("rope_type") in ("longrope", "dynamic") and length > switch:
        if trains and config.learner.sequence_parallel > 1:
            raise UserError(
                f"{name} has {rope['rope_type']} RoPE, which each rank would scale by its own slice. With "
                f"learner.sequence_parallel, keep sequences within {switch} tokens."
            )
        logger.warning(
            f"{name} has {rope['rope_type']} RoPE, which transformers scales by the longest sequence in a batch. "
            f"Beside one of over {switch} tokens, shorter ones get other log-probs than alone. Keep sequences "
            "within that, or set learner.micro_batch_tokens to 1 so that each is computed by itself."
        )
    if not trains:
        return
    if getattr(shape, "quantization_config", None):
        raise UserError(
            f"model.name: cannot train {name}: its weights are quantised. "
            "Use the unquantised model, with lora.quantize to save memory."
        )
    if generates and chosen_engine(config) == "vllm" and config.lora.rank > MAX_VLLM_LORA_RANK:
        raise UserError(f"lora.rank is {config.lora.rank}, but vLLM serves adapters up to rank {MAX_VLLM_LORA_RANK}.")
    if config.lora.rank and config.lora.target_modules:
        blank = blank_model(config.model, ALGORITHMS[config.algo].head)
        target_layers(linear_layers(blank, config.model.trains_tower(config.lora)), config.lora)


def _check_data(config: Config, data: Data) -> None:
    has_length = data.train is None or not data.train.has_stream
    if not (has_length or config.max_steps) and (config.optim.warmup_ratio or config.optim.schedule != "constant"):
        raise UserError("A stream's length is unknown, so optim.schedule and optim.warmup_ratio need max_steps.")
    if not data.eval_sets and (config.eval.every or config.eval.keep_best):
        raise UserError("eval.every and eval.keep_best need something to evaluate on: set data.eval_path.")
