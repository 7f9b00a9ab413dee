"""Ollama's requests, and the request of llama-server's that each becomes. Long texts and images stay `Raw`."""

import re
from itertools import count
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from supervisor.gateway.apis.ollama.tools import tools_for_server
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.json_parts import MOST_ELEMENTS, Body, check_utf8, first_elements, starts_with

T = TypeVar("T")
_GO_DURATION = re.compile(r"[-+]?(?:0|(?:(?:\d+\.?\d*|\.\d+)(?:ns|us|µs|ms|s|m|h))+)")
_JPEG = b'"/9j'
_MOST_CALLS_COMPARED = 64
Number = int | float | None


class Options(Struct):
    """Those that a request can set. The others, `num_ctx` among them, are up to the unit's command."""

    num_predict: Number = None
    num_keep: Number = None
    seed: Number = None
    stop: list[str] | None = None
    temperature: Number = None
    top_k: Number = None
    top_p: Number = None
    min_p: Number = None
    typical_p: Number = None
    repeat_last_n: Number = None
    repeat_penalty: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    mirostat: Number = None
    mirostat_eta: Number = None
    mirostat_tau: Number = None

    def for_server(self) -> Json:
        renamed = {"num_predict": "max_tokens", "num_keep": "n_keep"}
        given = {renamed.get(key, key): value for key, value in msgspec.structs.asdict(self).items()}
        if (self.num_predict or 0) <= 0:
            del given["max_tokens"]
        if (self.repeat_last_n or 0) < 0:  # the whole context, which llama.cpp 1.0 has no word for
            given["repeat_last_n"] = 1 << 17
        return {key: value for key, value in given.items() if value is not None}


