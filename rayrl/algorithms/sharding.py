"""A step's plan, from rewards and lengths alone: which completion joins which update, and on which rank."""

import heapq
import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from rayrl.errors import RunError, UserError
from rayrl.records import GroupMetadata, Key, ScoredGroup
from rayrl.seeds import derive_seed

from .advantages import AdvantageFunction, whitened
from .objective import Objective

# What is never split across updates, ranks or micro-batches: one completion, or a chosen and a rejected one.
# Each has its advantage: in a pair 1 and -1, or 0 for both in a tie.
Unit = dict[Key, float]

CHUNKS_PER_RANK = 4  # more would balance the ranks better, and compute a prompt on more of them


class Update(NamedTuple):
    units: list[Unit]  # those that one rank computes
    denominator: int  # of the whole update


class Share(NamedTuple):
    """One rank's part in a step. A completion stays on its rank in every pass, so its columns never travel."""

    passes: list[list[Update]]

    @property
    def advantages(self) -> dict[Key, float]:
        """Of every completion that the rank needs."""
        return {key: value for update in self.passes[0] for unit in update.units for key, value in unit.items()}


def plan_step(
    groups: Sequence[GroupMetadata],
    objective: Objective,
    num_ranks: int,
    *,
    num_updates: int = 1,
    num_passes: int = 1,
    shuffle: tuple[int, int] | None = None,
) -> list[Share]:
    """`shuffle` is the run's seed and the policy's version. No update is empty: a small batch gives fewer."""
    units, skips_zeros = make_units(groups, objective), objective.skips_zeros
    rank_of: dict[int, int] = {}
    shares = [Share([[] for _ in range(num_passes)]) for _ in range(num_ranks)]
    for number in range(num_passes if units else 0):
        order = np.arange(len(units))
        if shuffle:
            np.random.default_rng(derive_seed(shuffle[0], "updates", shuffle[1], number)).shuffle(order)
        for part in np.array_split(order, min(num_updates, len(units))):
            needed = {i: units[i] for i in part.tolist() if any(units[i].values()) or not skips_zeros}
            if number == 0:
                rank_of.update(_balance(needed, groups, num_ranks))
            num_tokens = sum(groups[group].num_trained[place] for i in part for group, place in units[i])
            for share in shares:
                share.passes[number].append(Update([], objective.denominator(len(part), num_tokens)))
            for i, unit in needed.items():
                shares[rank_of[i]].passes[number][-1].units.append(unit)
    return shares


def make_units(groups: Sequence[GroupMetadata], objective: Objective) -> list[Unit]:
    """Everything that counts in the step's denominators: the completions with a reward and a token to train on."""
    algorithm, units = objective.algorithm, []
    masks_truncated = objective.config.mask_truncated and algorithm.online
    for number, group in enumerate(groups):
        rewards = {i: reward for i, reward in enumerate(group.rewards) if reward is not None}
        usable = [i for i in rewards if group.num_trained[i] and not (masks_truncated and group.truncated[i])]
        if not algorithm.pairwise:
            advantages = group.advantages or _advantages(algorithm.advantage, rewards, group.prompt_id)
            units += [{(number, i): advantages[i]} for i in usable]
        elif len(usable) >= 2:
            best = max(usable, key=rewards.__getitem__)
            worst = min((i for i in usable if i != best), key=rewards.__getitem__)
            sign = float(rewards[best] > rewards[worst])
            units.append({(number, best): sign, (number, worst): -sign})
    if algorithm.whiten and units:
        keys, values = zip(*(item for unit in units for item in unit.items()), strict=True)
        white = whitened(np.array(values), np.array([groups[group].num_trained[place] for group, place in keys]))
        units = [{key: value} for key, value in zip(keys, white.tolist(), strict=True)]
    return units


def asks_for_group(function: AdvantageFunction | None) -> bool:
    try:
        _, *others = inspect.signature(function).parameters.values() if function else [None]
    except ValueError:  # a NumPy function may have no signature
        return False
    return any(p and p.name == "group" and (p.default is p.empty or p.default is None) for p in others)


def with_advantages(group: ScoredGroup, function: AdvantageFunction) -> GroupMetadata:
    """For a function that asks for the group."""
    rewards = {i: reward for i, reward in enumerate(group.rewards) if reward is not None}
    values = _advantages(partial(function, group=group.only_scored()), rewards, group.prompt.id)
    return replace(group.metadata, advantages=values)


def _balance(units: dict[int, Unit], groups: Sequence[GroupMetadata], num_ranks: int) -> Iterator[tuple[int, int]]:
    """A rank for each unit. A group's units go together in chunks, the largest first, to the rank with least."""
    sizes = {i: sum(groups[group].lengths[place] for group, place in unit) for i, unit in units.items()}
    by_group = defaultdict(list)
    for i, unit in units.items():
        by_group[next(iter(unit))[0]].append(i)
    limit = (sum(sizes.values()) + sum(groups[g].prompt_length for g in by_group)) / num_ranks / CHUNKS_PER_RANK
    chunks: list[tuple[int, list[int]]] = []  # tokens and units
    for group, members in by_group.items():
        chunks.append((groups[group].prompt_length, []))
        for i in members:
            tokens, chunk = chunks.pop()
            if chunk and tokens + sizes[i] > limit:
                chunks.append((tokens, chunk))
                tokens, chunk = groups[group].prompt_length, []
            chunks.append((tokens + sizes[i], [*chunk, i]))
    loads = [(0, rank) for rank in range(num_ranks)]
    for tokens, chunk in sorted(chunks, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tokens, rank))
        yield from ((i, rank) for i in chunk)


def _advantages(function: AdvantageFunction | None, rewards: dict[int, float], row: int) -> dict[int, float]:
    if function is None or not rewards:
        return dict.fromkeys(rewards, 1.0)
    try:
        result = function(np.array(list(rewards.values()), np.float64))
    except UserError:
        raise
    except Exception as error:
        raise RunError(f"The advantage function failed on row {row}:\n{traceback.format_exc()}") from error
    values: Any = result.tolist() if hasattr(result, "tolist") else result
    fits = isinstance(values, list | tuple) and len(values) == len(rewards)
    if not fits or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise UserError(
            f"The advantage function must return {len(rewards)} finite numbers for the rewards "
            f"{list(rewards.values())} of row {row}, but it returned {result!r}."
        )
    return dict(zip(rewards, map(float, values), strict=True))
