"""Moves system messages to where a chat template takes them.

Coding agents send several at the start, and more as the conversation goes on. Many templates refuse all but the first,
and some leave them out in silence. What is done with a message depends only on its neighbours, so that the next turn's
prompt begins as this one did.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Raw

from supervisor.core.conversations import SYSTEM_ROLES
from supervisor.gateway.abilities import A_QUESTION, AN_ANSWER, rendered
from supervisor.gateway.apis.base import ODD_SHAPE, ChatLayout
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.json_parts import MOST_ELEMENTS, encoded, first_elements, opened
from supervisor.gateway.request import ClientRequest
from supervisor.runtime.run import Run

BETWEEN = "\n\n"


class TemplateTakes(NamedTuple):
    second_system_message: bool = True
    late_system_message: bool = True


_known: WeakKeyDictionary[Run, TemplateTakes] = WeakKeyDictionary()


async def as_the_template_takes_it(request: ClientRequest, run: Run) -> ClientRequest:
    """A request that does not follow its API is left for the server to refuse. Raises BrokenReplyError."""
    layout, prompt = request.api and request.api.chat_layout, request.head.prompt
    if not (layout and prompt and run.capabilities.continues_answers):
        return request
    roles = [message.role for message in prompt.messages if message.role]
    if SYSTEM_ROLES.isdisjoint(roles if layout.system_key else roles[1:]):
        return request
    if run not in _known:
        _known[run] = await _ask_template(run)
    if not all(takes := _known[run]):
        with suppress(*ODD_SHAPE, RecursionError):
            fields = moved(request.fields(), layout, takes)
            return replace(request, shaped_fields=fields, shaped_pieces=encoded(fields))
    return request


async def _ask_template(run: Run) -> TemplateTakes:
    first, further = ({"role": "system", "content": f"[{which} system message]"} for which in ("first", "further"))

    async def shows_all(*messages: Json) -> bool:
        prompt = await rendered(run, *messages)
        return all(message["content"] in prompt for message in messages)

    if not await shows_all(first, A_QUESTION):
        return TemplateTakes()  # there is no better place to move them to
    return TemplateTakes(
        second_system_message=await shows_all(first, further, A_QUESTION),
        late_system_message=await shows_all(first, A_QUESTION, AN_ANSWER, further, A_QUESTION, further),
    )


def moved(fields: Json, layout: ChatLayout, takes: TemplateTakes) -> Json:
    """Raises one of ODD_SHAPE."""
    given = fields[layout.messages_key]
    if isinstance(given, Raw) and len(first_elements(given)) == MOST_ELEMENTS:
        raise ValueError("too many messages to go through on the event loop")
    messages = [opened(message) for message in opened(given)]
    count = next((at for at, message in enumerate(messages) if not _is_system(message)), len(messages))
    leading, rest = messages[:count], messages[count:]
    if leading and not takes.second_system_message:
        if layout.system_key in fields:
            system = _followed_by(fields[layout.system_key], _text_of_all(leading), layout)
            fields, leading = fields | {layout.system_key: system}, []
        elif len(leading) > 1:
            leading = [leading[0] | {"content": _text_of_all(leading)}]
    if not takes.late_system_message:
        rest = _without_system_messages(rest, layout)
    return fields | {layout.messages_key: leading + rest}


def _without_system_messages(messages: list[Json], layout: ChatLayout) -> list[Json]:
    """The text joins the message before it, or after an answer the one that follows.

    A user's message of its own would break the turns of templates that make the two sides alternate. After a tool's
    result it would also look like a new question, at which templates drop the earlier reasoning from the prompt.
    """
    kept: list[Json] = []
    awaits_user = False
    for message in messages:
        if not _is_system(message):
            if awaits_user and message.get("role") == "user":
                message = message | {"content": _preceded_by(message["content"], kept.pop()["content"], layout)}
            kept.append(message)
            awaits_user = False
        elif kept and _is_input(kept[-1]):
            key = "output" if "output" in kept[-1] else "content"
            kept[-1] = kept[-1] | {key: _followed_by(kept[-1][key], _text_of(message), layout)}
        else:
            kept.append({"role": "user", "content": _text_of(message)})
            awaits_user = True
    return kept


def _is_system(message: Json) -> bool:
    return message.get("role") in SYSTEM_ROLES


def _is_input(message: Json) -> bool:
    return message.get("role") in ("user", "tool") or message.get("type") == "function_call_output"


def _text_of_all(messages: list[Json]) -> str:
    return BETWEEN.join(map(_text_of, messages))


def _text_of(message: Json) -> str:
    content = opened(message["content"])
    return content if isinstance(content, str) else BETWEEN.join(opened(opened(block)["text"]) for block in content)


def _followed_by(content: Any, text: str, layout: ChatLayout) -> str | list[Any]:
    """The text goes into the last block, since clients turn a text into a list of one block from turn to turn."""
    if not isinstance(content := opened(content), list) or not content:
        return f"{content}{BETWEEN}{text}" if content else text
    *earlier, last = map(opened, content)
    if key := {layout.text_type: "text", "tool_result": "content"}.get(last["type"]):
        return [*earlier, last | {key: _followed_by(last.get(key), text, layout)}]
    return [*earlier, last, {"type": layout.text_type, "text": text}]


def _preceded_by(content: Any, text: str, layout: ChatLayout) -> str | list[Any]:
    if isinstance(content := opened(content), str):
        return text + BETWEEN + content
    first, *later = map(opened, content)
    if first["type"] == layout.text_type:
        return [first | {"text": text + BETWEEN + opened(first["text"])}, *later]
    return [{"type": layout.text_type, "text": text}, first, *later]
