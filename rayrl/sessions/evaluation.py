"""Evaluation on named sets: by generating and scoring, or for SFT and DPO by the learners' loss."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rayrl import notices
from rayrl.cluster.supervision import answer
from rayrl.errors import Refused
from rayrl.metrics import MetricAccumulator
from rayrl.prepare.preflight import Prepared
from rayrl.records import Completion, Metrics, Prompt, ScoredGroup
from rayrl.rewards.judge_inputs import as_text
from rayrl.runs.logs import RunLogs
from rayrl.seeds import derive_seed
from rayrl.storage import off_loop

from .batches import shards_and_tokens
from .handles import Group
from .sampler import on_engines
from .scores import answer_metrics, failures_in, limit_reached, without_scores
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
        self._agent, self._timeout = ready.config.agent, ready.config.cluster.timeout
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
        """Returns the cause, if the scores say less about the model than about how it was evaluated."""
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
        """The limits on length that are at their defaults, each with its value and its option."""
        limits: dict[str, str] = {}
        if not (self._config.max_new_tokens or "max_new_tokens" in self._sampling.model_fields_set):
            count = self._sampling.max_new_tokens
            limits["max_new_tokens"] = f"({count} tokens). Set eval.max_new_tokens or sampling.max_new_tokens"
        if "max_turns" not in self._agent.model_fields_set:
            limits["max_turns"] = f"({self._agent.max_turns} turns). Set agent.max_turns"
        return limits

    def _num_lost(self, group: ScoredGroup) -> int:
        """Counts the answers that have no score through no fault of the model."""
        if not group.notes:
            return sum(not completion.length for completion in group.completions)
        return sum("outage" in failures_in(notes, self._functions).values() for notes in group.notes)

    def _is_covered(self, group: ScoredGroup) -> bool:
        """Whether a reward applies to its row: one gave a score, or failed to."""
        has_failed = self._num_lost(group) > 0 or any(failures_in(notes, self._functions) for notes in group.notes)
        return has_failed or any(score is not None for score in group.scores)

    async def _answer_all(self, prompts: Sequence[Prompt]) -> list[ScoredGroup]:
        groups = await on_engines(self._engines, self._answer, prompts)
        return [group or self._unanswered(prompt) for prompt, group in zip(prompts, groups, strict=True)]

    async def _answer(self, prompt: Prompt, engine: int) -> ScoredGroup:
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
            *_, group = await self._rewards.score([await self._engines.generate(engine, request)], evaluation=True)
        except Refused:
            return self._unanswered(prompt)
        return await answer(group, self._timeout)

    def _unanswered(self, prompt: Prompt) -> ScoredGroup:
        nothing = Completion(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, bool))
        unscored = (None,) * self._config.samples
        return ScoredGroup(prompt, (nothing,) * self._config.samples, unscored, unscored)


class LossEvaluator:
    sample = None

    def __init__(self, ready: Prepared, cluster: Cluster) -> None:
        self._sets, self._objective, self._cluster = ready.data.eval_sets, ready.objective, cluster

    async def __call__(self, step: int) -> Metrics:
        results, learners = {}, self._cluster.learners
        for name, rows in self._sets.items():
            metrics = MetricAccumulator()
            for start in range(0, len(rows), ROWS_PER_CALL):
                groups = list(map(Group.of_row, rows[start : start + ROWS_PER_CALL]))
                placed = await shards_and_tokens(groups, self._objective, learners.num_shards, self._cluster.rewards)
                metrics.merge(await learners.evaluate(*placed))
            results[name] = metrics.means()
        return _named(results)


def _sample(group: ScoredGroup) -> tuple[str, str]:
    prompt, first = group.prompt, group.completions[0]
    if first.episode and (turns := first.episode.messages[max(0, first.episode.num_opening - 1) :]):
        return turns[0]["content"], "\n" + as_text(turns[1:]).rstrip()
    return prompt.content if isinstance(prompt.content, str) else prompt.text, first.text


def _named(results: Mapping[str, Metrics]) -> Metrics:
    """Puts the first set's metrics under `eval/`, and with several sets, each one's also under `eval/NAME/`."""
    metrics = {f"eval/{key}": value for key, value in next(iter(results.values()), {}).items()}
    if len(results) > 1:
        metrics |= {f"eval/{name}/{key}": value for name, values in results.items() for key, value in values.items()}
    return metrics
