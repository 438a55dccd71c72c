"""Converts what the engines wrote to what reward functions see."""

from array import array
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rayrl.images import as_written
from rayrl.models.reasoning import without_reasoning
from rayrl.records import Completion, RolloutGroup

from .view import Exchange, GroupView


def joined(parts: Sequence[RolloutGroup]) -> RolloutGroup:
    """Joins parts that hold completions of one prompt into one group."""
    names = ("completions", "raw_texts", "results", "extra_info")
    return RolloutGroup(parts[0].prompt, *(sum((getattr(part, name) for part in parts), ()) for name in names))


def without_turn_rewards(rollout: RolloutGroup, places: Container[int] | None = None) -> RolloutGroup:
    """Drops the turn rewards of the episodes at these places, or of all."""
    completions = (
        replace(each, episode=replace(each.episode, turn_rewards=()))
        if each.episode and (places is None or place in places)
        else each
        for place, each in enumerate(rollout.completions)
    )
    return replace(rollout, completions=tuple(completions))


def group_of(rollout: RolloutGroup, places: Sequence[int], max_new_tokens: int, max_steps: int | None) -> GroupView:
    """Returns the view that reward functions get, with only the completions at these places."""
    prompt, completions = rollout.prompt, [rollout.completions[place] for place in places]
    episodes = [
        Exchange(each.episode.messages, each.episode.num_opening, _with_observations(each), rollout.extra_info[place])
        for place, each in zip(places, completions, strict=True)
        if each.episode
    ]
    return GroupView(
        prompt=prompt.content,
        prompt_text=prompt.text,
        answer=prompt.answer,
        source=prompt.source,
        columns=prompt.columns,
        completions=[completion.text for completion in completions],
        token_ids=[_compact(each.token_ids[each.mask] if each.episode else each.token_ids) for each in completions],
        truncated=[completion.finish_reason == "length" for completion in completions],
        max_new_tokens=max_new_tokens,
        raw_completions=[rollout.raw_texts[place] for place in places] if rollout.raw_texts else [],
        step=max(completion.last_version for completion in rollout.completions),
        epoch=prompt.epoch,
        max_steps=max_steps,
        episodes=episodes,
        prompt_messages=prompt.messages and as_written(prompt.messages),
        template_arguments=prompt.template_arguments,
        num_images=len(prompt.images),
        contents=[without_reasoning(each.text) if each.content is None else each.content for each in completions],
        openings=[each.opening for each in completions],
    )


def _with_observations(completion: Completion) -> Sequence[int]:
    if any(offset for offset, _ in completion.branches) or not completion.mask.any():
        return _compact(completion.token_ids[completion.mask])
    return _compact(completion.token_ids[completion.mask.argmax() :])


def _compact(token_ids: NDArray[np.int32]) -> Sequence[int]:
    """Stores token ids as an array.
    A whole step's groups may wait for the workers, and as lists they would take ten times the memory."""
    return array("i", token_ids.astype("i").tobytes())
