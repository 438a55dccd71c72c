import asyncio
from unittest.mock import Mock, patch

import pytest

from rayrl.actors import rollout
from rayrl.actors.engines.errors import DEAD
from rayrl.process import actor_process

PREFIX = "(Worker_TP1 pid=7) ERROR 01-01 00:00:00 [multiproc_executor.py:953] "
FAILURE = [
    "Traceback (most recent call last):",
    "    raise ValueError(message)",
    "torch.OutOfMemoryError: CUDA out of memory.",
    "Exception: WorkerProc initialization failed. See stack trace for root cause.",
]


@pytest.mark.parametrize(
    ("lines", "message"),
    [(FAILURE, f"{DEAD}. Its last error was torch.OutOfMemoryError: CUDA out of memory"), ([], DEAD)],
)
def test_an_engine_that_fails_quotes_its_own_last_error(tmp_path, lines, message):
    log = tmp_path / "rollout-0.log"
    log.write_text(f"{PREFIX}ValueError: of the actor that this one replaces\n")

    async def create_engine(*_):
        with log.open("a") as file:
            file.write("".join(f"{PREFIX}{line}\r\n" for line in lines) + "KeyError: printed by a tool\n")
        raise RuntimeError("Engine core initialization failed. See root cause above.")

    with (
        patch.multiple(actor_process, ray=Mock(), Gauge=Mock(), logger=Mock(), start_copier=Mock()),
        patch.multiple(rollout, Chat=Mock(), engines=Mock(create_engine=create_engine)),
        patch.object(rollout.RolloutActor, "_use_nodes_interface"),
        patch("os.dup2"),
        pytest.raises(RuntimeError) as error,
    ):
        asyncio.run(rollout.RolloutActor("rollout-0", Mock(), tmp_path).start())
    assert str(error.value) == message
