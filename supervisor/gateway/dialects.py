"""The inference APIs: which routes speak which, and what one event of a stream means in each."""

from collections.abc import Callable
from typing import ClassVar

import msgspec

from supervisor.gateway.drafts import ChatDraft, CompletionsDraft, Draft, MessagesDraft, NativeDraft, ResponsesDraft
from supervisor.gateway.usage import Json, first_choice

Mend = Callable[[Json], Json | None]
"""Rewrites an event or a whole reply. None drops an event."""


class Piece(msgspec.Struct, gc=False):
    """One event of a stream."""

    answer: str = ""
    thinking: str = ""
    is_other_output: bool = False
    """Such as part of a tool call."""
    is_last: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.answer, str) and isinstance(self.thinking, str)):
            raise TypeError("the text of an event is not a string")

    @property
    def is_output(self) -> bool:
        return bool(self.answer or self.thinking or self.is_other_output)


class Dialect:
    """A JSON API whose stream, if it has one, we know nothing about."""

    can_continue = False
    streams_events = False
    """Whether `"stream": true` is sure to mean server-sent events. For speech it can mean raw audio."""
    limit_keys: tuple[str, ...] = ()
    """The fields that limit an answer's tokens, in the server's order of precedence. It always knows the last."""
    asks_for_usage: ClassVar[Json] = {}
    draft: type[Draft] | None = None

    def read(self, event: Json) -> Piece:
        return Piece(is_other_output=True)

    def thinking_share(self, reply: Json) -> float:
        """Of the text in a whole reply."""
        return 0.0

    def error_event(self, body: Json) -> bytes:
        return sse(body)

    def mend_for_cap(self, cap: int) -> Mend | None:
        """For an API in which the server does not say that an answer has reached its limit on tokens."""
        return None


class _Text(Dialect):
    streams_events = True


class _Choices(_Text):
    can_continue = True
    limit_keys = ("n_predict", "max_completion_tokens", "max_tokens")
    asks_for_usage: ClassVar[Json] = {"stream_options": {"include_usage": True}}


class Chat(_Choices):
    draft = ChatDraft

    def thinking_share(self, reply: Json) -> float:
        message = first_choice(reply).get("message") or {}
        calls = [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
        return _share([message.get("reasoning_content") or message.get("reasoning")], [message.get("content"), *calls])

    def read(self, event: Json) -> Piece:
        delta = first_choice(event).get("delta") or {}
        return Piece(
            answer=delta.get("content") or "",
            thinking=delta.get("reasoning_content") or delta.get("reasoning") or "",
            is_other_output=bool(delta.get("tool_calls")),
        )


class Completions(_Choices):
    draft = CompletionsDraft

    def read(self, event: Json) -> Piece:
        return Piece(answer=first_choice(event).get("text") or "")


class Native(_Text):
    can_continue = True
    limit_keys = ("n_predict", "max_completion_tokens", "max_tokens")
    draft = NativeDraft

    def read(self, event: Json) -> Piece:
        return Piece(answer=event.get("content") or "", is_last=bool(event.get("stop")))


class Messages(_Text):
    limit_keys = ("max_tokens",)
    draft = MessagesDraft

    def thinking_share(self, reply: Json) -> float:
        blocks = reply["content"]
        return _share([b.get("thinking") for b in blocks], [b.get("text") or str(b.get("input", "")) for b in blocks])

    def read(self, event: Json) -> Piece:
        delta = event.get("delta") or {}
        return Piece(
            answer=delta.get("text") or "",
            thinking=delta.get("thinking") or "",
            is_other_output="partial_json" in delta,
            is_last=event.get("type") == "message_stop",
        )

    def error_event(self, body: Json) -> bytes:
        return sse(body, "error")


class Responses(_Text):
    limit_keys = ("n_predict", "max_tokens", "max_output_tokens")
    draft = ResponsesDraft

    def thinking_share(self, reply: Json) -> float:
        texts: dict[bool, list[str | None]] = {True: [], False: []}
        for item in reply["output"]:
            parts = [part.get("text") for part in item.get("content") or ()]
            texts[item["type"] == "reasoning"] += [*parts, item.get("arguments")]
        return _share(texts[True], texts[False])

    def read(self, event: Json) -> Piece:
        kind, delta = event.get("type", ""), event.get("delta") or ""
        return Piece(
            answer=delta if kind == "response.output_text.delta" else "",
            thinking=delta if kind.startswith("response.reasoning") else "",
            is_other_output=kind.startswith("response.function_call"),
            is_last=kind in ("response.completed", "response.incomplete", "response.failed"),
        )

    def error_event(self, body: Json) -> bytes:
        """The API's own error event is flat, but the SDK raises only for one with an `error` member."""
        return sse(body["error"] | body | {"type": "error"}, "error")

    def mend_for_cap(self, cap: int) -> Mend:
        def mend(document: Json) -> Json:
            response = document.get("response", document)
            if response.get("status") == "completed" and response["usage"]["output_tokens"] >= cap:
                response |= ResponsesDraft.AT_LIMIT
                if "type" in document:
                    document["type"] = "response.incomplete"
            return document

        return mend


class Embedding(Dialect):
    """Each input has to fit one micro-batch."""


class Form(Dialect):
    """The request is a multipart form."""


def _routes(dialect: Dialect, paths: str) -> dict[str, Dialect]:
    return dict.fromkeys(paths.split(), dialect)


ROUTES = (
    _routes(Chat(), "/v1/chat/completions /chat/completions")
    | _routes(Completions(), "/v1/completions")
    | _routes(Native(), "/completion /completions /infill")
    | _routes(Messages(), "/v1/messages")
    | _routes(Responses(), "/v1/responses /responses")
    | _routes(Embedding(), "/v1/embeddings /embeddings /embedding /v1/rerank /v1/reranking /rerank /reranking")
    | _routes(Dialect(), "/v1/messages/count_tokens /tokenize /detokenize /apply-template")
    | _routes(Dialect(), "/v1/audio/speech /v1/images/generations")
    | _routes(Form(), "/v1/audio/transcriptions /v1/audio/translations /v1/images/edits /v1/images/variations")
)


def limit_in(request: Json, key: str) -> int | None:
    """The server takes 2.0 for 2, and a negative number for no limit."""
    value = request.get(key)
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def sse(data: object, name: str | None = None) -> bytes:
    return (b"event: %s\n" % name.encode() if name else b"") + b"data: " + msgspec.json.encode(data) + b"\n\n"


def _share(thinking: list[str | None], rest: list[str | None]) -> float:
    thought, said = (sum(len(text or "") for text in texts) for texts in (thinking, rest))
    return thought / (thought + said) if thought else 0.0
