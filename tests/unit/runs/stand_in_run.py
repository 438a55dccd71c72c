"""The real offline loop, checkpoints and exports, around learners whose one weight counts their updates."""

import asyncio
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from rayrl import storage
from rayrl.loops.offline import train_offline
from rayrl.runs import RunFolder
from rayrl.runs.model_upload import INDEX, upload_model
from rayrl.sessions.run import Run
from rayrl.sessions.stop import StopRequest
from tests.unit.runs.samples import make_config

SHARDS = ("model-00001.safetensors", "model-00002.safetensors")


class Learners:
    in_mid_step, weight = False, 0

    async def save(self, folder):
        checksum = await storage.off_loop(storage.write, folder / "weight", str(self.weight).encode())
        return {"weight": checksum}

    async def load(self, folder):
        self.weight = int(await storage.off_loop(storage.read, folder / "weight"))

    async def export(self, folder):
        index = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})
        with tempfile.TemporaryDirectory() as own:
            for name, text in {**dict.fromkeys(SHARDS, str(self.weight)), INDEX: index, "config.json": "{}"}.items():
                Path(own, name).write_text(text)
            await storage.off_loop(upload_model, Path(own), folder)


def weight_of(model):
    """As transformers would load it; None if it would not try."""
    if not (model / "config.json").exists():
        return None
    (weight,) = {(model / name).read_text() for name in json.loads((model / INDEX).read_text())["weight_map"].values()}
    return int(weight)


class Rows:
    feed, position = SimpleNamespace(num_rows=None, restore=None), {}

    async def start(self, *saved):
        pass

    async def take(self, count):
        return [None]


class StandInRun:
    """`scores` are the evaluation's, by weight. It remembers what the run has promised over all its starts."""

    def __init__(self, home, scores=(), **options):
        self.home, self.scores, self.options = home, scores, options
        self.saved, self.kl_coeffs, self.resumed_from = [0], [], None
        self.metrics = lambda step: {}

    def start(self, stop_at=None, inputs=None, **options):
        """Whether it finished."""
        config = make_config(**{"max_steps": 3} | self.options | options)
        with RunFolder(self.home, config, inputs) as folder:
            if not folder.finished:
                asyncio.run(self._run(config, folder, stop_at))
        return folder.finished

    async def _run(self, config, folder, stop_at):
        self.stop, learners, rows = StopRequest(), Learners(), Rows()

        async def train(settings, batch):
            learners.weight += 1
            self.kl_coeffs.append(settings.kl_coeff)
            return {"train/grad_norm": 1.0} | self.metrics(learners.weight)

        async def evaluate(step):
            return {"eval/accuracy": self.scores[learners.weight]} if self.scores else {}

        def record(step, metrics):
            folder.logs.write_metrics(step, metrics)
            if step == stop_at:
                self.stop.requested.set()

        rewards = SimpleNamespace(read_those_left=lambda groups: ())
        trainer = SimpleNamespace(learners=learners, train=train, rewards=rewards, objective=SimpleNamespace(roles=()))
        saved = lambda step, _: self.saved.append(step)  # noqa: E731
        monitor = SimpleNamespace(step=record, amend=folder.logs.amend_metrics, saved=saved)
        supervisor = SimpleNamespace(num_restarts=0, progress_saved=lambda: None)
        run = Run(config, folder, monitor, self.stop, supervisor, trainer, rows, None, evaluate, 0.0)
        await run.restore()
        self.resumed_from = run.step
        assert learners.weight == run.step
        try:
            await train_offline(run, rows, 1)
        except Exception:
            await run.save_after_error()
            raise
