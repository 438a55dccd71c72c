"""A teacher's log-probs of the policy's tokens, and the advantage that they give.

A teacher on the learners writes its column as any auxiliary model does. One on engines of its own scores each group as
that is sampled, and its log-probs then travel with the completions.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rayrl.errors import UserError
from rayrl.records import Completion

from .auxiliary import TEACHER
from .losses import LossInput


async def with_teacher_logprobs(
    completion: Completion, prompt_ids: Sequence[int], token_logprobs: Callable[[list[int]], Awaitable[list[float]]]
) -> Completion:
    """Has a teacher's engine score the completion's trained tokens."""
    logprobs = b""
    for token_ids, trained in completion.sequences(np.array(prompt_ids, np.int32)):
        logprobs += np.array(await token_logprobs(token_ids.tolist()), np.float32)[trained - 1].tobytes()
    return replace(completion, teacher_logprobs=logprobs)


def teacher_column(completion: Completion) -> dict[str, NDArray[np.float32]]:
    """Returns the column that an engine has sent along, if one has."""
    logprobs = completion.teacher_logprobs
    return {TEACHER.column: np.frombuffer(logprobs, np.float32)} if logprobs else {}


def with_teachers_advantage(batch: LossInput, coeff: float) -> LossInput:
    """A + c (log q - log old). The mean of -(log q - log old) estimates KL(old || q)."""
    if TEACHER.column not in batch.columns:
        raise UserError("A teacher on engines of its own scores only what was sampled. Set teacher.num_actors to 0.")
    lead = batch.columns[TEACHER.column] - batch.old_logprobs
    batch.metrics["policy/teacher_kl"] = -lead
    return replace(batch, advantages=batch.advantages + coeff * lead)
