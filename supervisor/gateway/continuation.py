"""Has llama-server go on with an answer after a crash or a pause, so that the client sees one unbroken stream."""

from typing import Any

from supervisor.gateway.abilities import A_QUESTION, Abilities, ask
from supervisor.gateway.apis.base import ODD_SHAPE, Api, Rewrite, limit_in
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.json_parts import Piece, encoded, opened
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.transcript import Transcript
from supervisor.host.upstream import dig
from supervisor.runtime.run import Run

_UNCONTINUABLE_KEYS = ("grammar", "json_schema", "echo", "input_suffix", "input_prefix", "t_max_predict_ms")
"""What these ask for would begin again from its start."""
_FORMATS = (("response_format",), ("text", "format"), ("output_config", "format"))


class CannotContinueError(Exception):
    """The running server has shown that it would not go on from the answer so far."""


def obstacle_in(request: ClientRequest) -> str | None:
    """Why no answer to this request can be continued."""
    if not ((api := request.api) and api.prompt_key):
        return "this route cannot continue an answer"
    fields = request.fields()
    prompt, choice = opened(fields.get(api.prompt_key)), opened(fields.get("tool_choice"))
    obstacles = {key: bool(fields.get(key)) for key in _UNCONTINUABLE_KEYS} | {
        "several answers": request.head.answers_per_prompt != 1,
        "a format": any(_type_at(fields, path) not in (None, "text") for path in _FORMATS),
        "tool_choice": (dig(choice, "type") or choice) not in (None, "auto", "none"),
        "a prompt in parts": request.head.prompts != 1 or not _can_append(api, prompt),
    }
    return next((f"the request has {obstacle}" for obstacle, is_there in obstacles.items() if is_there), None)


def _type_at(fields: Json, path: tuple[str, ...]) -> object:
    value: Any = fields
    for key in (*path, "type"):
        value = opened(dig(value, key))
    return value


def _can_append(api: Api, prompt: Any) -> bool:
    try:
        return isinstance(prompt, str | list) and (not api.is_chat or bool(api.with_answer(prompt, "a", "")))
    except ODD_SHAPE:
        return False


class Continuation:
    def __init__(self, api: Api, request: Json, sent: Transcript, run: Run, abilities: Abilities) -> None:
        self._api, self._sent, self._run, self._abilities = api, sent, run, abilities
        # The prompt has fitted a context, so only its media can be large, and those lie deeper.
        self._request = {key: opened(value) if key == api.prompt_key else value for key, value in request.items()}

    async def request_for_the_rest(self) -> tuple[list[Piece], Rewrite]:
        """Also returns what makes the events of the new stream read as those of the old."""
        api, request, sent, key = self._api, dict(self._request), self._sent, str(self._api.prompt_key)
        answer, thinking = sent.answer.decode(), sent.thinking.decode()
        if api.is_chat:
            request[key] = api.with_answer(request[key], answer, thinking)
            for mode in ("continue_final_message", "add_generation_prompt"):  # the server chooses by the last message
                request.pop(mode, None)
            added = await self._tokens_added_to_chat(answer, thinking)
        else:
            request[key] = await self._prompt_with(answer)
            added = len(await self._tokenize(request[key])) - len(await self._tokenize(self._request[key]))

        # An event is one token, unless the server held part of a character, or what might have been a stop string.
        is_exact = answer.isascii() and not (request.get("stop") or request.get("stop_sequences") or thinking)
        generated = sent.last_output.get("tokens_predicted") or (sent.deltas if is_exact else max(sent.deltas, added))
        asked = next((limit_in(request, name) for name in api.limit_keys if request.get(name) is not None), None)
        limit = (api.default_limit or self._run.capabilities.answer_limit) if asked is None else asked
        is_at_limit = limit is not None and limit <= generated
        if limit is not None:
            generated = min(generated, limit - 1)
            request[api.limit_keys[0]] = limit - generated
        seam = api.seam(sent.opening, sent.last_output, added, generated, is_at_limit)
        return encoded(request), seam.rewrite

    async def _tokens_added_to_chat(self, answer: str, thinking: str) -> int:
        """An answer adds the same to any conversation, so a short one is rendered."""
        options = {"chat_template_kwargs": opened(self._request.get("chat_template_kwargs")) or {}}
        last = {"role": "assistant", "content": answer} | ({"reasoning_content": thinking} if thinking else {})
        lengths = []
        for messages in ([A_QUESTION], [A_QUESTION, last]):
            rendered = await self._ask("/apply-template", options | {"messages": messages})
            lengths.append(len(await self._tokenize(rendered["prompt"])))
        return lengths[1] - lengths[0]

    async def _prompt_with(self, answer: str) -> object:
        """As tokens where it can be, so that the prompt keeps its own. An older build may take only text."""
        prompt, tokens = self._request["prompt"], await self._answer_tokens(answer)
        if isinstance(prompt, str):
            return [prompt, *tokens] if tokens and self._abilities.knows_continue_final_message else prompt + answer
        if not tokens:
            raise CannotContinueError("the tokenizer does not give the answer so far back unchanged")
        return [*prompt, *tokens]

    async def _answer_tokens(self, answer: str) -> list[int]:
        """A SentencePiece tokenizer puts a space before any text. Then a line break goes first, to take that space."""
        for lead in ("", "\n"):
            tokens = (await self._tokenize(lead + answer))[len(await self._tokenize(lead)) :]
            if (await self._ask("/detokenize", {"tokens": tokens}))["content"] == answer:
                return tokens
        return []

    async def _tokenize(self, content: object) -> list[int]:
        return list((await self._ask("/tokenize", {"content": content}))["tokens"])

    async def _ask(self, path: str, body: Json) -> Any:
        status, reply = await ask(self._run, path, body)
        if status != 200 or not reply:
            raise CannotContinueError(f"the server answered {path} with HTTP {status}")
        return reply
