"""Splits a batch into minibatches and over the ranks, from its completions' advantages and lengths alone."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rayrl.records import GroupMetadata, Key
from rayrl.seeds import derive_seed

from .advantages import group_advantages, whitened
from .objective import Objective

# What is never split across minibatches, ranks or micro-batches: one completion, or a chosen and a rejected one.
# Each has its advantage: in a pair 1 and -1, or 0 for both in a tie.
LossUnit = dict[Key, float]

CHUNKS_PER_RANK = 4  # more would balance the ranks better, and compute a prompt on more of them


class Minibatch(NamedTuple):
    units: list[LossUnit]  # those that one rank holds
    denominator: int  # of the loss, over all ranks


@dataclass
class Shard:
    """One rank's part of a batch. A completion stays on its rank in every epoch, so its columns never travel."""

    epochs: list[list[Minibatch]]
    untrained: list[LossUnit] = field(default_factory=list)  # in no minibatch, as for want of a reward
    columns: dict[Key, dict[str, Any]] = field(default_factory=dict)  # the loop's own, each a number or an array
    column_names: frozenset[str] = frozenset()  # of those, also on a rank that has no completion
    rows: dict[Key, Mapping[str, Any]] = field(default_factory=dict)  # of token sequences, which each have their own
    has_rewards: bool = True
    has_advantages: bool = True
    is_weighted: bool = False  # the loop gave advantages other than 1

    @property
    def minibatches(self) -> list[Minibatch]:
        return [minibatch for epoch in self.epochs for minibatch in epoch]

    @property
    def units(self) -> list[LossUnit]:
        """Those that are trained on."""
        return [unit for minibatch in self.epochs[0] for unit in minibatch.units]

    @property
    def advantages(self) -> dict[Key, float]:
        """The advantage of every completion that the rank holds."""
        return {key: value for unit in self.units + self.untrained for key, value in unit.items()}


def shard_batch(
    groups: Sequence[GroupMetadata],
    objective: Objective,
    num_ranks: int,
    *,
    advantages: Sequence[Mapping[int, float]] | None = None,
    minibatches: int = 1,
    epochs: int = 1,
    shuffle: tuple[int, int] | None = None,
    whole: bool = True,
) -> list[Shard]:
    """Returns each rank's shard. `shuffle` is the run's seed and the step. A small batch gives fewer minibatches,
    and none that is empty. Unless the batch is to be `whole`, what the objective would skip goes to no rank."""
    units, skips_zeros = make_units(groups, objective, advantages), objective.skips_zeros
    rank_of: dict[int, int] = {}
    shards = [Shard([[] for _ in range(epochs)]) for _ in range(num_ranks)]
    for epoch in range(epochs if units else 0):
        order = np.arange(len(units))
        if shuffle:
            np.random.default_rng(derive_seed(shuffle[0], "updates", shuffle[1], epoch)).shuffle(order)
        for part in map(np.ndarray.tolist, np.array_split(order, min(minibatches, len(units)))):
            if epoch == 0:  # those that the loss will skip must not count in the balance of the others
                skipped = {i: units[i] for i in part if skips_zeros and not any(units[i].values())}
                loads = [(0, rank) for rank in range(num_ranks)]
                rank_of.update(_balance({i: units[i] for i in part if i not in skipped}, groups, loads))
                rank_of.update(_balance(skipped if whole else {}, groups, loads))
            num_tokens = sum(groups[group].num_trained[place] for i in part for group, place in units[i])
            for shard in shards:
                shard.epochs[epoch].append(Minibatch([], objective.denominator(len(part), num_tokens)))
            for i in filter(rank_of.__contains__, part):
                shards[rank_of[i]].epochs[epoch][-1].units.append(units[i])
    trained = {key for unit in units for key in unit}
    keys = ((g, i) for g, group in enumerate(groups) for i, count in enumerate(group.num_trained) if count)
    others = dict(enumerate({key: 0.0} for key in keys if whole and key not in trained))
    for i, rank in _balance(others, groups, [(0, rank) for rank in range(num_ranks)]):
        shards[rank].untrained.append(others[i])
    return shards


def make_units(
    groups: Sequence[GroupMetadata], objective: Objective, advantages: Sequence[Mapping[int, float]] | None = None
) -> list[LossUnit]:
    """Returns all that counts in the loss's denominators: the completions with an advantage and a token to train on.
    `advantages`, by group and place, replace the algorithm's."""
    algorithm, units = objective.algorithm, []
    masks_truncated = objective.config.mask_truncated and algorithm.online
    for number, group in enumerate(groups):
        if advantages:
            values = advantages[number]
        else:
            values = group.scored if algorithm.pairwise else group_advantages(algorithm.advantage, group)
        usable = [i for i in values if group.num_trained[i] and not (masks_truncated and group.truncated[i])]
        if not algorithm.pairwise:
            units += [{(number, i): values[i]} for i in usable]
        elif len(usable) >= 2:
            best = max(usable, key=values.__getitem__)
            worst = min((i for i in usable if i != best), key=values.__getitem__)
            sign = float(values[best] > values[worst])
            units.append({(number, best): sign, (number, worst): -sign})
    if algorithm.whiten and units and not advantages:
        keys, raw = zip(*(item for unit in units for item in unit.items()), strict=True)
        white = whitened(np.array(raw), np.array([groups[group].num_trained[place] for group, place in keys]))
        units = [{key: value} for key, value in zip(keys, white.tolist(), strict=True)]
    return units


def _balance(
    units: dict[int, LossUnit], groups: Sequence[GroupMetadata], loads: list[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yields a rank for each unit. A group's units go together in chunks, the largest first, to the rank with least.
    `loads` is a heap of each rank's tokens, which it adds to."""
    sizes = {i: sum(groups[group].lengths[place] for group, place in unit) for i, unit in units.items()}
    by_group = defaultdict(list)
    for i, unit in units.items():
        by_group[next(iter(unit))[0]].append(i)
    limit = (sum(sizes.values()) + sum(groups[g].prompt_length for g in by_group)) / len(loads) / CHUNKS_PER_RANK
    chunks: list[tuple[int, list[int]]] = []  # tokens and units
    for group, members in by_group.items():
        chunks.append((groups[group].prompt_length, []))
        for i in members:
            tokens, chunk = chunks.pop()
            if chunk and tokens + sizes[i] > limit:
                chunks.append((tokens, chunk))
                tokens, chunk = groups[group].prompt_length, []
            chunks.append((tokens + sizes[i], [*chunk, i]))
    for tokens, chunk in sorted(chunks, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tokens, rank))
        yield from ((i, rank) for i in chunk)
