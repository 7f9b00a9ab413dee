"""What the gateway asks of an API, and the parts that the APIs share."""

import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from supervisor.core.fallback import PromptSize
from supervisor.gateway.apis.seam import Seam
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.json_parts import Body, windows

Rewrite = Callable[[Any], Any]
"""Changes an event or a whole reply. Returning None drops an event."""
ODD_SHAPE = (ValueError, AttributeError, TypeError, LookupError)
"""What reading a reply raises when the reply does not follow its API."""
EVENT_STREAM = "text/event-stream"
PROMPT_TOO_LONG = "exceed_context_size_error"
"""llama-server's `type` for that error."""
_ENCODED_MEDIA = re.compile(rb"[A-Za-z0-9+/\\]{2000,}")
_LONGEST_MEASURED = 2 << 20
"""Bytes of text, more than most contexts hold. What follows is taken to be like them, so the loop is not held up."""
_REPEATED_KEYS = ("id", "type", "role", "index", "finish_reason")


class Delta(msgspec.Struct, frozen=True, gc=False):
    """What one event adds to a streamed answer."""

    answer: str = ""
    thinking: str = ""
    is_other_output: bool = False
    """Such as part of a tool call."""
    index: int = 0
    """Which answer it belongs to, if the request asked for several."""
    has_stop_reason: bool = False
    is_last: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.answer, str) and isinstance(self.thinking, str) and isinstance(self.index, int)):
            raise TypeError("the text or the index of an event has the wrong type")

    @property
    def is_output(self) -> bool:
        return bool(self.answer or self.thinking or self.is_other_output)


class StreamEvent(msgspec.Struct, frozen=True, gc=False):
    sse: bytes
    """The whole server-sent event."""
    data: Json = {}
    delta: Delta = Delta()
    error: bytes | None = None


class ChatLayout(NamedTuple):
    """Where a chat API has its messages."""

    messages_key: str
    system_key: str = ""
    """The field for a system prompt that comes before them."""
    text_type: str = "text"
    """The `type` of a block of text in a message."""

    @property
    def prompt_parts(self) -> tuple[str, ...]:
        return tuple(filter(None, ("tools", self.system_key, self.messages_key)))


class ReplyBuilder:
    """Puts a streamed reply together, so that it can be ended early or sent whole."""

    def __init__(self, model: str) -> None:
        self.reply: Json = {"model": model}

    def add(self, event: Json) -> None:
        raise NotImplementedError

    def ending(self, prompt_tokens: int, answer_tokens: int) -> list[StreamEvent]:
        """The events that end the stream here, as at a limit on tokens."""
        raise NotImplementedError

    def whole(self) -> object:
        return self.reply


