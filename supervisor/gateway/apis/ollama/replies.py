"""Turns the server's replies into Ollama's. Each instance serves one request, and keeps count of its reply."""

import math
import time
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw

from supervisor.gateway.apis.base import ODD_SHAPE, Api, Delta, StreamEvent, extend
from supervisor.gateway.apis.llama_cpp import NativeCompletion
from supervisor.gateway.apis.ollama.requests import EmbedRequest, ForText, GenerateRequest, OldEmbedRequest, Request
from supervisor.gateway.apis.openai import Chat, Completions, first_choice
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.apis.without_text import Embedding
from supervisor.gateway.json_parts import Body
from supervisor.host.times import as_utc
from supervisor.host.upstream import dig

NANOSECONDS = 10**9
R = TypeVar("R", bound=Request)


class Ollama(Api):
    """By itself it only gives errors their shape."""

    is_translated = True

    def error_body(self, status: int, error: Json) -> Json:
        return {"error": error["message"]}


class Translation(Ollama, Generic[R]):
    path: str
    """The server's route."""

    def __init__(self, request: R) -> None:
        self._request, self._model, self._began = request, request.model or "", time.monotonic()

    def request_for_server(self, target: str, body: Body) -> tuple[str, Body]:
        return self.path, msgspec.json.encode(self._request.for_server())

    def reply_for_client(self, body: bytes) -> bytes:
        try:
            return msgspec.json.encode(self._for_client(body))
        except ODD_SHAPE:
            return msgspec.json.encode({"error": _message_in(body)})

    def empty_reply(self, reason: str) -> Json:
        """For a request with no input. `reason` is "load" or "unload"."""
        raise NotImplementedError

    def _for_client(self, body: bytes) -> Json:
        """Raises one of ODD_SHAPE for an error."""
        raise NotImplementedError

    def _nanoseconds_so_far(self) -> int:
        return round((time.monotonic() - self._began) * NANOSECONDS)


