"""OpenAI's chat completions and text completions."""

import time

from supervisor.gateway.apis.base import Api, Delta, ReplyBuilder, Rewrite, StreamEvent, encode_event, extend, new_id
from supervisor.gateway.apis.usage import Json, Usage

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


class Completions(Api):
    builder = CompletionBuilder
    limit_keys = ("n_predict", "max_completion_tokens", "max_tokens")
    prompt_key = "prompt"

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
    prompt_key = "messages"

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


ROUTES: dict[str, Api] = {"/v1/chat/completions": Chat(), "/chat/completions": Chat(), "/v1/completions": Completions()}
