"""Fits a run's limits on length to its data and to the model's context."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rayrl.algorithms.auxiliary import AuxiliaryModel
from rayrl.config import Config, Settings
from rayrl.data import Data
from rayrl.data.loading import with_headroom
from rayrl.data.screening import Room
from rayrl.errors import UserError
from rayrl.models.rope import rope_switch
from rayrl.models.source import load_model_config


@dataclass(frozen=True)
class Lengths:
    config: Config  # as the user gave it
    model_config: Any  # transformers' config of the policy
    auxiliary_models: Collection[AuxiliaryModel]
    generates: bool
    has_episodes: bool

    @property
    def room(self) -> Room:
        """What the context leaves for a row, once the longest completion is set aside."""
        context, reader = self._context
        if not self.generates:
            cause = f"it has more than the {context:,} tokens that {reader} reads (see data.max_tokens)"
            return Room(context, cause, self.shared_context)
        count, option = self._completion
        if count >= context:
            raise UserError(f"{option} is {count:,}, but {reader} reads at most {context:,} tokens, prompt included.")
        kept, what = (1, "a reply") if self.has_episodes else (count, f"{option} ({count:,})")
        cause = f"its prompt leaves no room for {what} in the {context:,} tokens that {reader} reads"
        return Room(context - kept, cause, self.shared_context - kept)

    def settings(self, data: Data) -> Settings:
        """Sets each limit on length to the longest that can occur, for the engines' context and the learners."""
        config, longest = self.config, data.max_row_tokens
        if not self.generates:
            return {"data.max_tokens": longest, "agent.max_tokens": None}
        given = config.data.max_prompt_tokens
        prompt = int(max(1, longest, min(given or 0, self.room.num_tokens)))
        if not self.has_episodes:
            return {"data.max_prompt_tokens": prompt, "agent.max_tokens": None}
        # Tools and an environment add to the first prompt. What it has beyond its own room is taken from the episode's.
        limits, context = config.agent, self._context[0]
        most = limits.max_turns * (config.sampling.max_new_tokens + limits.max_observation_tokens)
        episode = limits.max_tokens or int(min(most, context - (prompt if given else min(prompt, context / 2))))
        if not given:
            found = max(1, data.longest_found)
            prompt = int(max(found, min(with_headroom(found), self.shared_context - episode)))
        prompt = int(min(prompt, context - episode))
        return {"data.max_prompt_tokens": prompt, "agent.max_tokens": episode}

    @cached_property
    def shared_context(self) -> float:
        """The most tokens that the teacher and the critic can read too, and that leave every model's RoPE as it is."""
        model_configs = [self.model_config]
        for auxiliary in self.auxiliary_models:
            with suppress(UserError):  # `check_auxiliary_models` says what is wrong
                model_configs.append(load_model_config(self.config.model_of(auxiliary)))
        switches = [switch.length for switch in map(rope_switch, model_configs) if switch]
        return min(*map(_context_of, model_configs), *switches, math.inf) - self._spare

    @property
    def _context(self) -> tuple[float, str]:
        """The most tokens that a sequence may have, and who sets that."""
        config = self.config
        limits = [(_context_of(self.model_config), config.model.name)]
        if self.generates and isinstance(given := config.rollout.engine_kwargs.get("max_model_len"), int) and given > 0:
            limits.append((given, "an engine with this rollout.engine_kwargs.max_model_len"))
        context, reader = min(limits)
        return context - self._spare, reader

    @property
    def _spare(self) -> int:
        """The tokens of the context to keep free: a teacher's engine writes one more in order to score a text."""
        return int(self.generates and self.config.teacher.num_actors > 0)

    @property
    def _completion(self) -> tuple[int, str]:
        """The most tokens that follow a prompt, as far as the user says, and the option that does."""
        config = self.config
        if self.has_episodes:
            return config.agent.max_tokens or 1, "agent.max_tokens"
        options = [(config.sampling.max_new_tokens, "sampling"), (config.eval.max_new_tokens or 0, "eval")]
        count, section = max(options)
        return count, f"{section}.max_new_tokens"


def _context_of(model_config: Any) -> float:
    return getattr(model_config.get_text_config(), "max_position_embeddings", None) or math.inf
