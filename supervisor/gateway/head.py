"""What routing, the queue and the history need to know of a JSON body. The rest of it is checked, but not built."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from supervisor.core.conversations import Prompt
from supervisor.gateway.apis.base import Api
from supervisor.gateway.json_parts import (
    LONGEST_BUILT,
    MOST_ELEMENTS,
    Body,
    check_utf8,
    first_elements,
    is_token_id,
    starts_with,
)
from supervisor.gateway.prompts import read_messages, read_raw

Messages = TypeVar("Messages")
_SLOT_OPTIONS = ("n", "n_cmpl", "id_slot", "cache_prompt", "lora")


class Head(msgspec.Struct, frozen=True):
    model: str | None = None
    is_streaming: bool = False
    messages: int | None = None
    prompts: int = 1
    """Or texts to embed or to rank."""
    prompt: Prompt | None = None
    max_output_tokens: Any = None
    answers_per_prompt: int = 1
    named_slot: int | None = None
    reuses_cache: bool = True
    sets_adapters: bool = False

    @property
    def slots(self) -> int:
        return self.prompts * self.answers_per_prompt

    def with_slot_options(self, fields: Mapping[str, Any]) -> "Head":
        """A unit's `params` may change these, so they are read again from the fields that the server gets."""
        answers, slot = fields.get("n_cmpl") or fields.get("n"), fields.get("id_slot")
        return replace(
            self,
            answers_per_prompt=int(answers) if isinstance(answers, int | float) and answers > 1 else 1,
            named_slot=int(slot) if isinstance(slot, int | float) and slot >= 0 else None,
            reuses_cache=fields.get("cache_prompt") is not False,
            sets_adapters=bool(fields.get("lora")),
        )


class _Fields(msgspec.Struct, Generic[Messages]):
    model: Raw = Raw()
    stream: Raw = Raw()
    max_output_tokens: Raw = Raw()

    n: Raw = Raw()
    n_cmpl: Raw = Raw()
    id_slot: Raw = Raw()
    cache_prompt: Raw = Raw()
    lora: Raw = Raw()

    messages: Messages | None = None
    tools: Raw = Raw()
    system: Raw = Raw()
    instructions: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()
    input_extra: Raw = Raw()
    input_prefix: Raw = Raw()
    input_suffix: Raw = Raw()
    content: Raw = Raw()
    documents: Raw = Raw()
    texts: Raw = Raw()


class _LargeFields(_Fields[Any]):
    messages: Raw = Raw()


_decode_small = msgspec.json.Decoder(_Fields[list[Raw] | dict[str, Raw] | str | float | bool]).decode
_decode_large = msgspec.json.Decoder(_LargeFields).decode


def read_head(body: Body, api: Api) -> Head:
    """Raises ValueError or RecursionError."""
    check_utf8(body)
    # A small body has its messages split in the same pass, since there cannot be too many.
    fields = _decode_small(body) if isinstance(body, bytes) else _decode_large(body)
    messages = fields.messages
    if isinstance(messages, Raw):
        messages = first_elements(messages) if starts_with(messages, b"[") else None
    turns = messages if isinstance(messages, list) else None
    parts = {
        key: (turns or [])[:MOST_ELEMENTS] if key == "messages" else getattr(fields, key) for key in api.prompt_parts
    }
    head = Head(
        model=_model(fields.model),
        is_streaming=starts_with(fields.stream, b"true"),
        messages=None if turns is None or len(turns) == MOST_ELEMENTS else len(turns),
        prompts=max((_count_prompts(getattr(fields, key)) for key in api.batch_keys), default=1),
        prompt=(read_raw if api.prompt_key == "prompt" else read_messages)(parts) if parts else None,
        max_output_tokens=_short(fields.max_output_tokens),
    )
    options = {
        key: _short(value) if len(value) <= LONGEST_BUILT else value
        for key in _SLOT_OPTIONS
        if (value := getattr(fields, key))
    }
    return head.with_slot_options(options) if options else head


def _count_prompts(value: Raw) -> int:
    """A list is one prompt if there is a token id in it, and otherwise several."""
    prompts = first_elements(value)
    return 1 if not prompts or any(map(is_token_id, prompts)) else len(prompts)


def _model(value: Raw) -> str | None:
    if len(value) > LONGEST_BUILT or not isinstance(model := _short(value), str | None):
        raise ValueError(f"`model` must be a string of at most {LONGEST_BUILT} bytes")
    return model


def _short(value: Raw) -> Any:
    return msgspec.json.decode(value) if 0 < len(value) <= LONGEST_BUILT else None
