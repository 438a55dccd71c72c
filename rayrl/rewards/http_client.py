"""Posts JSON to a user's service. OpenAI's client decides when to try again, and how long to wait before it."""

import asyncio
import json
import os
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx2
import openai

from rayrl.errors import UserError

LONGEST_PAUSE = 120  # the client does not wait for a server that asks for more
MOST_TURNS = 100  # that a request is allowed to wait for others, at their very slowest
MAX_REDIRECTS = 5
QUOTED_CHARS = 300
REJECTIONS = (400, 413, 422)


class Rejected(Exception):
    """Raised when the server is up, but will not take this text: too long, for example. That is no outage."""


@dataclass
class Service:
    url: str
    api_key_env: str | None
    timeout: float  # of one attempt
    retries: int
    max_requests: int | None = field(default=None, kw_only=True)  # at once
    posts_in_turn = 1  # in a call

    @property
    def longest_call(self) -> float:
        turns = self.posts_in_turn * (MOST_TURNS if self.max_requests else 1)
        return turns * ((self.retries + 1) * self.timeout + self.retries * LONGEST_PAUSE + 1)

    @cached_property
    def _turn(self) -> AbstractAsyncContextManager[Any]:
        return asyncio.Semaphore(self.max_requests) if self.max_requests else nullcontext()

    @cached_property
    def _key(self) -> str | None:
        key = os.environ.get(self.api_key_env, "").strip() if self.api_key_env else None
        if key == "":
            # The name stays out of the message: it may be the key itself, given by mistake.
            raise UserError(f"The environment variable that should hold the key for {self.url} is not set.")
        return key

    @cached_property
    def _client(self) -> openai.AsyncOpenAI:
        attempts = _Attempts(self._key, self.timeout)
        return openai.AsyncOpenAI(base_url=self.url, api_key="unused", max_retries=self.retries, http_client=attempts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Makes the client on unpickling, as a worker starts,
        so that a missing key shows then and not at the first group."""
        vars(self).update(state)
        _ = self._client

    async def post(self, body: dict[str, Any]) -> Any:
        content = json.dumps(body, default=str).encode()
        kind: type[Exception] = ConnectionError
        try:
            async with self._turn:
                response = await self._client.post(self.url, content=content, cast_to=httpx2.Response)
            return response.json()
        except openai.APIConnectionError as error:
            problem = self.quote(repr(error.__cause__ or error))
        except openai.APIStatusError as error:
            problem = self._describe(error.response)
            kind = Rejected if error.status_code in REJECTIONS else kind
        except ValueError:
            problem = f"the reply is not JSON: {self.quote(response.text)!r}"
        raise kind(f"POST {self.url} failed: {problem}")

    def quote(self, text: str) -> str:
        """Returns the start of what a server said, without the key, which it may repeat."""
        return (text.replace(self._key, "[key]") if self._key else text)[:QUOTED_CHARS]

    def _describe(self, response: httpx2.Response) -> str:
        status = f"status {response.status_code} {self.quote(response.reason_phrase)}"
        if response.next_request:
            target = self.quote(str(response.next_request.url))
            return f"{status}, to {target}. Up to {MAX_REDIRECTS} redirects are followed, and none to another origin."
        return f"{status}: {self.quote(response.text)!r}"


class _Attempts(httpx2.AsyncClient):
    """Sends each attempt within a time limit, and to one origin only."""

    def __init__(self, key: str | None, seconds: float) -> None:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        super().__init__(headers=headers, timeout=None, limits=openai.DEFAULT_CONNECTION_LIMITS)
        self._seconds = seconds

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        # Built anew, without the headers that OpenAI's client takes from the user's OpenAI account.
        request = self.build_request(request.method, request.url, content=request.content)
        try:
            async with asyncio.timeout(self._seconds):
                response = await super().send(request)
                for _hop in range(MAX_REDIRECTS):
                    if not response.next_request or _origin(response.next_request.url) != _origin(request.url):
                        break
                    response = await super().send(response.next_request)
        except TimeoutError:
            raise httpx2.ReadTimeout(f"no reply in {self._seconds:g} s (reward.request_timeout)") from None
        return response


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port