class Request(Struct):
    model: str | None = None
    name: str | None = None
    """The older word for `model`, which the CLI still uses."""
    keep_alive: str | float | None = None

    def __post_init__(self) -> None:
        self.model = self.model or self.name
        if isinstance(self.keep_alive, str) and not _GO_DURATION.fullmatch(self.keep_alive[:100]):
            raise ValueError('`keep_alive` must be a number of seconds, or a time such as "5m" or "0s"')

    @property
    def asks_to_unload(self) -> bool:
        return not re.search("[1-9]", self.keep_alive) if isinstance(self.keep_alive, str) else self.keep_alive == 0

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads the model."""
        raise NotImplementedError

    def for_server(self) -> Json:
        raise NotImplementedError


class ForText(Request):
    stream: bool | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    format: Literal["", "json"] | dict[str, Raw] | None = None
    options: Options | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @property
    def has_tools(self) -> bool:
        return False

    def _settings(self) -> Json:
        settings: Json = {"model": self.model, "stream": self.stream is not False}
        if settings["stream"]:
            settings["stream_options"] = {"include_usage": True}
        return settings | (self.options.for_server() if self.options else {})

    @property
    def _schema(self) -> Json | None:
        return self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None

    def _as_chat(self, messages: list[Json]) -> Json:
        chat: Json = self._settings() | {"messages": messages}
        if self._schema is not None:
            chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": self._schema}}
        if self.think is not None:
            chat["chat_template_kwargs"] = {"enable_thinking": bool(self.think)}
        if isinstance(self.think, str):
            chat["chat_template_kwargs"]["reasoning_effort"] = "high" if self.think == "max" else self.think
        if self.logprobs:
            chat |= {"logprobs": True, "top_logprobs": max(self.top_logprobs or 0, 1)}  # with 0 the server gives none
        return chat


class _Function(Struct):
    name: str
    arguments: dict[str, Raw] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: Raw = Raw()
    thinking: Raw = Raw()
    images: Raw = Raw()
    tool_calls: Raw = Raw()
    tool_name: str | None = None
    tool_call_id: str | None = None


class ChatRequest(ForText):
    messages: Raw = Raw()
    tools: Raw = Raw()

    @property
    def is_empty(self) -> bool:
        return not _list(self.messages, "messages")

    @property
    def has_tools(self) -> bool:
        return bool(_list(self.tools, "tools"))

    def for_server(self) -> Json:
        add = _Conversation().add
        messages = [add(_decode(each, _Message, "a message")) for each in _list(self.messages, "messages")]
        return self._as_chat(messages) | ({"tools": tools_for_server(self.tools)} if self.has_tools else {})


class GenerateRequest(ForText):
    prompt: Raw = Raw()
    suffix: Raw = Raw()
    system: Raw = Raw()
    images: Raw = Raw()
    raw: bool | None = None
    template: str | None = None
    context: Raw = Raw()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template:
            raise ValueError("`template` is not supported, since llama-server takes no Go template; use `raw`")
        if starts_with(self.context, b"[") and first_elements(self.context):
            raise ValueError("`context` is not supported; send the conversation to /api/chat")
        if (self.raw or self.has_suffix) and _list(self.images, "images"):
            raise ValueError("`images` cannot go with `raw` or `suffix`")

    @property
    def is_empty(self) -> bool:
        return not (_text(self.prompt, "prompt") or self.has_suffix or _list(self.images, "images"))

    @property
    def has_suffix(self) -> bool:
        return bool(_text(self.suffix, "suffix"))

    def for_server(self) -> Json:
        if not (self.raw or self.has_suffix):
            system = [{"role": "system", "content": self.system}] if _text(self.system, "system") else []
            question = {"role": "user", "content": _content(self.prompt, _list(self.images, "images"))}
            return self._as_chat([*system, question])
        prompt = _text(self.prompt, "prompt")
        texts = {"input_prefix": prompt, "input_suffix": self.suffix} if self.has_suffix else {"prompt": prompt}
        return self._settings() | texts | ({} if self._schema is None else {"json_schema": self._schema})


class EmbedRequest(Request):
    input: Raw = Raw()
    dimensions: int | None = None

    @property
    def is_empty(self) -> bool:
        return not (first_elements(self.input) if starts_with(self.input, b"[") else _text(self.input, "input"))

    def for_server(self) -> Json:
        return {"model": self.model, "input": self.input}


class OldEmbedRequest(Request):
    prompt: Raw = Raw()

    @property
    def is_empty(self) -> bool:
        return not _text(self.prompt, "prompt")

    def for_server(self) -> Json:
        return {"model": self.model, "input": self.prompt, "embd_normalize": -1}


def read_request(body: Body, kind: type[T]) -> T:
    """Raises ValueError or RecursionError, as do the methods of what it returns."""
    check_utf8(body)
    return msgspec.json.decode(body, type=kind)


class _Conversation:
    """Pairs each tool's result with its call. Ollama's clients may give neither an id, nor the tool's name."""

    def __init__(self) -> None:
        self._numbers = count(1)
        self._unanswered: list[_ToolCall] = []
        self._parts = 0

    def add(self, given: _Message) -> Json:
        """Returns the message for the server."""
        images, calls = _list(given.images, "images"), _list(given.tool_calls, "tool_calls")
        self._parts += len(images) + len(calls)
        if self._parts >= MOST_ELEMENTS:
            raise ValueError(f"the messages must have fewer than {MOST_ELEMENTS} images and tool calls")
        message: Json = {"role": given.role.lower(), "content": _content(given.content, images)}
        if _text(given.thinking, "thinking"):
            message["reasoning_content"] = given.thinking
        if calls:
            self._unanswered = [_decode(each, _ToolCall, "a tool call") for each in calls]
            message["tool_calls"] = list(map(self._call_for_server, self._unanswered))
        return message | (self._call_answered_by(given) if message["role"] == "tool" else {})

    def _call_for_server(self, call: _ToolCall) -> Json:
        call.id = call.id or f"call{next(self._numbers):05}"  # Mistral's templates want nine letters and digits
        arguments = msgspec.json.encode(call.function.arguments or {}).decode()
        return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}

    def _call_answered_by(self, result: _Message) -> Json:
        def fit(call: _ToolCall) -> tuple[bool, bool]:
            return call.id == result.tool_call_id, call.function.name == result.tool_name

        if not (call := max(self._unanswered[:_MOST_CALLS_COMPARED], key=fit, default=None)):
            return {"tool_call_id": result.tool_call_id or "call00000", "name": result.tool_name or ""}
        self._unanswered.remove(call)
        return {"tool_call_id": call.id, "name": call.function.name}


def _content(text: Raw, images: list[Raw]) -> Any:
    parts = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in images]
    return [*parts, {"type": "text", "text": _text(text, "content")}] if parts else _text(text, "content")


def _data_url(image: Raw) -> Raw:
    """llama-server goes by the content, whatever the type says."""
    if not starts_with(image, b'"'):
        raise ValueError("each of `images` must be a string of base64")
    kind = b"jpeg" if starts_with(image, _JPEG) else b"png"
    return Raw(b'"data:image/%s;base64,' % kind + memoryview(image)[1:])


def _is_missing(value: Raw) -> bool:
    return not value or starts_with(value, b"null")


def _text(value: Raw, name: str) -> Raw | str:
    if not (_is_missing(value) or starts_with(value, b'"')):
        raise ValueError(f"`{name}` must be a string")
    return "" if _is_missing(value) or starts_with(value, b'""') else value


def _list(value: Raw, name: str) -> list[Raw]:
    if not (_is_missing(value) or starts_with(value, b"[")):
        raise ValueError(f"`{name}` must be a list")
    if len(elements := first_elements(value)) == MOST_ELEMENTS:
        raise ValueError(f"`{name}` must have fewer than {MOST_ELEMENTS} entries")
    return elements


def _decode(value: Raw, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(value, type=kind)
    except ValueError as error:
        raise ValueError(f"in {what}: {error}") from None
