"""One rank's part in a training step, for every algorithm and backend."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayrl import notices
from rayrl.algorithms import LossInput
from rayrl.algorithms.auxiliary import ADVANTAGES, OLD, OLD_TRUNCATED, REFERENCE, SAMPLER, AuxiliaryModel
from rayrl.algorithms.losses import ValueInput
from rayrl.algorithms.objective import Objective
from rayrl.algorithms.sharding import Share, Unit, Update
from rayrl.cluster import progress
from rayrl.config import Config
from rayrl.config.model import TeacherConfig
from rayrl.device import Device
from rayrl.errors import RunError, UserError
from rayrl.models.vision import Vision
from rayrl.records import Distribution, Key, Metrics, StepSettings, Tokens
from rayrl.storage import is_url

from . import mesh
from .backends import Backend, Model, create_backend
from .forward.images import Towers
from .forward.micro_batch import MicroBatch
from .forward.packing import count_micro_batches, cut
from .forward.passes import ForwardPass, TokenLogprobs
from .metrics import MetricAccumulator
from .sample import Sample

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
    tally: MetricAccumulator = field(default_factory=MetricAccumulator)


@dataclass(frozen=True)
class _Trained:
    """A model with an optimizer."""

    name: str  # that its metrics begin with
    backend: Backend
    loss: Callable[[MicroBatch, _Step], Tensor]
    lr: float | None = None  # if it is not the step's


class Learner:
    """Every rank makes the same calls, but for `abandon`, each with its own share, and gets the same result."""

    def __init__(self, config: Config, objective: Objective, device: Device) -> None:
        self._objective = objective
        self._untruncated = Distribution(objective.distribution.temperature)
        self._abandoning = self._updating = False

        self.backend = create_backend(config, device, objective.head)
        self._main = _Trained("train", self.backend, self._loss if objective.head == "tokens" else self._value_loss)
        self.others: list[_Trained] = []
        self._readers: dict[str, Model] = {}  # by the column that each writes
        self._warmup_steps = 0  # in which only the others are trained
        for role in sorted(objective.auxiliary - {OLD}, key=attrgetter("column")):
            self._add(role, config, device)
        models = [self.backend.policy, *self._readers.values()]
        asked = mesh.sequence_ranks(config.learner.sequence_parallel, device.kind)
        place, self.vision = self.backend.torch_device, Vision.of(config.model, config.data)
        modules = [model.module for model in models]
        self._towers = Towers(self.vision, modules, place, self.backend.lockstep) if self.vision else None
        self._forward = ForwardPass(models, place, asked, self._towers, config.model.dtype == "bfloat16")
        self.sequence_ranks = self._forward.ranks
        self._budget = (config.learner.micro_batch_tokens or device.micro_batch_tokens) * self.sequence_ranks.size
        self.notices: list[str] = []
        if not self._forward.packed:
            self.notices.append(notices.NOT_PACKED.format(model=config.model.name))
        if self.sequence_ranks != asked:
            self.notices.append(notices.NO_SEQUENCE_PARALLELISM.format())

    def train(self, settings: StepSettings, share: Share, tokens: Tokens) -> Metrics:
        """Raises Abandoned."""
        step, first_pass = self._begin(settings, share, tokens), share.passes[0]
        trained = [self._main] * (settings.version >= self._warmup_steps) + self.others
        # The first update sees the old policy itself, which is too late only for an estimate of the advantages.
        early = first_pass if self._objective.estimates_from_old else first_pass[1:] if self._main in trained else []
        if OLD in self._objective.auxiliary and early:
            self._write_old([unit for update in early for unit in update.units], step)
        estimates = self._objective.estimate(list(step.samples.values()), settings.kl_coeff, self.sequence_ranks.total)
        updates, applied, num_skipped = list(chain(*share.passes)), MetricAccumulator(), 0
        for update in updates:
            totals = [self._accumulate(model, update, step) for model in trained]
            self._updating = True  # before the last look, so that `abandon` never promises too much
            self._give_up_if_asked(step)
            for model, total in zip(trained, totals, strict=True):
                norm, step.updated = model.backend.step(settings.lr if model.lr is None else model.lr), True
                num_skipped += not math.isfinite(norm)
                if math.isfinite(norm):
                    applied.add(f"{model.name}/loss", self.sequence_ranks.total(total))
                    applied.add(f"{model.name}/grad_norm", norm)
        self._updating = False

        tally = step.tally.over_ranks(self.sequence_ranks)
        return {
            "train/loss": 0.0,
            "train/grad_norm": 0.0,
            **estimates,
            **applied.means(),
            **tally.means(),
            "train/lr": settings.lr,
            "train/skipped_updates": float(num_skipped),
            "train/empty_updates": float(not updates),
            "train/tokens_computed": tally.sums["train/tokens_computed"],
        }

    def save(self, folder: Path) -> dict[str, str]:
        """Returns the SHA-256 of this rank's files, by their paths in the folder."""
        checksums = self.backend.save(folder)
        for model in self.others:
            if not is_url(folder):
                mesh.on_all_ranks(partial((folder / model.name).mkdir, exist_ok=True))
            checksums |= {
                f"{model.name}/{name}": each for name, each in model.backend.save(folder / model.name).items()
            }
        return checksums

    def load(self, folder: Path) -> None:
        self.backend.load(folder)
        for model in self.others:
            model.backend.load(folder / model.name)

    def abandon(self) -> bool:
        """From another thread, on any one rank: no step is to be begun. False if one has begun its updates."""
        self._abandoning = True
        return not self._updating

    @torch.no_grad()
    def evaluate(self, share: Share, tokens: Tokens) -> tuple[Metrics, Metrics]:
        """Sums and weights of an offline algorithm's metrics. Add each up over the batches, then divide."""
        step, updates = self._begin(StepSettings(version=0, lr=0.0), share, tokens), share.passes[0]
        batches = (batch for update in updates for batch in self._micro_batches(update.units, step))
        total = sum(float(self._main.loss(batch, step)) for batch in batches)
        tally = step.tally.over_ranks(self.sequence_ranks)
        sums = {"loss": self.sequence_ranks.total(total)}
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

    def _add(self, role: AuxiliaryModel, config: Config, device: Device) -> None:
        section, model = getattr(config, role.name, None), config.model_of(role)
        if role.loss:
            assert section is not None
            backend = create_backend(config.model_copy(update={"model": model}), device, role.head)
            self.others.append(
                _Trained(role.name, backend, partial(self._value_loss, role=role), section.rate(config.optim.lr))
            )
            self._readers[role.column], self._warmup_steps = backend.policy, section.warmup_steps
        elif not (isinstance(section, TeacherConfig) and section.num_actors):  # else its column comes with the tokens
            self._readers[role.column] = self.backend.frozen(model if role.option else None)

    @torch.no_grad()
    def _begin(self, settings: StepSettings, share: Share, tokens: Tokens) -> _Step:
        """Roles read the policy's own micro-batches, so that equal weights give equal bits."""
        ids = self._towers.begin_step() if self._towers else None
        step = _Step(settings, {key: Sample.of(tokens[key], value, ids) for key, value in share.advantages.items()})
        for column, model in self._readers.items():
            for update in share.passes[0]:
                for batch in self._micro_batches(update.units, step):
                    batch.write(column, self._forward.output(model, batch, self._untruncated))
        return step

    def _accumulate(self, model: _Trained, update: Update, step: _Step) -> float:
        """Adds up the update's gradient, and returns this rank's part of its loss."""
        total = 0.0
        for batch in self._micro_batches(update.units, step):
            loss = model.loss(batch, step) / update.denominator
            model.backend.backward(loss)
            total += loss.item()
            del loss  # its graph's small nodes lie between the freed activations, and would keep them from reuse
        return total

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
        step.tally.add("train/tokens_computed", batch.num_tokens)
        if not step.updated and OLD in self._objective.auxiliary:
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
        advantages = columns.get(ADVANTAGES, found.logprobs.new_tensor([[each.advantage] for each in batch.samples]))
        old, ref = columns[OLD.column], columns.get(REFERENCE.column)
        rows, metrics = [sample.row or {} for sample in batch.samples], {"policy/entropy": found.entropy}
        inputs = LossInput(
            found.logprobs, old, ref, advantages, batch.mask, metrics, columns, rows, step.settings.version
        )
        return self._guarded(
            partial(self._objective.total, kl_coeff=step.settings.kl_coeff), inputs, found.logprobs, step
        )

    def _value_loss(self, batch: MicroBatch, step: _Step, role: AuxiliaryModel | None = None) -> Tensor:
        """Of a role, or else of the main model."""
        values = self._forward.output(
            self._readers[role.column] if role else self.backend.policy, batch, Distribution()
        )
        if batch.samples[0] is FILLER:
            return values.sum() * 0
        inputs = ValueInput(values, batch.mask, {}, batch.columns(), [sample.row or {} for sample in batch.samples])
        if role:
            return self._guarded(partial(self._objective.total_of, role), inputs, values, step)
        step.tally.add("train/tokens_computed", batch.num_tokens)
        return self._guarded(partial(self._objective.total, kl_coeff=0.0), inputs, values, step)

    def _guarded(self, total_of: Callable[[Any], Tensor], inputs: Any, output: Tensor, step: _Step) -> Tensor:
        try:
            total = total_of(inputs)
        except Exception as error:
            if step.updated or not torch.is_grad_enabled():
                raise
            # The ranks give the step up together, so that the run can still be saved.
            detail = f"The loss function failed:\n{traceback.format_exc().rstrip()}"
            step.failure = error if isinstance(error, UserError) else RunError(detail)
            return output.sum() * 0
        for name, values in inputs.metrics.items():
            step.tally.add_values(name, values[inputs.mask] if values.shape == inputs.mask.shape else values)
        return total
