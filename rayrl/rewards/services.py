"""A reward and a judge that ask an HTTP service. They run in the workers, like a user's async function."""

import asyncio
import json
import re
from dataclasses import dataclass
from typing import Any

from rayrl.models.reasoning import without_reasoning

from .http_client import Rejected, Service
from .judge_inputs import Content, in_both_orders
from .results import Failure, is_one_score, read_scores
from .tournament import Winners


class HttpReward(Service):
    _one_at_a_time = False  # the server has answered a group with a single score
    posts_in_turn = 2  # the group, and then perhaps each completion

    async def __call__(self, queries: list[str], prompts: list[str], labels: list[Any], completions: list[str]) -> Any:
        """Posts the request of OpenRLHF's reward servers, with the completions added.
        Their models read the score at the EOS token, so a query keeps it."""
        body = {"query": queries, "prompts": prompts, "completions": completions, "labels": labels}
        if not self._one_at_a_time:
            reply = await self.post(body)
            if len(queries) == 1 or not is_one_score(reply):
                return reply
            self._one_at_a_time = True
        singles = ({key: [values[index]] for key, values in body.items()} for index in range(len(queries)))
        return await asyncio.gather(*map(self._score_one, singles))

    async def _score_one(self, body: dict[str, Any]) -> Any:
        try:
            return read_scores(await self.post(body), 1)[0]
        except (ConnectionError, Rejected) as error:
            return _failure(error)


@dataclass
class EndpointJudge(Service):
    model: str
    question: str
    reads_transcripts = True
    _takes_temperature = True  # OpenAI's reasoning models refuse any but their own
    posts_in_turn = 2  # with a temperature, and then perhaps without

    async def __call__(self, prompts: list[Content], pairs: list[tuple[str, str]]) -> Winners:
        """Returns each pair's winner.
        A winner has to win in both orders. A pair with a failed request, or an unreadable reply, has no verdict."""
        picks = await asyncio.gather(*map(self._pick, in_both_orders(prompts, pairs, self.question)))
        winners = Winners()
        for pick, swapped in zip(picks[::2], picks[1::2], strict=True):
            failure = next((each for each in (pick, swapped) if isinstance(each, Failure)), None)
            winners.append(failure or (None if pick == swapped else pick))
        winners.metrics = {"unreadable_share": sum(isinstance(each, Failure) for each in winners) / len(pairs)}
        return winners

    async def _pick(self, messages: list[dict[str, str]]) -> int | Failure:
        """Returns the index of the better response, or why there is none."""
        try:
            response = await self._ask({"model": self.model, "messages": messages})
        except (ConnectionError, Rejected) as error:
            return _failure(error)
        match response:
            case {"choices": [{"message": {"content": str(content)}}, *_]}:
                verdict = without_reasoning(content).strip().partition("\n")[0]
                if len(letters := set(re.findall(r"\b[AB]\b", verdict))) == 1:
                    return "AB".index(letters.pop())
                return Failure("invalid", f"The reply names no single response: {self.quote(verdict or content)!r}")
        return Failure("outage", f"The reply has no text: {self.quote(json.dumps(response))}")

    async def _ask(self, body: dict[str, Any]) -> Any:
        if self._takes_temperature:
            try:
                return await self.post(body | {"temperature": 0})
            except Rejected as error:
                if "temperature" not in str(error).lower():
                    raise
        response = await self.post(body)
        self._takes_temperature = False  # only now, since a rejection may just have quoted the text
        return response


def _failure(error: Exception) -> Failure:
    return Failure("error" if isinstance(error, Rejected) else "outage", str(error))