class _Text(Translation[ForText]):
    stream_type = "application/x-ndjson"

    def __init__(self, request: ForText) -> None:
        super().__init__(request)
        self._usage, self._has_failed = Usage(), False
        self._unsent: Json = {}
        """Its `tool_calls`, which go out whole at the end."""
        # Clients read every line as JSON, so neither a comment nor a blank line would do.
        self.keep_alive = _line(self._chunk())

    def event_for_client(self, event: StreamEvent) -> bytes:
        if event.error is not None or event.data.get("error"):
            self._has_failed = True
            return _line({"error": _message_in(event.error or msgspec.json.encode(event.data))})
        with suppress(*ODD_SHAPE):
            self.read_usage(event.data, self._usage)
            delta = first_choice(event.data).get("delta") or {}
            if "role" in delta and event.delta == Delta():  # the answer begins, perhaps again after a crash
                self._unsent.clear()
            extend(self._unsent, {"tool_calls": delta.get("tool_calls")})
        if not (event.delta.answer or event.delta.thinking):
            return b""
        return _line(self._chunk(event.delta.answer, event.delta.thinking) | self._logprobs(event.data))

    def end_for_client(self) -> bytes:
        if self._has_failed:
            return b""
        try:
            calls = self._whole_calls(self._unsent.get("tool_calls", []))
        except ODD_SHAPE:
            return _line({"error": "the model called a tool with arguments that are not a JSON object"})
        return (_line(self._chunk(calls=calls)) if calls else b"") + _line(self._chunk() | self._totals())

    def empty_reply(self, reason: str) -> Json:
        return self._chunk() | {"done": True, "done_reason": reason}

    def _for_client(self, body: bytes) -> Json:
        reply = msgspec.json.decode(body)
        choice = reply["choices"][0] if "choices" in reply else {"text": reply["content"]}
        message = choice.get("message") or {"content": choice["text"]}
        self.read_usage(reply, self._usage)
        thinking = message.get("reasoning_content") or message.get("reasoning") or ""
        chunk = self._chunk(message.get("content") or "", thinking, self._whole_calls(message.get("tool_calls") or []))
        return chunk | self._logprobs(reply) | self._totals()

    def _whole_calls(self, calls: list[Json]) -> list[Json]:
        """A call that the limit on tokens has cut short is left out. Raises one of ODD_SHAPE for any other flaw."""
        whole: list[Json] = []
        for call in calls:
            with suppress(*(ODD_SHAPE if self._usage.stop_reason == "length" else ())):
                arguments = msgspec.json.decode(call["function"]["arguments"], type=dict)
                function = {"index": len(whole), "name": call["function"]["name"], "arguments": arguments}
                whole.append({"id": call.get("id"), "function": function})
        return whole

    def _chunk(self, answer: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        further = {key: value for key, value in {"thinking": thinking, "tool_calls": calls}.items() if value}
        return {"model": self._model, "created_at": as_utc(time.time()), **self._output(answer, further), "done": False}

    def _output(self, answer: str, further: Json) -> Json:
        return {"response": answer} | further

    def _logprobs(self, document: Json) -> Json:
        tokens = dig(first_choice(document), "logprobs", "content") or ()
        top = self._request.top_logprobs or 0
        logprobs = [each | {"top_logprobs": each.get("top_logprobs", [])[:top]} for each in tokens]
        return {"logprobs": logprobs} if logprobs else {}

    def _totals(self) -> Json:
        usage, total = self._usage, self._nanoseconds_so_far()
        prefill, generation = (round((s or 0) * NANOSECONDS) for s in (usage.prefill_seconds, usage.generation_seconds))
        return {
            "done": True,
            "done_reason": "length" if usage.stop_reason == "length" else "stop",
            "total_duration": total,
            "load_duration": max(total - prefill - generation, 0),
            "prompt_eval_count": usage.prompt_tokens or 0,
            "prompt_eval_duration": prefill,
            "eval_count": usage.completion_tokens or 0,
            "eval_duration": generation,
        }


class OllamaChat(_Text, Chat):
    path = "/v1/chat/completions"

    def _output(self, answer: str, further: Json) -> Json:
        return {"message": {"role": "assistant", "content": answer} | further}


class _GenerateWithTemplate(_Text, Chat):
    path = "/v1/chat/completions"


class _GenerateRaw(_Text, Completions):
    path = "/v1/completions"


class _GenerateBetween(_Text, NativeCompletion):
    path = "/infill"


def generate_api(request: GenerateRequest) -> Translation[ForText]:
    return (_GenerateBetween if request.has_suffix else _GenerateRaw if request.raw else _GenerateWithTemplate)(request)


class _Vector(msgspec.Struct):
    embedding: Raw
    index: int = 0


class _Vectors(msgspec.Struct):
    data: list[_Vector]
    usage: Json = {}


class OllamaEmbed(Translation[EmbedRequest], Embedding):
    path = "/v1/embeddings"

    def empty_reply(self, reason: str) -> Json:
        return {"model": self._model, "embeddings": []}

    def _for_client(self, body: bytes) -> Json:
        reply = msgspec.json.decode(body, type=_Vectors)
        vectors = [self._cut(each.embedding) for each in sorted(reply.data, key=lambda each: each.index)]
        tokens, duration = reply.usage.get("prompt_tokens", 0), self._nanoseconds_so_far()
        return {"model": self._model, "embeddings": vectors, "total_duration": duration, "prompt_eval_count": tokens}

    def _cut(self, vector: Raw) -> Raw | list[float]:
        if (self._request.dimensions or 0) <= 0:
            return vector
        kept = msgspec.json.decode(vector, type=list[float])[: self._request.dimensions]
        length = math.hypot(*kept) or 1
        return [value / length for value in kept]


class OllamaOldEmbed(Translation[OldEmbedRequest], Embedding):
    path = "/v1/embeddings"

    def empty_reply(self, reason: str) -> Json:
        return {"embedding": []}

    def _for_client(self, body: bytes) -> Json:
        return {"embedding": msgspec.json.decode(body, type=_Vectors).data[0].embedding}


def _message_in(error: bytes) -> str:
    with suppress(ValueError):
        found = dig(document := msgspec.json.decode(error), "error") or document
        return str(dig(found, "message") or found)[:4000]
    return error[:1000].decode(errors="replace")


def _line(content: Json) -> bytes:
    return msgspec.json.encode(content) + b"\n"
