"""A reply in the making, built from its stream: how to end it early, and how it reads when sent whole."""

import secrets
import time
from contextlib import suppress
from typing import ClassVar

import msgspec

from supervisor.gateway.usage import Json, Usage

_NAMES = ("id", "type", "role", "index", "finish_reason")
"""Repeated from event to event, where other text is continued."""


class Draft:
    ends_with_done = False
    names_events = False

    def __init__(self, model: str) -> None:
        self.reply: Json = {"model": model}

    def add(self, event: Json) -> None:
        raise NotImplementedError

    def ending(self, usage: Usage) -> list[Json]:
        """The events that end the stream here, as at a limit on tokens."""
        raise NotImplementedError

    def whole(self) -> object:
        return self.reply


class CompletionsDraft(Draft):
    ends_with_done = True
    kind = "text_completion"

    def __init__(self, model: str) -> None:
        self.reply = {"id": _new_id("chatcmpl-"), "object": self.kind, "created": int(time.time()), "model": model}
        self.choices: dict[int, Json] = {}

    def add(self, event: Json) -> None:
        self.reply |= event
        for choice in event.get("choices") or ():
            _grow(self.choices.setdefault(choice.get("index", 0), {"finish_reason": None}), choice)

    def ending(self, usage: Usage) -> list[Json]:
        going = [index for index, choice in self.choices.items() if not choice["finish_reason"]] or [0]
        last = [{"index": index, "finish_reason": "length"} | self.nothing_more(index) for index in going]
        prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return [self.reply | {"choices": last, "usage": counts}]

    def nothing_more(self, index: int) -> Json:
        return {"text": "", "logprobs": None}

    def whole(self) -> Json:
        return self.reply | {"choices": [self.choices[index] for index in sorted(self.choices)]}


class ChatDraft(CompletionsDraft):
    kind = "chat.completion.chunk"

    def nothing_more(self, index: int) -> Json:
        return {"delta": {} if index in self.choices else {"role": "assistant"}}

    def whole(self) -> Json:
        reply: Json = super().whole() | {"object": "chat.completion"}
        for choice in reply["choices"]:
            choice["message"] = {"role": "assistant", "content": ""} | choice.pop("delta", {})
            for call in choice["message"].get("tool_calls", ()):
                call.pop("index", None)
        return reply


class NativeDraft(Draft):
    def __init__(self, model: str) -> None:
        self._model = model
        self._replies: dict[int, Json] = {}

    def add(self, event: Json) -> None:
        _grow(self._replies.setdefault(event.get("index", 0), {}), event)

    def ending(self, usage: Usage) -> list[Json]:
        last = {"content": "", "stop": True, "stop_type": "limit", "model": self._model}
        counts = {"tokens_predicted": usage.completion_tokens or 0, "tokens_evaluated": usage.prompt_tokens or 0}
        going = [index for index, reply in self._replies.items() if not reply.get("stop")] or [0]
        return [{"index": index} | last | counts for index in going]

    def whole(self) -> Json | list[Json]:
        replies = [self._replies[index] for index in sorted(self._replies)]
        return replies[0] if len(replies) == 1 else replies


class MessagesDraft(Draft):
    names_events = True

    def __init__(self, model: str) -> None:
        self.reply = {"id": _new_id("msg_"), "type": "message", "role": "assistant", "model": model, "content": []}
        self.reply |= {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
        self._has_started = False
        self._blocks: dict[int, Json] = {}
        self._open: list[int] = []

    def add(self, event: Json) -> None:
        match event:
            case {"type": "message_start", "message": message}:
                self.reply, self._has_started = self.reply | message, True
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
                self._open.append(index)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                _grow(self._blocks[index], {key: value for key, value in delta.items() if key != "type"})
            case {"type": "content_block_stop", "index": index}:
                self._open.remove(index)
            case {"type": "message_delta", "delta": delta, "usage": usage}:
                self.reply |= delta | {"usage": self.reply["usage"] | usage}

    def ending(self, usage: Usage) -> list[Json]:
        delta = {"stop_reason": "max_tokens", "stop_sequence": None}
        return [
            *([] if self._has_started else [{"type": "message_start", "message": self.reply}]),
            *({"type": "content_block_stop", "index": index} for index in self._open),
            {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage.completion_tokens or 0}},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        for block in self._blocks.values():
            if block["type"] == "tool_use":
                block["input"] = {}
                with suppress(ValueError):  # it may have been cut short
                    block["input"] = msgspec.json.decode(block.pop("partial_json", ""))
        return self.reply | {"content": [self._blocks[index] for index in sorted(self._blocks)]}


class ResponsesDraft(Draft):
    AT_LIMIT: ClassVar[Json] = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    names_events = True

    def __init__(self, model: str) -> None:
        self.reply = {"id": _new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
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

    def ending(self, usage: Usage) -> list[Json]:
        prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
        response = self.reply | self.AT_LIMIT
        response |= {
            "output": [_cut_item(item, "".join(self._texts.get(key, ()))) for key, item in self._items.items()],
            "usage": {"input_tokens": prompt, "output_tokens": completion, "total_tokens": prompt + completion},
        }
        opening = [] if "status" in self.reply else [{"type": "response.created", "response": self.reply}]
        return [*opening, {"type": "response.incomplete", "response": response}]


def _cut_item(item: Json, text: str) -> Json:
    if item["type"] == "function_call":
        return item | {"status": "incomplete", "arguments": text}
    part = {"type": "reasoning_text"} if item["type"] == "reasoning" else {"type": "output_text", "annotations": []}
    return item | {"status": "incomplete", "content": [part | {"text": text}]}


def _grow(whole: Json, part: Json) -> None:
    """Text is continued, tables are merged, and lists are extended, except that an entry with an index is one thing."""
    for key, value in part.items():
        if isinstance(value, dict):
            _grow(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            entries = whole.setdefault(key, [])
            for entry in value:
                if isinstance(entry, dict) and isinstance(index := entry.get("index"), int) and index < len(entries):
                    _grow(entries[index], entry)
                else:
                    entries.append(entry)
        elif isinstance(value, str) and key not in _NAMES:
            whole[key] = whole.get(key, "") + value
        elif value is not None:
            whole[key] = value


def _new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
