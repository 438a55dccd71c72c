"""Evaluation on named sets: by generating and scoring, or for SFT and DPO by the learners' loss."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rayrl import notices
from rayrl.cluster.supervision import ActorLost
from rayrl.errors import Refused
from rayrl.prepare.preflight import Prepared
from rayrl.records import Completion, Metrics, Prompt, ScoredGroup
from rayrl.rewards.judge_inputs import as_text
from rayrl.runs.logs import RunLogs
from rayrl.sampling import MAX_LAUNCHES
from rayrl.seeds import derive_seed
from rayrl.storage import off_loop

from .scores import answer_metrics, failures_in, limit_reached, without_scores
from .trainer import Trainer
from .wiring import Cluster

ROWS_PER_CALL = 256
MAX_LOST_SHARE = 0.01  # of an evaluation's answers; so few count as wrong


class AnswerEvaluator:
    def __init__(self, ready: Prepared, cluster: Cluster, logs: RunLogs) -> None:
        assert ready.rewards is not None
        self._sets, self._seed, self._logs = ready.data.eval_sets, ready.config.seed, logs
        self._config, self._sampling = ready.config.eval, ready.config.sampling
        self._engines, self._rewards = cluster.engines, cluster.rewards
        self._functions = {reward.name: reward.is_scoring for reward in ready.rewards.in_use(evaluation=True)}
        self._agent = ready.config.agent
        self.sample: tuple[str, str] | None = None  # a prompt and its answer, from the last evaluation

    async def __call__(self, step: int) -> Metrics:
        results = {}
        for name, prompts in self._sets.items():
            groups = await self._answer_all(prompts)
            await off_loop(self._logs.write_answers, step, name, groups)
            results[name] = answer_metrics(groups, self._config.samples, self._functions)
            if cause := self._why_no_accuracy(groups):
                notices.NO_ACCURACY(name=name, step=step, cause=cause)
                results[name] = without_scores(results[name])
            self.sample = _sample(groups[0])
        return _named(results)

    def _why_no_accuracy(self, groups: Sequence[ScoredGroup]) -> str | None:
        """The cause, if the scores say less about the model than about how it was evaluated."""
        completions = [completion for group in groups for completion in group.completions]
        if (num_lost := sum(map(self._num_lost, groups))) > max(1, MAX_LOST_SHARE * len(completions)):
            return f"{num_lost:,} of {len(completions):,} answers were lost to an outage, or refused by an engine"
        covered = {group.prompt.source for group in groups if self._is_covered(group)}
        if source := next((group.prompt.source for group in groups if group.prompt.source not in covered), None):
            return f"no reward scores the answers to the rows of {source}"
        unchosen = self._unchosen_limits
        cut = Counter(limit for limit in map(limit_reached, completions) if limit and limit in unchosen)
        if (share := cut.total() / len(completions)) > 0.5:
            limit = unchosen[cut.most_common(1)[0][0]]
            return f"{share:.0%} of its answers were cut off, at a limit that you did not choose {limit}"
        return None

    @property
    def _unchosen_limits(self) -> dict[str, str]:
        """Those that are at their defaults, each with its value and its option."""
        limits: dict[str, str] = {}
        if not (self._config.max_new_tokens or "max_new_tokens" in self._sampling.model_fields_set):
            count = self._sampling.max_new_tokens
            limits["max_new_tokens"] = f"({count} tokens). Set eval.max_new_tokens or sampling.max_new_tokens"
        if "max_turns" not in self._agent.model_fields_set:
            limits["max_turns"] = f"({self._agent.max_turns} turns). Set agent.max_turns"
        return limits

    def _num_lost(self, group: ScoredGroup) -> int:
        """The answers that have no score through no fault of the model."""
        if not group.notes:
            return sum(not len(completion.token_ids) for completion in group.completions)
        return sum("outage" in failures_in(notes, self._functions).values() for notes in group.notes)

    def _is_covered(self, group: ScoredGroup) -> bool:
        """Whether a reward applies to its row: one gave a score, or failed to."""
        has_failed = self._num_lost(group) > 0 or any(failures_in(notes, self._functions) for notes in group.notes)
        return has_failed or any(score is not None for score in group.scores)

    async def _answer_all(self, prompts: Sequence[Prompt]) -> list[ScoredGroup]:
        groups: dict[int, ScoredGroup] = {}
        for _ in range(MAX_LAUNCHES):
            if not (missing := [row for row in range(len(prompts)) if row not in groups]):
                break
            await self._engines.recover()
            engines = itertools.cycle(sorted(self._engines.available))
            answers = await asyncio.gather(*(self._answer(prompts[row], next(engines)) for row in missing))
            groups |= {row: answer for row, answer in zip(missing, answers, strict=True) if answer}
        return [groups.get(row) or self._unanswered(prompt) for row, prompt in enumerate(prompts)]

    async def _answer(self, prompt: Prompt, engine: int) -> ScoredGroup | None:
        """None if it is to be tried again."""
        config, sampling = self._config, self._sampling
        default = sampling.temperature if config.samples > 1 else 0.0
        request = replace(
            sampling.request(prompt, config.samples, derive_seed(self._seed, "eval", prompt.id)),
            max_new_tokens=config.max_new_tokens or sampling.max_new_tokens,
            temperature=default if config.temperature is None else config.temperature,
            top_p=config.top_p or sampling.top_p,
            urgent=True,
        )
        try:
            _, group = await self._rewards.score([await self._engines.generate(engine, request)], evaluation=True)
            return (await self._rewards.fetch([group]))[0]
        except Refused:
            return self._unanswered(prompt)
        except ActorLost:
            return None

    def _unanswered(self, prompt: Prompt) -> ScoredGroup:
        nothing = Completion(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, bool))
        unscored = (None,) * self._config.samples
        return ScoredGroup(prompt, (nothing,) * self._config.samples, unscored, unscored)


class LossEvaluator:
    sample = None

    def __init__(self, sets: Mapping[str, Sequence[ScoredGroup]], trainer: Trainer) -> None:
        self._sets, self._trainer = sets, trainer

    async def __call__(self, step: int) -> Metrics:
        results = {}
        for name, rows in self._sets.items():
            sums: Counter[str] = Counter()
            weights: Counter[str] = Counter()
            for start in range(0, len(rows), ROWS_PER_CALL):
                more_sums, more_weights = await self._trainer.evaluate(rows[start : start + ROWS_PER_CALL])
                sums.update(more_sums)
                weights.update(more_weights)
            results[name] = {key: sums[key] / weight for key, weight in weights.items() if weight}
        return _named(results)


def _sample(group: ScoredGroup) -> tuple[str, str]:
    prompt, first = group.prompt, group.completions[0]
    if first.episode and (turns := first.episode.messages[max(0, first.episode.num_opening - 1) :]):
        return turns[0]["content"], "\n" + as_text(turns[1:]).rstrip()
    return prompt.content if isinstance(prompt.content, str) else prompt.text, first.text


def _named(results: Mapping[str, Metrics]) -> Metrics:
    """The first set's metrics go under `eval/`; with several sets, each one's also go under `eval/NAME/`."""
    metrics = {f"eval/{key}": value for key, value in next(iter(results.values()), {}).items()}
    if len(results) > 1:
        metrics |= {f"eval/{name}/{key}": value for name, values in results.items() for key, value in values.items()}
    return metrics
