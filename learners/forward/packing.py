"""Packs micro-batches without padding, so that a prefix which several samples share is computed once.

The samples of a micro-batch form a prefix tree, laid out depth first as one row of nodes. A system prompt, a group's
prompt and the common opening of its completions are then all the same case:

    samples  S P a b x    S P a c x    S Q d x      (x: a last token is only predicted, never read)
    nodes    S P a b c Q d
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rayrl.records import TokenSequence, common_prefix

from ..sample import Sample

Indices = NDArray[np.int64]
Bundle = tuple[Sample, ...]  # samples that must stay in one micro-batch, such as a preference pair

# Attention copies keys and values for each sample that shares them, so a shared token is cheap but not free.
MAX_SHARING = 16


@dataclass(frozen=True)
class Tree:
    token_ids: Indices  # [N], of each node
    positions: Indices  # [N], the node's depth
    ends: Indices  # [N], node j is read by the nodes j <= i < ends[j]
    paths: list[Indices]  # for each sequence, the node of each token but its last
    branches: list[Indices]  # the paths that add nodes, in the order in which they do


def build_tree(sequences: Sequence[TokenSequence]) -> Tree:
    paths: dict[int, Indices] = {}
    token_ids, positions, branches = [], [], []
    ends = np.zeros(sum(len(sequence.token_ids) for sequence in sequences), np.int64)
    size, previous, path = 0, np.empty(0, np.int32), np.empty(0, np.int64)
    # In sorted order, no earlier sequence shares more with a sequence than the one just before it.
    for i in sorted(range(len(sequences)), key=lambda i: sequences[i].token_ids[:-1].tobytes()):
        inputs = sequences[i].token_ids[:-1]
        shared = common_prefix(previous, inputs)
        added = len(inputs) - shared
        paths[i] = path = np.concatenate([path[:shared], np.arange(size, size + added)])
        size, previous = size + added, inputs
        ends[path] = size
        if added:
            token_ids.append(inputs[shared:])
            positions.append(np.arange(shared, len(inputs)))
            branches.append(path)
    in_order = [paths[i] for i in range(len(sequences))]
    return Tree(np.concatenate(token_ids, dtype=np.int64), np.concatenate(positions), ends[:size], in_order, branches)


def count_micro_batches(bundles: Sequence[Bundle], budget: int, packed: bool) -> int:
    return len(_prepare_filling(bundles, packed)(budget))


def cut(bundles: Sequence[Bundle], budget: int, packed: bool, count: int) -> list[list[Sample]]:
    """Splits the samples into up to `count` micro-batches, filled as evenly as possible.
    The largest comes first, as on the other ranks."""
    fill = _prepare_filling(bundles, packed)
    limit = bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= count)
    return [samples for _, samples in sorted(fill(limit), key=lambda part: -part[0])]


def _prepare_filling(bundles: Sequence[Bundle], packed: bool) -> Callable[[int], list[tuple[int, list[Sample]]]]:
    """Returns a function that packs the bundles under a limit on tokens, giving each micro-batch with its token count.

    A bundle over the limit gets a micro-batch to itself. Unless `packed`, padding counts and nothing is shared.
    """
    bundles = sorted(bundles, key=lambda bundle: _inputs(bundle)[0].tobytes())
    inputs = list(map(_inputs, bundles))
    alone = [_added_tokens(own, np.empty(0, np.int32)) for own in inputs]
    following = [_added_tokens(own, inputs[i - 1][0]) for i, own in enumerate(inputs)]

    def fill(limit: int) -> list[tuple[int, list[Sample]]]:
        parts: list[tuple[int, list[Sample]]] = []
        longest = num_rows = 0
        for i, bundle in enumerate(bundles):
            own_longest = max(map(len, inputs[i]))
            if parts:
                tokens, samples = parts[-1]
                longest, num_rows = max(longest, own_longest), num_rows + len(inputs[i])
                tokens = tokens + following[i] if packed else longest * num_rows
                if tokens <= limit:
                    samples += bundle
                    parts[-1] = (tokens, samples)
                    continue
            longest, num_rows = own_longest, len(inputs[i])
            parts.append((alone[i] if packed else longest * num_rows, list(bundle)))
        return parts

    return fill


def _inputs(bundle: Bundle) -> list[NDArray[np.int32]]:
    return [sequence.token_ids[:-1] for sample in bundle for sequence in sample.sequences]


def _added_tokens(bundle: Sequence[NDArray[np.int32]], previous: NDArray[np.int32]) -> int:
    """Returns an upper bound on the nodes that `bundle` adds to a tree that holds `previous`."""
    total = 0
    for inputs in bundle:
        total += max(len(inputs) - common_prefix(previous, inputs), len(inputs) // MAX_SHARING)
        previous = inputs
    return total
