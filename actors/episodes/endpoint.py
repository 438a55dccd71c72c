"""Serves the current policy as an OpenAI chat endpoint: on loopback only, with a key for each episode."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from rayrl.data.messages import MAX_TURNS, read_messages
from rayrl.errors import LimitReached, Refused, Unusable, UserError
from rayrl.images import unwrapped
from rayrl.models.chat import call_arguments
from rayrl.models.markup import REASONING_KEYS

from .conversation import Conversation

MODEL = "policy"
MAX_BODY_BYTES = 64 << 20
# Options for constrained decoding, each with the values that turn it off. The learner cannot reproduce its log-probs.
UNCONSTRAINED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("logit_bias", "structured_outputs", "allowed_token_ids", "bad_words"), ({}, [])),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto", "none")),
    "response_format": ({"type": "text"},),
}


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_TURNS)
    tools: list[dict[str, Any]] | None = None
    n: int | None = Field(None, ge=1, le=128)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    return_token_ids: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Endpoint:
    """The HTTP server that routes each request to the episode whose key it carries.
    `decode` gives the text of some tokens."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._episodes: dict[str, tuple[Conversation, set[asyncio.Task[Any]]]] = {}

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._authorised])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        # A call whose client has gone is given up, so that a reply which nobody read is not trained on.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, conversation: Conversation) -> Iterator[dict[str, str]]:
        """Serves a conversation during the block, and yields the URL,
        key and model name by which an agent reaches it."""
        key, calls = f"sk-{secrets.token_urlsafe(24)}", set[asyncio.Task[Any]]()
        self._episodes[key] = conversation, calls
        try:
            yield {"base_url": f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1", "api_key": key, "model": MODEL}
        finally:
            del self._episodes[key]
            for call in calls:
                call.cancel()

    @web.middleware
    async def _authorised(self, request: web.Request, handler: Any) -> web.StreamResponse:
        if _key(request) not in self._episodes:
            return _error(401, "invalid_api_key", "The key is not that of a running episode.")
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return _error(error.status, "invalid_request", f"{error.text} rayrl serves POST /v1/chat/completions.")

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "rayrl"}]}
        )

    async def _chat(self, request: web.Request) -> web.Response:
        conversation, calls = self._episodes[_key(request)]
        calls.add(task := asyncio.current_task())  # type: ignore[arg-type]
        try:
            asked = ChatRequest.model_validate_json(await request.read())
            return _response(await self._answer(conversation, asked), asked)
        except (ValidationError, UserError, Unusable, Refused, ConnectionError, web.RequestPayloadError) as error:
            return _error(400, "invalid_request", f"{error!s:.2000}")
        except LimitReached as limit:
            code = {"max_turns": "max_turns_exceeded", "max_tokens": "context_length_exceeded"}[limit.args[0]]
            return _error(400, code, f"The episode has reached agent.{limit.args[0]}, and may make no further call.")
        except web.HTTPException:
            raise
        except Exception as error:
            if conversation.engine_error:
                return _error(500, "server_error", "The engine failed.")
            conversation.fail(error)
            return _error(400, "episode_failed", f"The episode has failed at this call: {error!r:.2000}")
        finally:
            calls.discard(task)

    async def _answer(self, conversation: Conversation, asked: ChatRequest) -> dict[str, Any]:
        held = map(_as_held, read_messages(asked.messages, "messages", with_images=True))
        messages = [await conversation.with_cut(each) if each["role"] == "tool" else each for each in held]
        options, choices, num_sampled = dict(asked), [], 0
        if names := [name for name, values in UNCONSTRAINED.items() if options.get(name) not in (None, *values)]:
            raise UserError(
                f"rayrl cannot train on a reply that this `{names[0]}` constrains. Leave it out, and ask for the form "
                "in the prompt."
            )
        if asked.top_logprobs:
            raise UserError("rayrl keeps only the sampled tokens' log-probs. Leave `top_logprobs` out.")
        read, replies = await conversation.replies(
            messages, asked.tools or [], options, asked.chat_template_kwargs or {}, asked.n or 1
        )
        for index, (turn, reply) in enumerate(replies):
            message, token_ids = dict(turn.message), reply.token_ids.tolist()
            for stop in [asked.stop] if isinstance(asked.stop, str) else asked.stop or ():
                message["content"] = message["content"].removesuffix(stop)
            if calls := message.get("tool_calls"):
                message |= {"content": message["content"] or None, "tool_calls": list(map(_with_json_text, calls))}
            choice = {
                "index": index,
                "message": message,
                "finish_reason": "tool_calls" if calls else reply.finish_reason,
                "logprobs": None,
            }
            if asked.logprobs:
                tokens = zip((self._decode([id]) for id in token_ids), reply.logprobs.tolist(), strict=True)
                choice["logprobs"] = {
                    "content": [{"token": t, "logprob": p, "bytes": None, "top_logprobs": []} for t, p in tokens]
                }
            choices.append(choice | ({"token_ids": token_ids} if asked.return_token_ids else {}))
            num_sampled += len(token_ids)
        return {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": MODEL,
            "choices": choices,
            "usage": {
                "prompt_tokens": len(read),
                "completion_tokens": num_sampled,
                "total_tokens": len(read) + num_sampled,
            },
            **({"prompt_token_ids": read.tolist()} if asked.return_token_ids else {}),
        }


