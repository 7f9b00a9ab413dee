"""OpenAI's chat completions and text completions."""

import time
from typing import Any

from supervisor.gateway.apis.base import (
    Api,
    ChatLayout,
    Delta,
    PromptOnly,
    ReplyBuilder,
    Rewrite,
    StreamEvent,
    encode_event,
    extend,
    new_id,
    with_and_without_v1,
)
from supervisor.gateway.apis.seam import Seam
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.json_parts import opened

_STOP_REASONS = {"stop": "stop", "length": "length", "tool_calls": "tool_calls"}


class CompletionBuilder(ReplyBuilder):
    kind = "text_completion"

    def __init__(self, model: str) -> None:
        self.reply = {"id": new_id("chatcmpl-"), "object": self.kind, "created": int(time.time()), "model": model}
        self.choices: dict[int, Json] = {}

    def add(self, event: Json) -> None:
        self.reply |= event
        for choice in event.get("choices") or ():
            extend(self.choices.setdefault(choice.get("index", 0), {"finish_reason": None}), choice)

    def ending(self, prompt_tokens: int, answer_tokens: int) -> list[StreamEvent]:
        unfinished = [index for index, choice in self.choices.items() if not choice["finish_reason"]] or [0]
        last = [{"index": index, "finish_reason": "length"} | self.empty_choice(index) for index in unfinished]
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": answer_tokens}
        usage["total_tokens"] = prompt_tokens + answer_tokens
        return [encode_event(self.reply | {"choices": last, "usage": usage}), StreamEvent(b"data: [DONE]\n\n")]

    def empty_choice(self, index: int) -> Json:
        return {"text": "", "logprobs": None}

    def whole(self) -> Json:
        return self.reply | {"choices": [self.choices[index] for index in sorted(self.choices)]}


class ChatBuilder(CompletionBuilder):
    kind = "chat.completion.chunk"

    def empty_choice(self, index: int) -> Json:
        return {"delta": {} if index in self.choices else {"role": "assistant"}}

    def whole(self) -> Json:
        reply: Json = super().whole() | {"object": "chat.completion"}
        for choice in reply["choices"]:
            choice["message"] = {"role": "assistant", "content": ""} | choice.pop("delta", {})
            for call in choice["message"].get("tool_calls", ()):
                call.pop("index", None)
        return reply


class CompletionSeam(Seam):
    """Also for llama-server's own API."""

    def rewrite(self, event: Json) -> Json | None:
        choice = first_choice(event)
        delta = choice.get("delta") or {}
        had_something = bool(delta)
        if self.is_at_limit:
            _remove_token(event, choice, delta)
        delta.pop("role", None)
        if had_something and not any(delta.values()) and not choice.get("finish_reason"):
            return None
        event.update({key: self.last_output[key] for key in ("id", "created") if key in self.last_output})
        if "tokens_predicted" in event:
            event["tokens_predicted"] += self.generated
            event["tokens_evaluated"] -= self.added_to_prompt
        if usage := event.get("usage"):
            self.correct_usage(usage, "prompt_tokens", "completion_tokens")
        self.correct_timings(event)
        return event


def _remove_token(event: Json, choice: Json, delta: Json) -> None:
    delta.clear()
    blanks: Json = {"content": "", "text": "", "tokens": [], "logprobs": None, "completion_probabilities": []}
    for part in (event, choice):
        part.update({key: blank for key, blank in blanks.items() if key in part})
    if choice.get("finish_reason"):
        choice["finish_reason"] = "length"
    if event.get("stop"):
        event.update(stop_type="limit", stopping_word="")


class Completions(Api):
    builder = CompletionBuilder
    limit_keys = ("n_predict", "max_completion_tokens", "max_tokens")
    prompt_parts: tuple[str, ...] = ("prompt",)
    batch_keys: tuple[str, ...] = ("prompt",)
    prompt_key = "prompt"
    seam = CompletionSeam

    def ask_for_stream(self, request: Json) -> Rewrite:
        request["stream_options"] = {"include_usage": True}
        return super().ask_for_stream(request)

    def read(self, event: Json) -> Delta:
        choice = first_choice(event)
        has_stop_reason = bool(choice.get("finish_reason"))
        return Delta(answer=choice.get("text") or "", index=choice.get("index") or 0, has_stop_reason=has_stop_reason)

    def read_usage(self, document: Json, usage: Usage) -> None:
        usage.absorb(document, _STOP_REASONS.get(first_choice(document).get("finish_reason", "")))


class Chat(Completions):
    builder = ChatBuilder
    chat_layout = ChatLayout("messages")
    prompt_parts = chat_layout.prompt_parts
    batch_keys = ()
    prompt_key = "messages"

    def with_answer(self, messages: Any, answer: str, thinking: str) -> list[Any]:
        earlier, last = messages[:-1], opened(messages[-1])
        if last.get("role") != "assistant":
            earlier, last = messages, {"role": "assistant", "content": ""}
        last = last | {"content": opened(last["content"]) + answer}
        if thinking:
            last["reasoning_content"] = (opened(last.get("reasoning_content")) or "") + thinking
        return [*earlier, last]

    def read(self, event: Json) -> Delta:
        choice = first_choice(event)
        delta = choice.get("delta") or {}
        return Delta(
            answer=delta.get("content") or "",
            thinking=delta.get("reasoning_content") or delta.get("reasoning") or "",
            is_other_output=bool(delta.get("tool_calls")),
            index=choice.get("index") or 0,
            has_stop_reason=bool(choice.get("finish_reason")),
        )

    def texts(self, reply: Json) -> tuple[list[str | None], list[str | None]]:
        message = first_choice(reply).get("message") or {}
        calls = [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
        return [message.get("reasoning_content") or message.get("reasoning")], [message.get("content"), *calls]


def first_choice(document: Json) -> Json:
    choices: list[Json] = document.get("choices") or [{}]
    return choices[0]


ROUTES: dict[str, Api] = {
    **with_and_without_v1({"/chat/completions": Chat(), "/chat/completions/input_tokens": PromptOnly(Chat())}),
    "/v1/completions": Completions(),
    "/apply-template": PromptOnly(Chat()),
}
