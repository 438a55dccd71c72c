"""One rank's part in a training step, for every algorithm and backend."""

import math
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from rayrl.algorithms import LossInput
from rayrl.algorithms.objective import Objective
from rayrl.algorithms.plan import Share, Unit
from rayrl.algorithms.roles import OLD, OLD_TRUNCATED, REFERENCE, SAMPLER, Role
from rayrl.cluster import progress
from rayrl.config import Config
from rayrl.config.model import ModelConfig
from rayrl.device import Device
from rayrl.errors import RunError, UserError
from rayrl.records import Distribution, Key, Metrics, StepSettings, Tokens

from . import mesh
from .backends import create_backend
from .forward.packing import count_micro_batches, cut
from .forward.passes import ForwardPass, MicroBatch, TokenLogprobs
from .sample import Sample
from .tally import Tally

# What a rank computes, to no effect, when it has no samples but must keep pace with the others.
FILLER = Sample.of_tokens([0, 0])


class Abandoned(Exception):
    """The step was given up before its first update, so no weight or moment has changed.

    Its argument is the error of the loss function, if that is why.
    """


@dataclass
class _Step:
    settings: StepSettings
    samples: dict[Key, Sample]
    updated: bool = False  # the policy has moved on from `old`
    failure: UserError | RunError | None = None  # of the loss function, on this rank
    tally: Tally = field(default_factory=Tally)


