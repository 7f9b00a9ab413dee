"""Anthropic's Messages API."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from supervisor.gateway.apis.base import (
    Api,
    ChatLayout,
    Delta,
    PromptOnly,
    ReplyBuilder,
    StreamEvent,
    encode_event,
    extend,
    new_id,
)
from supervisor.gateway.apis.seam import Seam
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.json_parts import opened

_STOP_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class MessageBuilder(ReplyBuilder):
    def __init__(self, model: str) -> None:
        self.reply = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model, "content": []}
        self.reply |= {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
        self._has_started = False
        self._blocks: dict[int, Json] = {}
        self._open_blocks: list[int] = []

    def add(self, event: Json) -> None:
        match event:
            case {"type": "message_start", "message": message}:
                self.reply, self._has_started = self.reply | message, True
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
                self._open_blocks.append(index)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                extend(self._blocks[index], {key: value for key, value in delta.items() if key != "type"})
            case {"type": "content_block_stop", "index": index}:
                self._open_blocks.remove(index)
            case {"type": "message_delta", "delta": delta, "usage": usage}:
                self.reply |= delta | {"usage": self.reply["usage"] | usage}

    def ending(self, prompt_tokens: int, answer_tokens: int) -> list[StreamEvent]:
        delta = {"stop_reason": "max_tokens", "stop_sequence": None}
        events: list[Json] = [] if self._has_started else [{"type": "message_start", "message": self.reply}]
        events += [{"type": "content_block_stop", "index": index} for index in self._open_blocks]
        events += [{"type": "message_delta", "delta": delta, "usage": {"output_tokens": answer_tokens}}]
        return [encode_event(event, event["type"]) for event in (*events, {"type": "message_stop"})]

    def whole(self) -> Json:
        for block in self._blocks.values():
            if block["type"] == "tool_use":
                block["input"] = {}
                with suppress(ValueError):  # the call may have been cut short
                    block["input"] = msgspec.json.decode(block.pop("partial_json", ""))
        return self.reply | {"content": [self._blocks[index] for index in sorted(self._blocks)]}


@dataclass
class MessageSeam(Seam):
    """The server closes all blocks at the end. It numbers a tool call as if there had been no text before the seam."""

    _calls: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._open_blocks = {each["index"] for each in self.opening if each.get("type") == "content_block_start"}

    def rewrite(self, event: Json) -> Json | None:
        is_open = event.get("index") in self._open_blocks
        match event:
            case {"type": "message_start"}:
                return None
            case {"content_block": {"type": "tool_use", "id": call}} if not self.is_at_limit:
                if call in self._calls:
                    return None
                self._calls.append(call)
                event["index"] = self._index_of_latest_call
            case {"delta": {"type": "input_json_delta"}} if not self.is_at_limit:
                event["index"] = self._index_of_latest_call
            case {"type": "content_block_start"} if is_open:
                return None
            case {"type": "content_block_stop"} | {"delta": {"type": "signature_delta"}} if is_open:
                return event
            case {"index": _} if self.is_at_limit:
                return None
            case {"type": "content_block_start", "index": index}:
                self._open_blocks.add(index)
            case {"type": "message_delta", "usage": usage, "delta": delta}:
                usage["output_tokens"] += self.generated
                delta |= {"stop_reason": "max_tokens", "stop_sequence": None} if self.is_at_limit else {}
        return event

    @property
    def _index_of_latest_call(self) -> int:
        return len(self._open_blocks) + len(self._calls) - 1


class Messages(Api):
    builder = MessageBuilder
    limit_keys = ("max_tokens",)
    default_limit = 4096
    chat_layout = ChatLayout("messages", system_key="system")
    prompt_parts = chat_layout.prompt_parts
    prompt_key = "messages"
    seam = MessageSeam

    def with_answer(self, messages: Any, answer: str, thinking: str) -> list[Any]:
        earlier, last = messages[:-1], opened(messages[-1])
        if last.get("role") != "assistant":
            earlier, last = messages, {"content": ""}
        blocks = [{"type": "thinking", "thinking": thinking}] if thinking else []
        blocks += [{"type": "text", "text": text}] if (text := _only_text(opened(last["content"])) + answer) else []
        return [*earlier, {"role": "assistant", "content": blocks}]

    def read(self, event: Json) -> Delta:
        delta = event.get("delta") or {}
        return Delta(
            answer=delta.get("text") or "",
            thinking=delta.get("thinking") or "",
            is_other_output="partial_json" in delta,
            is_last=event.get("type") == "message_stop",
        )

    def read_usage(self, document: Json, usage: Usage) -> None:
        stop_reason = _STOP_REASONS.get(document.get("delta", document).get("stop_reason"))
        usage.absorb(document.get("message", document), stop_reason)

    def texts(self, reply: Json) -> tuple[list[str | None], list[str | None]]:
        blocks = reply["content"]
        return [b.get("thinking") for b in blocks], [b.get("text") or str(b.get("input", "")) for b in blocks]

    def error_body(self, status: int, error: Json) -> Json:
        return {"type": "error", "error": error | {"type": "api_error"} if status >= 500 else error}

    def error_event(self, body: Json) -> StreamEvent:
        return encode_event(body, "error")


def _only_text(content: Any) -> str:
    """Raises ValueError or KeyError for content that is not one text."""
    if isinstance(content, str):
        return content
    (block,) = content
    return str(opened(opened(block)["text"]))


ROUTES: dict[str, Api] = {"/v1/messages": Messages(), "/v1/messages/count_tokens": PromptOnly(Messages())}
