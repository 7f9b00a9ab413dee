"""OpenAI's Responses API."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from supervisor.gateway.apis.base import (
    ODD_SHAPE,
    PROMPT_TOO_LONG,
    Api,
    ChatLayout,
    Delta,
    PromptOnly,
    ReplyBuilder,
    Rewrite,
    StreamEvent,
    encode_event,
    new_id,
    with_and_without_v1,
)
from supervisor.gateway.apis.seam import Seam
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.json_parts import opened
from supervisor.host.upstream import dig

_AT_LIMIT: Json = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
_STOP_REASONS = {"completed": "stop", "incomplete": "length"}


class ResponseBuilder(ReplyBuilder):
    def __init__(self, model: str) -> None:
        self.reply = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._items: dict[str, Json] = {}
        self._texts: dict[str, list[str]] = {}

    def add(self, event: Json) -> None:
        match event:
            case {"response": response}:
                self.reply |= response
            case {"type": "response.output_item.added", "item": item}:
                self._items[item.get("id") or item["call_id"]] = item
            case {"delta": str(delta), "item_id": item_id}:
                self._texts.setdefault(item_id, []).append(delta)

    def ending(self, prompt_tokens: int, answer_tokens: int) -> list[StreamEvent]:
        output = [_incomplete(item, "".join(self._texts.get(key, ()))) for key, item in self._items.items()]
        usage = {"input_tokens": prompt_tokens, "output_tokens": answer_tokens}
        usage["total_tokens"] = prompt_tokens + answer_tokens
        responses = {} if "status" in self.reply else {"response.created": self.reply}
        responses["response.incomplete"] = self.reply | _AT_LIMIT | {"output": output, "usage": usage}
        return [encode_event({"type": kind, "response": response}, kind) for kind, response in responses.items()]


def _incomplete(item: Json, text: str) -> Json:
    if item["type"] == "function_call":
        return item | {"status": "incomplete", "arguments": text}
    part = {"type": "reasoning_text"} if item["type"] == "reasoning" else {"type": "output_text", "annotations": []}
    return item | {"status": "incomplete", "content": [part | {"text": text}]}


@dataclass
class ResponseSeam(Seam):
    """The server's closing events hold the whole text, also what came before the seam, but under new ids."""

    _surplus: str = ""
    """The text of the token beyond the limit."""

    def __post_init__(self) -> None:
        opened_ids = (part["id"] for each in self.opening if (part := each.get("item") or each.get("response")))
        self._old_ids = {_kind_of(each): each for each in opened_ids}
        self._items = sum(each.get("type") == "response.output_item.added" for each in self.opening)

    def rewrite(self, event: Json) -> Json | None:
        kind, about = event["type"], event.get("item_id") or event.get("item", {}).get("id")
        is_known = about and _kind_of(about) in self._old_ids
        if kind in ("response.created", "response.in_progress") or (kind.endswith(".added") and is_known):
            return None
        if self.is_at_limit and about and (kind.endswith(".delta") or not is_known):
            self._surplus += event.get("delta", "") if is_known else ""
            return None
        self._items += kind == "response.output_item.added"
        if "output_index" in event and kind.endswith(("item.added", "arguments.delta")):
            event["output_index"] = self._items - 1  # the server does not count a message from before the seam
        if response := event.get("response"):
            self.correct_usage(response["usage"], "input_tokens", "output_tokens")
            if self.is_at_limit:
                response["output"] = [item for item in response["output"] if _kind_of(item["id"]) in self._old_ids]
        self.correct_timings(event)
        self._mend(event)
        return event

    def _mend(self, part: Any) -> None:
        for key, value in part.items() if isinstance(part, dict) else enumerate(part):
            if isinstance(value, dict | list):
                self._mend(value)
            elif key in ("id", "item_id"):
                part[key] = self._old_ids.get(_kind_of(value), value)
            elif key == "text":
                part[key] = value.removesuffix(self._surplus)


def _kind_of(item_id: str) -> str:
    """A reply has one id each that starts with resp_, rs_ and msg_."""
    return item_id.partition("_")[0]


class Responses(Api):
    builder = ResponseBuilder
    limit_keys = ("n_predict", "max_tokens", "max_output_tokens")
    chat_layout = ChatLayout("input", system_key="instructions", text_type="input_text")
    prompt_parts = chat_layout.prompt_parts
    prompt_key = "input"
    seam = ResponseSeam

    def with_answer(self, messages: Any, answer: str, thinking: str) -> list[Any]:
        items: list[Any] = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        if (last := opened(items[-1])).get("role") == "assistant" or last.get("type") in ("reasoning", "function_call"):
            raise ValueError("the input ends in an answer")
        if thinking:
            items.append(
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thinking}]}
            )
        if answer:
            items.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]})
        return items

    def rewrite_at_limit(self, max_tokens: int) -> Rewrite:
        def mark_incomplete(document: Json) -> Json:
            response = document.get("response", document)
            if response.get("status") == "completed" and response["usage"]["output_tokens"] >= max_tokens:
                response |= _AT_LIMIT
                if "type" in document:
                    document["type"] = "response.incomplete"
            return document

        return mark_incomplete

    def read(self, event: Json) -> Delta:
        kind, delta = event.get("type", ""), event.get("delta") or ""
        return Delta(
            answer=delta if kind == "response.output_text.delta" else "",
            thinking=delta if kind.startswith("response.reasoning") else "",
            is_other_output=kind.startswith("response.function_call"),
            is_last=kind in ("response.completed", "response.incomplete", "response.failed"),
        )

    def read_usage(self, document: Json, usage: Usage) -> None:
        response = document.get("response", document)
        usage.absorb(response, _STOP_REASONS.get(response.get("status")))

    def texts(self, reply: Json) -> tuple[list[str | None], list[str | None]]:
        thinking: list[str | None] = []
        rest: list[str | None] = []
        for item in reply["output"]:
            parts = [part.get("text") for part in item.get("content") or ()]
            (thinking if item["type"] == "reasoning" else rest).extend([*parts, item.get("arguments")])
        return thinking, rest

    def error_event(self, body: Json) -> StreamEvent:
        """The API's own error event is flat, but the SDK raises only for one with an `error` member."""
        return encode_event(body["error"] | body | {"type": "error"}, "error")

    def event_for_client(self, event: StreamEvent) -> bytes:
        """Codex shows an error only if it comes as a response that has failed."""
        if not isinstance(error := event.data.get("error"), dict):
            return event.sse
        reason = {"code": _code_of(error), "message": error.get("message")}
        response = {"id": new_id("resp_"), "object": "response", "status": "failed", "output": [], "error": reason}
        return event.sse + encode_event({"type": "response.failed", "response": response}, "response.failed").sse

    def reply_for_client(self, body: bytes) -> bytes:
        with suppress(*ODD_SHAPE):
            if PROMPT_TOO_LONG.encode() in body and (error := dig(reply := msgspec.json.decode(body), "error")):
                return msgspec.json.encode(reply | {"error": error | {"code": _code_of(error)}})
        return body


def _code_of(error: Json) -> str:
    """llama-server has the HTTP status in `code`, and its name for the error in `type`."""
    code = error["code"] if isinstance(error.get("code"), str) else str(error.get("type") or "server_error")
    return "context_length_exceeded" if code == PROMPT_TOO_LONG else code


ROUTES = with_and_without_v1({"/responses": Responses(), "/responses/input_tokens": PromptOnly(Responses())})