class Learner:
    """Every rank makes the same calls, but for `abandon`, each with its own share, and gets the same result."""

    def __init__(self, config: Config, objective: Objective, device: Device) -> None:
        self._objective = objective
        self._budget = config.learner.micro_batch_tokens or device.micro_batch_tokens
        self._untruncated = Distribution(objective.distribution.temperature)
        self._abandoning = self._updating = False

        self.backend = create_backend(config, device)
        roles = sorted(objective.roles - {OLD}, key=attrgetter("column"))
        self._frozen = {role.column: self.backend.frozen(_model_of(role, config)) for role in roles}
        models = [self.backend.policy, *self._frozen.values()]
        self._forward = ForwardPass(models, self.backend.torch_device, bfloat16=config.model.dtype == "bfloat16")
        self.notices: list[str] = []
        if not self._forward.packed:
            self.notices.append(
                f"{config.model.name} cannot be packed, so the learner pads its micro-batches. The updates are the "
                "same, but take more time and memory: lower learner.micro_batch_tokens if memory runs out."
            )
        if not objective.is_regularised and (config.loss.kl_coeff or config.loss.entropy_coeff):
            self.notices.append(f"loss.kl_coeff and loss.entropy_coeff have no effect under algo {config.algo}.")

    def train(self, settings: StepSettings, share: Share, tokens: Tokens) -> Metrics:
        """Raises Abandoned."""
        step, first_pass = self._begin(settings, share, tokens), share.passes[0]
        if OLD in self._objective.roles and len(first_pass) > 1:  # the first update sees the old policy itself
            self._write_old([unit for update in first_pass[1:] for unit in update.units], step)
        updates, applied = list(chain(*share.passes)), Tally()
        for update in updates:
            total = 0.0
            for batch in self._micro_batches(update.units, step):
                loss = self._loss(batch, step) / update.denominator
                self.backend.backward(loss)
                total += loss.item()
                del loss  # its graph's small nodes lie between the freed activations, and would keep them from reuse
            self._updating = True  # before the last look, so that `abandon` never promises too much
            self._give_up_if_asked(step)
            norm, step.updated = self.backend.step(settings.lr), True
            if math.isfinite(norm):
                applied.add("train/loss", sum(mesh.from_all_ranks(total)))
                applied.add("train/grad_norm", norm)
        self._updating = False

        tally = step.tally.over_ranks()
        return {
            "train/loss": 0.0,
            "train/grad_norm": 0.0,
            **applied.means(),
            **tally.means(),
            "train/lr": settings.lr,
            "train/skipped_updates": len(updates) - applied.counts["train/grad_norm"],
            "train/empty_updates": float(not updates),
            "train/tokens_computed": tally.sums["train/tokens_computed"],
        }

    def abandon(self) -> bool:
        """From another thread, on any one rank: no step is to be begun. False if one has begun its updates."""
        self._abandoning = True
        return not self._updating

    @torch.no_grad()
    def evaluate(self, share: Share, tokens: Tokens) -> tuple[Metrics, Metrics]:
        """Sums and weights of the SFT or DPO metrics. Add each up over the batches, then divide."""
        step, updates = self._begin(StepSettings(version=0, lr=0.0), share, tokens), share.passes[0]
        batches = (batch for update in updates for batch in self._micro_batches(update.units, step))
        total = sum(float(self._loss(batch, step)) for batch in batches)
        tally = step.tally.over_ranks()
        sums = {"loss": sum(mesh.from_all_ranks(total))}
        weights = {"loss": float(sum(update.denominator for update in updates))}
        for name, source in (("accuracy", "train/preference_accuracy"), ("reward_margin", "train/reward_margin")):
            if source in tally.sums:
                sums[name], weights[name] = tally.sums[source], tally.counts[source]
        return sums, weights

    @torch.no_grad()
    def token_logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The policy's log-probs of `token_ids[1:]`, at temperature 1."""
        batch = self._forward.prepare([Sample.of_tokens(token_ids)])
        return self._forward(self.backend.policy, batch, Distribution()).logprobs[0].tolist()

    def _begin(self, settings: StepSettings, share: Share, tokens: Tokens) -> _Step:
        """Frozen roles read the policy's own micro-batches, so that equal weights give equal bits."""
        step = _Step(settings, {key: Sample.of(*tokens[key], value) for key, value in share.advantages.items()})
        for column, model in self._frozen.items():
            for update in share.passes[0]:
                for batch in self._micro_batches(update.units, step):
                    batch.write(column, self._forward(model, batch, self._untruncated).logprobs)
        return step

    @torch.no_grad()
    def _write_old(self, units: Sequence[Unit], step: _Step) -> None:
        for batch in self._micro_batches(units, step):
            self._run_policy(batch, step)

    def _micro_batches(self, units: Sequence[Unit], step: _Step) -> Iterator[MicroBatch]:
        """As many as the busiest rank needs, filled evenly; at least a filler."""
        samples, packed = [tuple(step.samples[key] for key in unit) for unit in units], self._forward.packed
        num_rounds = max(1, *mesh.from_all_ranks(count_micro_batches(samples, self._budget, packed)))
        own = cut(samples, self._budget, packed, num_rounds) or [[FILLER]]
        for number in range(num_rounds):
            self._give_up_if_asked(step)
            if number < len(own) or self.backend.lockstep:
                yield self._forward.prepare(own[number] if number < len(own) else [FILLER])
            progress.advance()

    def _give_up_if_asked(self, step: _Step) -> None:
        if not step.updated and (causes := list(filter(None, mesh.from_all_ranks(step.failure or self._abandoning)))):
            self._updating = False
            raise Abandoned(next((cause for cause in causes if isinstance(cause, Exception)), None))

    def _run_policy(self, batch: MicroBatch, step: _Step) -> TokenLogprobs:
        """Until its first update the policy is the old one, and is compared with the sampler."""
        distribution = self._untruncated if step.updated else self._objective.distribution
        found = self._forward(self.backend.policy, batch, distribution)
        if batch.samples[0] is FILLER:
            return found
        step.tally.add("train/tokens_computed", batch.inputs["input_ids"].numel())
        if not step.updated and OLD in self._objective.roles:
            batch.write(OLD.column, found.logprobs)
            batch.write(OLD_TRUNCATED, found.truncated_logprobs)
        if not step.updated and SAMPLER in batch.samples[0].columns:
            for sample, values in zip(batch.samples, batch.rows_of(found.truncated_logprobs), strict=True):
                name = "policy/logprob_gap" if sample.version == step.settings.version else "policy/stale_logprob_gap"
                step.tally.add(name, float(np.abs(values - sample.columns[SAMPLER]).sum()), len(values))
        return found

    def _loss(self, batch: MicroBatch, step: _Step) -> Tensor:
        found = self._run_policy(batch, step)
        if batch.samples[0] is FILLER:
            return found.logprobs.sum() * 0
        columns = {OLD.column: found.logprobs.detach(), "entropy": found.entropy} | batch.columns()
        advantages = found.logprobs.new_tensor([[sample.advantage] for sample in batch.samples])
        old, ref = columns[OLD.column], columns.get(REFERENCE.column)
        rows, metrics = [sample.row or {} for sample in batch.samples], {"policy/entropy": found.entropy}
        inputs = LossInput(
            found.logprobs, old, ref, advantages, batch.mask, metrics, columns, rows, step.settings.version
        )
        try:
            total = self._objective.total(inputs, step.settings.kl_coeff)
        except Exception as error:
            if step.updated or not torch.is_grad_enabled():
                raise
            # The ranks give the step up together, so that the run can still be saved.
            detail = f"The loss function failed:\n{traceback.format_exc().rstrip()}"
            step.failure = error if isinstance(error, UserError) else RunError(detail)
            return found.logprobs.sum() * 0
        for name, values in inputs.metrics.items():
            step.tally.add_values(name, values[batch.mask] if values.shape == old.shape else values)
        return total


def _model_of(role: Role, config: Config) -> ModelConfig | None:
    if role.option is None:
        return None
    return config.model.model_copy(update={"name": attrgetter(role.option)(config), "revision": None})
