"""Turns a judge's verdicts on a group's pairs into scores."""

import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .results import Failure, Result, Score

Pair = tuple[int, int]


class Winners(list[Any]):
    """A judge's result, with what it has to report."""

    metrics: Mapping[str, float] = {}


def pairs_to_judge(texts: Sequence[str]) -> list[Pair]:
    """Returns all pairs of different texts.
    Equal texts tie unasked, or a judge's liking for one position would pick a winner."""
    return [(first, second) for second in range(len(texts)) for first in range(second) if texts[first] != texts[second]]


def read_winners(result: Any, texts: Sequence[str]) -> list[Result]:
    """Returns each completion's share of wins against the others; a tie is half a win.

    A Failure in place of a winner is a pair with no verdict. The completions that have all their verdicts are then
    scored among themselves.
    """
    pairs, winners = pairs_to_judge(texts), result.tolist() if hasattr(result, "tolist") else result
    if not (isinstance(winners, list | tuple) and len(winners) == len(pairs) and all(map(_is_verdict, winners))):
        detail = f"It returned {reprlib.repr(result)}, not a list of {len(pairs)} winners, each 0, 1 or None."
        return [Failure("invalid", detail)] * len(texts)
    verdicts = dict(zip(pairs, winners, strict=True))
    lost = _without_verdicts(verdicts)
    num_rivals = len(texts) - len(lost) - 1
    if lost and num_rivals < 1:
        return [replace(next(iter(lost.values())), kind="outage")] * len(texts)
    lead = [0] * len(texts)  # wins less losses
    for pair, winner in verdicts.items():
        if winner is not None and lost.keys().isdisjoint(pair):
            lead[pair[int(winner)]] += 1
            lead[pair[1 - int(winner)]] -= 1
    metrics = result.metrics if isinstance(result, Winners) else {}
    return [lost.get(i) or Score(0.5 + each / (2 * max(num_rivals, 1)), dict(metrics)) for i, each in enumerate(lead)]


def _is_verdict(winner: Any) -> bool:
    return isinstance(winner, Failure) or (winner.tolist() if hasattr(winner, "tolist") else winner) in (0, 1, None)


def _without_verdicts(verdicts: Mapping[Pair, Any]) -> dict[int, Failure]:
    """Returns the completions to leave out so that no pair lacks a verdict, those in most such pairs first.
    One is to blame only if it alone failed against every other."""
    missing = {pair: verdict for pair, verdict in verdicts.items() if isinstance(verdict, Failure)}
    num_pairs = Counter(index for pair in verdicts for index in pair)
    lost: dict[int, Failure] = {}
    while counts := Counter(index for pair in missing for index in pair):
        worst = [index for index, count in counts.items() if count == max(counts.values())]
        for index in worst:
            own = [failure for pair, failure in missing.items() if index in pair]
            is_to_blame = len(worst) == 1 and len(own) == num_pairs[index] and all(f.kind != "outage" for f in own)
            lost[index] = own[0] if is_to_blame else replace(own[0], kind="outage")
        missing = {pair: failure for pair, failure in missing.items() if lost.keys().isdisjoint(pair)}
    return lost