def _key(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ").strip()


def _response(body: dict[str, Any], asked: ChatRequest) -> web.Response:
    if not asked.stream:
        return web.json_response(body)
    events = (*map(json.dumps, _chunks(body, (asked.stream_options or {}).get("include_usage"))), "[DONE]")
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _as_held(message: dict[str, Any]) -> dict[str, Any]:
    """Normalises a client's message.
    It drops what clients add to a reply that they send back, which a template might write out."""
    if odd := [key for key in REASONING_KEYS if not isinstance(message.get(key, ""), str)]:
        raise UserError(f"A message's `{odd[0]}` must be text, not {message[odd[0]]!r:.80}.")
    if "images" in message:
        if not isinstance(message["images"], list):
            raise UserError(f"A message's `images` must be a list, not {message['images']!r:.80}.")
        message = message | {"images": list(map(unwrapped, message["images"]))}
        if not all(isinstance(image, str) and image.startswith("data:") for image in message["images"]):
            raise UserError("An image must come as a `data:` URL: the endpoint opens no file and no address.")
    if message["role"] == "tool":
        return message
    if "tool_calls" in message:
        functions = (call["function"] for call in message["tool_calls"])
        plain = ({"name": each.get("name"), "arguments": call_arguments(each)} for each in functions)
        calls = zip(message["tool_calls"], plain, strict=True)
        return message | {
            "tool_calls": [{"id": call.get("id"), "type": "function", "function": each} for call, each in calls]
        }
    return message | {"role": "system"} if message["role"] == "developer" else message


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _chunks(body: dict[str, Any], with_usage: Any) -> Iterator[dict[str, Any]]:
    """Splits a finished response into stream chunks.
    A reply is streamed only once it is whole: only then can its tool calls be told from its text."""
    head = {key: value for key, value in body.items() if key not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    for choice in body["choices"]:
        delta = (choice := dict(choice)).pop("message")
        if "tool_calls" in delta:
            delta = delta | {"tool_calls": [{"index": i, **call} for i, call in enumerate(delta["tool_calls"])]}
        opening = {"index": choice["index"], "delta": {"role": "assistant"}, "finish_reason": None}
        yield head | {"choices": [opening]}  # OpenAI's client doubles any log-probs in a later choice's first chunk
        delta = {key: value for key, value in delta.items() if key != "role"}
        yield head | {"choices": [choice | {"delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": body["usage"]}


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error" if status < 500 else code, "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