class Api:
    """The defaults are those of a JSON API that generates no text, and that the server speaks itself."""

    is_form = False
    builder: type[ReplyBuilder] | None = None
    """Set for an API that generates text. Only there is `"stream": true` sure to mean events and not raw audio."""
    limit_keys: tuple[str, ...] = ()
    """The fields that limit an answer's tokens, in the server's order of precedence. Every build knows the last."""
    default_limit: int | None = None
    """The limit that the server gives a request in this API which sets none."""
    prompt_parts: tuple[str, ...] = ()
    """The fields that make the prompt, in its order. By these a conversation is known."""
    chat_layout: ChatLayout | None = None
    batch_keys: tuple[str, ...] = ()
    """The fields that may list several inputs, each of which takes a slot."""
    prompt_key: str | None = None
    """The field to which a half-written answer is added, so that the server continues it."""
    seam: type[Seam] = Seam
    stream_type = EVENT_STREAM
    keep_alive = b": waiting\n\n"
    only_reads = False
    """All of the server's work is to read the input, as for an embedding."""
    is_translated = False
    """The server lacks it, so no reply may reach the client as it is."""

    @property
    def is_chat(self) -> bool:
        return self.prompt_key not in (None, "prompt")

    def with_answer(self, messages: Any, answer: str, thinking: str) -> list[Any]:
        """For a chat. Raises one of ODD_SHAPE if they end in an answer of the client's that cannot be added to."""
        raise NotImplementedError

    def request_for_server(self, target: str, body: Body) -> tuple[str, Body]:
        """An API that the server lacks subclasses one that it has, and translates here and in the next methods."""
        return target, body

    def event_for_client(self, event: StreamEvent) -> bytes:
        return event.sse

    def end_for_client(self) -> bytes:
        """What follows the server's last event."""
        return b""

    def reply_for_client(self, body: bytes) -> bytes:
        return body

    def prompt_size(self, body: Body) -> PromptSize:
        return text_size(body, has_media=body.find(b"base64") >= 0)

    def ask_for_stream(self, request: Json) -> Rewrite:
        """Changes a request for a whole reply. Returns the last step in putting that reply together."""
        request["stream"] = True
        return lambda reply: reply

    def rewrite_at_limit(self, max_tokens: int) -> Rewrite | None:
        """For an API in which the server does not say that an answer has reached its limit on tokens."""
        return None

    def read(self, event: Json) -> Delta:
        """What one event adds to the answer. Only an answer that is all text can be continued."""
        return Delta(is_other_output=True)

    def read_usage(self, document: Json, usage: Usage) -> None:
        """From one event, or from a whole reply."""
        usage.absorb(document)

    def texts(self, reply: Json) -> tuple[list[str | None], list[str | None]]:
        """The thinking in a whole reply, and the rest of its output."""
        return [], []

    def error_body(self, status: int, error: Json) -> Json:
        return {"error": error}

    def error_event(self, body: Json) -> StreamEvent:
        return encode_event(body)


class PromptOnly(Api):
    """Takes a chat API's request, and only renders its prompt or counts the tokens."""

    def __init__(self, chat: Api) -> None:
        self._chat, self.chat_layout, self.prompt_parts = chat, chat.chat_layout, chat.prompt_parts

    def error_body(self, status: int, error: Json) -> Json:
        return self._chat.error_body(status, error)


def encode_event(data: Json, name: str | None = None) -> StreamEvent:
    head = b"event: %s\n" % name.encode() if name else b""
    return StreamEvent(head + b"data: " + msgspec.json.encode(data) + b"\n\n", data)


def text_size(text: Body | memoryview, *, has_media: bool = False) -> PromptSize:
    """A token takes 3 to 9 bytes of unescaped text, but a digit may be a token by itself. Token ids end in a comma."""
    read = length = digits = 0
    for window in windows(text):
        plain = re.sub(rb"\\u[0-9a-fA-F]{4}", b"...", _ENCODED_MEDIA.sub(b"", window) if has_media else window)
        digits += sum(map(len, re.findall(rb"(?<!\d)\d++(?!,)", plain)))
        read, length = read + len(window), length + len(plain)
        if length >= _LONGEST_MEASURED:
            length, digits = length * len(text) // read, digits * len(text) // read
            break
    return PromptSize(fewest_tokens=length // 9, most_tokens=(length + 2 * digits) // 3)


def limit_in(request: Json, key: str) -> int | None:
    """The server takes 2.0 for 2, and a negative number for no limit."""
    value = request.get(key)
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def extend(whole: Json, part: Json) -> None:
    """Appends text and lists, and merges objects. List entries with the same `index` are parts of one entry."""
    for key, value in part.items():
        if isinstance(value, dict):
            extend(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            entries = whole.setdefault(key, [])
            for entry in value:
                if isinstance(entry, dict) and isinstance(index := entry.get("index"), int) and index < len(entries):
                    extend(entries[index], entry)
                else:
                    entries.append(entry)
        elif isinstance(value, str) and key not in _REPEATED_KEYS:
            whole[key] = whole.get(key, "") + value
        elif value is not None:
            whole[key] = value


def with_and_without_v1(routes: dict[str, Api]) -> dict[str, Api]:
    return {prefix + path: api for path, api in routes.items() for prefix in ("/v1", "")}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
